// Draws what Explorer sends. All text enters the page as text nodes, never as markup.

const SVG = new Set(["svg", "g", "rect", "circle", "text"]);

function element(tag, attributes = {}, ...children) {
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child != null) node.append(child);
  return node;
}

const div = (name, ...children) => element("div", { class: name }, ...children);
const row = (tag, texts) => element("tr", {}, texts.map((text) => element(tag, {}, text)));

function controls(model, view) {
  const menus = Object.entries(view.choices).map(([name, options]) => {
    const onchange = (event) => model.send({ [name]: event.target.value });
    const menu = element("select", { name, onchange }, options.map((text) => new Option(text)));
    menu.value = view.settings[name];
    return element("label", {}, name, menu);
  });
  const file = element("input", { name: "file", value: "patch_map.pdf", "aria-label": "file" });
  const save = element("button", { onclick: () => model.send({ file: file.value }) }, "Export");
  return [...menus, div("mk-export", file, save)];
}

function heatmap(model, view) {
  const columns = view.x.ticks.length;
  const rows = view.y.ticks.length;
  const size = Math.max(13, Math.min(26, Math.floor(420 / Math.max(columns, rows))));
  const room = (axis) => 6.6 * Math.max(...axis.ticks.map((tick) => tick.length));
  const upright = room(view.x) > size;
  const left = room(view.y) + 26;
  const below = (upright ? room(view.x) : 12) + 26;
  const corner = (index) => ({ x: (index % columns) * size, y: Math.floor(index / columns) * size });
  const square = (index, more) => element("rect", { ...corner(index), width: size, height: size, ...more });
  const label = (text, x, y, anchor, turned) =>
    element("text", { "text-anchor": anchor, transform: `translate(${x} ${y}) rotate(${turned ? -90 : 0})` }, text);

  const cells = view.cells.map((cell, index) => square(index, { fill: cell.colour, "data-cell": index }));
  const dots = view.cells.flatMap((cell, index) => {
    const { x, y } = corner(index);
    return cell.marked ? [element("circle", { cx: x + size / 2, cy: y + size / 2, r: 2.2 })] : [];
  });
  const outlines = element("g", { class: "mk-outlines" });
  const picture = element(
    "svg",
    { width: left + columns * size + 4, height: rows * size + below + 2, tabindex: 0 },
    element(
      "g",
      { transform: `translate(${left} 2)` },
      cells,
      dots,
      outlines,
      view.y.ticks.map((tick, i) => label(tick, -5, (i + 0.5) * size, "end")),
      view.x.ticks.map((tick, i) =>
        label(tick, (i + 0.5) * size, rows * size + (upright ? 5 : 11), upright ? "end" : "middle", upright),
      ),
      label(view.y.title, 8 - left, (rows * size) / 2, "middle", true),
      label(view.x.title, (columns * size) / 2, rows * size + below - 8, "middle"),
    ),
  );
  const tip = div("mk-tip");
  const { ends, colours, label: measure } = view.scale;
  const bar = element("span", { style: `background: linear-gradient(90deg, ${colours})` });
  const figure = div("mk-figure", element("b", {}, view.title), div("mk-scroll", picture), tip);
  figure.append(div("mk-scale", ends[0], bar, ends[1], element("i", {}, measure)));

  const indices = new Map(view.cells.map((cell, index) => [String(cell.entry), index]));
  const selected = () => model.get("selection").map((entry) => indices.get(String(entry)));
  const outline = (chosen) =>
    outlines.replaceChildren(...chosen.filter((index) => index >= 0).map((index) => square(index)));
  const select = (chosen) => {
    model.set("selection", chosen.map((index) => view.cells[index].entry));
    model.save_changes();
  };
  const between = (a, b) => {
    const within = (axis, index) => (corner(index)[axis] - corner(a)[axis]) * (corner(index)[axis] - corner(b)[axis]) <= 0;
    return [...indices.values()].filter((index) => within("x", index) && within("y", index));
  };
  const toggled = (chosen) => {
    const before = new Set(selected());
    const removing = chosen.every((index) => before.has(index));
    for (const index of chosen) before[removing ? "delete" : "add"](index);
    return [...before];
  };

  let anchor = null;
  const under = (event) => Number(event.target.dataset?.cell ?? NaN);
  const dragged = (event) => {
    const chosen = between(anchor, under(event));
    return event.shiftKey || event.ctrlKey || event.metaKey ? toggled(chosen) : chosen;
  };
  picture.onpointerdown = (event) => (anchor = event.button === 0 && under(event) >= 0 ? under(event) : null);
  picture.onpointermove = (event) => {
    const cell = view.cells[under(event)];
    tip.replaceChildren(...(cell?.hover ?? []).map((line) => div("", line)));
    const frame = figure.getBoundingClientRect();
    tip.style.translate = `${event.clientX - frame.left + 14}px ${event.clientY - frame.top + 14}px`;
    if (cell && anchor !== null) outline(dragged(event));
  };
  picture.onpointerup = (event) => {
    if (anchor !== null && under(event) >= 0) select(dragged(event));
    anchor = null;
    outline(selected());
  };
  picture.onpointerleave = () => {
    anchor = null;
    tip.replaceChildren();
    outline(selected());
  };
  picture.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (!step) return;
    event.preventDefault();
    event.stopPropagation();
    const next = (selected().at(-1) ?? -step) + step;
    if (view.cells[next]) select(event.shiftKey ? toggled([next]) : [next]);
  };
  return { figure, follow: () => outline(selected()) };
}

