// Shows the selection's curves, with a chart for each metric.
"use strict";

const AXIS_TITLES = { step: "step", epoch: "epoch", time: "seconds of training" };
let curveCharts = {};

function describePoint(line, index) {
  const at = (key) => (line[key][index] === null ? "not finite" : shortNumber(line[key][index])), axis = view.get("x") ?? "step";
  const label = line.seeds ? `mean of ${line.seeds[index]}` : line.label;
  const place = { epoch: `, epoch ${at("x")}`, time: `, ${at("x")} s` }[axis] ?? "";
  return [[swatch(line.colour), line.row, faint(`, ${label}`)], element("b", {}, at("y")), line.raw && faint(`raw ${at("raw")}`), faint(`step ${line.step[index]}${place}`)];
}

function chartsOf(metrics, { x, from, to }) {
  const place = (metric) => (metric === "train/loss" ? 0 : metric.startsWith("val/") ? 1 : 2);
  return Object.keys(metrics).sort((one, other) => place(one) - place(other)).map((title) => ({
    title, log: Boolean(view.get("log")), x: { title: AXIS_TITLES[x ?? "step"] },
    range: from === null || to === null ? null : [Number(from), Number(to)],
    lines: metrics[title].map((line) => ({ ...line, colour: colourOf(line.row) })),
    describe: describePoint, zoom: (low, high) => view.set({ from: low, to: high }),
  }));
}

function legendOf(chosen, leftOut, hasDashes) {
  const recolour = (name) => (setColour(name, colours.get(name) + 1), view.set({}));
  return [
    chosen.map((name) => element("button", { title: "Change its colour", onclick: () => recolour(name) }, swatch(colourOf(name)), name)),
    hasDashes && faint("A dashed seed is not fully trained, and is not in the mean."),
    leftOut.length > 0 && element("span", { className: "warning" }, `This machine has no ${view.get("x")}s for ${leftOut.join(", ")}.`),
  ];
}

async function showCurves(table, chosen) {
  if (!chosen.length) throw new Error("Select rows in the table to see their curves.");
  const query = { row: chosen, ...Object.fromEntries(["x", "from", "to", "smooth", "singly"].map((key) => [key, view.get(key)])) };
  const answer = await askOnce("curves", query, statesOf(table, chosen)), look = String([view.get("log"), chosen.map(colourOf)]);
  if (curveCharts.answer !== answer || curveCharts.look !== look) curveCharts = { answer, look, all: chartsOf(answer.metrics, query) };
  if (!curveCharts.all.length && !answer.left_out.length) throw new Error("The selected rows have logged nothing yet.");
  const words = (view.get("metric") ?? "").toLowerCase().split(/\s+/);
  const charts = curveCharts.all.filter((chart) => words.every((word) => chart.title.toLowerCase().includes(word)));
  if (!charts.length && curveCharts.all.length) throw new Error("No metric has that in its name.");
  const hasDashes = charts.some((chart) => chart.lines.some((line) => line.dashed));
  update(byId("legend"), [chosen, look, answer.left_out, query.x, hasDashes], () => legendOf(chosen, answer.left_out, hasDashes));
  showCharts(byId("charts"), charts);
}
