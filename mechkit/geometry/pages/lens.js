// A grid of layers by tokens for each lens. One cell is open in all of them.
const state = { row: 0, layer: data[0].layers.at(-1), column: 0, colour: "" };
const vectorsOf = (lens, row) => lens.rows.flatMap((own, vector) => (own === row ? [vector] : []));
const nearest = (lens) => lens.layers.reduce((best, layer, at) => (Math.abs(layer - state.layer) < Math.abs(lens.layers[best] - state.layer) ? at : best), 0);

for (const lens of data) {
  lens.grid = element("div", { className: "cells", tabIndex: 0, role: "group", ariaLabel: `${lens.name}. Arrow keys move between cells.` });
  lens.opened = element("div", { className: "opened", ariaLive: "polite" });
  const steps = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
  onArrows(lens.grid, steps, ([down, across]) => {
    const layer = lens.layers[nearest(lens) + down];
    if (layer !== undefined && state.column + across in lens.vectors) open(layer, state.column + across);
  });
}

function draw(lens) {
  lens.vectors = vectorsOf(lens, state.row);
  const followed = lens.chosen.indexOf(state.colour);
  const cell = (at, vector, column) => {
    const rank = followed < 0 ? 0 : lens.ranks[at][vector][followed];
    const text = rank ? rank.toLocaleString("en") : lens.names[lens.ids[at][vector][0]];
    const node = element("td", { onclick: () => open(lens.layers[at], column) }, text);
    node.style.backgroundColor = tint(rank ? Math.max(0, 1 - Math.log10(rank) / 3) : lens.probabilities[at][vector][0]);
    return node;
  };
  lens.cells = lens.layers.map((_, at) => lens.vectors.map((vector, column) => cell(at, vector, column)));
  const head = element("tr", {}, ["layer", ...lens.vectors.map((vector) => lens.labels[vector])].map((text) => element("th", {}, text)));
  const body = lens.cells.map((cells, at) => element("tr", {}, element("th", {}, `${lens.layers[at]}`), cells));
  lens.grid.replaceChildren(element("table", {}, element("thead", {}, head), element("tbody", {}, body)));
}

function show(lens) {
  const [at, vector] = [nearest(lens), lens.vectors[state.column]];
  lens.grid.querySelector(".cursor")?.classList.remove("cursor");
  if (vector === undefined) return lens.opened.replaceChildren();
  const cell = lens.cells[at][state.column];
  cell.classList.add("cursor");
  const keepInSight = (scroll, start, size, room) => (lens.grid[scroll] = Math.min(Math.max(lens.grid[scroll], cell[start] + cell[size] - lens.grid[room]), cell[start] - 50));
  keepInSight("scrollLeft", "offsetLeft", "offsetWidth", "clientWidth");
  keepInSight("scrollTop", "offsetTop", "offsetHeight", "clientHeight");
  const top = lens.ids[at][vector].map((token, rank) => [lens.names[token], `${lens.probabilities[at][vector][rank]}`]);
  const through = (layer, own) => [`${layer}`, ...lens.chosen.map((_, n) => `${lens.ranks[own][vector][n].toLocaleString("en")} (${lens.chances[own][vector][n]})`)];
  const followed = lens.chosen.length ? [table(["Layer", ...lens.chosen.map((text) => `${text}: rank (probability)`)], lens.layers.map(through))] : [];
  lens.opened.replaceChildren(
    element("h2", {}, `Layer ${lens.layers[at]}, after ${lens.labels[vector]} (${state.column})`),
    element("div", { className: "columns" }, table(["Next token", "Probability"], top), followed),
    element("p", {}, lens.presence?.[state.row] ?? ""),
  );
}

function open(layer, column) {
  Object.assign(state, { layer, column });
  data.forEach(show);
}

function redraw(changes) {
  Object.assign(state, changes);
  data.forEach(draw);
  open(state.layer, "row" in changes ? data[0].vectors.length - 1 : state.column);
}

const rows = [...new Set(data[0].rows)];
const prompts = rows.map((row) => `${row}: ${vectorsOf(data[0], row).map((vector) => data[0].labels[vector]).join("").replaceAll("␣", " ").slice(0, 60)}`);
const chosen = [...new Set(data.flatMap((lens) => lens.chosen))];
document.querySelector("main").append(
  element(
    "div",
    { className: "controls" },
    rows.length > 1 ? menu("prompt", prompts, (select) => redraw({ row: rows[select.selectedIndex] })) : [],
    chosen.length ? menu("cells", ["likeliest token", ...chosen.map((text) => `rank of ${text}`)], (select) => redraw({ colour: chosen[select.selectedIndex - 1] })) : [],
    element("span", {}, "A cell is what that layer would say after that token, and is bluer for a likelier one. Click one, or use the arrow keys."),
  ),
  element("div", { className: "columns" }, data.map((lens) => element("div", { className: "lens" }, element("h2", {}, lens.name), lens.grid, lens.opened))),
);
redraw({ row: rows[0] });
