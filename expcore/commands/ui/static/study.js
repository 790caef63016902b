// Shows a study's graph, with each configuration to the right of those that it builds on.
"use strict";

const NODE = { width: 210, height: 72, across: 270, down: 84 };

// A name such as `lower-lr:wide` belongs to the study of `lower-lr`. `workspace:wide@3fa1c9` is left over.
const studyOf = (name) => name.match(/^(.+):[^:@]+$/)?.[1];

function nodeElement(node, row) {
  const seeds = Object.entries(row?.runs ?? {}).map(([seed, run]) => `seed ${seed} ${seedStatus(row, Number(seed)) ?? run.status}`);
  const note = row?.failures.length ? `${failedWhere(row.failures[0])}: ${row.failures[0].message}` : node.note ?? seeds.join(", ");
  const properties = { className: "node", title: note, disabled: !row, onclick: () => openRun(node.row) };
  return element("button", properties, element("b", {}, node.variant), " ", statusMark(node.status), element("small", {}, withWholeNumbers(note)));
}

// A node takes the highest free place in its column that is not above its first parent.
function graphOf(nodes, draw) {
  const places = new Map(), taken = [];
  for (const { variant, parents } of nodes) {
    const above = parents.map(({ parent }) => places.get(parent)), column = Math.max(-1, ...above.map((place) => place.column)) + 1;
    taken[column] = Math.max((taken[column] ?? -1) + 1, above[0]?.line ?? Math.max(-1, ...taken) + 1);
    places.set(variant, { column, line: taken[column], left: column * NODE.across, top: taken[column] * NODE.down });
  }
  const edges = nodes.flatMap(({ variant, parents }) => parents.map(({ key, parent }) => {
    const [from, to] = [places.get(parent), places.get(variant)], [x, y] = [to.left, to.top + NODE.height / 2];
    // An edge that skips a column runs in the gap above its end, so that it passes behind no node.
    const [start, lane] = [from.left + NODE.width, to.top - (NODE.down - NODE.height) / 2], bend = (NODE.across - NODE.width) / 2;
    const stops = [...(to.column - from.column > 1 ? [[start + 2 * bend, lane], [x - 2 * bend, lane]] : []), [x, y]];
    let [before, d] = [from.top + NODE.height / 2, `M${start} ${from.top + NODE.height / 2}`];
    for (const [left, top] of stops) [before, d] = [top, `${d}C${left - bend} ${before} ${left - bend} ${top} ${left} ${top}`];
    return shape("path", { class: "edge", d: `${d}m-7-4 7 4-7 4` }, shape("title", {}, `${variant} builds on ${parent}, by ${key}`));
  }));
  const size = { width: taken.length * NODE.across, height: (Math.max(...taken) + 1) * NODE.down };
  const boxes = nodes.map((node) => styled(draw(node), { left: `${places.get(node.variant).left}px`, top: `${places.get(node.variant).top}px` }));
  return element("div", { className: "card" }, element("div", { className: "graph" }, shape("svg", size, edges), boxes));
}

async function showStudy({ rows }) {
  const names = [...new Set(["workspace", ...rows.map((row) => studyOf(row.name)).filter(Boolean)])];
  const name = view.get("study") ?? studyOf(rows.find((row) => row.status === "running" && studyOf(row.name))?.name ?? "") ?? "workspace";
  const nodes = await ask("study", { name }), rowOf = (node) => rows.find((row) => row.name === node.row);
  const isLinked = (node) => node.parents.length > 0 || nodes.some((other) => other.parents.some((edge) => edge.parent === node.variant));
  update(byId("study-name"), [name, names], () => ["The study of ", choice("Study", "study", names, name)]);
  update(byId("graph"), [nodes, nodes.map((node) => [rowOf(node)?.runs, rowOf(node)?.failures])], () => {
    const draw = (node) => nodeElement(node, rowOf(node));
    return [
      nodes.some(isLinked) && graphOf(nodes.filter(isLinked), draw),
      element("div", { className: "loose" }, nodes.filter((node) => !isLinked(node)).map(draw)),
      nodes.length === 1 && element("p", { className: "faint" }, "Add `variants` to params.yaml to make this a study."),
    ];
  });
}
