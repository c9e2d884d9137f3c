// A diagram beside the table of its edges. Choosing a box or an edge in either dims the rest.
const [width, height, boxHeight, type] = data.size;
const size = (edge) => Math.abs(edge.numbers[0] ?? 0);
const number = (value) => (value === null ? "" : value.toPrecision(3));
const state = { chosen: null, least: 0, off: new Set(), column: 1, way: -1 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const stroke = (name, thick) => ({
  "stroke-width": thick,
  "stroke-dasharray": (data.dashes[name] ?? []).map((part) => part * thick).join(" "),
});

for (const edge of data.edges) {
  const line = shape("path", { d: edge.path, stroke: data.signs[edge.sign], ...stroke(edge.kind, 0.7 + 4 * edge.weight) });
  const title = shape("title", {}, `${edge.name}: ${number(edge.numbers[0])}`);
  edge.node = shape("g", { class: "edge", "data-name": edge.name }, title, line, shape("path", { d: edge.path, class: "reach" }));
  edge.node.style.setProperty("--opacity", 0.3 + 0.65 * edge.weight);
  edge.node.onclick = () => choose(edge);
  edge.button = element("button", { onclick: () => choose(edge) }, edge.name);
  const [effect, low, high] = edge.numbers.map(number);
  edge.row = element("tr", {}, [edge.button, effect, low && `${low} to ${high}`, edge.note].map((cell) => element("td", {}, cell)));
}
for (const box of data.boxes) {
  const frame = shape("rect", { x: box.x - box.width / 2, y: box.y - boxHeight / 2, width: box.width, height: boxHeight, fill: box.fill });
  const named = [box.label, box.group].filter(Boolean).join(", ");
  const attributes = { class: "box", tabindex: 0, role: "button", "aria-label": named, "data-name": box.name };
  box.node = shape("g", attributes, shape("title", {}, named), frame, shape("text", { x: box.x, y: box.y, "font-size": type }, box.label));
  box.node.onclick = () => choose(box);
  onArrows(box.node, { Enter: 0, " ": 0 }, () => choose(box));
}

const said = element("p", { className: "said", role: "status" });
const legend = data.legend.map((name) => {
  const sample = shape("svg", { width: 28, height: 8 }, shape("path", { d: "M0,4H28", stroke: data.signs[name] ?? "currentColor", ...stroke(name, 2) }));
  const onchange = (event) => (state.off[event.target.checked ? "delete" : "add"](name), update());
  return element("label", {}, element("input", { type: "checkbox", checked: true, onchange }), sample, name);
});
const groups = [...new Map(data.boxes.filter((box) => box.group).map((box) => [box.group, box.fill]))].map(([name, fill]) => {
  const group = { label: name, members: data.boxes.filter((box) => box.group === name) };
  return element("button", { className: "group", style: `background: ${fill}`, onclick: () => choose(group) }, name);
});
// The threshold steps through the edges' own sizes, which span several powers of ten.
const sizes = data.edges.map(size).sort((a, b) => a - b);
const slider = element("input", { type: "range", name: "threshold", min: 0, max: sizes.length - 1, value: 0 });
const least = element("output");
slider.oninput = () => ((state.least = sizes[slider.value]), update());

const ORDERS = [(edge) => edge.name, size, (edge) => edge.numbers[1] ?? 0, (edge) => edge.note];
const edges = table(["Edge", "Effect", "95% interval", data.edges.some((edge) => edge.note) ? "From" : ""], []);
edges.classList.add("edges");
edges.querySelectorAll("th").forEach((header, column) => {
  const onclick = () => (Object.assign(state, { column, way: state.column === column ? -state.way : 1 }), sort());
  if (header.textContent) header.replaceChildren(element("button", { onclick }, header.textContent));
});

function sort() {
  const key = ORDERS[state.column];
  const order = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  edges.querySelector("tbody").append(...data.edges.toSorted((a, b) => state.way * order(key(a), key(b))).map((edge) => edge.row));
  edges.querySelectorAll("th").forEach((header, column) => (header.ariaSort = column !== state.column ? null : state.way > 0 ? "ascending" : "descending"));
}

function choose(thing) {
  state.chosen = thing === state.chosen ? null : thing;
  update();
}

function update() {
  const { chosen } = state;
  const own = chosen?.ends ? [] : (chosen?.members ?? [chosen]).map((box) => box?.name);
  const passes = (edge) => size(edge) >= state.least && !state.off.has(edge.sign) && !state.off.has(edge.kind);
  const isLit = (edge) => !chosen || edge === chosen || edge.ends.some((end) => own.includes(end));
  const lit = data.edges.filter((edge) => passes(edge) && isLit(edge));
  const near = new Set([...own, ...lit.flatMap((edge) => edge.ends)]);
  for (const edge of data.edges) {
    edge.node.style.display = passes(edge) ? "" : "none";
    edge.node.classList.toggle("apart", !isLit(edge));
    edge.node.classList.toggle("lit", !!chosen && isLit(edge));
    edge.row.hidden = !passes(edge) || (!chosen?.ends && !isLit(edge));
    edge.button.ariaPressed = edge === chosen;
  }
  for (const box of data.boxes) {
    box.node.classList.toggle("apart", !near.has(box.name));
    box.node.setAttribute("aria-pressed", own.includes(box.name));
  }
  least.value = slider.ariaValueText = state.least ? number(state.least) : "0";
  const count = `${lit.length} of ${data.edges.length} edges`;
  said.textContent = !chosen
    ? `${count} are shown. Choose a box or an edge to see it alone.`
    : `${chosen.ends ? `${chosen.name} has an effect of ${number(chosen.numbers[0])}` : `${count} touch ${chosen.label}`}. Choose it again, or press Escape, to see all.`;
}

const picture = shape("svg", { viewBox: `0 0 ${width} ${height}` }, ...[...data.edges, ...data.boxes.toReversed()].map((own) => own.node));
document.addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
document.querySelector("main").prepend(
  element("div", { className: "controls" }, legend, element("label", {}, "at least", slider, least), groups),
  said,
  element("div", { className: "columns" }, element("div", { className: "drawing scrolls" }, picture), edges),
);
sort();
update();
