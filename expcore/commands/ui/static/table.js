// Draws the table of all rows, and sorts, filters and selects them.
"use strict";

const STATUSES = ["running", "queued", "stopped", "failed", "pruned", "trained", "stale", "finished"];
const CHOSEN_AT_FIRST = 6;
const DRAWN_AT_FIRST = 60;
let mostDrawn = DRAWN_AT_FIRST;

// Until the user chooses, the selection follows what is running and what is newest.
function selection(rows) {
  if (view.get("row") !== null) return view.all("row").filter(Boolean);
  const withCurves = rows.filter((row) => !["queued", "pruned"].includes(row.status));
  return withCurves.sort(newestFirst).slice(0, CHOSEN_AT_FIRST).map((row) => row.name).sort(compareValues);
}

const select = (names) => view.set({ row: names.length ? names : "" });

function newestFirst(one, other) {
  const place = (row) => ({ running: 0, queued: 1 })[row.status] ?? 2;
  const age = place(one) === 2 ? (other.updated ?? 0) - (one.updated ?? 0) : 0;
  return place(one) - place(other) || age || compareValues(one.name, other.name);
}

function compareValues(one, other) {
  if (typeof one === "number" && typeof other === "number") return one - other;
  return shortValue(one).localeCompare(shortValue(other), undefined, { numeric: true });
}

function matching(rows) {
  const words = (view.get("filter") ?? "").toLowerCase().split(/\s+/), status = view.get("status");
  return rows.filter((row) => {
    const params = Object.entries(row.params).map(([key, value]) => `${key}=${shortValue(value)}`);
    const text = [row.name, row.status, ...params].join(" ").toLowerCase();
    return (!status || row.status === status) && words.every((word) => text.includes(word));
  });
}

function columnsOf(rows) {
  const keys = (field) => [...new Set(rows.flatMap((row) => Object.keys(row[field])))];
  const differs = (key) => rows.length === 1 || new Set(rows.map((row) => JSON.stringify(row.params[key]))).size > 1;
  const metrics = keys("metrics").sort((one, other) => other.startsWith("val/") - one.startsWith("val/"));
  const split = (key, mark) => ({ above: key.slice(0, key.lastIndexOf(mark) + 1), title: key.slice(key.lastIndexOf(mark) + 1) });
  return [
    { id: "name", title: "name", value: (row) => row.name },
    { id: "status", title: "status", value: (row) => STATUSES.indexOf(row.status), cell: statusCell },
    { id: "updated", title: "progress", value: (row) => row.updated, cell: progressCell },
    ...keys("params").filter(differs).map((key) => (
      { id: key, ...split(key, "."), value: (row) => row.params[key], cell: (row) => shortValue(row.params[key]) })),
    ...metrics.map((key) => (
      { id: key, ...split(key, "/"), number: true, value: (row) => row.metrics[key], cell: (row) => metricCell(row, key) })),
  ];
}

const statusCell = (row) => element("span", { className: `status ${row.status}`, title: row.error ?? "" }, row.status);
const faint = (text) => element("span", { className: "faint" }, text);
const age = (row) => row.updated && (Date.now() / 1000 - row.updated < 90 ? "just now" : `${duration(Date.now() / 1000 - row.updated)} ago`);

function progressCell(row) {
  if (row.progress === null || row.status === "trained") return faint(age(row) ?? "");
  const left = row.seconds_left === null ? "" : `, ${duration(row.seconds_left)} left`;
  return [element("progress", { value: row.progress }), `${Math.floor(100 * row.progress)}%`, faint(left)];
}

function metricCell(row, key) {
  const [mean, deviation] = [row.metrics[key], row.deviations[key]];
  if (mean === undefined || mean === null) return "";
  if (!row.comparable) return element("i", { title: "This is from validation during training." }, shortNumber(mean));
  return [shortNumber(mean), typeof deviation === "number" && faint(` ± ${shortNumber(deviation, 2)}`)];
}

function sorted(rows, columns) {
  const order = view.get("sort") ?? "", sign = order.startsWith("-") ? -1 : 1;
  const column = columns.find((listed) => listed.id === order.replace(/^-/, ""));
  if (!column) return rows.sort(newestFirst);
  const lacks = (row) => (column.value(row) ?? null) === null;
  return rows.sort((one, other) => lacks(one) - lacks(other) || sign * compareValues(column.value(one), column.value(other)));
}

function headCell(column, ...before) {
  const order = view.get("sort"), [up, down] = [column.id, `-${column.id}`];
  const onclick = () => view.set({ sort: order === up ? down : order === down ? null : up });
  const arrow = order === up ? " ↑" : order === down ? " ↓" : "";
  const button = element("button", { onclick, title: `Sort by ${column.id}` }, element("small", {}, column.above), column.title + arrow);
  return element("th", { className: column.number ? "number" : "" }, before, button);
}

function drawTable(all, chosen) {
  const shown = matching(all), columns = columnsOf(shown), rows = sorted(shown, columns);
  const names = rows.map((row) => row.name), ids = columns.map((column) => column.id);
  update(document.querySelector("#runs thead"), [ids, view.get("sort"), names, chosen], () => {
    const box = element("input", { type: "checkbox", ariaLabel: "Select all", checked: chosen.length > 0 });
    box.indeterminate = chosen.length > 0 && names.some((name) => !chosen.includes(name));
    box.onchange = () => select(chosen.length ? [] : names);
    return element("tr", {}, columns.map((column, index) => headCell(column, index === 0 && box)));
  });
  const body = document.querySelector("#runs tbody"), drawn = rows.slice(0, mostDrawn);
  while (body.children.length > drawn.length) body.lastChild.remove();
  drawn.forEach((row, index) => {
    const line = body.children[index] ?? body.appendChild(element("tr", {}));
    line.className = chosen.includes(row.name) ? "chosen" : "";
    line.dataset.name = row.name;
    while (line.children.length > columns.length) line.lastChild.remove();
    columns.forEach((column, place) => {
      const cell = line.children[place] ?? line.appendChild(element("td", {}));
      cell.className = column.number ? "number" : "";
      if (place === 0) update(cell, [row.name, chosen], () => nameCell(row, chosen));
      else update(cell, [column.id, row, age(row)], () => column.cell(row));
    });
  });
  const counts = STATUSES.map((status) => [status, all.filter((row) => row.status === status).length]);
  update(byId("statuses"), [counts, view.get("status")], () => counts.map(([status, count]) => {
    const isOn = view.get("status") === status, onclick = () => view.set({ status: !isOn && status });
    return (count > 0 || isOn) && element("button", { className: `status ${status}`, ariaPressed: isOn, onclick }, `${count} ${status}`);
  }));
}

function nameCell(row, chosen) {
  const place = chosen.indexOf(row.name);
  const box = element("input", { type: "checkbox", checked: place >= 0, ariaLabel: `Select ${row.name}` });
  box.onchange = () => select(place < 0 ? [...chosen, row.name] : chosen.filter((name) => name !== row.name));
  box.style.accentColor = colourAt(Math.max(place, 0));
  return [box, element("button", { title: row.name, onclick: () => openRun(row.name) }, row.name)];
}

const openRun = (name) => view.set({ tab: "run", run: name, seed: null });

// A long table grows as it is scrolled, so that the page opens at once.
function drawMoreNearTheEnd({ target }) {
  const isNear = target.scrollTop + 2 * target.clientHeight > target.scrollHeight;
  if (isNear && document.querySelector("#runs tbody").children.length === mostDrawn) {
    mostDrawn *= 2;
    view.set({});
  }
}
