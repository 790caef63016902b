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

// This is what must have changed in these rows for the server to have anything new about them.
const statesOf = ({ rows }, names) => rows.filter((row) => names.includes(row.name)).map((row) => [row.name, row.status, row.updated, row.runs]);

const ORDERS = { "<": (sign) => sign < 0, "<=": (sign) => sign <= 0, ">": (sign) => sign > 0, ">=": (sign) => sign >= 0 };

// A number equals what is typed if that is its value, or its value as the table shows it.
function satisfies(value, operator, typed) {
  if (operator === "!=") return !satisfies(value, "=", typed);
  if (typeof value !== "number") return operator === "=" && shortValue(value).toLowerCase().includes(typed);
  return operator === "=" ? [value, Number(shortNumber(value))].includes(Number(typed)) : ORDERS[operator](value - Number(typed));
}

// A word such as `lr<1e-3` tests the params and metrics whose names end so, or else the common params.
// Any other is looked for as text.
function matches(row, word, common) {
  const [, key, operator, typed] = word.match(/^([^<>=!]+)(<=|>=|!=|[<>=])(.*)$/) ?? [];
  const named = (values) => Object.entries(values).filter(([name]) => key && name.toLowerCase().endsWith(key));
  const values = [named({ ...row.params, ...row.metrics }), named(common)].find((found) => found.length);
  if (values) return !typed || values.some(([, value]) => satisfies(value, operator, typed));
  const texts = key ? [row.name] : [row.name, row.status, ...Object.entries(row.params).flat().map(shortValue)];
  return texts.some((text) => text.toLowerCase().includes(word));
}

function matching({ rows, common }) {
  const words = (view.get("filter") ?? "").toLowerCase().replace(/\s*([<>=]|!=)\s*/g, "$1").split(/\s+/).filter(Boolean), status = view.get("status");
  return rows.filter((row) => (!status || row.status === status) && words.every((word) => matches(row, word, common)));
}

// This lists every column that the table can have. A param's is `usual` if it differs among the rows.
function columnsOf(rows, common) {
  const keys = (field) => [...new Set(rows.flatMap((row) => Object.keys(row[field])))];
  const differs = (key) => !(key in common) && (rows.length === 1 || new Set(rows.map((row) => JSON.stringify(row.params[key]))).size > 1);
  const metrics = keys("metrics").sort((one, other) => other.startsWith("val/") - one.startsWith("val/"));
  const split = (key, mark) => ({ id: key, above: key.slice(0, key.lastIndexOf(mark) + 1), title: key.slice(key.lastIndexOf(mark) + 1) });
  const param = (row, key) => (key in common ? common[key] : row.params[key]);
  return [
    { id: "name", title: "name", usual: true, value: (row) => row.name },
    { id: "status", title: "status", usual: true, value: (row) => STATUSES.indexOf(row.status), cell: statusCell },
    { id: "progress", title: "progress", usual: true, value: (row) => row.updated, cell: progressCell },
    ...[...keys("params"), ...Object.keys(common)].map((key) => (
      { ...split(key, "."), usual: differs(key), value: (row) => param(row, key), cell: (row) => shortValue(param(row, key)) })),
    ...metrics.map((key) => ({ ...split(key, "/"), usual: true, number: true, value: (row) => row.metrics[key], cell: (row) => metricCell(row, key) })),
  ];
}

const isShown = ({ id, usual }) => id === "name" || view.all("show").includes(id) || (usual && !view.all("hide").includes(id));

function drawChooser(columns) {
  const listed = columns.slice(1).sort((one, other) => other.usual - one.usual), holder = byId("columns");
  update(holder, listed.map((column) => column.id), () => listed.map(({ id }) => {
    const others = (key) => view.all(key).filter((other) => other !== id);
    const onchange = ({ target: { checked } }) => view.set({ show: [...others("show"), ...(checked ? [id] : [])], hide: [...others("hide"), ...(checked ? [] : [id])] });
    return element("label", {}, element("input", { type: "checkbox", onchange }), id);
  }));
  holder.querySelectorAll("input").forEach((box, index) => (box.checked = isShown(listed[index])));
}

const seedStatus = (row, seed) => (row.failures.some((failure) => failure.seed === seed) ? "failed" : row.runs[seed]?.status);
const failedWhere = ({ seed, stage }) => (stage ? `${seed === null ? "" : `seed ${seed} `}failed in ${stage}` : "failed");
const statusCell = (row) => Object.assign(statusMark(row.status), { title: row.failures[0]?.message ?? row.note ?? "" });
const age = (row) => row.updated && (Date.now() / 1000 - row.updated < 90 ? "just now" : `${duration(Date.now() / 1000 - row.updated)} ago`);

function progressCell(row) {
  const [first, ...more] = row.failures;
  const text = first && `${failedWhere(first)}${more.length ? `, and ${more.length} more` : ""}`;
  const failed = first && element("button", { className: "error", title: first.message, onclick: () => openRun(row.name) }, text);
  if (row.status === "failed") return failed;
  if (row.status === "trained" && row.note) return element("span", { className: "warning", title: row.note }, "held up by a failure");
  if (row.progress === null || row.status === "trained") return faint(row.status === "running" ? "starting" : age(row));
  const training = Object.entries(row.runs).filter(([, run]) => run.status === "training" && run.total);
  const steps = training.map(([seed, run]) => `, seed ${seed} at ${run.step}/${run.total}`);
  const left = row.seconds_left === null ? "" : `, ${duration(row.seconds_left)} left`;
  return [element("progress", { value: row.progress }), `${Math.floor(100 * row.progress)}%`, faint(steps.slice(0, 2), steps.length > 2 && ", …", left), failed && [", ", failed]];
}

function metricCell(row, key) {
  const [mean, deviation] = [row.metrics[key], row.deviations[key]];
  if (mean === undefined || mean === null) return "";
  if (!row.comparable) return element("i", { title: `This is ${row.measured}.` }, shortNumber(mean));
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

function drawTable(table, chosen) {
  const shown = matching(table), possible = columnsOf(shown, table.common), columns = possible.filter(isShown), rows = sorted(shown, possible);
  drawChooser(possible);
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
      cell.className = column.number ? "number" : column.id === "progress" ? "long" : "";
      if (place === 0) update(cell, [row.name, chosen, colourOf(row.name)], () => nameCell(row, chosen));
      else update(cell, [column.id, column.value(row), row, age(row)], () => column.cell(row));
    });
  });
  const counts = STATUSES.map((status) => [status, table.rows.filter((row) => row.status === status).length]);
  update(byId("statuses"), [counts, view.get("status")], () => counts.map(([status, count]) => {
    const isOn = view.get("status") === status, onclick = () => view.set({ status: !isOn && status });
    return (count > 0 || isOn) && element("button", { className: `status ${status}`, ariaPressed: isOn, onclick }, `${count} ${status}`);
  }));
}

function nameCell(row, chosen) {
  const place = chosen.indexOf(row.name);
  const box = element("input", { type: "checkbox", checked: place >= 0, ariaLabel: `Select ${row.name}` });
  box.onchange = () => select(place < 0 ? [...chosen, row.name] : chosen.filter((name) => name !== row.name));
  box.style.accentColor = colourOf(row.name) ?? "";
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
