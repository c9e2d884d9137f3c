// A tap or the arrow keys read out a token's value, which a pointer gets by hovering.
const readout = Object.assign(document.createElement("div"), { className: "readout", role: "status" });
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
