"use strict";

const PAGE_SIZE = 25;
const LONGEST_CELL = 160;
const parsedSamples = new Map();

function samplesOf({ place, evaluator }) {
  const node = samplesNode(place, evaluator);
  if (node && !parsedSamples.has(node)) parsedSamples.set(node, unpacked(JSON.parse(node.textContent)));
  return parsedSamples.get(node);
}

// Unpack the samples: a prompt is stored without the prefix that it shares with the one before it, and an answer that
// is the same as at the step before is stored as its score alone.
function unpacked(samples) {
  samples.examples.forEach((example, position) => {
    const [sharedLength, rest] = example.prompt;
    example.prompt = (position ? samples.examples[position - 1].prompt.slice(0, sharedLength) : "") + rest;
  });
  samples.answers.forEach((answers, step) => answers.forEach(([score, text, details], position) => {
    answers[position] = text === undefined ? { ...samples.answers[step - 1][position], score } : { score, text, details: details ?? {} };
  }));
  samples.isRightOrWrong = samples.score === "exact_match" || samples.answers.every((answers) => answers.every(({ score }) => [0, 1, null].includes(score)));
  samples.groups = [...new Set(samples.examples.map((example) => example.group).filter(Boolean))].sort(naturally);
  return samples;
}

const answersAt = (samples, step) => samples.answers[samples.steps.indexOf(step)] ?? [];
const isWorse = (samples, score, than) => score !== null && than !== null && (samples.higherIsBetter ? score < than : score > than);

// A graded score such as CIDEr is never plainly "wrong", so it is compared with its mean at that step.
function isWrong(samples, score, step) {
  return isWorse(samples, score, samples.isRightOrWrong ? Number(samples.higherIsBetter) : samples.means[samples.steps.indexOf(step)]);
}

function filtersOf(samples, { step }) {
  const [wrong, right, fixed, broken] = samples.isRightOrWrong
    ? ["wrong answers", "right answers", "fixed since", "broken since"]
    : ["worse than the mean", "no worse than the mean", "got better since", "got worse since"];
  const byScore = {
    wrong: [wrong, (now) => isWrong(samples, now.score, step)],
    right: [right, (now) => now.score !== null && !isWrong(samples, now.score, step)],
    fixed: [fixed, (now, then) => isWorse(samples, then.score, now.score)],
    broken: [broken, (now, then) => isWorse(samples, now.score, then.score)],
  };
  return {
    all: ["all examples", () => true],
    ...(samples.score ? byScore : {}),
    changed: ["changed since", (now, then) => now.text !== then.text || (now.details !== then.details && now.text.includes("characters left out"))],
    ...(samples.examples.some((example) => example.seen) ? { seen: ["in the training data", (now, then, example) => example.seen] } : {}),
  };
}

function matching(samples, state) {
  const [now, then] = [answersAt(samples, state.step), answersAt(samples, state.since)];
  const filters = filtersOf(samples, state);
  const [, passes] = Object.hasOwn(filters, state.filter) ? filters[state.filter] : filters.all;
  const [wanted, group] = [state.search.toLowerCase(), samples.groups.includes(state.group) && state.group];
  return [...now.keys()].filter((position) => {
    const [example, answer] = [samples.examples[position], now[position]];
    if ((group && example.group !== group) || !passes(answer, then[position] ?? answer, example)) return false;
    if (state.confused && !(example.references[0] === state.confused[0] && answer.text === state.confused[1])) return false;
    return !wanted || [example.id ?? "", example.prompt, answer.text, ...example.references, ...Object.values(answer.details)].some((text) => text.toLowerCase().includes(wanted));
  });
}

function scorePill(samples, score, step) {
  if (score === null) return null;
  const wrong = isWrong(samples, score, step);
  const text = samples.isRightOrWrong && (score === 0 || score === 1) ? (wrong ? "wrong" : "right") : format(score);
  return el("span", { className: `pill ${wrong ? "failed" : "finished"}` }, text);
}

const answerText = (text) => (text.trim() ? text.replace(/^ /, "") : el("i", { className: "note" }, "(empty)"));

function pictures(example, className) {
  return (example.pictures ?? []).map((picture) => (isNumber(picture)
    ? el("img", { className, src: DATA.pictures[picture], alt: `example ${example.index}` })
    : el("i", { className: "note lacking" }, `(picture ${className === "small" ? picture.split(":")[0] : picture})`)));
}

function listRow(samples, position, { step }, isFollowed) {
  const [example, answer] = [samples.examples[position], answersAt(samples, step)[position]];
  const short = (text) => bothEnds(text.replace(/\n+/g, " ↵ "), LONGEST_CELL);
  const cell = (...content) => el("td", { className: "text" }, ...content);
  const row = el(
    "tr", { className: isFollowed ? "followed" : "", tabIndex: 0, onclick: () => choose({ example: example.index }, true) },
    el("td", {}, example.index),
    cell(example.pictures ? pictures(example, "small") : short(example.prompt)),
    cell(answerText(short(answer.text))),
    cell(short(example.references[0] ?? "")),
    el("td", {}, scorePill(samples, answer.score, step)),
  );
  row.dataset.index = example.index;
  row.addEventListener("keydown", (event) => {
    if (event.key === "Enter") row.click();
  });
  return row;
}

