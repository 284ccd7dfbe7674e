"use strict";

// The curves of the evaluators' metrics, and of what the trainer logs.

// The trainer's figures that say whether it is working, with their directions. All its others are folded away.
const MAIN_TRAINING_FIGURES = {
  "train/loss": "lower",
  "train/reward": "higher",
  "train/rewards/margins": "higher",
  "train/rewards/accuracies": "higher",
  "train/kl": null,
  "train/completions/mean_length": null,
};
const MOST_BANDS = 2;
const FEWEST_CHARTS_SHOWN = 3;

const hasCurve = (run, key) => run.curves[key]?.step.length > 0;

function curveChart(runs, key) {
  const isOfTraining = key.startsWith("train/");
  const lines = runs.filter((run) => hasCurve(run, key)).map((run, place) => ({
    label: DATA.isSweep ? runTag(run) : key.split("/").at(-1),
    tag: DATA.isSweep ? runTag(run) : null,
    colour: colourOf(run),
    curve: run.curves[key],
    selectedStep: isOfTraining ? null : run.bestStep,
    hasBand: place < MOST_BANDS,
  }));
  // A policy's loss under GRPO moves about zero, and a lower one is no better.
  const isPolicyLoss = key === "train/loss" && runs.some((run) => hasCurve(run, "train/reward"));
  const better = isPolicyLoss ? null : directions[key] ?? MAIN_TRAINING_FIGURES[key];
  return lineChart(key, shortName(key), lines, better);
}

function curves({ hidden }) {
  const runs = DATA.runs.filter((run) => !hidden.includes(run.id));
  const drawn = (keys) => [...new Set(keys)].filter((key) => runs.some((run) => hasCurve(run, key)));
  const metrics = drawn(metricKeys);
  const figures = drawn(runs.flatMap((run) => Object.keys(run.curves)).filter((key) => key.startsWith("train/")));
  const mainFigures = drawn(Object.keys(MAIN_TRAINING_FIGURES));
  const metricCount = Math.max(drawn(mainMetricKeys).length, FEWEST_CHARTS_SHOWN - mainFigures.length);

  const grid = (keys) => el("div", { className: "grid" }, keys.map((key) => curveChart(runs, key)));
  const folded = (id, title, keys) => keys.length > 0 && fold(`${title} (${keys.length})`, () => grid(keys), { id });
  return section(
    "Curves",
    metrics.length + figures.length === 0 && note(runs.length ? "Nothing has been logged." : "No job is ticked."),
    DATA.varying.length > 0 && el("ul", { id: "job-legend", className: "legend" }, runs.map((run) => legendEntry("line", colourOf(run), runLabel(run)))),
    grid([...metrics.slice(0, metricCount), ...mainFigures]),
    folded("more-metrics", "More metrics", metrics.slice(metricCount)),
    folded("more-training", "More training figures", figures.filter((key) => !mainFigures.includes(key))),
  );
}
