"use strict";

// The top of the page for `report RUN RUN ...`: the stages in order, and what each changed. stages_report.py writes the data.

function stagesHeader() {
  const errors = DATA.runs.filter((run) => run.error).map((run) => el("pre", { className: "error" }, `${runLabel(run)}: ${run.error.split("\n")[0]}`));
  return el("header", {}, el("h1", {}, DATA.title), note(counted(DATA.runs.length, "stage")), errors);
}

function stagesTable() {
  const rows = DATA.stages.list.map((stage, place) => {
    const run = DATA.runs[place];
    const link = el("a", { href: stage.report.split("/").map(encodeURIComponent).join("/") }, breakable(stage.name));
    return [
      { value: place, node: curvesCheckbox(run) },
      { value: stage.name, node: link },
      stage.method,
      stage.startedFrom,
      stage.step,
      { value: run.status, node: statusPill(run.status) },
    ];
  });
  return sortableTable("stages", ["curves", "stage", "method", "started from", "step", "status"], rows);
}

function stageOutcomes() {
  const looks = { worse: "bad", better: "good" };
  const finding = ([verdict, where]) => (where ? [" ", pill(looks[verdict], verdict), " ", breakable(where)] : ` ${verdict}`);
  const item = (stage) => el("li", {}, el("b", {}, `${stage.name}:`), stage.findings.map(finding), stage.notes.map((text) => note(text)));
  return el("ul", { id: "stage-outcomes" }, DATA.stages.list.map(item));
}

// A stage's score with its interval, and below that its change with the verdict.
function stageCell(stage, score) {
  if (!score) return { value: null, node: el("small", {}, "not measured") };
  const lines = [withInterval(score.value, range(score.ci_low, score.ci_high)).node];
  if (score.is_of_other_rows) lines.push(el("small", {}, "on other rows"));
  if (score.change) {
    lines.push(changeCell(score.change).node, [verdictPill(score.change.verdict), " ", el("small", {}, breakable(`vs ${score.baseline}`))]);
  }
  const look = score.change?.verdict === "A is better" ? "stage-score worse" : "stage-score";
  return { value: score.change?.difference ?? null, node: el("div", { className: look }, lines.map((line) => el("div", {}, line))) };
}

function stageScores() {
  const { list, metrics, start, caveat } = DATA.stages;
  const hasStart = Object.keys(start).length > 0;
  const rows = metrics.map((name) => [
    name,
    ...(hasStart ? [withRemark(start[name])] : []),
    ...list.map((stage) => stageCell(stage, stage.scores[name])),
  ]);
  return section(
    "Change at each stage",
    stageOutcomes(),
    note(
      "A cell has the score, and its paired change from the stage before, each with its 95% interval. Red is worse beyond noise. ",
      `${caveat} A group or a subtask is listed only if it got worse.`,
    ),
    sortableTable("stage-scores", ["metric", ...(hasStart ? ["start"] : []), ...list.map((stage) => stage.name)], rows),
  );
}
