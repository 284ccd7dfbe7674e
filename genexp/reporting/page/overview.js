"use strict";

// The top of the page: the run's facts and warnings, a sweep's tables, and the scores with their changes.

const MOST_CARDS = 8;
const MOST_OVERRIDES_SHOWN = 3;
const MOST_WARNINGS_SHOWN = 8;

const directions = Object.assign({}, ...DATA.runs.map((run) => run.metrics));
const mainMetricKeys = [...new Set([DATA.rankedBy, ...DATA.runs.flatMap((run) => run.headlines)])].filter((key) => key in directions);
const metricKeys = [...new Set([...mainMetricKeys, ...Object.keys(directions)])];
const titled = (title, run) => (DATA.isSweep ? `${title}: ${runLabel(run)}` : title);

function header() {
  const [run] = DATA.runs;
  const countOf = (status) => DATA.runs.filter((job) => job.status === status).length;
  const ranks = run.worldSize && `${counted(run.worldSize, "rank")}${run.sharded ? ", sharded" : ""}`;
  const facts = DATA.isSweep
    ? [
      `${countOf("finished")} of ${DATA.runs.length} jobs finished`,
      ...["pruned", "failed"].map((status) => countOf(status) > 0 && `${countOf(status)} ${status}`),
      DATA.rankedBy && `ranked by ${shortName(DATA.rankedBy)}`,
    ]
    : [run.step !== null && `step ${format(run.step)}`, run.bestStep !== null && `selected step ${format(run.bestStep)}`, ranks];
  const errors = DATA.runs.filter((job) => job.error).map((job) => (
    el("pre", { className: "error" }, DATA.isSweep ? `${runLabel(job)}: ${job.error.split("\n")[0]}` : job.error)
  ));
  return el(
    "header", {},
    el("h1", {}, DATA.title, DATA.isSweep ? null : statusPill(run.status)),
    note(facts.filter(Boolean).join(" · ")),
    overrides(run),
    !DATA.isSweep && run.pruned && note(`Pruned at step ${format(run.pruned.step)}. ${run.pruned.reason}`),
    errors,
  );
}

// One line has the first few overrides, and opens to them all. A sweep's tables have those that vary.
function overrides(run) {
  const entries = Object.entries(run.overrides).filter(([key]) => !DATA.varying.includes(key));
  if (!entries.length) return null;
  const first = entries.slice(0, MOST_OVERRIDES_SHOWN).map(([key, value]) => bothEnds(`${key}=${value}`, 40));
  const more = entries.length > first.length ? ` and ${entries.length - first.length} more` : "";
  const list = () => el("ul", { id: "overrides" }, entries.map(([key, value]) => el("li", { className: "text" }, `${key}=${value}`)));
  return fold(`Overrides: ${first.join(", ")}${more}`, list, { className: "overrides" });
}

function warnings() {
  const jobsByWarning = new Map();
  for (const run of DATA.runs) {
    for (const text of run.warnings) jobsByWarning.set(text, [...(jobsByWarning.get(text) ?? []), runTag(run)]);
  }
  const items = [...jobsByWarning].map(([text, ids]) => el("li", {}, DATA.isSweep && el("b", {}, `${ids.join(", ")}: `), text));
  const list = el("ul", { id: "warnings" }, items);
  if (items.length <= MOST_WARNINGS_SHOWN) return items.length > 0 && list;
  return [Object.assign(list, { className: "scroll", tabIndex: 0 }), note(`${items.length} warnings. Scroll the list for the rest.`)];
}

// The scores of a run that only evaluated.
function scores({ run }) {
  const keys = metricKeys.filter((key) => key in run.selected);
  const card = (key) => el(
    "div", { className: "panel card" },
    el("div", { className: "note" }, breakable(shortName(key))),
    el("strong", {}, formatScore(run.selected[key])),
    el("div", { className: "note" }, intervalText(run.selected, key) && `95% interval: ${intervalText(run.selected, key)}`),
  );
  const areMany = keys.length > MOST_CARDS;
  const cards = keys.filter((key) => !areMany || mainMetricKeys.includes(key)).map(card);
  const rows = keys.map((key) => [shortName(key), withInterval(run.selected[key], intervalText(run.selected, key)), directions[key]]);
  const table = areMany && sortableTable("scores", ["metric", "score (95% interval)", "better if"], rows);
  return keys.length > 0 && section(titled("Scores", run), el("div", { className: "cards" }, cards), table);
}

