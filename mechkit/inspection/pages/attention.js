// A grid of every head's pattern, one of which is open. All text enters as text nodes.
const BLUE = [40, 140, 230];
const THUMBNAIL = 40; // pixels, at most
const state = { prompt: 0, head: data.opened[0] * data.heads + data.opened[1], query: 0, colour: "pattern" };

// The weight from a query to a key, in one head of the prompt on show.
function weights(head) {
  const prompt = data.prompts[state.prompt];
  prompt.values ??= new Uint16Array(bytes(atob(prompt.weights)).buffer);
  const length = prompt.tokens.length;
  const first = (head * prompt.values.length) / (data.layers.length * data.heads);
  if (!prompt.causal) return (query, key) => prompt.values[first + query * length + key] / 65535;
  return (query, key) => (key > query ? 0 : prompt.values[first + (query * (query + 1)) / 2 + key] / 65535);
}

function bytes(text) {
  const found = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) found[i] = text.charCodeAt(i);
  return found;
}

// A pixel takes the largest weight that it covers, so that a thin stripe survives.
function paint(canvas, weight, length, most = length) {
  const size = Math.min(length, most);
  const image = new ImageData(size, size);
  for (let query = 0; query < length; query++) {
    for (let key = 0; key < length; key++) {
      const at = 4 * (Math.floor((query * size) / length) * size + Math.floor((key * size) / length));
      image.data[at + 3] = Math.max(image.data[at + 3], 255 * weight(query, key));
    }
  }
  for (let at = 0; at < image.data.length; at += 4) image.data.set(BLUE, at);
  canvas.width = canvas.height = size;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

const nameOf = (head) => `${data.layers[Math.floor(head / data.heads)]}.${head % data.heads}`;
const tokens = () => data.prompts[state.prompt].tokens;
const labels = () => data.prompts[state.prompt].labels;

const thumbnails = Array.from({ length: data.layers.length * data.heads }, (_, head) =>
  element("canvas", { role: "option", id: `head-${head}`, title: nameOf(head), ariaLabel: nameOf(head), onclick: () => openHead(head) }),
);
const number = (text) => element("span", {}, `${text}`);
const grid = element(
  "div",
  { className: "heads", tabIndex: 0, role: "listbox", ariaLabel: "Heads, with a row for each layer" },
  number(""),
  Array.from({ length: data.heads }, (_, head) => number(head)),
  data.layers.flatMap((layer, row) => [number(layer), ...thumbnails.slice(row * data.heads, (row + 1) * data.heads)]),
);
grid.style.gridTemplateColumns = `max-content repeat(${data.heads}, minmax(18px, ${THUMBNAIL}px))`;
const title = element("h2");
const scores = element("p");
const said = element("p", { className: "status", role: "status" });
const text = element("div", { className: "text", tabIndex: 0, ariaLabel: "The prompt. Arrow keys move the query." });
const matrix = element("div", { className: "matrix", tabIndex: 0, ariaLabel: "The pattern, with a row for each query" });
const canvas = element("canvas");

function drawGrid() {
  const values = data.scores[state.colour];
  const highest = state.colour === "entropy" ? Math.max(...values) : 1;
  thumbnails.forEach((own, head) => {
    const weight = weights(head);
    if (values) paint(own, () => values[head] / highest, 1);
    else paint(own, (query, key) => Math.sqrt(weight(query, key)), tokens().length, THUMBNAIL);
  });
}

function showPrompt(prompt) {
  state.prompt = prompt;
  state.query = tokens().length - 1;
  text.replaceChildren(...tokens().map((token, query) => element("span", { onclick: () => look(query) }, token || "\u200a")));
  const axis = (className) => element("div", { className }, labels().map((label, at) => element("div", {}, `${label} ${at}`)));
  const cell = Math.max(11, Math.min(24, Math.floor(400 / tokens().length)));
  matrix.style.setProperty("--cell", `${cell}px`);
  canvas.style.width = canvas.style.height = `${cell * tokens().length}px`;
  matrix.replaceChildren(element("div", { className: "corner" }, "key →\nquery ↓"), axis("keys"), axis("queries"), canvas);
  drawGrid();
  openHead(state.head);
}

function openHead(head) {
  thumbnails[state.head].ariaSelected = "false";
  thumbnails[(state.head = head)].ariaSelected = "true";
  grid.setAttribute("aria-activedescendant", thumbnails[head].id);
  title.textContent = `Head ${nameOf(head)}`;
  scores.textContent = Object.entries(data.scores).map(([name, values]) => `${name} ${values[head].toFixed(2)}`).join(", ");
  paint(canvas, weights(head), tokens().length);
  look(state.query);
}

// Shade the text by one query's attention, and read out one key's share: by default the largest.
function look(query, key) {
  state.query = query;
  const row = tokens().map((_, own) => weights(state.head)(query, own));
  key ??= row.indexOf(Math.max(...row));
  [...text.children].forEach((span, own) => {
    span.style.backgroundColor = `rgba(${BLUE}, ${0.65 * row[own]})`;
    span.className = own === query ? "cursor" : "";
  });
  for (const [axis, chosen] of [[".queries", query], [".keys", key]]) {
    [...matrix.querySelector(axis).children].forEach((label, own) => (label.className = own === chosen ? "chosen" : ""));
  }
  said.textContent = `From ${labels()[query]} ${query} to ${labels()[key]} ${key}: ${row[key].toFixed(3)}. The text is shaded from 0 to 1 by the attention of its outlined token.`;
}

onArrows(grid, { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -data.heads, ArrowDown: data.heads }, (step) => {
  thumbnails[state.head + step]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (thumbnails[state.head + step]) openHead(state.head + step);
});
onArrows(text, { ArrowLeft: -1, ArrowRight: 1 }, (step) => {
  if (state.query + step in tokens()) look(state.query + step);
});
canvas.onpointermove = canvas.onpointerdown = (event) => {
  const at = (offset) => Math.max(0, Math.min(tokens().length - 1, Math.floor((offset * tokens().length) / canvas.clientWidth)));
  look(at(event.offsetY), at(event.offsetX));
};

document.querySelector("main").append(
  element(
    "div",
    { className: "controls" },
    menu("prompt", data.prompts.map((own) => own.name), (select) => showPrompt(select.selectedIndex)),
    menu("grid", ["pattern", ...Object.keys(data.scores)], (select) => {
      state.colour = select.value;
      drawGrid();
    }),
    element("span", {}, "Rows are layers and columns are heads, with faint weights made stronger. Click one, or use the arrow keys."),
  ),
  element("div", { className: "columns" }, grid, element("div", { className: "one" }, title, scores, said, text, matrix)),
);
showPrompt(0);
