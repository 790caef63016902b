// Keeps the view in the URL, asks the server, and builds elements. All text goes in as text, never as markup.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const TYPED_OR_DRAGGED = ["filter", "metric", "smooth", "height"];

const view = {
  params: () => new URLSearchParams(location.hash.slice(1)),
  get: (key) => view.params().get(key),
  all: (key) => view.params().getAll(key),
  // A change of null or false removes its key, and a list repeats it. Back undoes a whole word or drag.
  set(changes) {
    const params = view.params(), keys = String(Object.keys(changes));
    for (const [key, value] of Object.entries(changes)) {
      params.delete(key);
      for (const item of value === null || value === false ? [] : [value].flat()) params.append(key, item);
    }
    const goesOn = history.state === keys && TYPED_OR_DRAGGED.includes(keys);
    if (String(params) !== String(view.params())) history[goesOn ? "replaceState" : "pushState"](keys, "", `#${params}`);
    dispatchEvent(new Event("hashchange"));
  },
};

function address(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([key, value]) => [value ?? []].flat().map((item) => [key, item]));
  return `${path}?${new URLSearchParams([["token", TOKEN], ...pairs])}`;
}

async function ask(path, query) {
  const response = await fetch(address(`api/${path}`, query));
  if (response.status === 403) throw new Error("The server has another token now. Open the URL that it printed.");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const answers = new Map();

// Some answers take seconds, so the question is asked again only when it or `state` has changed.
async function askOnce(path, query, state, slot = path) {
  const key = JSON.stringify([query, state]);
  if (answers.get(slot)?.key !== key) answers.set(slot, { key, answer: await ask(path, query) });
  return answers.get(slot).answer;
}

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child !== null && child !== false && child !== undefined);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...present(children));
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...present(children));
  return made;
}

function styled(made, style) {
  Object.assign(made.style, style);
  return made;
}

const faint = (...text) => element("span", { className: "faint" }, text);
const card = (title, ...children) => element("div", { className: "card" }, element("h2", {}, title), children);
const swatch = (background) => styled(element("i", { className: "swatch" }), { background });
const statusMark = (status, text = status) => element("span", { className: `status ${status.replace(" ", "-")}` }, text);

// Rebuilding loses the scroll position, the focus and any selected text, so it happens only on a change.
function update(parent, key, build) {
  const text = JSON.stringify(key);
  if (parent.shown !== text) parent.replaceChildren(...present([build()]));
  parent.shown = text;
}

// A line may break anywhere in a long word, but never within a number or an interval.
function withWholeNumbers(text) {
  const parts = text.split(/(\[[-+\d][^\]]{0,40}\]|(?<![\w.])[-+]?\d[\d.,]{0,24}(?:e[-+]?\d+)?%?(?!\w))/);
  return parts.map((part, index) => (index % 2 ? element("span", { className: "whole" }, part) : part));
}

function shortNumber(value, digits = 4) {
  if (Number.isInteger(value) && Math.abs(value) < 1e12) return String(value);
  const size = Math.abs(value), rounded = Number(value.toPrecision(digits));
  return size < 1e-4 || size >= 1e6 ? rounded.toExponential() : String(rounded);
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
const colours = new Map(JSON.parse(localStorage.colours ?? "[]"));
const colourOf = (name) => COLOURS[colours.get(name)];

function setColour(name, index) {
  colours.set(name, index % COLOURS.length);
  localStorage.colours = JSON.stringify([...colours]);
}

// A row gets a colour when it is first selected: the rarest in the selection, and of those the rarest of all.
function giveColours(chosen) {
  for (const name of chosen.filter((listed) => !colours.has(listed))) {
    const uses = (names, index) => names.filter((other) => colours.get(other) === index).length;
    const costs = COLOURS.map((_, index) => uses(chosen, index) * (colours.size + 1) + uses([...colours.keys()], index));
    setColour(name, costs.indexOf(Math.min(...costs)));
  }
}
