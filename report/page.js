"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Cells without a number come last, whichever way the numbers go.
function compare(a, b, sign) {
  const x = Number(a.dataset.order), y = Number(b.dataset.order);
  if (isNaN(x) !== isNaN(y)) return isNaN(x) ? 1 : -1;
  return sign * (x - y || a.textContent.localeCompare(b.textContent, "en", { numeric: true }));
}

// A row moves with the nested rows below it.
function sortBy(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = header.closest("table").tBodies[0], column = header.cellIndex, families = [];
  for (const row of body.rows) {
    if (row.classList.contains("nested") && families.length) families.at(-1).push(row);
    else families.push([row]);
  }
  body.append(...families.sort(([a], [b]) => compare(a.cells[column], b.cells[column], sign)).flat());
}
for (const header of all("th")) header.addEventListener("click", () => sortBy(header));

// A table that is wider than the page says so, and keeps its first column in view.
const widths = new ResizeObserver(entries => {
  for (const { target } of entries) {
    if (target.scrollWidth > target.clientWidth + 1 && !target.classList.contains("wide")) {
      target.style.setProperty("--first", target.querySelector("th").offsetWidth + 1 + "px");
      target.classList.add("wide");
    }
    target.nextElementSibling.hidden = target.scrollWidth <= target.clientWidth + 1;
  }
});
for (const table of all(".scroll")) widths.observe(table);

// A link to a part unfolds it.
function unfold() {
  const part = document.getElementById(location.hash.slice(1));
  if (!part) return;
  part.open = true;
  part.scrollIntoView();
}
addEventListener("hashchange", unfold);
unfold();

// The mark under the pointer says what it is, or else the nearest dot within a finger's width.
function markAt(event) {
  const svg = event.target.closest("svg");
  if (!svg) return null;
  let nearest = event.target.querySelector(":scope > title") ? event.target : null, least = nearest ? 0 : 24;
  for (const dot of all("circle", svg)) {
    const box = dot.getBoundingClientRect();
    const distance = Math.hypot(box.x + box.width / 2 - event.clientX, box.y + box.height / 2 - event.clientY);
    if (distance < least) [nearest, least] = [dot, distance];
  }
  return nearest;
}

function showTip(event) {
  const tip = document.getElementById("tip"), mark = markAt(event);
  document.querySelector(".pointed")?.classList.remove("pointed");
  tip.hidden = !mark;
  if (!mark) return;
  mark.classList.add("pointed");
  tip.textContent = mark.textContent;
  tip.style.left = "0";
  tip.style.left = Math.max(0, Math.min(event.pageX + 12, document.documentElement.clientWidth - tip.offsetWidth - 4)) + "px";
  tip.style.top = event.pageY - tip.offsetHeight - 12 + "px";
}
for (const kind of ["pointermove", "pointerdown"]) addEventListener(kind, showTip);
