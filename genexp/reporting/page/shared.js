"use strict";

// Elements, numbers and labels, as every part of the page writes them.

const DATA = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b"];
const VERDICTS = { "B is better": ["better", "good"], "A is better": ["worse", "bad"] };

// Children are appended as nodes or text and never parsed, so a model's output can't become markup.
function el(tag, { dataset, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  Object.assign(node.dataset, dataset);
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) node.append(child);
  }
  return node;
}

const isNumber = (value) => typeof value === "number";

// A score has at least three significant digits, and more where it would otherwise round to a whole number.
function formatScore(value) {
  if (!isNumber(value)) return value ?? "";
  const size = Math.abs(value);
  if (size === 0) return "0.000";
  if (size >= 1e7 || size < 1e-4) return value.toExponential(2);
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  if (size < 0.1) return value.toPrecision(3);
  let decimals = size >= 100 ? 1 : size >= 10 ? 2 : 3;
  while (size < 1 && decimals < 6 && Number(size.toFixed(decimals)) === 1) decimals += 1;
  return value.toFixed(decimals);
}

// A whole number is taken for a count or a step.
const format = (value) => (Number.isInteger(value) ? value.toLocaleString("en") : formatScore(value));
const signed = (value) => `${value > 0 ? "+" : ""}${formatScore(value)}`;
const counted = (count, noun) => `${format(count)} ${noun}${count === 1 ? "" : "s"}`;
const range = (low, high, show = formatScore) => (low === undefined || low === null ? "" : `${show(low)} to ${show(high)}`);
const intervalText = (metrics, key) => range(metrics[`${key}_ci_low`], metrics[`${key}_ci_high`]);

// A table's cell that sorts by the value, and has a remark in small print.
function withRemark(value, remark, show = formatScore) {
  return { value, node: el("span", { className: "figure" }, el("span", {}, show(value)), remark ? [" ", el("small", {}, remark)] : null) };
}

const withInterval = (value, interval, show) => withRemark(value, interval && `(${interval})`, show);

function bothEnds(text, most) {
  const start = [...text.slice(0, 2 * most + 2)];
  if (start.length <= most) return text;
  return `${start.slice(0, most / 2).join("")}…${[...text.slice(-most)].slice(-most / 2).join("")}`;
}

// Lets a long name such as wrong_exchange_rate_for_cash_withdrawal wrap after its separators.
function breakable(text) {
  return text.split(/(\S{13,})/u).map((part, position) => {
    if (position % 2 === 0) return part;
    return part.match(/[^_/.,=:]{1,20}[_/.,=:]{0,3}|[_/.,=:]{1,20}/gu).map((piece) => [piece, el("wbr")]);
  });
}

const shortName = (key) => key.replace(/^eval\//, "");
const note = (...text) => el("p", { className: "note" }, ...text);
const section = (title, ...children) => el("section", {}, el("h2", {}, title), ...children);
const pill = (look, ...text) => el("span", { className: `pill ${look}` }, ...text);
const statusPill = (status) => pill(status, status);
const linkButton = (text, onclick) => el("button", { className: "link", onclick }, breakable(text));

function verdictPill(verdict) {
  const [text, look] = VERDICTS[verdict] ?? [verdict, "plain"];
  return pill(look, text);
}

// A sweep's jobs have numbers, and stages have names.
const runTag = (run) => (DATA.stages ? run.id : `#${run.id}`);

function runLabel(run) {
  const settings = DATA.varying.map((key) => `${key.split(".").pop()}=${bothEnds(run.overrides[key] ?? "-", 40)}`);
  const ending = ["pruned", "failed"].includes(run.status) ? [`(${run.status})`] : [];
  return [runTag(run), ...settings, ...ending].join(" ");
}

// Numbers by value, also inside names, so that class 10 comes after class 2.
const naturally = (a, b) => (Number.isNaN(a - b) ? String(a).localeCompare(String(b), "en", { numeric: true }) : a - b);

// Content that is folded away, and drawn when it is first opened. A fold with an `id` stays open through a redraw.
const openFolds = new Set();

function fold(summary, drawContent, { id, className = "" } = {}) {
  const node = el("details", { className, open: openFolds.has(id) }, el("summary", id ? { id } : {}, summary));
  const fill = () => {
    if (node.open && node.children.length === 1) node.append(el("div", {}, drawContent()));
  };
  node.addEventListener("toggle", () => {
    if (id) openFolds[node.open ? "add" : "delete"](id);
    fill();
    fitTables();
  });
  fill();
  return node;
}
