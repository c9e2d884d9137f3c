// The prompt, coloured by what each span does to the chosen tokens of the reply.
const LISTED = 8;
const chosen = { anchor: data.about[0], end: data.about[1] - 1 };
const pieces = data.spans.map(() => []);

const reply = element(
  "div",
  { className: "reply", tabIndex: 0, role: "group", ariaLabel: "The reply. Arrow keys choose a token, and with Shift more." },
  data.reply.map((token, at) => element("span", { onclick: (event) => move(at, event) }, token || "\u200a")),
);
const extend = element("input", { type: "checkbox" });
const said = element("p", { className: "status", role: "status" });
const ranking = element("div");

function piece([text, span]) {
  if (span === null) return text;
  pieces[span].push(element("span", { onclick: (event) => pointAt(event.target) }, text));
  return pieces[span].at(-1);
}

function move(at, event) {
  if (at in data.reply) choose(event.shiftKey || extend.checked ? chosen.anchor : at, at);
  reply.children[chosen.end].scrollIntoView({ block: "nearest" });
}

function choose(anchor, end) {
  Object.assign(chosen, { anchor, end });
  const [first, stop] = [Math.min(anchor, end), Math.max(anchor, end) + 1];
  const sum = (tokens) => tokens.slice(first, stop).reduce((a, b) => a + b);
  const noise = data.inserted.reduce((total, tokens) => total + Math.abs(sum(tokens)), 0) / data.inserted.length;
  const threshold = Math.max(data.smallest, data.clearance * noise);
  const asked = first === data.about[0] && stop === data.about[1];
  const rows = data.spans.map((span, at) => {
    const [removed, replaced, redundant] = [sum(data.removed[at]), sum(data.filled[at]), asked && span.redundant];
    const strength = redundant ? span.strength : Math.min(removed, replaced);
    // A span has a colour only as far as its two effects agree.
    const shade = strength > 0 ? strength : Math.min(0, Math.max(removed, replaced));
    const mark = redundant ? "redundant" : strength > threshold ? "source" : "";
    return { at, removed, replaced, strength, shade, mark };
  });
  const strongest = Math.max(threshold, ...rows.map((row) => Math.abs(row.shade)));
  for (const row of rows) {
    for (const node of pieces[row.at]) {
      node.style.backgroundColor = tint(row.shade / strongest);
      node.className = row.mark && `source ${row.mark}`;
      node.title = `${row.removed.toFixed(2)} nats when removed, ${row.replaced.toFixed(2)} when replaced`;
    }
  }
  [...reply.children].forEach((token, at) => (token.className = first <= at && at < stop ? "chosen" : ""));
  const sources = rows.filter((row) => row.mark).length;
  said.textContent =
    `${sources} ${sources === 1 ? "source" : "sources"}, underlined, at a threshold of ${threshold.toFixed(2)} nats.` +
    (asked ? "" : " Redundant sources were sought only for the part that was asked about.");
  const listed = rows.sort((a, b) => b.strength - a.strength).slice(0, Math.max(LISTED, sources));
  const cells = (row) => [
    pieces[row.at].map((node) => node.textContent).join(" ").replace(/^(.{120}).+/su, "$1…"),
    row.removed.toFixed(2),
    row.replaced.toFixed(2),
    row.mark === "redundant" ? `redundant: ${row.strength.toFixed(2)} once its copies are gone` : row.mark,
  ];
  ranking.replaceChildren(table(["Span", "Removed", "Replaced", "Mark"], listed.map(cells)));
}

onArrows(reply, { ArrowLeft: -1, ArrowRight: 1 }, (step, event) => move(chosen.end + step, event));
document.querySelector("main").append(
  element("h2", {}, "The reply: choose a part"),
  reply,
  element(
    "div",
    { className: "controls" },
    element("label", {}, extend, "Extend the choice (or hold Shift)"),
    element("button", { onclick: () => choose(0, data.reply.length - 1) }, "All of it"),
    element("button", { onclick: () => choose(data.about[0], data.about[1] - 1) }, "As asked"),
  ),
  said,
  element(
    "div",
    { className: "columns" },
    element(
      "div",
      { className: "context" },
      element("h2", {}, "The prompt: blue makes it likelier, orange less likely"),
      data.parts.map((part) => element("div", { className: "part" }, element("b", {}, part.label), element("div", { dir: "auto" }, part.pieces.map(piece)))),
    ),
    element("div", { className: "ranking" }, element("h2", {}, "Nats lost"), ranking),
  ),
);
choose(chosen.anchor, chosen.end);
