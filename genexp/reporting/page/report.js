"use strict";

const ofJob = ({ place }) => place;
const isOneEvaluation = DATA.runs.every((run) => run.status !== "failed" && !run.step);
const SAMPLE_CHOICES = ["evaluator", "step", "filter", "group", "search", "label", "page", "example"];

function config({ run }) {
  const title = DATA.isSweep ? `Config of ${runLabel(run)}` : "Config";
  return fold(title, () => el("pre", { className: "panel" }, run.config), { id: "config" });
}

// An address that somebody shared opens at its samples. After Back or a reload, the browser restores the reader's place.
function arrive() {
  drawAll();
  if (history.state?.isVisited) return;
  history.replaceState({ isVisited: true }, "");
  if (SAMPLE_CHOICES.some((name) => name in addressParams())) goToSamples();
}

document.getElementById("report").append(el(
  "div", {},
  DATA.stages ? stagesHeader() : header(),
  warnings(),
  DATA.stages ? [stagesTable(), stageScores()] : DATA.isSweep && [settings(), jobs()],
  !DATA.stages && view(ofJob, isOneEvaluation ? scores : changes),
  !isOneEvaluation && view(({ hidden }) => hidden, curves),
  DATA.runs.some((run) => Object.keys(run.evaluators).length) && sampleBrowser(),
  view(({ place, evaluator, step, since, group, groupMetric }) => [place, evaluator, step, since, group, groupMetric], groups),
  view(({ place, evaluator, step }) => [place, evaluator, step], savedTables),
  view(ofJob, config),
));
addEventListener("popstate", arrive);
addEventListener("pageshow", drawAll);
arrive();
