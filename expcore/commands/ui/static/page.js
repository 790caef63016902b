// Asks for the table every two seconds, and draws it with the open tab.
"use strict";

const TABS = {
  curves: { title: "Curves", show: showCurves, controls: ["metric", "x", "smooth", "log", "singly"] },
  sweeps: { title: "Sweeps", show: showSweeps, controls: ["log"] },
  study: { title: "Study", show: showStudy, controls: [] },
  run: { title: "Run", show: showRun, controls: [] },
  compare: { title: "Compare", show: showComparison, controls: [] },
};
const WEIGHTS = [0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999];
let table, isDrawing, isStale;

function drawControls(name) {
  const names = Object.keys(TABS).filter((tab) => tab !== "sweeps" || table.sweeps.length);
  update(byId("tabs"), [names, name], () => names.map((tab) => (
    element("button", { ariaPressed: tab === name, onclick: () => view.set({ tab }) }, TABS[tab].title))));
  for (const id of ["filter", "metric"]) byId(id).value = view.get(id) ?? "";
  for (const id of ["log", "singly"]) byId(id).checked = Boolean(view.get(id));
  byId("x").value = view.get("x") ?? "step";
  byId("smooth").value = WEIGHTS.findLastIndex((weight) => weight <= Number(view.get("smooth")));
  byId("weight").textContent = Number(view.get("smooth"));
  for (const id of TABS.curves.controls) byId(id).closest("label").hidden = !TABS[name].controls.includes(id);
  byId("unzoom").hidden = name !== "curves" || view.get("from") === null;
  const height = view.get("height") === null ? "" : `min(${Number(view.get("height"))}px, 80vh)`;
  styled(byId("runs"), { height, maxHeight: height });
}

// One tab is drawn at a time, so that a slow answer never replaces a newer one.
async function draw() {
  if (!table) return;
  const name = Object.hasOwn(TABS, view.get("tab")) ? view.get("tab") : "curves", chosen = selection(table.rows);
  byId("project").textContent = table.project;
  document.title = `${table.project} · expcore`;
  [byId("empty").hidden, byId("main").hidden] = [table.rows.length > 0, table.rows.length === 0];
  giveColours(chosen);
  drawTable(table, chosen);
  drawControls(name);
  isStale = isDrawing;
  if (isDrawing || !table.rows.length) return;
  isDrawing = true;
  if (byId(name).hidden) {
    for (const tab of Object.keys(TABS)) byId(tab).hidden = tab !== name;
    byId("tooltip").hidden = byId("note").hidden = true;
    byId("panel").scrollTop = 0;
  }
  const problem = await TABS[name].show(table, chosen).then(() => null, (error) => error.message);
  byId("note").textContent = problem;
  byId("note").hidden = problem === null;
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

const resizeTable = (height) => view.set({ height: Math.max(60, Math.round(height)) });

for (const id of ["filter", "metric"]) byId(id).oninput = ({ target }) => view.set({ [id]: target.value || null });
for (const id of ["log", "singly"]) byId(id).onchange = ({ target }) => view.set({ [id]: target.checked && 1 });
byId("x").onchange = ({ target }) => view.set({ x: target.value !== "step" && target.value, from: null, to: null });
byId("smooth").oninput = ({ target }) => view.set({ smooth: WEIGHTS[target.value] || null });
byId("unzoom").onclick = () => view.set({ from: null, to: null });
byId("runs").onscroll = drawMoreNearTheEnd;
Object.assign(byId("splitter"), {
  onpointerdown: ({ target, pointerId }) => target.setPointerCapture(pointerId),
  onpointermove: ({ target, pointerId, clientY }) => void (target.hasPointerCapture(pointerId) && resizeTable(clientY - byId("runs").offsetTop - 5)),
  onkeydown: ({ key }) => void (["ArrowUp", "ArrowDown"].includes(key) && resizeTable(byId("runs").offsetHeight + (key === "ArrowUp" ? -30 : 30))),
  ondblclick: () => view.set({ height: null }),
});
addEventListener("click", (event) => event.composedPath().includes(byId("chooser")) || byId("chooser").removeAttribute("open"));
addEventListener("hashchange", draw);
follow();
