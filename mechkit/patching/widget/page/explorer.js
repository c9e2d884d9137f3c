// Draws what Explorer sends, and sends it what the user asks for.

const PATIENCE = 3000; // milliseconds, for the kernel to say that it has begun
const PAUSE = 500; // after a change in a menu, in which another may follow
const SILENCE =
  "The kernel does not answer. If it is busy, this will follow when it is free; if it was shut down, run the cell again.";

function render({ model, el }) {
  const [bar, map, side, head, caption] = ["controls", "map", "detail", "head", "caption"].map((name) => div(`mk-${name}`));
  const [status, nearEditor] = ["mk-status", "mk-editor-status"].map((name) => element("div", { class: name, role: "status" }));
  const menus = {};
  const progress = element("progress", { "aria-label": "Making the map" });
  let drawn, waiting, fromEditor, prompts, pausing, asked;
  let wanted = {}; // what the menus were set to, and Python has not been told

  const say = (kind, text) => {
    root.dataset.status = kind;
    status.textContent = text;
    nearEditor.textContent = fromEditor ? text : "";
    prompts?.mark(fromEditor && kind === "error" ? text : "");
    if (fromEditor && text) nearEditor.scrollIntoView({ block: "nearest" });
    if (kind === "busy" || kind === "making") return;
    // Menus and outlines must never name what is not on show.
    for (const [name, menu] of Object.entries(menus)) menu.value = model.get("_view").settings[name];
    drawn.settle();
  };
  const send = (message, kind = "busy") => {
    fromEditor = "rows" in message;
    say(kind, "…");
    clearTimeout(waiting);
    waiting = setTimeout(() => ((asked = false), say("error", SILENCE)), PATIENCE);
    try {
      model.send({ ...message, version: model.get("_view").version });
    } catch {
      say("error", SILENCE);
    }
    return true;
  };
  // One map is asked for at a time, and only once the menus are left alone.
  const flush = () => {
    if (pausing || asked || !Object.keys(wanted).length) return;
    asked = send(wanted, "making");
    wanted = {};
  };
  const choose = (name) => {
    wanted[name] = menus[name].value;
    say("making", "Making the map…");
    clearTimeout(pausing);
    pausing = setTimeout(() => ((pausing = null), flush()), PAUSE);
  };
  const point = (message) => root.dataset.status !== "making" && send(message);

  for (const name of Object.keys(model.get("_view").choices)) {
    menus[name] = element("select", { name, onchange: () => choose(name) });
    bar.append(element("label", {}, name, menus[name]));
  }
  const save = () => send({ file: file.value });
  const onkeydown = (event) => event.key === "Enter" && save();
  const file = element("input", { name: "file", value: "patch_map.pdf", "aria-label": "file", onkeydown });
  bar.append(div("mk-export", file, button("Export", save)));
  // The last two classes keep Jupyter from reading text between dollar signs as mathematics.
  const root = div("mk-explorer tex2jax_ignore mathjax_ignore", bar, div("mk-working", progress, status), div("mk-columns", map, div("mk-beside", side, head)), caption);
  if (model.get("_rows").length) {
    prompts = editor(model.get("_rows"), model.get("_typed"), (message) => send(message, "making"));
    root.append(element("details", {}, element("summary", {}, "Edit the prompts"), prompts.parts, nearEditor));
  }
  root.addEventListener("keydown", (event) => event.key === "Escape" || event.stopPropagation());
  el.append(root);

  const updates = {
    _view(view) {
      const focused = map.contains(document.activeElement);
      drawn = heatmap(view, () => model.get("selection"), (cells) => point({ cells }));
      map.replaceChildren(drawn.figure);
      if (focused) map.querySelector(".mk-grid").focus();
      caption.textContent = view.caption;
      for (const [name, menu] of Object.entries(menus)) {
        menu.replaceChildren(...view.choices[name].map((text) => new Option(text)));
        menu.value = wanted[name] ?? view.settings[name];
      }
    },
    _detail(shown) {
      side.replaceChildren(...detail(shown, (pair) => model.get("_head").runs && point({ pair })));
      drawn.follow();
    },
    _head: (shown) => head.replaceChildren(...headDetail(shown)),
    _status({ kind = "ready", text = "" }) {
      clearTimeout(waiting);
      if (kind === "ready" || kind === "error") asked = false;
      if (Object.keys(wanted).length) return flush();
      say(kind, text);
      if (kind === "ready" || kind === "error") drawn.follow();
    },
  };
  for (const [name, update] of Object.entries(updates)) {
    model.on(`change:${name}`, () => update(model.get(name)));
    update(model.get(name));
  }
}

export default { render };
