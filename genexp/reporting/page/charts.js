"use strict";

const PLOT_OPTIONS = { displayModeBar: false, responsive: true };
const FONT = { family: "system-ui, sans-serif", size: 12, color: "#475569" };
// Plotly reads a little HTML in labels.
const plainLabel = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Plotly needs the element on the page, and charts below the fold can wait.
function plotWhenVisible(className, traces, layout) {
  const node = el("div", { className });
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    Plotly.newPlot(node, traces, { font: FONT, showlegend: false, ...layout }, PLOT_OPTIONS);
  }, { rootMargin: "1500px" });
  observer.observe(node);
  return node;
}

function curveTraces(run, key, colour, withBand) {
  const curve = run.curves[key];
  if (!curve?.step.length) return [];
  const traces = [];
  if (withBand && curve.low.every((value) => typeof value === "number")) {
    const edge = { x: curve.step, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    traces.push({ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${colour}22` });
  }
  const line = {
    x: curve.step,
    y: curve.value,
    name: DATA.isSweep ? plainLabel(runLabel(run)) : "",
    mode: curve.step.length > 40 ? "lines" : "lines+markers",
    line: { color: colour, width: 2 },
    marker: { size: 5 },
    hovertemplate: "step %{x}: %{y:.4~g}",
    hoverlabel: { namelength: -1 },
  };
  if (curve.step.length === 1 && typeof curve.low[0] === "number") {
    const [value, low, high] = [curve.value[0], curve.low[0], curve.high[0]];
    line.error_y = { array: [high - value], arrayminus: [value - low], symmetric: false, color: colour };
  }
  traces.push(line);
  const selected = curve.step.indexOf(run.bestStep);
  if (selected >= 0 && key !== "train/loss") {
    const marker = { size: 12, color: "#fff", line: { color: colour, width: 2.5 } };
    traces.push({ x: [run.bestStep], y: [curve.value[selected]], name: "selected", mode: "markers", marker, hoverinfo: "skip" });
  }
  return traces;
}

function curveChart(runs, key, better) {
  const traces = runs.flatMap((run, place) => curveTraces(run, key, COLOURS[place], place < 2));
  if (!traces.length) return null;
  const values = runs.flatMap((run) => run.curves[key]?.value ?? []).filter((value) => typeof value === "number");
  const spansDecades = Math.min(...values) > 0 && Math.max(...values) > 10 * Math.min(...values) && better === "lower";
  const step = DATA.isSweep ? null : runs[0].bestStep;
  const axis = { gridcolor: "#eef2f6", zeroline: false, automargin: true };
  const layout = {
    margin: { l: 40, r: 10, t: 6, b: 36 },
    xaxis: { ...axis, title: { text: "step", standoff: 4 } },
    yaxis: { ...axis, type: spansDecades ? "log" : "linear", dtick: spansDecades ? "D2" : undefined, tickformat: "~g" },
    shapes: step === null ? [] : [{ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: "#94a3b8", width: 1, dash: "dot" } }],
  };
  const caption = el("figcaption", {}, shortName(key), el("span", {}, `${better} is better`));
  return el("figure", { className: "panel" }, caption, plotWhenVisible("chart", traces, layout));
}

function confusionChart(table) {
  const names = [...new Set(table.rows.flatMap((row) => row.slice(0, 2)))].sort();
  const counts = names.map(() => names.map(() => 0));
  for (const [label, prediction, count] of table.rows) counts[names.indexOf(label)][names.indexOf(prediction)] = count;
  const labels = names.map(plainLabel);
  const trace = {
    type: "heatmap", x: labels, y: labels, z: counts, showscale: false, xgap: 1, ygap: 1,
    colorscale: [[0, "#f8fafc"], [1, COLOURS[0]]],
    texttemplate: names.length <= 15 ? "%{z}" : "",
    hovertemplate: "%{y}, predicted as %{x}: %{z}<extra></extra>",
  };
  const axis = (text) => ({ title: { text }, type: "category", automargin: true, showgrid: false });
  const layout = { margin: { t: 6, r: 10 }, xaxis: axis("prediction"), yaxis: { ...axis("label"), autorange: "reversed" } };
  return el("figure", { className: "panel" }, plotWhenVisible("chart tall", [trace], layout));
}
