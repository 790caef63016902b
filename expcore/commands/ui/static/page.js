// Asks for the table every two seconds, and draws it with the open tab.
"use strict";

const TABS = {
  curves: { title: "Curves", show: showCurves, charts: true },
  sweeps: { title: "Sweeps", show: showSweeps, charts: true },
  run: { title: "Run", show: showRun },
  compare: { title: "Compare", show: showComparison },
};
let table, isDrawing, isStale;

function drawControls(name) {
  const names = Object.keys(TABS).filter((tab) => tab !== "sweeps" || table.sweeps.length);
  update(byId("tabs"), [names, name], () => names.map((tab) => (
    element("button", { ariaPressed: tab === name, onclick: () => view.set({ tab }) }, TABS[tab].title))));
  byId("filter").value = view.get("filter") ?? "";
  byId("smooth").value = view.get("smooth") ?? 0;
  for (const id of ["log", "singly"]) byId(id).checked = Boolean(view.get(id));
  for (const id of ["smooth", "singly"]) byId(id).parentElement.hidden = name !== "curves";
  byId("unzoom").hidden = name !== "curves" || view.get("from") === null;
  byId("controls").hidden = !TABS[name].charts;
}

// One tab is drawn at a time, so that a slow answer never replaces a newer one.
async function draw() {
  if (!table) return;
  const name = Object.hasOwn(TABS, view.get("tab")) ? view.get("tab") : "curves", chosen = selection(table.rows);
  byId("project").textContent = table.project;
  document.title = `${table.project} · expcore`;
  [byId("empty").hidden, byId("main").hidden] = [table.rows.length > 0, table.rows.length === 0];
  drawTable(table.rows, chosen);
  drawControls(name);
  isStale = isDrawing;
  if (isDrawing || !table.rows.length) return;
  isDrawing = true;
  const problem = await TABS[name].show(table, chosen).then(() => null, (error) => error.message ?? "The charts did not load.");
  byId("note").textContent = problem;
  byId("note").hidden = problem === null;
  byId("charts").hidden = problem !== null || !TABS[name].charts;
  byId("details").hidden = problem !== null || Boolean(TABS[name].charts);
  isDrawing = false;
  if (isStale) draw();
}

async function follow() {
  if (!document.hidden || !table) {
    try {
      table = await ask("table");
      byId("offline").hidden = true;
      draw();
    } catch (error) {
      byId("offline").textContent = error instanceof TypeError ? "The server does not answer, so this may be out of date." : error.message;
      byId("offline").hidden = false;
    }
  }
  setTimeout(follow, 2000);
}

byId("filter").oninput = ({ target }) => view.set({ filter: target.value || null });
byId("smooth").oninput = ({ target }) => view.set({ smooth: Number(target.value) || null });
for (const id of ["log", "singly"]) byId(id).onchange = ({ target }) => view.set({ [id]: target.checked && 1 });
byId("unzoom").onclick = () => view.set({ from: null, to: null });
byId("runs").onscroll = drawMoreNearTheEnd;
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
addEventListener("hashchange", draw);
follow();
