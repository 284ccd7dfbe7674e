"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b"];

// Children are appended as nodes or text and never parsed, so a model's output can't become markup.
function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

function format(value) {
  if (typeof value !== "number") return value ?? "";
  if (Number.isInteger(value)) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size >= 1e5 || size < 1e-3 ? value.toExponential(2) : value.toFixed(size >= 100 ? 1 : size >= 10 ? 2 : 3);
}

function bothEnds(text, most) {
  const signs = [...text.slice(0, 2 * most + 2)];
  return signs.length <= most ? text : `${signs.slice(0, most / 2).join("")}…${[...text.slice(-most)].slice(-most / 2).join("")}`;
}

const shortName = (key) => key.replace(/^eval\//, "");
const note = (...text) => el("p", { className: "note" }, ...text);
const section = (title, ...children) => el("section", {}, el("h2", {}, title), ...children);
const statusPill = (status) => el("span", { className: `pill ${status}` }, status);
const runLabel = (run) => [`#${run.id}`, ...DATA.varying.map((key) => `${key.split(".").pop()}=${run.overrides[key] ?? "-"}`), ...(run.status === "pruned" ? ["(pruned)"] : [])].join(" ");

const range = (low, high, show = format) => (low === undefined || low === null ? "" : `${show(low)} to ${show(high)}`);
const intervalText = (metrics, key) => range(metrics[`${key}_ci_low`], metrics[`${key}_ci_high`]);
const withInterval = (value, interval) => ({ value, node: el("span", {}, format(value), " ", el("small", {}, interval)) });
const linkButton = (text, onclick) => el("button", { className: "link", onclick }, text);

// Numbers by value, also inside names, so that class 10 comes after class 2.
const naturally = (a, b) => (Number.isNaN(a - b) ? String(a).localeCompare(String(b), "en", { numeric: true }) : a - b);

// A cell is a value, or {value, node} to sort by one thing and show another.
function sortableTable(id, columns, rows) {
  const body = el("tbody");
  const valueOf = (cell) => (cell !== null && typeof cell === "object" ? cell.value : cell);
  const isBlank = (value) => value === null || value === undefined || value === "" || value === "nan";
  const draw = (ordered) =>
    body.replaceChildren(...ordered.map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell?.node ?? format(valueOf(cell)))))));
  const headers = columns.map((name, column) => {
    const header = el("th", { scope: "col" }, el("button", {}, name));
    header.onclick = () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((headerCell) => headerCell.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      draw([...rows].sort((left, right) => {
        const [a, b] = [valueOf(left[column]), valueOf(right[column])];
        if (isBlank(a) || isBlank(b)) return isBlank(a) - isBlank(b);
        return sign * naturally(a, b);
      }));
    };
    return header;
  });
  draw(rows);
  return el("div", { className: "panel scroll" }, el("table", { id }, el("thead", {}, el("tr", {}, headers)), body));
}
