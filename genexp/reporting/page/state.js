"use strict";

// All that the reader has chosen lives in the URL, and the page is drawn from there alone.
const views = [];

function currentState() {
  const params = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const place = Math.max(0, DATA.runs.findIndex((run) => run.id === params.job));
  const run = DATA.runs[place];
  const names = Object.keys(run.evaluators).sort((a, b) => !samplesNode(place, a) - !samplesNode(place, b));
  const evaluator = names.includes(params.evaluator) ? params.evaluator : names[0];
  const steps = Object.keys(run.evaluators[evaluator] ?? {}).map(Number);
  const firstEvaluated = (...wanted) => wanted.find((step) => steps.includes(step));
  const step = firstEvaluated(Number(params.step), run.bestStep, steps.at(-1));
  const beyondTheColours = DATA.runs.slice(COLOURS.length).map((job) => job.id);
  return {
    place, run, names, evaluator, steps, step,
    since: firstEvaluated(Number(params.since), steps[0]),
    filter: params.filter ?? "all",
    group: params.group ?? "",
    search: params.search ?? "",
    confused: params.label === undefined ? null : [params.label, params.predicted],
    page: Number(params.page) || 0,
    example: params.example === undefined ? null : Number(params.example),
    hidden: params.hidden === undefined ? beyondTheColours : params.hidden.split("|"),
  };
}

// Save choices in the URL and redraw. A null removes a choice. With `replace`, the Back button skips this change.
function choose(changes, replace = false) {
  const chosen = new URLSearchParams(location.hash.slice(1));
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) chosen.delete(key);
    else chosen.set(key, value);
  }
  history[replace ? "replaceState" : "pushState"](null, "", `#${chosen}`);
  drawAll();
}

// An element whose content is drawn again only when what it depends on has changed.
function view(dependsOn, draw) {
  const node = el("div");
  let drawnFor;
  views.push((state) => {
    const key = JSON.stringify(dependsOn(state));
    if (key === drawnFor) return;
    drawnFor = key;
    node.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    node.replaceChildren(el("div", {}, draw(state)));
  });
  return node;
}

function drawAll() {
  const state = currentState();
  for (const draw of views) draw(state);
}

function samplesNode(place, evaluator) {
  return document.getElementById(`samples-${place}-${evaluator}`);
}

addEventListener("popstate", drawAll);
addEventListener("pageshow", drawAll);
