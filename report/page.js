"use strict";
const units = { us: 1e-6, ms: 1e-3 };

// A cell's number, or NaN if it does not begin with one.
function number(cell) {
  const match = /^([+-]?[\d,]*\.?\d+(?:e[+-]?\d+)?)(?: (us|ms)\b)?/.exec(cell.textContent);
  return match ? Number(match[1].replaceAll(",", "")) * (units[match[2]] ?? 1) : NaN;
}

// Cells without a number come last, whichever way the numbers go.
function compare(a, b, sign) {
  const x = number(a), y = number(b);
  if (isNaN(x) !== isNaN(y)) return isNaN(x) ? 1 : -1;
  return sign * (x - y || a.textContent.localeCompare(b.textContent, "en", { numeric: true }));
}

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentNode.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = header.closest("table").tBodies[0], column = header.cellIndex;
    body.append(...[...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column], sign)));
  });
}

// A link to a part unfolds it.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", () => { document.querySelector(link.hash).closest("details").open = true; });
}
