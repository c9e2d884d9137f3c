// The nodes by layer and token, with their edges behind them. Choosing one dims what it does not touch.
const STAGE = { head: 0, neuron: 1, feature: 2 };
const sources = new Set(data.edges.map((edge) => edge.source));
const nodes = [
  { node: "output", site: "output", label: data.answer, position: data.tokens.length - 1, row: Infinity },
  ...data.table.map((own) => ({ ...own, label: `${own.site[0]}${own.unit}`, row: 3 * own.layer + STAGE[own.site] })),
  ...data.tokens
    .map((label, position) => ({ node: `token@${position}`, site: "token", label, position, row: -1 }))
    .filter((own) => sources.has(own.node) || data.table.some((other) => other.position === own.position)),
].sort((a, b) => b.row - a.row || a.position - b.position);
const named = new Map(nodes.map((own) => [own.node, own]));
const distinct = (key) => [...new Set(nodes.map((own) => own[key]))];
const positions = distinct("position").sort((a, b) => a - b);
const strongest = (rows) => Math.max(1e-9, ...rows.map((own) => Math.abs(own.effect)));
const number = (value) => value.toPrecision(3);
let opened = null;

function title(own) {
  const where = `"${data.tokens[own.position]}" (${own.position})`;
  if (own.site === "output") return `The answer "${own.label}"`;
  return own.site === "token" ? `The token ${where}` : `${own.site} ${own.layer}.${own.unit} at ${where}`;
}

for (const own of nodes) {
  const properties = { className: `node ${own.site}`, ariaLabel: title(own), title: title(own), onclick: () => open(own === opened ? null : own) };
  own.button = element("button", properties, own.label);
  const shade = tint(Math.sign(own.effect) * Math.sqrt(Math.abs(own.effect) / strongest(data.table)));
  if (own.effect) own.button.style.backgroundImage = `linear-gradient(${shade}, ${shade})`;
}

const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
const grid = element("div", { className: "grid" }, svg);
grid.style.gridTemplateColumns = `repeat(${positions.length + 1}, max-content)`;
for (const row of distinct("row")) {
  const some = nodes.filter((own) => own.row === row);
  const cell = (position) => some.filter((own) => own.position === position).map((own) => own.button);
  grid.append(element("span", {}, some[0].layer === undefined ? some[0].site : `${some[0].site}s ${some[0].layer}`));
  grid.append(...positions.map((position) => element("div", { className: "cell" }, cell(position))));
}
const detail = element("div", { className: "detail", role: "region", ariaLabel: "The chosen node", ariaLive: "polite" });
const touches = (edge) => [edge.source, edge.target].includes(opened.node);

function drawEdges() {
  const origin = grid.getBoundingClientRect();
  const point = (name, side) => {
    const box = named.get(name).button.getBoundingClientRect();
    return [box.left + box.width / 2 - origin.left, box[side] - origin.top];
  };
  const paths = (opened ? data.edges.filter(touches) : data.edges).map((edge) => {
    const [[x, y], [toX, toY]] = [point(edge.source, "top"), point(edge.target, "bottom")];
    const weight = Math.sqrt(Math.abs(edge.effect) / strongest(data.edges));
    const path = document.createElementNS(svg.namespaceURI, "path");
    const bow = Math.abs(x - toX) < 20 ? Math.min(60, (y - toY) / 4) : 0;
    path.setAttribute("d", `M${x} ${y} Q${(x + toX) / 2 + bow} ${(y + toY) / 2} ${toX} ${toY}`);
    Object.assign(path.style, { stroke: tint(Math.sign(edge.effect)), strokeWidth: 0.6 + 4 * weight, opacity: opened ? 1 : 0.15 + 0.85 * weight });
    return path;
  });
  svg.replaceChildren(...paths);
}

function edgeTable(heading, edges, end) {
  const link = (own) => element("button", { onclick: () => (open(own), own.button.focus()) }, title(own));
  const rows = edges.map((edge) => [link(named.get(edge[end])), number(edge.estimate), number(edge.effect)]);
  return rows.length ? [table([heading, "Estimate", "Exact"], rows)] : [];
}

function described(own) {
  const of = (rows) => rows.filter((row) => row.node === own.node);
  const tokens = (way) => of(data.promoted).filter((row) => row.way === way).map((row) => `"${row.token}"`).join(" ");
  const example = (row) => element("p", {}, `${number(row.value)}: …${row.before}`, element("mark", {}, row.token), row.after);
  const facts = own.effect === undefined ? [] : [
    `Activation ${number(own.activation)}. Ablating it costs ${number(own.effect)}; the estimate was ${number(own.estimate)}.`,
    `It promotes ${tokens("raises")}`,
    `It suppresses ${tokens("lowers")}`,
  ];
  return [
    element("h2", {}, title(own)),
    ...facts.map((text) => element("p", {}, text)),
    ...edgeTable("Edges from", data.edges.filter((edge) => edge.target === own.node), "source"),
    ...edgeTable("Edges to", data.edges.filter((edge) => edge.source === own.node), "target"),
    ...(of(data.examples).length ? [element("h2", {}, "Top examples"), ...of(data.examples).map(example)] : []),
  ];
}

function open(own) {
  opened = own;
  const near = new Set(own ? data.edges.filter(touches).flatMap((edge) => [edge.source, edge.target]) : []);
  for (const other of nodes) {
    other.button.ariaPressed = other === own;
    other.button.classList.toggle("apart", !!own && other !== own && !near.has(other.node));
  }
  const hint = "Choose a node for its edges and the tokens that it promotes. Blue helps the answer, and orange works against it.";
  detail.replaceChildren(...(own ? described(own) : [element("p", {}, hint)]));
  drawEdges();
}

document.addEventListener("keydown", (event) => event.key === "Escape" && open(null));
document.querySelector("main").append(element("div", { className: "columns" }, element("div", { className: "drawing scrolls" }, grid), detail));
new ResizeObserver(drawEdges).observe(grid);
open(null);
