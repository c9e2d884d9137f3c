const NARROW = 700; // pixels, below which panels stand in one column
const MARGINS = 160; // about what axes and a colour bar take of the width
const PITCH = 13; // of upright tick labels

const figures = JSON.parse(document.getElementById("figures").textContent);
const chart = document.getElementById("chart");
let shown;

// The page's heading and caption are not part of the plot, so a download is drawn with its own.
const download = {
  name: "download",
  title: "Download as SVG",
  icon: window.Plotly?.Icons.camera,
  click() {
    const { width, height } = figures.download;
    const figure = { data: figures.wide.data, layout: figures.download };
    Plotly.downloadImage(figure, { format: "svg", filename: document.title, width, height });
  },
};
const config = {
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtons: [[download], ["zoom2d", "pan2d", "resetScale2d"]],
};

// Where tokens are too many for the window, label every few. Zooming in brings the rest back.
function thinTicks() {
  const changes = {};
  for (const [name, axis] of Object.entries(shown.layout)) {
    if (!name.startsWith("xaxis") || axis.tickangle !== -90 || !axis.tickvals) continue;
    const [first, last] = chart.layout[name].range ?? [0, axis.tickvals.at(-1)];
    const room = (chart.layout.width - MARGINS) * (axis.domain[1] - axis.domain[0]);
    const inView = axis.tickvals.filter((value) => first <= value && value <= last).length;
    const kept = (_, index) => index % Math.max(1, Math.ceil((inView * PITCH) / room)) === 0;
    if (axis.tickvals.filter(kept).length === chart.layout[name].tickvals.length) continue;
    changes[`${name}.tickvals`] = axis.tickvals.filter(kept);
    changes[`${name}.ticktext`] = axis.ticktext.filter(kept);
  }
  if (Object.keys(changes).length) Plotly.relayout(chart, changes);
}

async function fit() {
  const room = chart.parentElement.clientWidth;
  shown = (room < NARROW && figures.narrow) || figures.wide;
  const { data, layout } = structuredClone(shown);
  // Text printed in the cells cannot be thinned, so only such a map may need scrolling.
  const least = figures.textWidth && figures.textWidth + MARGINS;
  layout.width = figures.width || Math.max(Math.min(room, layout.width), least);
  layout.height = figures.height || layout.height;
  if (room < NARROW) {
    layout.legend = { orientation: "h", x: 0, y: 1, yref: "container", yanchor: "top" };
    layout.margin = { ...layout.margin, l: 50, r: 10, t: layout.margin.t + 24 };
  }
  await Plotly.react(chart, data, layout, config);
  thinTicks();
}

// A page that was copied away from the script that it shares keeps its still picture.
if (window.Plotly) {
  chart.replaceChildren();
  fit().then(() => chart.on("plotly_relayout", thinTicks));
  addEventListener("resize", fit);
}
