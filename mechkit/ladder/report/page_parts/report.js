// The page reads without this script. It adds sorting and searching, and unfolds the tests for print.

function sortable(table) {
  const headers = [...table.tHead.rows[0].cells];
  for (const header of headers) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    button.addEventListener("click", () => {
      const way = header.ariaSort === "ascending" ? -1 : 1;
      const text = (row) => row.cells[header.cellIndex].textContent;
      const number = (row) => parseFloat(text(row).replaceAll(",", "")) || 0;
      const order = header.classList.contains("number")
        ? (a, b) => number(a) - number(b)
        : (a, b) => text(a).localeCompare(text(b));
      table.tBodies[0].append(...[...table.tBodies[0].rows].sort((a, b) => way * order(a, b)));
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = way > 0 ? "ascending" : "descending";
    });
  }
}

function searchable(table) {
  const box = Object.assign(document.createElement("input"), { type: "search" });
  box.placeholder = box.ariaLabel = "Search these items";
  const count = Object.assign(document.createElement("output"), { className: "aside" });
  table.parentElement.before(box, count);
  box.addEventListener("input", () => {
    const rows = [...table.tBodies[0].rows];
    const wanted = box.value.toLowerCase();
    for (const row of rows) {
      row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
    }
    count.value = wanted && `${rows.filter((row) => !row.hidden).length} of ${rows.length}, those that hold "${box.value}"`;
  });
}

for (const table of document.querySelectorAll(".items table")) {
  sortable(table);
  searchable(table);
}

// A table that is wider than the window says so.
const widths = new ResizeObserver((changes) => {
  for (const { target } of changes) target.previousElementSibling.hidden = target.scrollWidth <= target.clientWidth + 1;
});
for (const wide of document.querySelectorAll(".scroll")) {
  wide.before(Object.assign(document.createElement("p"), { className: "aside cue", textContent: "Scroll sideways for more →", hidden: true }));
  widths.observe(wide);
}

let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll(".tests:not([open])")];
  for (const details of unfolded) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of unfolded) details.open = false;
});
