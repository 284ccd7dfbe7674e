"use strict";

const leader = DATA.runs[0];
const directions = Object.assign({}, ...DATA.runs.map((run) => run.metrics));
const metricKeys = [...new Set([DATA.rankedBy, ...Object.keys(directions)])].filter(Boolean);
const firstOfEach = metricKeys.filter((key, position) => metricKeys.findIndex((each) => each.split("/")[1] === key.split("/")[1]) === position);
const isOneEvaluation = !DATA.isSweep && leader.status === "finished" && leader.step === 0;

function header() {
  const finished = DATA.runs.filter((run) => run.status === "finished").length;
  const ranks = leader.worldSize && `${leader.worldSize} rank${leader.worldSize > 1 ? "s" : ""}${leader.sharded ? ", sharded" : ""}`;
  const facts = DATA.isSweep
    ? [`${finished} of ${DATA.runs.length} jobs finished`, DATA.rankedBy && `ranked by ${shortName(DATA.rankedBy)}`, finished && `best: ${runLabel(leader)}`]
    : [leader.step !== null && `step ${format(leader.step)}`, leader.bestStep !== null && `selected step ${format(leader.bestStep)}`, ranks, leader.name];
  const errors = DATA.runs.filter((run) => run.error).map((run) => el("pre", { className: "error" }, DATA.isSweep ? `${runLabel(run)}: ${run.error.split("\n")[0]}` : run.error));
  return el("header", {}, el("h1", {}, DATA.title, DATA.isSweep ? null : statusPill(leader.status)), note(facts.filter(Boolean).join(" · ")), errors);
}

function cards() {
  const metrics = selectedMetrics(leader);
  const keys = [...new Set([...firstOfEach, ...metricKeys])].filter((key) => key in metrics).slice(0, isOneEvaluation ? Infinity : Math.max(4, firstOfEach.length));
  const card = (key) => el("div", { className: "panel card" }, el("div", { className: "note" }, shortName(key)), el("strong", {}, format(metrics[key])), el("div", { className: "note" }, intervalText(metrics, key)));
  return el("div", { className: "cards" }, keys.map(card));
}

function jobs() {
  const rows = DATA.runs.map((run, place) => {
    const metrics = selectedMetrics(run);
    const swatch = el("span", { className: "swatch" });
    swatch.style.background = COLOURS[place] ?? "transparent";
    const link = el("a", { href: `${run.id.split("/").map(encodeURIComponent).join("/")}/report.html` }, `#${run.id}`);
    const metric = (key) => ({ value: metrics[key], node: el("span", {}, format(metrics[key]), " ", el("small", {}, intervalText(metrics, key))) });
    return [place + 1, { value: run.id, node: el("span", {}, swatch, link) }, ...DATA.varying.map((key) => run.overrides[key]), { value: run.status, node: statusPill(run.status) }, run.bestStep ?? run.step, ...firstOfEach.map(metric)];
  });
  return section("Jobs", sortableTable("jobs", ["rank", "job", ...DATA.varying, "status", "step", ...firstOfEach.map(shortName)], rows));
}

function curves() {
  const runs = DATA.runs.slice(0, COLOURS.length);
  const order = [...new Set([...firstOfEach, "train/loss", ...metricKeys])];
  const charts = order.map((key) => curveChart(runs, key, directions[key] ?? "lower")).filter(Boolean);
  if (!charts.length) return section("Curves", note("Nothing has been logged yet."));
  const which = DATA.runs.length > runs.length ? ` The best ${runs.length} of ${DATA.runs.length} jobs are drawn.` : "";
  const more = charts.length > 3 && el("details", {}, el("summary", {}, `${charts.length - 3} more metrics`), el("div", { className: "grid" }, charts.slice(3)));
  return section("Curves", note(`Bands are 95% bootstrap intervals${DATA.isSweep ? " of the two best jobs" : ""}, and a ring marks the selected step.${which}`), el("div", { className: "grid" }, charts.slice(0, 3)), more);
}

function samples() {
  const sources = DATA.runs.flatMap((run) => Object.entries(run.samples).map(([name, data]) => ({ run, data, label: DATA.isSweep ? `${name}, ${runLabel(run)}` : name })));
  const partial = DATA.runs.length > new Set(sources.map((each) => each.run)).size && note("Samples of the best jobs. Each job's own report has its own.");
  return sources.length ? section("Samples", partial, ...sampleBrowser(sources)) : null;
}

function tables() {
  return Object.entries(leader.tables).map(([instance, { step, tables }]) => {
    const drawn = Object.entries(tables).map(([name, table]) => (name === "confusion_matrix" ? confusionChart(table) : sortableTable(`${instance}-${name}`, table.columns, table.rows)));
    return section(`${instance} at step ${step}${DATA.isSweep ? `, ${runLabel(leader)}` : ""}`, el("div", { className: "grid wide" }, drawn));
  });
}

const config = el("details", {}, el("summary", {}, DATA.isSweep ? `Config of ${runLabel(leader)}` : "Config"), el("pre", { className: "panel" }, leader.config));
document.getElementById("report").append(el("div", {}, header(), DATA.isSweep ? jobs() : cards(), isOneEvaluation ? null : curves(), samples(), tables(), config));
