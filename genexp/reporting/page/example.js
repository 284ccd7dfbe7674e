"use strict";

// The panel that shows one example in full, and follows it across the steps.

// With no room beside the list, the panel is a modal dialog, which keeps the keyboard's focus to itself.
const NARROW_WINDOW = matchMedia("(max-width: 960px)");

function promptParts(samples, position) {
  const [start, question] = splitPrompt(samples, position);
  return [
    el("h4", {}, "Prompt"),
    start && fold(`The ${format(start.length)} characters before this`, () => textBlock(start)),
    textBlock(question, "prompt"),
  ];
}

function historyRow(samples, position, state, step) {
  const [example, answer] = [samples.examples[position], answersAt(samples, step)[position]];
  const kind = viewOf(samples, answer);
  const brief = el("div", { className: "text" }, kind.brief(samples, example, answer));
  const isAllSaid = kind === oneAnswer && shortened(answer.text) === answer.text.trim() && !answer.reasoning && !answer.details;
  return el(
    "tr", { className: step === state.step ? "followed" : "" },
    el("td", {}, step),
    el("td", {}, brief, !isAllSaid && step !== state.step && fold("In full", () => kind.full(samples, example, answer))),
    el("td", {}, scoreMark(samples, position, step, state.since)),
  );
}

function exampleBody(samples, position, state) {
  const [example, answer] = [samples.examples[position], answersAt(samples, state.step)[position]];
  const kind = viewOf(samples, answer);
  const facts = [example.id && `id ${example.id}`, example.group, example.seen && "in the training data"].filter(Boolean);
  const showsReferences = example.references.length > 0 && !(answer.classes || sameTexts(example, answer));
  const title = kind === transcript ? "Transcript" : kind === oneAnswer || kind === multipleChoice ? "Answer" : "Answers";
  const hasHistory = samples.steps.length > 1;
  return [
    note(facts.join(" · ")),
    pictures(example, "large"),
    example.prompt && kind !== transcript && promptParts(samples, position),
    showsReferences && [el("h4", {}, example.references.length > 1 ? "References" : "Reference"), example.references.map((text) => textBlock(text))],
    el("h4", {}, hasHistory ? `${title} at step ${format(state.step)} ` : `${title} `, scoreMark(samples, position, state.step, state.since)),
    el("div", { id: "answer" }, kind.full(samples, example, answer)),
    hasHistory && [
      el("h4", {}, "At each step"),
      el("table", { id: "history" }, el("tbody", {}, samples.steps.map((step) => historyRow(samples, position, state, step)))),
    ],
  ];
}

// Whether the references are the right choices, which the list of choices marks already.
function sameTexts(example, answer) {
  return choicesOf(example, answer).some((choice) => choice.isRight && example.references.includes(choice.text));
}

// Returns {node, show}. `move` takes -1 or 1 and goes to that neighbour in the list, and `close` ends the choice.
function examplePanel({ move, close }) {
  const button = (id, text, onclick) => el("button", { id, className: "link", onclick }, text);
  const [earlier, later] = [button("earlier", "Previous", () => move(-1)), button("later", "Next", () => move(1))];
  const [title, closer] = [el("h3", { id: "example-title" }), button("close", "Close", close)];
  const body = el("div", { className: "body", tabIndex: 0 });
  const node = el("dialog", { id: "example", className: "panel" }, el("div", { className: "head" }, title, earlier, later, closer), body);
  node.setAttribute("aria-labelledby", title.id);
  node.addEventListener("cancel", (event) => {
    event.preventDefault();
    close();
  });
  // Only a click on the backdrop has the dialog itself as its target.
  node.addEventListener("click", (event) => event.target === node && close());
  let [shownExample, shownSteps] = [];

  function present(isChosen) {
    const isModal = NARROW_WINDOW.matches && isChosen;
    if (isModal !== node.matches(":modal")) {
      node.close();
      if (isModal) {
        node.showModal();
        body.focus();
      }
    }
    if (!isModal) node.open = !NARROW_WINDOW.matches;
  }

  // `position` is undefined if the list is empty.
  function show(samples, position, state, { isChosen = false, isFirst = true, isLast = true } = {}) {
    const [example, steps] = [[state.place, state.evaluator, position].join(), [state.step, state.since].join()];
    if (example !== shownExample || steps !== shownSteps) {
      const isEmpty = position === undefined;
      title.textContent = isEmpty ? "No example" : `Example ${samples.examples[position].index}`;
      body.replaceChildren(el("div", {}, !isEmpty && exampleBody(samples, position, state)));
    }
    // These stay focusable at the ends of the list, or the focus would be lost there.
    [earlier.ariaDisabled, later.ariaDisabled] = [String(isFirst), String(isLast)];
    present(isChosen);
    if (example !== shownExample) body.scrollTop = 0;
    [shownExample, shownSteps] = [example, steps];
  }

  return { node, show };
}

// A window that is made narrow must not put a dialog over whatever the reader is looking at.
NARROW_WINDOW.addEventListener("change", () => {
  if (NARROW_WINDOW.matches && currentState().example !== null) choose({ example: null }, true);
  else drawAll();
});
