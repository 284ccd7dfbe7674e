"use strict";

// The kinds of row. Each has a `brief` form for the list and a `full` one for the example's panel.
// Both take (samples, example, answer), where the answer's parts are those of reporting/answers.py.

const LONGEST_CELL = 160;
const MOST_SAMPLES_LISTED = 4;

const shortened = (text, most = LONGEST_CELL) => bothEnds(text.trim().replace(/\n+/g, " ↵ "), most);
const answerText = (text) => (text.trim() ? text.replace(/^ /, "") : el("i", { className: "note" }, "(empty)"));
const textBlock = (content, className = "") => el("div", { className: `text ${className}` }, content);
const labelled = (label, content) => el("div", { className: "labelled" }, el("span", { className: "note" }, `${label}: `), el("span", { className: "text" }, content));
const aside = (text) => el("small", { className: "aside" }, text);

function percent(probability) {
  if (probability === null || probability === undefined) return "";
  if (probability < 0.001) return "<0.1%";
  return probability > 0.999 ? ">99.9%" : `${(100 * probability).toFixed(1)}%`;
}

const foldedReasoning = ({ reasoning }) => reasoning && fold(`Reasoning, ${counted(reasoning.length, "character")}`, () => textBlock(reasoning, "reasoning"));

function remarks({ details = {}, malformed, truncated, error }) {
  return [
    Object.entries(details).map(([label, content]) => labelled(label, content)),
    malformed && note("It began a tool call that can't be read."),
    truncated && note("Cut off at max_new_tokens."),
    error && textBlock(error, "error"),
  ];
}

const oneAnswer = {
  brief: (samples, example, answer) => (answer.error && !answer.text ? aside(shortened(answer.error)) : answerText(shortened(answer.text))),
  full: (samples, example, answer) => [foldedReasoning(answer), !(answer.error && !answer.text) && textBlock(answerText(answer.text)), remarks(answer)],
};

const severalAnswers = {
  brief(samples, example, answer) {
    const listed = answer.several.slice(0, MOST_SAMPLES_LISTED);
    const rest = answer.several.length - listed.length;
    const line = (sample) => el("li", {}, sampleMark(samples, answer, sample), el("div", {}, answerText(shortened(sample.text, 60))));
    return [el("ol", { className: "several" }, listed.map(line)), rest > 0 && aside(`and ${rest} more`)];
  },
  full(samples, example, answer) {
    const item = (sample) => el("li", {}, sampleMark(samples, answer, sample), el("div", {}, oneAnswer.full(samples, example, sample)));
    return [
      el("ol", { className: "several full" }, answer.several.map(item)),
      remarks({ ...answer, truncated: false }),
      answer.truncated && note("At least one was cut off at max_new_tokens."),
    ];
  },
};

// Returns a question's choices, or a classifier's likeliest classes, as {text, probability, isChosen, isRight}.
function choicesOf(example, answer) {
  return (answer.choices ?? answer.classes ?? []).map(([probability, isChosen, isRight, name], position) => (
    { text: name ?? example.choices?.[position] ?? "", probability, isChosen: Boolean(isChosen), isRight: Boolean(isRight) }
  ));
}

function briefChoices(choices) {
  return choices.map(({ text, probability }) => el("div", {}, breakable(shortened(text)), probability !== null && [" ", el("small", {}, percent(probability))]));
}

const multipleChoice = {
  brief(samples, example, answer) {
    const chosen = choicesOf(example, answer).filter((choice) => choice.isChosen);
    return chosen.length ? briefChoices(chosen) : oneAnswer.brief(samples, example, answer);
  },
  full(samples, example, answer) {
    const choices = choicesOf(example, answer);
    const knowsRight = choices.some((choice) => choice.isRight) || answer.classes;
    const item = ({ text, probability, isChosen, isRight }) => {
      const bar = el("span", { className: "bar" });
      bar.style.width = `${100 * (probability ?? 0)}%`;
      const look = isRight ? "good" : knowsRight ? "bad" : "plain";
      const tags = el("span", {}, isChosen && pill(look, "chosen"), " ", isRight && pill("good", "right"));
      return el("li", {}, textBlock(breakable(text.trim())), tags, el("span", { className: "probability" }, percent(probability)), bar);
    };
    const hasProbabilities = answer.choices && choices[0].probability !== null;
    return [
      el("ol", { className: "choices" }, choices.map(item)),
      hasProbabilities && note("Probabilities are among these choices, and add up to 100%."),
      remarks(answer),
    ];
  },
};

function transcriptMessage(message) {
  const { role, name, text, calls = [], error } = message;
  return el(
    "li", { dataset: { role } },
    el("div", { className: "role" }, name ? `${role}: ${name}` : role),
    foldedReasoning(message),
    (text.trim() || !(calls.length || error)) && textBlock(answerText(text)),
    calls.map((call) => textBlock(call, "call")),
    error && textBlock(error, "error"),
  );
}

const transcript = {
  brief(samples, example, answer) {
    const turns = answer.transcript.filter((message) => message.role === "assistant");
    const callCount = turns.flatMap((turn) => turn.calls ?? []).length;
    return [oneAnswer.brief(samples, example, answer), aside(`${counted(turns.length, "turn")}, ${counted(callCount, "call")}`)];
  },
  full: (samples, example, answer) => [el("ol", { className: "transcript" }, answer.transcript.map(transcriptMessage)), remarks(answer)],
};

const SIDES = { this: "this run", against: "the other run" };

const otherAnswer = (text) => (text === undefined ? aside("not in this run's samples") : answerText(text));

function verdictItem({ first, winner, reason }) {
  const outcome = { this: pill("good", "this run won"), against: pill("bad", "the other run won"), tie: pill("plain", "a tie") }[winner];
  return el("li", {}, el("span", { className: "note" }, `With ${SIDES[first]} first, as A: `), outcome ?? pill("partial", "no verdict"), reason && textBlock(reason));
}

const pairwise = {
  brief: oneAnswer.brief,
  full(samples, example, answer) {
    const side = (name, content) => el("div", {}, el("div", { className: "role" }, SIDES[name]), content);
    const verdicts = answer.verdicts ?? [];
    const winners = new Set(verdicts.map((verdict) => verdict.winner));
    return [
      el("div", { className: "sides" }, side("this", oneAnswer.full(samples, example, answer)), side("against", textBlock(otherAnswer(example.against)))),
      el("ol", { className: "verdicts" }, verdicts.map(verdictItem)),
      winners.size > 1 && !winners.has(null) && note("The verdict changed with the order of the answers."),
    ];
  },
};

// A row that lacks what its evaluator's view needs, as lm-eval's generating tasks lack choices, is a plain answer.
function viewOf(samples, answer) {
  if (samples.view === "pairwise") return pairwise;
  if (answer.transcript) return transcript;
  if (answer.choices || answer.classes) return multipleChoice;
  return answer.several ? severalAnswers : oneAnswer;
}

// What the list shows beside the answer: the other run's, the right choice with its probability, or the reference.
function briefReference(samples, example, answer) {
  if (samples.view === "pairwise") return otherAnswer(example.against && shortened(example.against));
  const right = choicesOf(example, answer).filter((choice) => choice.isRight);
  return right.length ? briefChoices(right) : breakable(shortened(example.references[0] ?? ""));
}

function pictures(example, className) {
  return (example.pictures ?? []).map((picture) => (isNumber(picture)
    ? el("img", { className, src: DATA.pictures[picture], alt: `example ${example.index}` })
    : el("i", { className: "note lacking" }, `(picture ${className === "small" ? picture.split(":")[0] : picture})`)));
}
