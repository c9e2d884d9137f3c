// The map. Its labels stay in view as it scrolls, and its outline shows only what Python has patched.

function heatmap(view, current, select) {
  const columns = view.x.ticks.length;
  const rows = view.y.ticks.length;
  const size = Math.max(13, Math.min(26, Math.floor(420 / Math.max(columns, rows))));
  const room = (axis) => 6.6 * Math.max(...axis.ticks.map((tick) => tick.length));
  const upright = room(view.x) > size;
  const left = room(view.y) + 8;
  const below = (upright ? room(view.x) : 12) + 8;
  const corner = (index) => ({ x: (index % columns) * size, y: Math.floor(index / columns) * size });
  const square = (index, more) => element("rect", { ...corner(index), width: size, height: size, ...more });
  const label = (text, x, y, anchor, turned) =>
    element("text", { "text-anchor": anchor, transform: `translate(${x} ${y}) rotate(${turned ? -90 : 0})` }, text);

  const cells = view.cells.map((cell, index) => square(index, { fill: cell.colour, "data-cell": index }));
  const dots = view.cells.flatMap((cell, index) => {
    const { x, y } = corner(index);
    return cell.marked ? [element("circle", { cx: x + size / 2, cy: y + size / 2, r: 2.2 })] : [];
  });
  const [outlines, pending] = ["mk-outlines", "mk-pending"].map((name) => element("g", { class: name }));
  const picture = element("svg", { width: columns * size, height: rows * size }, cells, dots, outlines, pending);
  const side = element(
    "svg",
    { class: "mk-side", width: left, height: rows * size },
    view.y.ticks.map((tick, i) => label(tick, left - 5, (i + 0.5) * size, "end")),
  );
  const foot = element(
    "svg",
    { class: "mk-foot", width: columns * size, height: below },
    view.x.ticks.map((tick, i) => label(tick, (i + 0.5) * size, upright ? 5 : 11, upright ? "end" : "middle", upright)),
  );
  const name = `Map of ${view.y.title} by ${view.x.title}. Arrow keys patch a cell; with Shift, several.`;
  const style = `scroll-padding: 0 0 ${below}px ${left}px`;
  const frame = element("div", { class: "mk-grid", tabindex: 0, "aria-label": name, style }, side, picture, div("mk-nook"), foot);
  const tip = div("mk-tip");
  const { ends, colours, label: measure } = view.scale;
  const bar = element("span", { style: `background: linear-gradient(90deg, ${colours})` });
  const axes = `${view.y.title} down${view.x.title ? `, ${view.x.title} across` : ""}`;
  const figure = div("mk-figure", element("b", {}, view.title), ` (${axes})`, frame, tip);
  figure.append(div("mk-scale", ends[0], bar, ends[1], element("i", {}, measure)));

  const indices = new Map(view.cells.map((cell, index) => [String(cell.entry), index]));
  const patched = () => current().map((entry) => indices.get(String(entry))).filter((index) => index >= 0);
  const draw = (layer, chosen) => layer.replaceChildren(...chosen.map((index) => square(index)));
  let asked = null; // what was sent, until it is answered: further keys build on it
  const ask = (chosen) => {
    if (select(chosen.map((index) => view.cells[index].entry))) asked = chosen;
    draw(pending, asked ?? []);
  };
  const between = (a, b) => {
    const within = (axis, index) => (corner(index)[axis] - corner(a)[axis]) * (corner(index)[axis] - corner(b)[axis]) <= 0;
    return [...indices.values()].filter((index) => within("x", index) && within("y", index));
  };
  const toggled = (chosen) => {
    const before = new Set(asked ?? patched());
    const removing = chosen.every((index) => before.has(index));
    for (const index of chosen) before[removing ? "delete" : "add"](index);
    return [...before];
  };
  const describe = (index) => {
    tip.replaceChildren(...(view.cells[index]?.hover ?? []).map((line) => div("", line)));
    if (!view.cells[index]) return;
    const [cell, box, own] = [cells[index], figure, tip].map((node) => node.getBoundingClientRect());
    const limit = Math.min(figure.closest(".mk-explorer").getBoundingClientRect().right, innerWidth);
    const x = cell.right + 6 + own.width <= limit ? cell.right + 6 : cell.left - 6 - own.width;
    const y = cell.bottom + own.height <= Math.min(box.bottom, innerHeight) ? cell.bottom : cell.top - own.height;
    tip.style.translate = `${Math.max(0, x - box.left)}px ${Math.max(0, y - box.top)}px`;
  };

  let anchor = null;
  const under = (event) => Number(event.target.dataset?.cell ?? NaN);
  const dragged = (event) => {
    const chosen = between(anchor, under(event));
    return event.shiftKey || event.ctrlKey || event.metaKey ? toggled(chosen) : chosen;
  };
  picture.onpointerdown = (event) => (anchor = event.button === 0 && under(event) >= 0 ? under(event) : null);
  picture.onpointermove = (event) => {
    describe(under(event));
    if (anchor !== null && under(event) >= 0) draw(pending, dragged(event));
  };
  picture.onpointerup = (event) => {
    if (anchor !== null && under(event) >= 0) ask(dragged(event));
    anchor = null;
  };
  picture.onclick = () => frame.focus({ preventScroll: true });
  picture.onpointerleave = frame.onblur = () => {
    anchor = null;
    tip.replaceChildren();
    draw(pending, asked ?? []);
  };
  frame.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (!step) return;
    event.preventDefault();
    const next = ((asked ?? patched()).at(-1) ?? -step) + step;
    if (!view.cells[next]) return;
    ask(event.shiftKey ? toggled([next]) : [next]);
    cells[next].scrollIntoView({ block: "nearest", inline: "nearest" });
    describe(next);
  };
  return {
    figure,
    follow: () => draw(outlines, patched()),
    settle: () => draw(pending, ((asked = null), [])),
  };
}
