"use strict";

// Charts, each with its legend and with its figures as a table.
//
// A line is {label, tag, colour, curve, selectedStep, hasBand}. Its curve is {step, value, low, high, total}, and its
// tag is a short name for the hover text.

const PLOT_OPTIONS = { displayModeBar: false, responsive: true, doubleClick: "reset" };
const FONT = { family: "system-ui, sans-serif", size: 12, color: "#475569" };
// Plotly reads a little HTML in labels.
const plainLabel = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const colourOf = (run) => COLOURS[DATA.runs.indexOf(run) % COLOURS.length];
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

// Plotly needs the element on the page, and charts below the fold can wait.
function plotWhenVisible(className, traces, layout, whenDrawn = () => {}) {
  const node = el("div", { className });
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    Plotly.newPlot(node, traces, { font: FONT, showlegend: false, ...layout }, PLOT_OPTIONS).then(whenDrawn);
  }, { rootMargin: "600px" });
  observer.observe(node);
  return node;
}

const showsBand = (line) => line.hasBand && line.curve.low.some(isNumber);
const showsRing = (line) => line.curve.step.includes(line.selectedStep);

function lineTraces(line) {
  const { curve, colour, tag } = line;
  const traces = [];
  if (showsBand(line)) {
    const edge = { x: curve.step, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    traces.push({ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: `${colour}22` });
  }
  // The value comes first, so that no long name pushes it out of sight.
  const hoverText = (value, index) => {
    const interval = range(curve.low[index], curve.high[index]);
    return `<b>${formatScore(value)}</b>${interval && ` (${interval})`}${tag ? ` ${plainLabel(tag)}` : ""}`;
  };
  const trace = {
    x: curve.step,
    y: curve.value.map((value) => (isNumber(value) ? value : null)),
    text: curve.value.map(hoverText),
    mode: curve.step.length > 40 ? "lines" : "lines+markers",
    line: { color: colour, width: 2 },
    marker: { size: 5 },
    hovertemplate: "%{text}<extra></extra>",
  };
  if (curve.step.length === 1 && isNumber(curve.low[0])) {
    const [value, low, high] = [curve.value[0], curve.low[0], curve.high[0]];
    trace.error_y = { array: [high - value], arrayminus: [value - low], symmetric: false, color: colour };
  }
  traces.push(trace);
  if (showsRing(line)) {
    const marker = { size: 12, color: "#fff", line: { color: colour, width: 2.5 } };
    const value = curve.value[curve.step.indexOf(line.selectedStep)];
    traces.push({ x: [line.selectedStep], y: [value], mode: "markers", marker, hoverinfo: "skip", cliponaxis: false });
  }
  return traces;
}

// Every finite number that is drawn at the steps that `isWanted` accepts.
function drawnValues(lines, isWanted, withBands) {
  return lines.flatMap((line) => {
    const { step, value, low, high } = line.curve;
    const series = withBands && showsBand(line) ? [value, low, high] : [value];
    return series.flatMap((values) => values.filter((number, index) => isNumber(number) && isWanted(step[index])));
  });
}

// An untrained model's loss or perplexity can be so high that all later steps would lie on one flat line.
function isStepZeroOffScale(lines, better) {
  const hasLaterCurve = lines.some(({ curve }) => curve.step.filter((step) => step > 0).length > 1);
  if (better !== "lower" || !hasLaterCurve) return false;
  const start = highest(drawnValues(lines, (step) => step === 0));
  const later = drawnValues(lines, (step) => step > 0);
  const [bottom, top] = [lowest(later), highest(later)];
  return bottom > 0 && start > 1.25 * top && start - top > 3 * (top - bottom);
}

// Ticks at 1, 2 and 5 suit a logarithmic axis of a few decades. Plotly's own suit a shorter or a longer one.
const logTicks = (decades) => (decades >= 1 && decades <= 3.5 ? "D2" : null);

function verticalAxis(lines, better, leavesOutStepZero) {
  const isWanted = (step) => step > 0 || !leavesOutStepZero;
  const values = drawnValues(lines, isWanted);
  const isLog = better === "lower" && lowest(values) > 0 && highest(values) > 10 * lowest(values);
  const withBands = drawnValues(lines, isWanted, true);
  const positions = isLog ? withBands.filter((value) => value > 0).map(Math.log10) : withBands;
  const [bottom, top] = [lowest(positions), highest(positions)];
  const margin = 0.12 * (top - bottom || Math.abs(top));
  return {
    type: isLog ? "log" : "linear",
    dtick: isLog ? logTicks(top - bottom) : null,
    tickformat: ",~g",
    // Plotly puts a unit of room on each side of a flat line, which would show shares below zero.
    rangemode: bottom === top && bottom >= 0 && !isLog ? "nonnegative" : "normal",
    ...(leavesOutStepZero ? { range: [bottom - margin, top + margin] } : {}),
  };
}

function keepTicksWhenZoomed(plot) {
  plot.on("plotly_relayout", () => {
    const { type, range: [bottom, top], dtick } = plot.layout.yaxis;
    const wanted = type === "log" ? logTicks(top - bottom) : null;
    if (wanted !== (dtick ?? null)) Plotly.relayout(plot, { "yaxis.dtick": wanted });
  });
}

const notFiniteSteps = ({ curve }) => curve.step.filter((_, index) => !isNumber(curve.value[index]));

function linePlot(lines, better, leavesOutStepZero) {
  const upright = (step) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: "#dc2626", width: 1.5 } });
  const axis = { gridcolor: "#eef2f6", zeroline: false, automargin: true };
  const steps = lines.flatMap(({ curve }) => curve.step);
  const layout = {
    margin: { l: 40, r: 10, t: 6, b: 36 },
    hovermode: "x unified",
    xaxis: { ...axis, title: { text: "step", standoff: 4 }, dtick: highest(steps) - lowest(steps) <= 5 ? 1 : null },
    yaxis: { ...axis, ...verticalAxis(lines, better, leavesOutStepZero) },
    shapes: lines.flatMap((line) => notFiniteSteps(line).slice(0, 50)).map(upright),
  };
  return plotWhenVisible("chart", lines.flatMap(lineTraces), layout, keepTicksWhenZoomed);
}

