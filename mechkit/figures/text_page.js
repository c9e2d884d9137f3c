// What every page's own script may use. Users' text enters a page only as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat());
  return node;
}

function menu(name, options, change) {
  const select = element("select", { name, onchange: () => change(select) }, options.map((text) => new Option(text)));
  return element("label", {}, name, select);
}

function onArrows(node, steps, move) {
  node.onkeydown = (event) => {
    if (!(event.key in steps)) return;
    event.preventDefault();
    move(steps[event.key], event);
  };
}

// As `tint` in text_page.py: `share` runs from -1 to 1.
const tint = (share) => `rgba(${share > 0 ? "40,140,230" : "235,110,20"},${0.65 * Math.min(Math.abs(share), 1)})`;

// A table whose cells are text or elements. It scrolls sideways where it must.
function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
  return element("div", { className: "scrolls" }, element("table", {}, element("thead", {}, row("th", headings)), body));
}

// A tap or the arrow keys read out a token's value, which a pointer gets by hovering.
const readout = element("div", { className: "readout", role: "status" });
document.body.append(readout);

function pointAt(token) {
  if (!token) return;
  document.querySelector(".cursor")?.classList.remove("cursor");
  token.classList.add("cursor");
  token.scrollIntoView({ block: "nearest" });
  readout.textContent = `"${token.textContent}": ${token.title}`;
}

for (const passage of document.querySelectorAll(".passage")) {
  passage.tabIndex = 0;
  passage.onclick = (event) => pointAt(event.target.closest("span"));
  passage.onkeydown = (event) => {
    const way = { ArrowLeft: "previousElementSibling", ArrowRight: "nextElementSibling" }[event.key];
    const now = passage.querySelector(".cursor");
    if (way) pointAt(now ? now[way] : passage.firstElementChild);
  };
}

// In a notebook, take its theme, and as much height as the page needs.
if (frameElement) {
  const follow = () => {
    const ink = parent.getComputedStyle(frameElement).color.match(/[\d.]+/g);
    if (ink) document.documentElement.style.colorScheme = ink[1] > 128 ? "dark" : "light";
    frameElement.style.height = `${document.body.offsetHeight + 4}px`;
  };
  new ResizeObserver(follow).observe(document.body);
  new MutationObserver(follow).observe(parent.document.body, { attributes: true });
}
