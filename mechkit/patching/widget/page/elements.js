// All text enters the page as text nodes, never as markup.

const SVG = new Set(["svg", "g", "rect", "circle", "text"]);

function element(tag, attributes = {}, ...children) {
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  // JupyterLab takes keys such as m and b for itself, unless the very element in focus says no.
  node.setAttribute("data-lm-suppress-shortcuts", "true");
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child != null) node.append(child);
  return node;
}

const div = (name, ...children) => element("div", { class: name }, ...children);
const row = (tag, texts) => element("tr", {}, texts.map((text) => element(tag, {}, text)));
const button = (text, onclick, more = {}) => element("button", { onclick, ...more }, text);
