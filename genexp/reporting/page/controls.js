"use strict";

// The controls above the samples. They outlive every redraw, so that the keyboard's focus stays where it is.

// Apply a control's choice. A comparison is then made to run from an earlier step to a later one.
function chooseInOrder(changes) {
  const { filter, since, step, searchedStep } = currentState();
  // The address may hold the steps the other way round. From here on it holds them as the controls show them.
  const asShown = searchedStep === step ? {} : { filter, since, step };
  const chosen = { ...asShown, page: null, ...changes };
  const params = Object.fromEntries(Object.entries({ ...addressParams(), ...chosen }).filter(([, value]) => value !== null));
  const next = currentState(params);
  const isBackwards = next.searchedStep !== next.step || next.since === next.step;
  if (COMPARISONS.has(next.filter) && isBackwards && next.steps.length > 1) {
    chosen.since = null;
    if (next.searchedStep === next.steps[0]) chosen.step = next.steps.at(-1);
  }
  choose(chosen);
}

// `optionsFor` gives [value, text] for each option. A control with nothing to choose is hidden, unless `isNeeded`.
function control(id, label, { optionsFor, valueFor, resets = {}, prefixFor = () => "", isNeeded = () => false }) {
  const select = el("select", { id, ariaLabel: label, autocomplete: "off", onchange: () => chooseInOrder({ [id]: select.value, ...resets }) });
  const prefix = el("span", { className: "note" });
  const node = el("label", {}, prefix, select);
  views.push((state) => {
    const samples = samplesOf(state);
    const options = optionsFor(state, samples);
    select.replaceChildren(...options.map(([value, text]) => el("option", { value }, text)));
    select.selectedIndex = Math.max(0, options.findIndex(([value]) => value === valueFor(state)));
    prefix.textContent = prefixFor(state, samples);
    node.hidden = options.length < 2 && !isNeeded(state, samples);
  });
  return node;
}

function stepOptions({ steps, run }, isOffered) {
  return steps.filter(isOffered).map((step) => [step, `step ${step}${step === run.bestStep ? " (selected)" : ""}`]);
}

function stepControls() {
  const isNeeded = (state, samples) => isComparing(samples, state);
  return [
    control("since", "From step", {
      optionsFor: (state, samples) => stepOptions(state, (step) => isComparing(samples, state) && (step < state.step || step === state.since)),
      valueFor: ({ since }) => since,
      prefixFor: () => "from",
      isNeeded,
    }),
    control("step", "Step", {
      optionsFor: (state, samples) => stepOptions(state, (step) => !isComparing(samples, state) || step > state.since || step === state.step),
      valueFor: ({ step }) => step,
      prefixFor: (state, samples) => (isComparing(samples, state) ? "to" : "at"),
      isNeeded,
    }),
  ];
}

function controls() {
  const search = el("input", { id: "search", type: "search", ariaLabel: "Search", autocomplete: "off", placeholder: "Search" });
  search.oninput = () => choose({ search: search.value || null, page: null }, true);
  const confused = el("button", { id: "pair" });
  confused.onclick = () => {
    choose({ label: null, predicted: null, page: null });
    search.focus();
  };
  views.push((state) => {
    if (search.value !== state.search) search.value = state.search;
    search.hidden = !samplesOf(state);
    confused.hidden = !state.confused;
    confused.textContent = state.confused ? `${state.confused.join(" taken for ")} ✕` : "";
  });
  return el(
    "div", { id: "controls", className: "controls" },
    control("job", DATA.stages ? "Stage" : "Job", {
      optionsFor: () => DATA.runs.map((run) => [run.id, `${runLabel(run)}${run.warnings.length ? " (!)" : ""}`]),
      valueFor: ({ run }) => run.id,
    }),
    control("evaluator", "Evaluator", {
      optionsFor: ({ names }) => names.map((name) => [name, name]),
      valueFor: ({ evaluator }) => evaluator,
      resets: { example: null, group: null, groupMetric: null, label: null, predicted: null },
    }),
    control("filter", "Filter", {
      optionsFor: (state, samples) => Object.entries(samples ? filtersOf(samples, state) : {}).map(([name, [text]]) => [name, text]),
      valueFor: ({ filter }) => filter,
    }),
    stepControls(),
    control("group", "Group", {
      optionsFor: (state, samples) => [["", "all groups"], ...(samples?.groups.length > 1 ? samples.groups : []).map((group) => [group, group])],
      valueFor: ({ group }) => group,
    }),
    confused, search,
  );
}
