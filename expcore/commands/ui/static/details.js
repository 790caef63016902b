// Shows one run's failure, log, mistakes, images and provenance, and the comparison of the selected results.
"use strict";

function blockElement(block) {
  if (block.kind !== "table") return element(block.kind === "heading" ? "h2" : "p", {}, withWholeNumbers(block.text));
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, withWholeNumbers(cell))));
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

function choice(ariaLabel, key, values, current) {
  const options = values.map((value) => element("option", { value, selected: value === current }, value));
  return element("select", { ariaLabel, onchange: ({ target }) => view.set({ [key]: target.value }) }, options);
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
  return card([title, caption], picture, slider);
}

function mistakesCard(split, { ranked_by: rankedBy, worst }) {
  const pairs = (values, join) => Object.entries(values).map(([key, value]) => [element("span", {}, faint(key + join), withWholeNumbers(value)), " "]);
  const figures = worst.map(({ where, facts, picture, cells }) => element("figure", { className: Object.keys(cells).length > 12 ? "wide" : "" },
    picture && element("img", { src: `data:image/png;base64,${picture}`, alt: where }),
    element("figcaption", {}, element("b", {}, withWholeNumbers(where)), element("div", {}, pairs(facts, " ")), element("small", {}, pairs(cells, "=")))));
  const order = rankedBy ? `by ${rankedBy}` : "in the split's order, since the task gives no loss or confidence for each example";
  return card([`Worst mistakes on ${split}`, faint(`, ${order}`)], element("div", { className: "mistakes" }, figures));
}

// A log opens at its end, and follows it unless it has been scrolled up.
function showLog(holder, text) {
  const log = holder.lastChild, isAtEnd = holder.hidden || log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  holder.hidden = !text;
  update(log, text, () => text);
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

// A row opens on its first failure, or else on a seed that is training. A failure of no seed gives null.
function seedToShow(row) {
  if (view.get("seed") !== null) return Number(view.get("seed"));
  if (row.failures.length) return row.failures[0].seed ?? (row.failures[0].stage ? null : row.seeds[0] ?? null);
  return row.seeds.find((seed) => seedStatus(row, seed) === "training") ?? row.seeds[0] ?? null;
}

async function showRun(table, chosen) {
  const row = table.rows.find((listed) => listed.name === (view.get("run") ?? chosen[0]));
  if (!row) throw new Error("Click a name in the table to see that run.");
  const seed = seedToShow(row), query = { row: row.name, seed };
  const run = await askOnce("run", query, row.comparable ? statesOf(table, [row.name]) : Date.now());
  const seeds = row.seeds.map((own) => [own, seedStatus(row, own) ?? (row.comparable ? row.status : "not run")]);
  const failures = row.failures.filter((failure) => (failure.seed ?? seed) === seed);
  update(byId("heading"), [query, seeds, failures, row.note], () => [
    element("h2", {}, row.name, element("nav", { ariaLabel: "Seed" }, seeds.map(([own, status]) => (
      element("button", { ariaPressed: own === seed, title: status, onclick: () => view.set({ seed: own }) }, statusMark(status, `seed ${own}`)))))),
    failures.map((failure) => element("p", { className: "error" }, element("b", {}, failedWhere(failure), ": "), withWholeNumbers(failure.message))),
    row.note && element("p", { className: "warning" }, withWholeNumbers(row.note)),
  ]);
  update(byId("logs"), query, () => ["Log", "Output of the whole experiment"].map((title) => card(title, element("pre", {}))));
  const absent = row.comparable ? "This machine lacks the run's files. `dvc pull` or `expcore pull` fetches them." : "This seed has no log yet.";
  showLog(byId("logs").firstChild, run.log ?? (run.output ? null : absent));
  showLog(byId("logs").lastChild, run.output);
  update(byId("mistakes"), run.mistakes, () => Object.entries(run.mistakes).map((entry) => mistakesCard(...entry)));
  update(byId("images"), [query, run.images], () => Object.entries(run.images).map(([title, names]) => imageCard(title, names, query)));
  update(byId("facts"), run.blocks, () => cardsOf(run.blocks));
}

async function showComparison(table, chosen) {
  const names = [...chosen].sort((one, other) => (other === view.get("base")) - (one === view.get("base")));
  const results = table.rows.filter((row) => row.comparable).map((row) => row.name);
  const answer = await askOnce("compare", { row: names }, [statesOf(table, results), names.map((name) => table.rows.find((row) => row.name === name)?.status)]);
  update(byId("compare"), answer, () => [
    answer.compared.length > 1 && element("h2", {}, "Against ", choice("Base", "base", answer.compared, answer.compared[0])),
    Object.entries(answer.left_out).map(([name, why]) => element("p", { className: "warning" }, element("b", {}, `${name} is left out. `), withWholeNumbers(why))),
    cardsOf(answer.blocks),
  ]);
}
