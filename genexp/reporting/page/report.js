"use strict";

const ofJob = ({ place }) => place;
const ofCurves = ({ hidden }) => hidden;
const isOneEvaluation = DATA.runs.every((run) => run.status !== "failed" && !run.step);

const config = ({ run }) => el("details", {}, el("summary", {}, DATA.isSweep ? `Config of ${runLabel(run)}` : "Config"), el("pre", { className: "panel" }, run.config));

document.getElementById("report").append(el(
  "div", {},
  header(),
  view(ofJob, warnings),
  DATA.isSweep && [settings(), jobs()],
  isOneEvaluation ? view(ofJob, cards) : [el("div", { className: "opening" }, view(ofCurves, lossCurve), view(ofJob, changes)), view(ofCurves, curves)],
  DATA.runs.some((run) => Object.keys(run.evaluators).length) && sampleBrowser(),
  view(({ place, evaluator, step }) => [place, evaluator, step], breakdowns),
  view(ofJob, config),
));
drawAll();
