"use strict";

// The list of samples, a page at a time, beside the panel of the one that is followed.

const PAGE_SIZE = 25;

function focusRow(row) {
  row?.focus({ preventScroll: true });
  // Only the list scrolls, so that the controls stay in sight.
  const scroller = row?.closest(".scroll");
  if (!scroller) return;
  const [top, headHeight] = [row.offsetTop, scroller.querySelector("thead").offsetHeight];
  const isInSight = top - headHeight >= scroller.scrollTop && top + row.offsetHeight <= scroller.scrollTop + scroller.clientHeight;
  if (!isInSight) scroller.scrollTop = top - headHeight;
}

const followedRow = () => document.querySelector("#samples tr.followed");

function goToSamples() {
  const heading = document.getElementById("samples-title");
  heading?.scrollIntoView();
  if (!document.querySelector("#example:modal")) focusRow(followedRow() ?? heading);
}

function listRow(samples, position, state, isFollowed) {
  const example = samples.examples[position];
  const brief = (answer) => viewOf(samples, answer).brief(samples, example, answer);
  const [answer, before] = [state.step, state.since].map((step) => answersAt(samples, step)[position]);
  const atStep = (step, content) => el("div", { className: "at-step" }, aside(`step ${format(step)}`), content);
  const cell = (content) => el("td", { className: "text" }, content);
  const row = el(
    "tr", { className: isFollowed ? "followed" : "", tabIndex: 0, dataset: { index: example.index } },
    el("td", {}, example.index),
    cell(example.pictures ? pictures(example, "small") : shortened(splitPrompt(samples, position)[1])),
    cell(before && isComparing(samples, state) ? [atStep(state.since, brief(before)), atStep(state.step, brief(answer))] : brief(answer)),
    cell(briefReference(samples, example, answer)),
    el("td", {}, scoreMark(samples, position, state.step, state.since)),
  );
  row.onclick = () => choose({ example: example.index }, true);
  row.onkeydown = (event) => {
    const neighbour = { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling }[event.key];
    if (!neighbour && event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    if (neighbour) neighbour.focus();
    else row.click();
  };
  return row;
}

function listHeadings(samples) {
  const names = ["#", "prompt", ...(samples.view === "pairwise" ? ["this run", "the other run"] : ["answer", "reference"]), samples.metric ?? ""];
  return names.map((name) => el("th", { scope: "col" }, breakable(name)));
}

// A column with little or nothing in it leaves its room to the others.
function columnClasses({ view: kind, examples, answers }) {
  const longest = kind === "pairwise" ? Infinity : highest(examples.map((example) => example.references[0]?.length ?? 0));
  const classes = [
    examples.every((example) => !example.prompt && !example.pictures) && "no-prompts",
    longest === 0 && "no-references",
    longest <= 12 && "short-references",
    answers.every((atStep) => atStep.every(({ text, error }) => text.length <= 12 && !error)) && "short-answers",
  ];
  return classes.filter(Boolean).join(" ");
}

function whyNoSamples({ place }) {
  if (place < DATA.runsWithSamples) return "This evaluator writes no answers.";
  if (DATA.stages) return `Only the first ${DATA.runsWithSamples} stages' samples are here. This stage's own report has its own.`;
  return `Only the ${DATA.runsWithSamples} best jobs' samples are here. This job's own report has its own.`;
}

// Returns what is listed: the positions that match, the page of them, and the followed one's place among them.
function listing(samples, state) {
  const matches = matching(samples, state);
  const chosen = matches.findIndex((position) => samples.examples[position].index === state.example);
  const lastPage = Math.max(0, Math.ceil(matches.length / PAGE_SIZE) - 1);
  const page = Math.max(0, Math.min(state.page ?? Math.floor(chosen / PAGE_SIZE), lastPage));
  const shown = matches.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  return { matches, page, lastPage, shown, isChosen: chosen >= 0, followed: chosen >= 0 ? chosen : page * PAGE_SIZE };
}

function countText({ matches, page, shown }) {
  if (!matches.length) return "No example matches";
  return `${format(page * PAGE_SIZE + 1)} to ${format(page * PAGE_SIZE + shown.length)} of ${format(matches.length)}`;
}

function sampleBrowser() {
  let [samples, listed, listedRows] = [];
  const turnPage = (by) => () => {
    const page = listed.page + by;
    if (page >= 0 && page <= listed.lastPage) choose({ page });
  };
  const move = (by) => {
    const place = listed.followed + by;
    const example = samples.examples[listed.matches[place]];
    if (example) choose({ example: example.index, page: Math.floor(place / PAGE_SIZE) }, true);
  };
  const close = () => {
    const index = followedRow()?.dataset.index;
    choose({ example: null, page: listed.page }, true);
    const row = rowOf(index) ?? followedRow();
    focusRow(row);
    row?.scrollIntoView({ block: "nearest" });
  };

  const [count, key, notices] = ["count", "key", "subset"].map((id) => el("p", { id, className: "note" }));
  const [previous, next] = [el("button", { id: "previous", onclick: turnPage(-1) }, "Previous"), el("button", { id: "next", onclick: turnPage(1) }, "Next")];
  const pager = el("div", { className: "controls pager" }, key, count, previous, next);
  const [head, list, panel] = [el("tr"), el("tbody"), examplePanel({ move, close })];
  const table = el("table", { id: "samples" }, el("thead", {}, head), list);
  const scroller = el("div", { className: "panel scroll" }, table);
  const browser = el("div", { className: "browser" }, scroller, panel.node);
  const rowOf = (index) => [...list.children].find((row) => row.dataset.index === index);
  count.role = "status";
  // A modal panel gets Escape from the browser. Beside the list, it takes the focus back to the example's row.
  panel.node.addEventListener("keydown", (event) => event.key === "Escape" && !NARROW_WINDOW.matches && focusRow(followedRow()));

  function drawList(state) {
    const [focused, scrolled] = [list.contains(document.activeElement) && document.activeElement.dataset.index, scroller.scrollTop];
    const followed = listed.matches[listed.followed];
    head.replaceChildren(...listHeadings(samples));
    table.className = columnClasses(samples);
    list.replaceChildren(...listed.shown.map((position) => listRow(samples, position, state, position === followed)));
    const rows = [state.evaluator, listed.shown].join();
    scroller.scrollTop = rows === listedRows ? scrolled : 0;
    listedRows = rows;
    rowOf(focused)?.focus({ preventScroll: true });
  }

  views.push((state) => {
    samples = samplesOf(state);
    notices.textContent = samples ? samples.notices.join(" ") : whyNoSamples(state);
    browser.hidden = pager.hidden = !samples;
    if (!samples) return panel.show(samples, undefined, state);
    listed = listing(samples, state);
    if (state.example !== null && !listed.isChosen) writeAddress({ example: null }, true);
    key.textContent = colourKey(samples, state);
    count.textContent = countText(listed);
    [previous.ariaDisabled, next.ariaDisabled] = [String(listed.page === 0), String(listed.page === listed.lastPage)];
    drawList(state);
    const { matches, followed, isChosen } = listed;
    return panel.show(samples, matches[followed], state, { isChosen, isFirst: followed === 0, isLast: followed >= matches.length - 1 });
  });
  return el("section", {}, el("h2", { id: "samples-title", tabIndex: -1 }, "Samples"), controls(), notices, pager, browser);
}
