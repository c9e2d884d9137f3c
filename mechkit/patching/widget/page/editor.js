// The prompts. This is built once, so that what is typed outlives every change of the map.

function editor(rows, typed, send) {
  const names = Object.keys(rows[0]);
  const widths = names.map((name) => Math.max(6, Math.min(44, 1 + Math.max(...rows.map((own) => own[name].length)))));
  const body = element("tbody");
  const count = element("span", { class: "mk-notes" });
  const lines = () => [...body.children];
  const ticked = () => lines().filter((line) => line.tick.checked);
  let touched = typed.length > 0;

  const recount = () => {
    lines().forEach((line, at) => (line.number.textContent = at + 1));
    count.textContent = `${ticked().length} of ${lines().length} pairs are ticked.`;
  };
  // A pair of one's own is wanted alone, and not averaged with the examples around it.
  const touch = (line) => {
    if (!touched) for (const other of lines()) other.tick.checked = false;
    touched = line.tick.checked = true;
    recount();
  };
  const add = (cells, source) => {
    const tick = element("input", { type: "checkbox", checked: "", "aria-label": "Use this pair", onchange: () => ((touched = true), recount()) });
    const fields = names.map((name, at) =>
      element("textarea", { name, "aria-label": name, oninput: () => touch(line), cols: widths[at], rows: 2 }, cells[name] ?? ""),
    );
    const remove = button("×", () => (line.remove(), recount(), adding.focus()), { "aria-label": "Remove this pair" });
    const number = element("span");
    const line = Object.assign(row("td", [number, [tick, remove], ...fields]), { number, tick, fields, source });
    body.append(line);
    return line;
  };
  const adding = button("Add a pair", () => {
    const line = add({}, null);
    touch(line);
    line.fields[0].focus();
  });
  const all = button("Tick all", () => {
    for (const line of lines()) touched = line.tick.checked = true;
    recount();
  });
  const patch = button("Patch these prompts", () => {
    const cellsOf = (line) => Object.fromEntries(line.fields.map((field) => [field.name, field.value]));
    send({
      rows: ticked().map((line) => ({ ...cellsOf(line), _source: line.source })),
      typed: lines().map((line) => ({ cells: cellsOf(line), source: line.source, ticked: line.tick.checked })),
      rest: ticked().length === lines().length && lines().length > 1,
    });
  });
  // Outlines the row that a message names, and no other.
  const mark = (message) =>
    lines().forEach((line, at) => {
      const wrong = message.match(/\b[Rr]ow (\d+)/)?.[1] === `${at + 1}`;
      line.classList.toggle("mk-wrong", wrong);
      if (wrong) line.scrollIntoView({ block: "nearest" });
    });
  if (!typed.length) rows.forEach(add);
  for (const own of typed) add(own.cells, own.source).tick.checked = own.ticked;
  recount();
  const parts = [
    div("mk-scroll mk-editor", element("table", {}, element("thead", {}, row("th", ["row", "use", ...names])), body)),
    div("mk-controls", patch, adding, all, count),
  ];
  return { parts, mark };
}
