// Draws charts as SVG: lines with a tooltip and a zoom, or dots. The server has done all the arithmetic.
"use strict";

const MARGIN = { top: 8, right: 14, bottom: 36 };
const NEAR = 16; // pixels
const MOST_IN_TOOLTIP = 14;

function roundTicks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8), first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

function logTicks(low, high, count) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))], decades = Math.log10(high / low);
  if (decades < 1) return roundTicks(low, high, count);
  const powers = Array.from({ length: last - first + 1 }, (_, index) => first + index).filter((power) => power % Math.ceil(decades / count) === 0);
  const ticks = powers.flatMap((power) => (decades * 2 < count ? [1, 2, 5] : [1]).map((factor) => Number(`${factor}e${power}`)));
  return ticks.filter((tick) => tick >= low && tick <= high);
}

function tickLabel(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential();
  return size >= 1e6 ? `${value / 1e6}M` : size >= 1e4 ? `${value / 1e3}k` : String(value);
}

// An axis spans `values`, with `padding` as a share of that. `share` gives a value's place on it, from 0 to 1.
function makeAxis(values, { log, padding = 0, choices }, count) {
  const [to, from] = log ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (value !== null && Number.isFinite(to(value))) [low, high] = [Math.min(low, to(value)), Math.max(high, to(value))];
  }
  if (low > high) [low, high] = [0, 1];
  // A constant lies in the middle of an axis of its own size.
  const margin = high - low > 1e-9 * Math.abs(high) ? padding * (high - low) : log ? 0.1 : Math.abs(high) / 10 || 1;
  [low, high] = choices ? [-0.5, choices.length - 0.5] : [low - margin, high + margin];
  return {
    share: (value) => (value === null ? NaN : (to(value) - low) / (high - low)),
    value: (share) => from(low + share * (high - low)),
    ticks: choices?.map((label, index) => [index, label])
      ?? (log ? logTicks : roundTicks)(from(low), from(high), count).map((tick) => [tick, tickLabel(tick)]),
  };
}

// This draws the grid and the labels. `area` is the element inside them, and `x` and `y` give its pixels.
function drawFrame(plot, chart, xValues, yValues) {
  const height = plot.clientHeight - MARGIN.top - MARGIN.bottom;
  const yAxis = makeAxis(yValues, { log: chart.log, padding: chart.padding ?? 0.05 }, Math.max(2, height / 45));
  const left = 10 + 7 * Math.max(2, ...yAxis.ticks.map(([, label]) => label.length)), width = plot.clientWidth - left - MARGIN.right;
  const xAxis = makeAxis(xValues, chart.x, Math.max(2, width / 80));
  const [x, y] = [(value) => xAxis.share(value) * width, (value) => (1 - yAxis.share(value)) * height];
  const area = shape("svg", { width, height }, shape("rect", { class: "area", width, height }));
  const grid = [
    xAxis.ticks.map(([tick, label]) => [
      shape("path", { class: "grid", d: `M${x(tick)} 0v${height}` }), shape("text", { class: "x", x: x(tick), y: height + 15 }, label)]),
    yAxis.ticks.map(([tick, label]) => [
      shape("path", { class: "grid", d: `M0 ${y(tick)}h${width}` }), shape("text", { class: "y", x: -6, y: y(tick) + 4 }, label)]),
    shape("text", { class: "x title", x: width / 2, y: height + 31 }, chart.x.title),
  ];
  plot.replaceChildren(shape("svg", { role: "img", "aria-label": chart.title }, shape("g", { transform: `translate(${left} ${MARGIN.top})` }, grid, area)));
  return { area, x, y, height, valueAt: (pixel) => xAxis.value(pixel / width) };
}

function showTooltip(event, lines) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...lines.map((cells) => element("tr", {}, cells.map((cell) => element("td", {}, cell)))));
  tooltip.hidden = !lines.length;
  const { width, height } = tooltip.getBoundingClientRect(), fits = event.clientX + NEAR + width < innerWidth;
  const [left, top] = [fits ? event.clientX + NEAR : event.clientX - NEAR - width, Math.min(event.clientY, innerHeight - height - 4)];
  styled(tooltip, { left: `${Math.max(0, left)}px`, top: `${Math.max(0, top)}px` });
}

// A value that cannot be drawn leaves a gap, and one between two gaps becomes a dot.
function pathOf(points) {
  const isDrawn = (point) => point && point.every(Number.isFinite);
  const steps = points.map((point, index) => {
    const place = point.map((pixel) => pixel.toFixed(1)).join(" ");
    return !isDrawn(point) ? "" : isDrawn(points[index - 1]) ? `L${place}` : `M${place}${isDrawn(points[index + 1]) ? "" : "m-1 0a1 1 0 1 0 0-.1"}`;
  });
  return steps.join("");
}

