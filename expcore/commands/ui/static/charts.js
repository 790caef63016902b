// Draws the selection's curves, and a sweep's metric against each param, with Plotly.
"use strict";

let plotlyLoaded;
const loadPlotly = () => (plotlyLoaded ??= new Promise((onload, onerror) => {
  document.head.append(element("script", { src: address("plotly.js"), onload, onerror }));
}));

// Plotly reads some HTML in its labels.
const asLabel = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

// This is a moving average with its start corrected, as TensorBoard's is.
function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    [sum, total] = [weight * sum + value, weight * total + 1];
    return sum / total;
  });
}

function curveTraces(name, colour, seeds) {
  const weight = Number(view.get("smooth") ?? 0);
  const lines = seeds.map((seed) => ({ ...seed, y: smoothed(seed.y, weight) }));
  const line = (label, x, y, width) => ({
    x, y, name: asLabel(label), mode: x.length > 1 ? "lines" : "markers", line: { color: colour, width }, marker: { color: colour },
    hovertemplate: `%{y:.4~g}  ${asLabel(label)}<extra></extra>`,
  });
  if (lines.length === 1) return [line(name, lines[0].x, lines[0].y, 1.8)];
  if (view.get("singly")) return lines.map((seed) => line(`${name}, ${seed.label}`, seed.x, seed.y, 1.1));
  const atStep = new Map();
  for (const { x, y } of lines) x.forEach((step, index) => atStep.set(step, [...(atStep.get(step) ?? []), y[index]]));
  const steps = [...atStep.keys()].sort((one, other) => one - other);
  const across = (join) => steps.map((step) => (atStep.get(step).includes(null) ? null : join(...atStep.get(step))));
  const edge = { x: steps, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [
    { ...edge, y: across(Math.min) },
    { ...edge, y: across(Math.max), fill: "tonexty", fillcolor: `${colour}30` },
    line(name, steps, across((...values) => values.reduce((sum, value) => sum + value) / values.length), 1.8),
  ];
}

function layoutWith(xaxis, hovermode) {
  const axis = { gridcolor: themed("line"), linecolor: themed("line"), zeroline: false, automargin: true, exponentformat: "e", minorloglabels: "complete" };
  return {
    xaxis: { ...axis, ...xaxis, spikethickness: -2, spikecolor: themed("faint") },
    yaxis: { ...axis, type: view.get("log") ? "log" : "linear", fixedrange: hovermode !== "closest" },
    margin: { l: 8, r: 8, t: 4, b: 8 }, showlegend: false, hovermode,
    paper_bgcolor: themed("card"), plot_bgcolor: themed("card"),
    font: { color: themed("faint"), size: 11, family: "system-ui, sans-serif" },
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("line"), font: { color: themed("text") } },
  };
}

// Each chart is {title, traces, layout, events}. One that is off the screen is drawn when it comes into view.
async function drawCharts(charts, legend) {
  await loadPlotly();
  const grid = byId("charts");
  update(grid, charts.map((chart) => chart.title), () => {
    grid.querySelectorAll(".plot").forEach((plot) => (inView.unobserve(plot), Plotly.purge(plot)));
    const cards = charts.map((chart) => element("div", { className: "card" }, element("h2", {}, chart.title), element("div", { className: "plot" })));
    cards.forEach((card) => inView.observe(card.lastChild));
    return [element("div", { className: "legend" }), ...cards];
  });
  update(grid.firstChild, legend, () => legend.map(([label, colour]) => {
    const mark = element("i", {});
    mark.style.background = colour;
    return element("span", {}, mark, label);
  }));
  grid.querySelectorAll(".plot").forEach((plot, index) => {
    plot.chart = charts[index];
    if (plot.isInView) drawChart(plot);
  });
}

const inView = new IntersectionObserver((entries) => entries.forEach(({ target, isIntersecting }) => {
  target.isInView = isIntersecting;
  if (isIntersecting) drawChart(target);
}));

async function drawChart(plot) {
  const { traces, layout, events } = plot.chart, text = JSON.stringify([traces, layout]), isNew = !plot.shown;
  if (plot.shown === text || plot.matches(":active")) return; // A redraw would end the drag of a zoom.
  plot.shown = text;
  await Plotly.react(plot, traces, structuredClone(layout), { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" });
  if (isNew) Object.entries(events).forEach(([name, handler]) => plot.on(name, handler));
}

function zoom(change) {
  if (change["xaxis.autorange"]) view.set({ from: null, to: null });
  else if ("xaxis.range[0]" in change) view.set({ from: Math.floor(change["xaxis.range[0]"]), to: Math.ceil(change["xaxis.range[1]"]) });
}

async function showCurves(table, chosen) {
  if (!chosen.length) throw new Error("Select rows in the table to see their curves.");
  const [from, to] = [view.get("from"), view.get("to")];
  const [curves] = await Promise.all([ask("curves", { row: chosen, from, to }), loadPlotly()]);
  const place = (metric) => (metric === "train/loss" ? 0 : metric.startsWith("val/") ? 1 : 2);
  const metrics = Object.keys(curves).sort((one, other) => place(one) - place(other));
  if (!metrics.length) throw new Error("The selected rows have logged nothing yet.");
  const range = from === null || to === null ? { autorange: true } : { range: [Number(from), Number(to)] };
  const charts = metrics.map((title) => ({
    title,
    traces: Object.entries(curves[title]).flatMap(([name, seeds]) => curveTraces(name, colourAt(chosen.indexOf(name)), seeds)),
    layout: layoutWith({ ...range, title: { text: "step", standoff: 4 }, exponentformat: "SI" }, "x unified"),
    events: { plotly_relayout: zoom },
  }));
  await drawCharts(charts, chosen.map((name, index) => [name, colourAt(index)]));
}

async function showSweeps(table) {
  const kinds = { pruned: themed("faint"), complete: COLOURS[0], best: COLOURS[1] };
  const charts = table.sweeps.flatMap((sweep) => ["trial", ...Object.keys(sweep.space)].map((key) => {
    const dimension = sweep.space[key] ?? {}, isChoice = Array.isArray(dimension);
    const x = (trial) => (key === "trial" ? sweep.trials.indexOf(trial) : isChoice ? asLabel(shortValue(trial.params[key])) : trial.params[key]);
    const traces = Object.entries(kinds).map(([kind, color]) => {
      const trials = sweep.trials.filter((trial) => (trial.name === sweep.best ? "best" : trial.state) === kind);
      return {
        x: trials.map(x), y: trials.map((trial) => trial.value), mode: "markers",
        text: trials.map((trial) => asLabel(trial.name)), customdata: trials.map((trial) => trial.name),
        marker: { color, size: kind === "best" ? 12 : 8, symbol: kind === "pruned" ? "circle-open" : "circle" },
        hovertemplate: "%{text}: %{y:.4~g} at %{x}<extra></extra>",
      };
    });
    const scale = isChoice
      ? { type: "category", categoryarray: dimension.map((choice) => asLabel(shortValue(choice))) }
      : dimension.log ? { type: "log", dtick: dimension.high / dimension.low >= 100 ? 1 : undefined } : { type: "linear" };
    const events = { plotly_click: ({ points }) => openRun(points[0].customdata) };
    return { title: `${sweep.name}: ${sweep.metric} by ${key}`, traces, layout: layoutWith(scale, "closest"), events };
  }));
  await drawCharts(charts, Object.entries(kinds));
}
