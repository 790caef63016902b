// Keeps the view in the URL, asks the server, and builds elements. All text goes in as text, never as markup.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");

const view = {
  params: () => new URLSearchParams(location.hash.slice(1)),
  get: (key) => view.params().get(key),
  all: (key) => view.params().getAll(key),
  // A change of null or false removes its key, and a list repeats it.
  set(changes) {
    const params = view.params();
    for (const [key, value] of Object.entries(changes)) {
      params.delete(key);
      for (const each of value === null || value === false ? [] : [value].flat()) params.append(key, each);
    }
    history.replaceState(null, "", `#${params}`);
    dispatchEvent(new Event("hashchange"));
  },
};

function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([key, value]) => [value ?? []].flat().map((item) => [key, item]));
  return `${path}?${new URLSearchParams([["token", TOKEN], ...pairs])}`;
}

async function ask(path, query) {
  const response = await fetch(address(`api/${path}`, query));
  if (response.status === 403) throw new Error("The server has restarted. Open the URL that it printed.");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child !== null && child !== false && child !== undefined));
  return made;
}

// Rebuilding loses the scroll position, the focus and any selected text, so it happens only on a change.
function update(parent, key, build) {
  const text = JSON.stringify(key);
  if (parent.shown !== text) parent.replaceChildren(...[build()].flat().filter(Boolean));
  parent.shown = text;
}

function shortNumber(value, digits = 4) {
  if (Number.isInteger(value)) return String(value);
  const size = Math.abs(value);
  return size < 1e-4 || size >= 1e6 ? value.toExponential(digits - 2) : String(Number(value.toPrecision(digits)));
}

function shortValue(value) {
  if (value === undefined) return "";
  if (typeof value === "number") return shortNumber(value);
  return typeof value === "string" ? value : JSON.stringify(value);
}

function duration(seconds) {
  const [, unit] = [[86400 * 2, "d"], [5400, "h"], [90, "m"], [-Infinity, "s"]].find(([from]) => seconds >= from);
  return `${Math.max(0, Math.round(seconds / { d: 86400, h: 3600, m: 60, s: 1 }[unit]))}${unit}`;
}

const COLOURS = ["#3987e5", "#e8762d", "#1fa971", "#d6509b", "#8f6fe8", "#c9a100", "#18a9bd", "#e0484d", "#7f9c2a", "#8b95a3"];
const colourAt = (index) => COLOURS[index % COLOURS.length];