const changeCell = (change) => withInterval(change.difference, range(change.ci_low, change.ci_high, signed), signed);

function changes({ run }) {
  if (!run.changes.length) return null;
  const ordered = run.changes.toSorted((a, b) => metricKeys.indexOf(a.key) - metricKeys.indexOf(b.key));
  // The headings name the steps of the first row. A row that was scored at other steps names its own.
  const usual = ordered.find((change) => change.from !== change.to) ?? ordered[0];
  const atStep = (value, step, usualStep) => withRemark(value, step !== usualStep && `at step ${format(step)}`);
  const rows = ordered.map((change) => {
    const [name, after] = [shortName(change.key), atStep(change.b, change.to, usual.to)];
    if (change.from === change.to) return [name, "", after, "", { value: "", node: pill("plain", "scored once") }];
    const verdict = verdictPill(change.verdict);
    return [name, atStep(change.a, change.from, usual.from), after, changeCell(change), { value: verdict.textContent, node: verdict }];
  });
  const before = usual.from === usual.to ? "before" : `step ${format(usual.from)}`;
  const columns = ["metric", before, `step ${format(usual.to)}`, "change (paired 95% interval)", "verdict"];
  return section(titled("Change in the scores", run), sortableTable("changes", columns, rows));
}

function settings() {
  const keys = Object.keys(DATA.settings[0].overrides);
  const rows = DATA.settings.map(({ overrides: values, seeds, spread }, place) => {
    const [mean, deviation] = spread ?? [];
    const isOfSetting = (run) => keys.every((key) => (run.overrides[key] ?? null) === values[key]);
    const pruned = DATA.runs.filter((run) => run.status === "pruned" && isOfSetting(run)).length;
    const seedCount = pruned ? { value: seeds, node: `${seeds}, and ${pruned} pruned` } : seeds;
    return [place + 1, ...keys.map((key) => values[key]), seedCount, withRemark(mean, isNumber(deviation) && `± ${formatScore(deviation)}`)];
  });
  const columns = ["rank", ...keys, "seeds", `${shortName(DATA.rankedBy ?? "")}: mean ± standard deviation`];
  const [outcome, ...reasons] = (DATA.verdict ?? "").split(": ");
  const verdict = el("p", { id: "verdict" }, outcome && [el("b", {}, outcome), reasons.map((text) => `: ${text}`)]);
  return [outcome ? verdict : null, DATA.settings.length < DATA.runs.length && sortableTable("settings", columns, rows)];
}

function curvesCheckbox(run) {
  const box = el("input", { type: "checkbox", autocomplete: "off", ariaLabel: `Show the curves of job ${run.id}` });
  box.style.accentColor = colourOf(run);
  box.onchange = () => {
    const others = currentState().hidden.filter((id) => id && id !== run.id);
    choose({ hidden: (box.checked ? others : [...others, run.id]).join("|") });
  };
  views.push(({ hidden }) => { box.checked = !hidden.includes(run.id); });
  return box;
}

function jobs() {
  const rows = DATA.runs.map((run, place) => {
    const link = el("a", { href: `${run.id.split("/").map(encodeURIComponent).join("/")}/report.html` }, breakable(runTag(run)));
    const count = counted(run.warnings.length, "warning");
    const mark = run.warnings.length > 0 && el("span", { className: "warned", role: "img", ariaLabel: count, title: run.warnings.join("\n") }, "!");
    return [
      { value: place, node: curvesCheckbox(run) },
      { value: run.id, node: [link, mark] },
      ...DATA.varying.map((key) => run.overrides[key]),
      { value: run.status, node: Object.assign(statusPill(run.status), { title: run.pruned?.reason ?? "" }) },
      run.bestStep ?? run.step,
      ...mainMetricKeys.map((key) => withInterval(run.selected[key], intervalText(run.selected, key))),
    ];
  });
  const table = sortableTable("jobs", ["curves", "job", ...DATA.varying, "status", "step", ...mainMetricKeys.map(shortName)], rows);
  return [table, DATA.runs.some((run) => run.warnings.length) && note("A job marked ! has a warning above.")];
}
