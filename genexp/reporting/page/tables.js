"use strict";

// Tables that sort by any column and fit any width.

const MOST_ROWS_WITHOUT_SCROLLING = 40;
const MOST_ROWS_AT_FIRST = 500;
// By a table's id, so that its order outlives a redraw.
const sortOrders = new Map();

// A cell is a value, or {value, node} to sort by one thing and show another.
const valueOf = (cell) => (cell !== null && typeof cell === "object" ? cell.value : cell);

function tableCell(cell, label) {
  const value = valueOf(cell);
  const content = cell?.node ?? (typeof value === "string" ? breakable(value) : format(value));
  return el("td", { dataset: { label } }, content);
}

function sortedRows(rows, order) {
  if (!order) return rows;
  const isBlank = (value) => value === null || value === undefined || value === "" || value === "nan";
  return rows.toSorted((left, right) => {
    const [a, b] = [valueOf(left[order.column]), valueOf(right[order.column])];
    if (isBlank(a) || isBlank(b)) return isBlank(a) - isBlank(b);
    return order.sign * naturally(a, b);
  });
}

function sortableTable(id, columns, rows) {
  const body = el("tbody");
  const footer = el("p", { className: "note", hidden: rows.length <= MOST_ROWS_WITHOUT_SCROLLING });
  const headers = columns.map((name, column) => {
    const onclick = () => {
      const order = sortOrders.get(id);
      sortOrders.set(id, { column, sign: order?.column === column ? -order.sign : 1 });
      draw();
      fitTable(frame);
    };
    return el("th", { scope: "col" }, name && el("button", { onclick }, breakable(String(name))));
  });
  const frame = el("div", { className: "panel frame" }, el("table", { id }, el("thead", {}, el("tr", {}, headers)), body));
  if (!footer.hidden) Object.assign(frame, { className: "panel frame scroll", tabIndex: 0 });
  let shownCount = Math.min(rows.length, MOST_ROWS_AT_FIRST);

  function showAll() {
    shownCount = rows.length;
    draw();
    fitTable(frame);
    frame.focus();
  }

  function draw() {
    const order = sortOrders.get(id);
    headers.forEach((header, column) => {
      header.ariaSort = order?.column !== column ? null : order.sign > 0 ? "ascending" : "descending";
    });
    body.replaceChildren();
    for (const row of sortedRows(rows, order).slice(0, shownCount)) {
      body.append(el("tr", {}, row.map((cell, column) => tableCell(cell, columns[column]))));
    }
    if (shownCount === rows.length) footer.replaceChildren(`${format(rows.length)} rows. Scroll the table for the rest.`);
    else footer.replaceChildren(`${format(shownCount)} of ${format(rows.length)} rows. `, linkButton("Show all", showAll));
  }

  draw();
  return el("div", { className: "table" }, frame, footer);
}

// Where a table is too wide even with its names wrapped, each row becomes a block of labelled cells.
function fitTable(frame) {
  frame.classList.remove("stacked");
  frame.classList.toggle("stacked", frame.scrollWidth > frame.clientWidth);
  frame.dataset.fittedTo = frame.offsetWidth;
}

function fitTables() {
  for (const frame of document.querySelectorAll(".frame")) {
    if (frame.dataset.fittedTo !== String(frame.offsetWidth)) fitTable(frame);
  }
}

addEventListener("resize", fitTables);
