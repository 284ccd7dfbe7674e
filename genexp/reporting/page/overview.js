"use strict";

const directions = Object.assign({}, ...DATA.runs.map((run) => run.metrics));
const metricKeys = [...new Set([DATA.rankedBy, ...Object.keys(directions)])].filter((key) => key in directions);
// The first metric of every evaluator.
const mainMetricKeys = metricKeys.filter((key, position) => metricKeys.findIndex((candidate) => candidate.split("/")[1] === key.split("/")[1]) === position);
const VERDICTS = { "B is better": ["better", "finished"], "A is better": ["worse", "failed"] };

function header() {
  const [run] = DATA.runs;
  const finished = DATA.runs.filter((job) => job.status === "finished").length;
  const pruned = DATA.runs.filter((job) => job.status === "pruned").length;
  const ranks = run.worldSize && `${run.worldSize} rank${run.worldSize > 1 ? "s" : ""}${run.sharded ? ", sharded" : ""}`;
  const facts = DATA.isSweep
    ? [`${finished} of ${DATA.runs.length} jobs finished`, pruned > 0 && `${pruned} pruned`, DATA.rankedBy && `ranked by ${shortName(DATA.rankedBy)}`]
    : [run.step !== null && `step ${format(run.step)}`, run.bestStep !== null && `selected step ${format(run.bestStep)}`, ranks, run.name];
  const errors = DATA.runs.filter((job) => job.error).map((job) => el("pre", { className: "error" }, DATA.isSweep ? `${runLabel(job)}: ${job.error.split("\n")[0]}` : job.error));
  return el("header", {}, el("h1", {}, DATA.title, DATA.isSweep ? null : statusPill(run.status)), note(facts.filter(Boolean).join(" · ")), errors);
}

function warnings({ run }) {
  return run.warnings.length > 0 && el("ul", { id: "warnings" }, run.warnings.map((text) => el("li", {}, DATA.isSweep ? `#${run.id}: ${text}` : text)));
}

function cards({ run }) {
  const card = (key) => el("div", { className: "panel card" }, el("div", { className: "note" }, shortName(key)), el("strong", {}, format(run.selected[key])), el("div", { className: "note" }, intervalText(run.selected, key)));
  return el("div", { className: "cards" }, metricKeys.filter((key) => key in run.selected).map(card));
}

function changes({ run }) {
  const signed = (value) => (value > 0 ? `+${format(value)}` : format(value));
  const atStep = (value, step) => withInterval(value, `at ${format(step)}`);
  const order = [...new Set([...mainMetricKeys, ...metricKeys])];
  const rows = run.changes.toSorted((a, b) => order.indexOf(a.key) - order.indexOf(b.key)).map((change) => {
    if (change.from === change.to) return [shortName(change.key), "", atStep(change.b, change.to), "", ""];
    const [verdict, look] = VERDICTS[change.verdict] ?? [change.verdict, "plain"];
    const changeNode = el("span", {}, signed(change.difference), " ", el("small", {}, range(change.ci_low, change.ci_high, signed)));
    return [shortName(change.key), atStep(change.a, change.from), atStep(change.b, change.to), { value: change.difference, node: changeNode }, { value: verdict, node: el("span", { className: `pill ${look}` }, verdict) }];
  });
  const title = `${DATA.isSweep ? `${runLabel(run)}: change` : "Change"}, with its paired 95% interval`;
  return rows.length > 0 && el("div", {}, el("h3", {}, title), sortableTable("changes", ["metric", "before", "after", "change", ""], rows));
}

function settings() {
  const keys = Object.keys(DATA.settings[0].overrides);
  const rows = DATA.settings.map(({ overrides, seeds, spread }, place) => {
    const [mean, deviation] = spread ?? [];
    const isOfSetting = (run) => keys.every((key) => (run.overrides[key] ?? null) === overrides[key]);
    const pruned = DATA.runs.filter((run) => run.status === "pruned" && isOfSetting(run)).length;
    const seedCount = pruned ? { value: seeds, node: `${seeds}, and ${pruned} pruned` } : seeds;
    return [place + 1, ...keys.map((key) => overrides[key]), seedCount, withInterval(mean, isNumber(deviation) ? `± ${format(deviation)}` : "")];
  });
  const table = DATA.settings.length < DATA.runs.length && sortableTable("settings", ["rank", ...keys, "seeds", `${shortName(DATA.rankedBy ?? "")}: mean ± standard deviation`], rows);
  return [el("p", { id: "verdict" }, DATA.verdict), table];
}

function jobs() {
  const rows = DATA.runs.map((run) => {
    const shown = el("input", { type: "checkbox", autocomplete: "off", ariaLabel: `Show the curves of job ${run.id}` });
    shown.style.accentColor = colourOf(run);
    shown.onchange = () => choose({ hidden: [...currentState().hidden.filter((id) => id && id !== run.id), ...(shown.checked ? [] : [run.id])].join("|") });
    views.push(({ hidden }) => { shown.checked = !hidden.includes(run.id); });
    const link = el("a", { href: `${run.id.split("/").map(encodeURIComponent).join("/")}/report.html` }, `#${run.id}`);
    const metrics = mainMetricKeys.map((key) => withInterval(run.selected[key], intervalText(run.selected, key)));
    return [{ value: DATA.runs.indexOf(run), node: shown }, { value: run.id, node: link }, ...DATA.varying.map((key) => run.overrides[key]), { value: run.status, node: statusPill(run.status) }, run.bestStep ?? run.step, ...metrics];
  });
  return sortableTable("jobs", ["curves", "job", ...DATA.varying, "status", "step", ...mainMetricKeys.map(shortName)], rows);
}

const shownRuns = (hidden) => DATA.runs.filter((run) => !hidden.includes(run.id));

function lossCurve({ hidden }) {
  return [el("h3", {}, "Training"), curveChart(shownRuns(hidden), "train/loss", "lower") ?? note("No loss has been logged, or every job is hidden.")];
}

function curves({ hidden }) {
  const charts = [...new Set([...mainMetricKeys, ...metricKeys])].map((key) => curveChart(shownRuns(hidden), key, directions[key])).filter(Boolean);
  if (!charts.length) return null;
  const first = Math.max(3, mainMetricKeys.length);
  const more = charts.length > first && el("details", {}, el("summary", {}, `More metrics (${charts.length - first})`), el("div", { className: "grid" }, charts.slice(first)));
  const which = DATA.isSweep ? ` of the first two of the ${shownRuns(hidden).length} jobs that are ticked` : "";
  return section("Curves", note(`Bands are 95% bootstrap intervals${which}, and a ring marks the selected step.`), el("div", { className: "grid" }, charts.slice(0, first)), more);
}
