"use strict";

// All that the reader has chosen lives in the URL, and the page is drawn from there alone.
const views = [];

// The filters that compare two steps, each with the filter that lists the same rows when the steps are swapped.
const COMPARISONS = new Map([["fixed", "broken"], ["broken", "fixed"], ["changed", "changed"]]);

const addressParams = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function currentState(params = addressParams()) {
  const place = Math.max(0, DATA.runs.findIndex((run) => run.id === params.job));
  const run = DATA.runs[place];
  const names = Object.keys(run.evaluators).sort((a, b) => !samplesNode(place, a) - !samplesNode(place, b));
  const evaluator = names.includes(params.evaluator) ? params.evaluator : names[0];
  const steps = Object.keys(run.evaluators[evaluator] ?? {}).map(Number);
  const beyondTheColours = DATA.runs.slice(COLOURS.length).map((job) => job.id);
  return {
    place, run, names, evaluator, steps,
    ...filterAndSteps(params, steps, run.bestStep),
    group: params.group ?? "",
    groupMetric: params.groupMetric,
    search: params.search ?? "",
    confused: params.label === undefined ? null : [params.label, params.predicted],
    page: params.page === undefined ? null : Number(params.page) || 0,
    example: params.example === undefined ? null : Number(params.example),
    hidden: params.hidden === undefined ? beyondTheColours : params.hidden.split("|"),
  };
}

// A comparison runs from `since` to `step`. An address may name them the other way round, and then lists the same
// rows under the opposite filter. Its search still looks at the step that it names, which is `searchedStep`.
function filterAndSteps(params, steps, bestStep) {
  const firstEvaluated = (...wanted) => wanted.find((step) => steps.includes(step));
  const step = firstEvaluated(Number(params.step), bestStep, steps.at(-1));
  const filter = params.filter ?? "all";
  const since = COMPARISONS.has(filter) ? firstEvaluated(Number(params.since), steps[0]) : steps[0];
  if (since > step) return { filter: COMPARISONS.get(filter), since: step, step: since, searchedStep: step };
  return { filter, since, step, searchedStep: step };
}

// Save choices in the URL and redraw. A null removes a choice. With `replace`, the Back button skips this change.
function choose(changes, replace = false) {
  writeAddress(changes, replace);
  drawAll();
}

function writeAddress(changes, replace) {
  const chosen = Object.entries({ ...addressParams(), ...changes }).filter(([, value]) => value !== null);
  history[replace ? "replaceState" : "pushState"]({ isVisited: true }, "", `#${new URLSearchParams(chosen)}`);
}

// An element whose content is drawn again only when what it depends on has changed.
function view(dependsOn, draw) {
  const node = el("div");
  let drawnFor;
  views.push((state) => {
    const key = JSON.stringify(dependsOn(state));
    if (key === drawnFor) return;
    drawnFor = key;
    const focusedId = node.contains(document.activeElement) && document.activeElement.id;
    node.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    node.replaceChildren(el("div", {}, draw(state)));
    if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  });
  return node;
}

// The control in use stays where it is in the window, whatever grows or shrinks around it.
function drawAll() {
  const control = document.activeElement.matches("select, input, button") ? document.activeElement : null;
  const top = control?.getBoundingClientRect().top;
  document.body.style.minHeight = `${scrollY + innerHeight}px`;
  const state = currentState();
  for (const draw of views) draw(state);
  fitTables();
  if (control?.checkVisibility()) scrollBy(0, control.getBoundingClientRect().top - top);
}

function samplesNode(place, evaluator) {
  return document.getElementById(`samples-${place}-${evaluator}`);
}