function confusion(counts) {
  const count = (name) => element("span", { "data-count": name }, `${counts[name]} ${name}`);
  return element(
    "table",
    { class: "mk-confusion" },
    row("th", ["", "fails after", "succeeds after"]),
    row("td", ["fails before", count("uncorrected"), count("corrected")]),
    row("td", ["succeeds before", count("disrupted"), count("preserved")]),
  );
}

function topTokens(pair) {
  if (!pair.top) return [];
  const entry = ([token, chance]) => [element("code", {}, token), ` ${chance}`];
  const ranks = pair.top.before.map((before, rank) => row("td", [entry(before), entry(pair.top.after[rank])]));
  return [div("mk-prompt", pair.prompt), element("table", {}, row("th", ["next token before", "after"]), ranks)];
}

function detail(shown) {
  if (!shown.pairs) {
    return [div("mk-hint", "Click a cell to patch it. Shift-click or drag to patch several together.")];
  }
  const top = div("mk-top");
  const lines = shown.pairs.map((pair, index) => {
    const style = `width: ${50 * Math.abs(pair.bar)}%; left: ${50 + 50 * Math.min(0, pair.bar)}%`;
    const bar = div("mk-bar", element("span", { style, class: pair.bar < 0 ? "mk-negative" : "" }));
    const line = row("td", [`${index}`, pair.clean, pair.corrupt, pair.patched, pair.effect, bar]);
    line.title = pair.prompt;
    line.onclick = () => {
      for (const other of lines) other.classList.toggle("mk-chosen", other === line);
      top.replaceChildren(...topTokens(pair));
    };
    return line;
  });
  lines[0].onclick();
  const header = row("th", ["pair", "clean", "corrupt", "patched", "effect", ""]);
  return [
    element("b", {}, shown.title, ": effect ", element("span", { class: "mk-effect" }, shown.effect)),
    div("mk-notes", shown.notes),
    div(
      "mk-columns",
      div("mk-pairs", element("table", {}, header, lines)),
      div("", top, shown.confusion && confusion(shown.confusion)),
    ),
  ];
}

function prompts(model, view) {
  if (!view.rows.length) return [];
  const rows = structuredClone(view.rows);
  const field = (own, name) => {
    const oninput = (event) => (own[name] = event.target.value);
    const cols = Math.min(44, Math.max(...rows.map((other) => other[name].length)) + 1);
    return element("textarea", { name, oninput, cols, rows: 2 }, own[name]);
  };
  const names = Object.keys(rows[0]);
  const lines = rows.map((own) => row("td", names.map((name) => field(own, name))));
  return [
    div("mk-scroll", element("table", {}, row("th", names), lines)),
    element("button", { onclick: () => model.send({ rows }) }, "Patch these prompts"),
  ];
}

function render({ model, el }) {
  const [bar, status, map, side, caption, editor] = ["controls", "status", "map", "detail", "caption", "editor"].map(
    (name) => div(`mk-${name}`),
  );
  const drawer = element("details", {}, element("summary", {}, "Edit the prompts"), editor);
  // The last two classes keep Jupyter from reading text between dollar signs as mathematics.
  const root = div("mk-explorer tex2jax_ignore mathjax_ignore", bar, status, div("mk-columns", map, side), caption, drawer);
  root.dataset.lmSuppressShortcuts = "true";
  el.append(root);

  let drawn;
  const updates = {
    _view(view) {
      drawn = heatmap(model, view);
      bar.replaceChildren(...controls(model, view));
      map.replaceChildren(drawn.figure);
      caption.textContent = view.caption;
      editor.replaceChildren(...prompts(model, view));
      drawer.hidden = !view.rows.length;
    },
    selection: () => drawn.follow(),
    _detail: (shown) => side.replaceChildren(...detail(shown)),
    _status({ kind = "ready", text = "" }) {
      root.dataset.status = kind;
      status.textContent = text;
      // A switch that failed must not leave its menu naming a map that is not on show.
      if (kind !== "error") return;
      for (const menu of bar.querySelectorAll("select")) menu.value = model.get("_view").settings[menu.name];
    },
  };
  for (const [name, update] of Object.entries(updates)) {
    model.on(`change:${name}`, () => update(model.get(name)));
    update(model.get(name));
  }
}

export default { render };
