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

const colourOf = (run) => COLOURS[DATA.runs.indexOf(run) % COLOURS.length];
const isNumber = (value) => typeof value === "number";

function curveTraces(run, key, withBand) {
  const curve = run.curves[key];
  const colour = colourOf(run);
  const traces = [];
  if (withBand && curve.low.some(isNumber)) {
    const edge = { x: curve.step, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    traces.push({ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${colour}22` });
  }
  // The value comes first and the job by its number, so that no long name pushes it out of sight.
  const told = curve.value.map((value, index) => [format(value), range(curve.low[index], curve.high[index])]);
  const line = {
    x: curve.step,
    y: curve.value.map((value) => (isNumber(value) ? value : null)),
    text: told.map(([value, interval]) => `<b>${value}</b>${interval && ` (${interval})`}${DATA.isSweep ? ` #${plainLabel(run.id)}` : ""}`),
    mode: curve.step.length > 40 ? "lines" : "lines+markers",
    line: { color: colour, width: 2 },
    marker: { size: 5 },
    hovertemplate: "%{text}<extra></extra>",
  };
  if (curve.step.length === 1 && isNumber(curve.low[0])) {
    const [value, low, high] = [curve.value[0], curve.low[0], curve.high[0]];
    line.error_y = { array: [high - value], arrayminus: [value - low], symmetric: false, color: colour };
  }
  traces.push(line);
  const selected = curve.step.indexOf(run.bestStep);
  if (selected >= 0 && key !== "train/loss") {
    const marker = { size: 12, color: "#fff", line: { color: colour, width: 2.5 } };
    traces.push({ x: [run.bestStep], y: [curve.value[selected]], mode: "markers", marker, hoverinfo: "skip" });
  }
  return traces;
}

function curveNotes(run, curve) {
  const whose = DATA.isSweep ? `#${run.id}: ` : "";
  const broken = curve.step.filter((_, index) => !isNumber(curve.value[index]));
  const more = broken.length > 1 ? ` and ${broken.length - 1} more` : "";
  return [
    broken.length > 0 && note(`${whose}not a finite number at step ${format(broken[0])}${more}, marked in red.`),
    curve.total > curve.step.length && note(`${whose}${format(curve.step.length)} of ${format(curve.total)} points: the highest and lowest of each stretch.`),
  ];
}

function curveChart(allRuns, key, better) {
  const runs = allRuns.filter((run) => run.curves[key]?.step.length);
  if (!runs.length) return null;
  const traces = runs.flatMap((run, place) => curveTraces(run, key, place < 2));
  const values = runs.flatMap((run) => run.curves[key].value).filter(isNumber).sort((a, b) => a - b);
  const spansDecades = values[0] > 0 && values.at(-1) > 10 * values[0] && better === "lower";
  const upright = (step, line) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below", line });
  const broken = runs.flatMap(({ curves }) => curves[key].step.filter((_, index) => !isNumber(curves[key].value[index])).slice(0, 50));
  const selected = DATA.isSweep || runs[0].bestStep === null ? [] : [runs[0].bestStep];
  const axis = { gridcolor: "#eef2f6", zeroline: false, automargin: true };
  const layout = {
    margin: { l: 40, r: 10, t: 6, b: 36 },
    hovermode: "x unified",
    xaxis: { ...axis, title: { text: "step", standoff: 4 } },
    yaxis: { ...axis, type: spansDecades ? "log" : "linear", dtick: spansDecades ? "D2" : undefined, tickformat: "~g" },
    shapes: [
      ...selected.map((step) => upright(step, { color: "#94a3b8", width: 1, dash: "dot" })),
      ...broken.map((step) => upright(step, { color: "#dc2626", width: 1.5 })),
    ],
  };
  const caption = el("figcaption", {}, shortName(key), el("span", {}, `${better} is better`));
  const figure = el("figure", { className: "panel" }, caption, plotWhenVisible("chart", traces, layout), runs.map((run) => curveNotes(run, run.curves[key])));
  figure.dataset.metric = key;
  return figure;
}

function confusionChart(cells, names) {
  const counts = names.map(() => names.map(() => 0));
  for (const [label, prediction, count] of cells) counts[names.indexOf(label)][names.indexOf(prediction)] = count;
  const labels = names.map(plainLabel);
  const trace = {
    type: "heatmap", x: labels, y: labels, z: counts, showscale: false, xgap: 1, ygap: 1,
    colorscale: [[0, "#f8fafc"], [1, COLOURS[0]]],
    texttemplate: "%{z}",
    hovertemplate: "%{y}, predicted as %{x}: %{z}<extra></extra>",
  };
  // A long name is shortened on the axis, or it would leave the cells no room.
  const ticks = { tickvals: labels, ticktext: names.map((name) => plainLabel(bothEnds(name, 18))) };
  const axis = (text) => ({ title: { text }, type: "category", automargin: true, showgrid: false, ...ticks });
  const layout = { margin: { t: 6, r: 10 }, xaxis: axis("prediction"), yaxis: { ...axis("label"), autorange: "reversed" } };
  return el("figure", { className: "panel" }, plotWhenVisible("chart tall", [trace], layout));
}