function legendEntry(shape, colour, label) {
  const swatch = el("span", { className: `swatch ${shape}` });
  swatch.style.color = colour;
  return el("li", {}, swatch, breakable(label));
}

function legend(lines) {
  const neutral = lines.length > 1 ? "#64748b" : lines[0].colour;
  const banded = lines.filter(showsBand);
  const whose = banded.length < lines.length ? ` of ${banded.map((line) => line.tag).join(", ")}` : "";
  return el(
    "ul", { className: "legend" },
    lines.map((line) => legendEntry("line", line.colour, line.label)),
    banded.length > 0 && legendEntry("band", neutral, `95% interval${whose}`),
    lines.some(showsRing) && legendEntry("ring", neutral, "selected step"),
  );
}

function lineNotes(line) {
  const { curve } = line;
  const whose = line.tag ? `${line.tag}: ` : "";
  const broken = notFiniteSteps(line);
  const more = broken.length > 1 ? ` and ${broken.length - 1} more` : "";
  return [
    broken.length > 0 && note(`${whose}not a finite number at step ${format(broken[0])}${more}, marked in red.`),
    curve.total > curve.step.length && note(`${whose}${format(curve.step.length)} of ${format(curve.total)} points: the highest and lowest of each stretch.`),
  ];
}

function figuresTable(key, lines) {
  const cellsByStep = new Map();
  lines.forEach(({ curve }, column) => curve.step.forEach((step, index) => {
    if (!cellsByStep.has(step)) cellsByStep.set(step, lines.map(() => ""));
    cellsByStep.get(step)[column] = withInterval(curve.value[index], range(curve.low[index], curve.high[index]));
  }));
  const rows = [...cellsByStep].sort(([a], [b]) => a - b).map(([step, cells]) => [step, ...cells]);
  return sortableTable(`figures-${key}`, ["step", ...lines.map((line) => line.tag ?? "value")], rows);
}

// `key` tells this chart from the page's others. `better` is null for a figure with no direction.
function lineChart(key, title, lines, better) {
  const isOffScale = isStepZeroOffScale(lines, better);
  let plot = linePlot(lines, better, isOffScale);
  const includeStepZero = el("input", { type: "checkbox", autocomplete: "off" });
  includeStepZero.onchange = () => {
    const replaced = plot;
    plot = linePlot(lines, better, !includeStepZero.checked);
    Plotly.purge(replaced);
    replaced.replaceWith(plot);
  };
  const start = highest(drawnValues(lines, (step) => step === 0));
  return el(
    "figure", { className: "panel", dataset: { metric: key } },
    el("figcaption", {}, el("b", {}, breakable(title)), better && el("span", {}, `${better} is better`)),
    plot,
    legend(lines),
    isOffScale && note(el("label", {}, includeStepZero, ` Show step 0, which is far above at ${formatScore(start)}`)),
    lines.map(lineNotes),
    fold("Figures", () => figuresTable(key, lines), { id: `fold-${key}` }),
  );
}

// A curve the size of a word. All those of one table share their scale, from `bottom` to `top`.
function sparkline({ step, value }, bottom, top) {
  const [width, height, namespace] = [72, 20, "http://www.w3.org/2000/svg"];
  const x = (at) => 1 + ((width - 2) * (at - step[0])) / (step.at(-1) - step[0] || 1);
  const y = (number) => height - 1 - ((height - 2) * (number - bottom)) / (top - bottom || 1);
  const points = step.flatMap((at, index) => (isNumber(value[index]) ? [`${x(at)},${y(value[index])}`] : []));
  const [picture, line] = ["svg", "polyline"].map((tag) => document.createElementNS(namespace, tag));
  line.setAttribute("points", points.join(" "));
  const attributes = { class: "sparkline", width, height, role: "img", "aria-label": value.map(formatScore).join(", ") };
  for (const [name, setting] of Object.entries(attributes)) picture.setAttribute(name, setting);
  picture.append(line);
  return picture;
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
