// Shows one run's log, images, worst examples and provenance, and the comparison of the selected results.
"use strict";

function blockElement(block) {
  if (block.kind !== "table") return element(block.kind === "heading" ? "h2" : "p", {}, block.text);
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, element("thead", {}, line("th", block.header)), element("tbody", {}, block.rows.map((row) => line("td", row))));
}

// Each heading begins a card.
function cardsOf(blocks) {
  const cards = [];
  for (const block of blocks) {
    if (block.kind === "heading" || !cards.length) cards.push(element("div", { className: "card" }));
    cards.at(-1).append(blockElement(block));
  }
  return cards;
}

function imageCard(title, names, query) {
  const [picture, caption] = [element("img", { alt: title }), faint("")];
  const slider = element("input", { type: "range", max: names.length - 1, ariaLabel: "Step", hidden: names.length < 2 });
  slider.value = names.length - 1;
  slider.oninput = () => {
    const name = names[slider.value], step = name.match(/step-0*(\d+)\.png$/);
    picture.src = address("api/image", { ...query, name });
    caption.textContent = step ? ` at step ${step[1]}` : "";
  };
  slider.oninput();
  return element("div", { className: "card" }, element("h2", {}, title, caption), picture, slider);
}

async function showRun(table, chosen) {
  const row = table.rows.find((listed) => listed.name === (view.get("run") ?? chosen[0]));
  if (!row) throw new Error("Click a name in the table to see that run.");
  const query = { row: row.name, seed: view.get("seed") ?? row.seeds[0] ?? 0 }, run = await ask("run", query);
  const details = byId("details");
  update(details, [query, row.error, row.seeds], () => {
    const options = row.seeds.map((seed) => element("option", { value: seed, selected: String(seed) === String(query.seed) }, `seed ${seed}`));
    const seeds = element("select", { ariaLabel: "Seed", onchange: (event) => view.set({ seed: event.target.value }) }, options);
    return [
      element("h2", {}, row.name, " ", seeds),
      row.error && element("p", { className: "error" }, row.error),
      element("div", { className: "card" }, element("h2", {}, "Log"), element("pre", {})),
      element("div", { className: "columns" }),
      element("div", { className: "columns" }),
    ];
  });
  const log = details.querySelector("pre"), isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  const absent = row.comparable ? "This machine lacks the run's files. `dvc pull` or `dvc exp pull` fetches them." : "This seed has no log yet.";
  update(log, run.log, () => run.log ?? absent);
  if (isAtEnd) log.scrollTop = log.scrollHeight;
  const [images, facts] = details.querySelectorAll(".columns");
  update(images, run.images, () => Object.entries(run.images).map(([title, names]) => imageCard(title, names, query)));
  update(facts, run.blocks, () => cardsOf(run.blocks));
}

let compared = {};

// A comparison can take seconds, so it is asked for again only when one of its results has changed.
async function showComparison(table, chosen) {
  const rows = chosen.map((name) => table.rows.find((row) => row.name === name)).filter((row) => row?.comparable);
  const key = JSON.stringify(rows.map((row) => [row.name, row.updated, row.status]));
  if (compared.key !== key) compared = { key, blocks: await ask("compare", { row: rows.map((row) => row.name) }) };
  update(byId("details"), key, () => cardsOf(compared.blocks));
}
