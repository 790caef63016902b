// Shows each sweep: its best trial, how much each param mattered, and its metric against each param.
"use strict";

const settingsOf = (trial) => Object.entries(trial.params).map(([key, value]) => `${key}=${shortValue(value)}`).join(", ");

// With no `key`, the metric is plotted against the trial's number.
function trialChart(sweep, key) {
  const range = key ? sweep.space[key] : {}, choices = Array.isArray(range) ? range.map((choice) => JSON.stringify(choice)) : null;
  const place = (trial) => (!key ? trial.number : choices ? choices.indexOf(JSON.stringify(trial.params[key])) : trial.params[key]);
  const dots = sweep.trials.filter((trial) => trial.state !== "running").map((trial) => ({
    kind: trial.name === sweep.best ? "best" : trial.state, y: trial.value, open: () => openRun(trial.name),
    x: place(trial) + (choices ? 0.04 * ((trial.number % 5) - 2) : 0), // Trials of one choice must not hide each other.
    cells: [trial.name, element("b", {}, trial.value === null ? trial.state : shortNumber(trial.value)), faint(settingsOf(trial))],
  }));
  return {
    title: `${sweep.name}: ${sweep.metric} by ${key ?? "trial"}`, dots, log: Boolean(view.get("log")), padding: 0.2,
    range: key && !choices ? [range.low, range.high] : null,
    x: { title: key ?? "trial", log: range.log, padding: 0.05, choices: choices && range.map(shortValue) },
  };
}

function sweepSummary(sweep, { shares, note }) {
  const best = sweep.trials.find((trial) => trial.name === sweep.best);
  const counts = ["complete", "pruned", "failed", "running"].map((state) => [state, sweep.trials.filter((trial) => trial.state === state).length]);
  const name = best && element("button", { className: "link", onclick: () => openRun(best.name) }, best.name);
  const bars = Object.entries(shares).map(([key, value]) => element("tr", {},
    element("td", {}, key), element("td", { className: "whole" }, element("progress", { value }), `${Math.round(100 * value)}%`)));
  return [
    card(`The sweep ${sweep.name}`,
      element("p", { className: "best" }, best ? ["The best is ", name, withWholeNumbers(`, with ${sweep.metric} ${shortNumber(best.value)} at ${settingsOf(best)}.`)] : "No trial is complete."),
      best && element("p", { className: "faint" }, "The best trial's score is biased in its favour."),
      element("p", { className: "key" }, counts.map(([state, count]) => count > 0 && element("span", { className: state }, `${count} ${state}`)))),
    card("How much each param mattered", element("table", { className: "shares" }, bars), element("p", { className: "faint" }, note)),
  ];
}

async function showSweeps({ sweeps }) {
  const holder = byId("sweeps");
  update(holder, sweeps.map((sweep) => sweep.name), () => sweeps.flatMap(() => [0, 1].map(() => element("div", { className: "columns" }))));
  for (const [index, sweep] of sweeps.entries()) {
    const [summary, grid] = [...holder.children].slice(2 * index), complete = sweep.trials.filter((trial) => trial.state === "complete");
    const importances = await askOnce("importances", { name: sweep.name }, complete, `sweep ${sweep.name}`);
    update(summary, [sweep, importances], () => sweepSummary(sweep, importances));
    const key = JSON.stringify([sweep, view.get("log")]);
    if (grid.key !== key) Object.assign(grid, { key, charts: [null, ...Object.keys(sweep.space)].map((param) => trialChart(sweep, param)) });
    showCharts(grid, grid.charts);
  }
}