function exampleDetail(samples, position, state) {
  const example = samples.examples[position];
  if (!example) return note("Pick an example to follow it across steps.");
  const text = (content) => el("div", { className: "text" }, content);
  const history = samples.steps.map((step) => {
    const answer = answersAt(samples, step)[position];
    const details = Object.entries(answer.details).map(([label, content]) => el("details", { open: step === state.step }, el("summary", {}, label), text(content)));
    return el("tr", { className: step === state.step ? "followed" : "" }, el("td", {}, step), el("td", {}, text(answerText(answer.text)), details), el("td", {}, scorePill(samples, answer.score, step)));
  });
  const facts = [example.id && `id ${example.id}`, example.group, example.seen && "in the training data"].filter(Boolean);
  return el(
    "div", {},
    el("h3", {}, `Example ${example.index}`, el("button", { id: "close", className: "link", onclick: () => choose({ example: null }, true) }, "Close")),
    note(facts.join(" · ")), pictures(example, "large"),
    example.prompt ? [el("h4", {}, "Prompt"), el("div", { className: "text prompt" }, example.prompt)] : null,
    example.references.length > 0 && [el("h4", {}, "References"), example.references.map(text)],
    el("h4", {}, "Answer at each step"), el("table", { id: "history" }, el("tbody", {}, history)),
  );
}

// The controls outlive every redraw, so that the keyboard's focus stays where it is.
function control(id, label, optionsFor, valueFor, alsoResets = {}) {
  const select = el("select", { id, ariaLabel: label, autocomplete: "off", onchange: () => choose({ [id]: select.value, page: null, ...alsoResets }) });
  views.push((state) => {
    const options = optionsFor(state, samplesOf(state));
    select.replaceChildren(...options.map(([value, text]) => el("option", { value }, text)));
    select.selectedIndex = Math.max(0, options.findIndex(([value]) => value === valueFor(state)));
    select.hidden = options.length < 2;
  });
  return select;
}

function controls() {
  const steps = ({ steps: all, run }) => all.map((step) => [step, `step ${step}${step === run.bestStep ? " (selected)" : ""}`]);
  const search = el("input", { id: "search", type: "search", ariaLabel: "Search", autocomplete: "off", placeholder: "Search prompts and answers" });
  search.oninput = () => choose({ search: search.value || null, page: null }, true);
  const confused = el("button", { id: "pair", onclick: () => choose({ label: null, predicted: null, page: null }) });
  views.push((state) => {
    if (search.value !== state.search) search.value = state.search;
    confused.hidden = !state.confused;
    confused.textContent = state.confused ? `${state.confused.join(" taken for ")} ✕` : "";
  });
  return [
    control("job", "Job", () => DATA.runs.map((run) => [run.id, runLabel(run)]), ({ run }) => run.id),
    control("evaluator", "Evaluator", ({ names }) => names.map((name) => [name, name]), ({ evaluator }) => evaluator, { example: null, group: null, label: null }),
    control("step", "Step", steps, ({ step }) => step),
    control("filter", "Filter", (state, samples) => Object.entries(samples ? filtersOf(samples, state) : {}).map(([name, [text]]) => [name, text]), ({ filter }) => filter),
    control("since", "Since step", (state) => (["fixed", "broken", "changed"].includes(state.filter) ? steps(state) : []), ({ since }) => since),
    control("group", "Group", (_, samples) => [["", "all groups"], ...(samples?.groups ?? []).map((group) => [group, group])], ({ group }) => group),
    confused, search,
  ];
}

function sampleBrowser() {
  const [count, notices] = [el("span", { id: "count", className: "note" }), el("p", { id: "subset", className: "note" })];
  const [list, detail] = [el("tbody"), el("div", { id: "example", className: "panel" })];
  const [previous, next] = [el("button", { id: "previous" }, "Previous"), el("button", { id: "next" }, "Next")];
  const head = el("thead", {}, el("tr", {}, ["#", "prompt", "answer", "reference", "score"].map((name) => el("th", {}, name))));
  const scroller = el("div", { className: "panel scroll" }, el("table", { id: "samples" }, head, list));
  const browser = el("div", { className: "browser" }, scroller, detail);
  let listed;

  views.push((state) => {
    const samples = samplesOf(state);
    const absent = state.place >= DATA.runsWithSamples ? `Only the ${DATA.runsWithSamples} best jobs' samples are here. This job's own report has its own.` : "This evaluator writes no answers.";
    notices.textContent = samples ? samples.notices.join(" ") : absent;
    for (const control of [browser, count, previous, next]) control.hidden = !samples;
    if (!samples) return;
    const matches = matching(samples, state);
    const page = Math.max(0, Math.min(state.page, Math.ceil(matches.length / PAGE_SIZE) - 1));
    const shown = matches.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    const chosen = samples.examples.findIndex((example) => example.index === state.example);
    const followed = chosen < 0 ? shown[0] : chosen;
    count.textContent = matches.length ? `${format(page * PAGE_SIZE + 1)} to ${format(page * PAGE_SIZE + shown.length)} of ${format(matches.length)}` : "No example matches";
    Object.assign(previous, { disabled: page === 0, onclick: () => choose({ page: page - 1 }) });
    Object.assign(next, { disabled: (page + 1) * PAGE_SIZE >= matches.length, onclick: () => choose({ page: page + 1 }) });

    const [focused, scrolled] = [list.contains(document.activeElement) && document.activeElement.dataset.index, scroller.scrollTop];
    list.replaceChildren(...shown.map((position) => listRow(samples, position, state, position === followed)));
    scroller.scrollTop = listed === shown.join() ? scrolled : 0;
    listed = shown.join();
    [...list.children].find((row) => row.dataset.index === focused)?.focus({ preventScroll: true });
    detail.replaceChildren(exampleDetail(samples, followed, state));
    detail.classList.toggle("chosen", chosen >= 0);
    detail.querySelector(".prompt")?.scrollTo(0, 1e9);
  });
  return section("Samples", el("div", { id: "controls", className: "controls" }, controls(), count, previous, next), notices, browser);
}