// Each of `chart.lines` has a colour, x and y, and may have raw, low and high. `describe` gives a point's cells.
function drawLines(plot, chart) {
  const { lines } = chart, values = lines.flatMap((line) => [line.y, line.raw ?? [], line.low ?? [], line.high ?? []].flat());
  const { area, x, y, height, valueAt } = drawFrame(plot, chart, chart.range ?? lines.flatMap((line) => [line.x[0], line.x.at(-1)]), values);
  const points = (line, key) => line[key].map((value, index) => [x(line.x[index]), y(value)]);
  const band = (line) => [...points(line, "low"), ...points(line, "high").reverse()].filter((point) => point.every(Number.isFinite));
  const [marks, chosen] = [shape("g", { class: "marks" }), shape("rect", { class: "dragged", height })];
  area.append(...present([
    lines.map((line) => line.low && shape("path", { class: "band", fill: line.colour, d: pathOf(band(line)) })),
    lines.map((line) => line.raw && shape("path", { class: "raw", stroke: line.colour, d: pathOf(points(line, "raw")) })),
    lines.map((line) => shape("path", { class: `trace${line.dashed ? " dashed" : ""}`, stroke: line.colour, d: pathOf(points(line, "y")) })),
    chosen, marks,
  ]));
  const box = () => area.firstChild.getBoundingClientRect();
  const pixelOf = (event) => Math.min(Math.max(event.clientX - box().left, 0), box().width);
  let start = null;
  area.onpointerdown = (event) => {
    start = pixelOf(event);
    area.setPointerCapture(event.pointerId);
  };
  area.onpointermove = (event) => {
    const pixel = pixelOf(event), away = (value) => Math.abs(x(value) - pixel);
    if (start !== null) Object.entries({ x: Math.min(start, pixel), width: Math.abs(start - pixel) }).forEach((pair) => chosen.setAttribute(...pair));
    const found = lines.filter((line) => x(line.x[0]) - NEAR < pixel && pixel < x(line.x.at(-1)) + NEAR).map((line) => {
      const index = line.x.reduce((best, value, place) => (away(value) < away(line.x[best]) ? place : best), 0);
      return { line, index, cx: x(line.x[index]), cy: Number.isFinite(y(line.y[index])) ? y(line.y[index]) : -NEAR };
    });
    const above = (point) => Math.abs(point.cy + box().top - event.clientY);
    const shown = found.sort((one, other) => above(one) - above(other)).slice(0, MOST_IN_TOOLTIP).sort((one, other) => one.cy - other.cy);
    marks.replaceChildren(...shown.map(({ line, cx, cy }) => shape("circle", { cx, cy, r: 3.5, fill: line.colour })));
    showTooltip(event, shown.map(({ line, index }) => chart.describe(line, index)));
  };
  area.onpointerup = area.onpointercancel = (event) => {
    const ends = [start ?? pixelOf(event), pixelOf(event)].sort((one, other) => one - other);
    start = null;
    chosen.removeAttribute("width");
    if (event.type === "pointerup" && ends[1] - ends[0] > 4) chart.zoom(...ends.map((pixel) => Number(valueAt(pixel).toPrecision(9))));
  };
  area.ondblclick = () => chart.zoom(null, null);
  area.onpointerleave = (event) => (marks.replaceChildren(), showTooltip(event, []));
}

// Each of `chart.dots` has a kind, x, y, cells and an action. One with no y is a cross along the top.
function drawDots(plot, chart) {
  const { area, x, y } = drawFrame(plot, chart, [...chart.dots.map((dot) => dot.x), ...(chart.range ?? [])], chart.dots.map((dot) => dot.y));
  area.append(...chart.dots.map((dot, index) => {
    const hasValue = Number.isFinite(y(dot.y));
    const mark = hasValue ? shape("circle", { r: dot.kind === "best" ? 6 : 4 }) : shape("path", { d: "M-4-4 4 4M-4 4 4-4" });
    return Object.assign(shape("g", { class: `dot ${dot.kind}`, transform: `translate(${x(dot.x)} ${hasValue ? y(dot.y) : 6 + 5 * (index % 3)})` }, shape("circle", { r: 8 }), mark), {
      onclick: dot.open, onpointermove: (event) => showTooltip(event, [dot.cells]), onpointerleave: (event) => showTooltip(event, []),
    });
  }));
}

function drawChart(plot) {
  const size = String([plot.clientWidth, plot.clientHeight]);
  // A redraw would end the drag of a zoom.
  if (!plot.isInView || !plot.clientWidth || (plot.drawn === plot.chart && plot.size === size) || plot.querySelector(".dragged[width]")) return;
  Object.assign(plot, { drawn: plot.chart, size });
  (plot.chart.dots ? drawDots : drawLines)(plot, plot.chart);
}

const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => drawChart(target)));
const inView = new IntersectionObserver((entries) => entries.forEach(({ target, isIntersecting }) => {
  target.isInView = isIntersecting;
  drawChart(target);
}));

// This fills `grid` with a card for each chart. One that is off the screen is drawn when it comes into view.
function showCharts(grid, charts) {
  update(grid, charts.map((chart) => chart.title), () => charts.map(({ title }) => {
    const plot = element("div", { className: "plot" }), onclick = () => view.set({ large: view.get("large") !== title && title });
    for (const observer of [resized, inView]) observer.observe(plot);
    return card([title, element("button", { className: "enlarge", ariaLabel: `Enlarge ${title}`, title: "Enlarge", onclick }, "⤢")], plot);
  }));
  [...grid.children].forEach((holder, index) => {
    const isLarge = view.get("large") === charts[index].title;
    if (isLarge !== holder.classList.contains("large") && holder.classList.toggle("large")) requestAnimationFrame(() => holder.scrollIntoView());
    holder.lastChild.chart = charts[index];
    drawChart(holder.lastChild);
  });
}
