"use strict";

// An evaluator's samples, as reporting/samples.py packed them: unpacking, judging and filtering.

const parsedSamples = new Map();

function samplesOf({ place, evaluator }) {
  const node = samplesNode(place, evaluator);
  if (node && !parsedSamples.has(node)) parsedSamples.set(node, unpacked(JSON.parse(node.textContent)));
  return parsedSamples.get(node);
}

// A prompt is stored without the prefix that it shares with the one before it. An answer that is the same as at the
// step before is stored as its score alone.
function unpacked(samples) {
  samples.examples.forEach((example, position) => {
    const [sharedLength, rest] = example.prompt;
    example.sharedLength = sharedLength;
    example.prompt = (position ? samples.examples[position - 1].prompt.slice(0, sharedLength) : "") + rest;
  });
  samples.answers.forEach((answers, step) => answers.forEach(([score, version, parts], position) => {
    answers[position] = parts ? Object.assign(parts, { score, version }) : { ...samples.answers[step - 1][position], score };
  }));
  samples.kind = kindOfScore(samples);
  samples.groups = [...new Set(samples.examples.map((example) => example.group).filter(Boolean))].sort(naturally);
  samples.hasErrors = samples.answers.some((answers) => answers.some((answer) => answer.error));
  samples.hasSeveral = samples.answers.some((answers) => answers.some((answer) => answer.several));
  return samples;
}

// Returns "rightOrWrong", "pairwise" or "graded".
function kindOfScore(samples) {
  if (samples.view === "pairwise") return "pairwise";
  if (samples.graded) return "graded";
  const answers = samples.answers.flat();
  const isBinary = ({ score }) => score === null || score === 0 || score === 1;
  const isShareOfRight = ({ score, several }) => {
    const count = score * several.length;
    return several.every(isBinary) && score >= 0 && score <= 1 && Math.abs(count - Math.round(count)) < 1e-6;
  };
  // On a scale from 1 to 5, nothing but ones is the worst of all results.
  if (samples.hasOwnScale && !answers.some(({ score }) => score === 0)) return "graded";
  return answers.every((answer) => (answer.several ? isShareOfRight(answer) : isBinary(answer))) ? "rightOrWrong" : "graded";
}

const answersAt = (samples, step) => samples.answers[samples.steps.indexOf(step)] ?? [];
const isWorse = (samples, score, than) => score !== null && than !== null && (samples.higherIsBetter ? score < than : score > than);

function filterNames({ kind, hasSeveral }) {
  const improved = { fixed: "got better", broken: "got worse" };
  if (kind === "pairwise") return { wrong: "lost", right: "won", ...improved };
  if (kind === "graded") return { wrong: "worse than the mean", right: "no worse than the mean", ...improved };
  if (hasSeveral) return { wrong: "some samples wrong", right: "all samples right", fixed: "more samples right", broken: "fewer samples right" };
  return { wrong: "wrong answers", right: "right answers", fixed: "fixed", broken: "broken" };
}

// Returns the filters that suit these samples, each as [its name, (answer, earlier answer, example) => passes].
function filtersOf(samples, { step }) {
  const names = filterNames(samples);
  // A graded score such as CIDEr is never plainly wrong, so it is compared with its mean at that step.
  const bar = { rightOrWrong: Number(samples.higherIsBetter), pairwise: 0.5, graded: samples.means[samples.steps.indexOf(step)] }[samples.kind];
  const isTie = (now) => samples.kind === "pairwise" && now.score === bar;
  const filters = { all: ["all examples", () => true] };
  if (samples.metric) {
    filters.wrong = [names.wrong, (now) => isWorse(samples, now.score, bar)];
    filters.right = [names.right, (now) => now.score !== null && !isWorse(samples, now.score, bar) && !isTie(now)];
  }
  if (samples.kind === "pairwise") filters.tied = ["tied", isTie];
  if (samples.metric && samples.steps.length > 1) {
    filters.fixed = [names.fixed, (now, then) => isWorse(samples, then.score, now.score)];
    filters.broken = [names.broken, (now, then) => isWorse(samples, now.score, then.score)];
  }
  if (samples.steps.length > 1) {
    // A graded score moves with any change of the weights. A right or wrong one moves only if the answer has.
    const scoreTells = samples.kind === "rightOrWrong";
    filters.changed = ["changed", (now, then) => now.version !== then.version || (scoreTells && now.score !== then.score)];
  }
  if (samples.hasErrors) filters.failed = ["failed", (now) => Boolean(now.error)];
  if (samples.examples.some((example) => example.seen)) filters.seen = ["in the training data", (now, then, example) => example.seen];
  return filters;
}

const activeFilter = (samples, state) => (samples && Object.hasOwn(filtersOf(samples, state), state.filter) ? state.filter : "all");
const isComparing = (samples, state) => COMPARISONS.has(activeFilter(samples, state));

// A classifier's classes are left out, since nearly every row has them all.
function searchedTexts(example, answer) {
  const ofAnswer = ({ text, reasoning, details = {}, error, calls = [] }) => [text, reasoning, error, ...Object.values(details), ...calls];
  return [
    example.id, example.prompt, example.against, ...example.references, ...(example.choices ?? []),
    ...[answer, ...(answer.several ?? []), ...(answer.transcript ?? [])].flatMap(ofAnswer),
    ...(answer.verdicts ?? []).map((verdict) => verdict.reason),
  ];
}

// Returns the positions of the examples that pass all the reader's filters.
function matching(samples, state) {
  const [now, then, searched] = [state.step, state.since, state.searchedStep].map((step) => answersAt(samples, step));
  const [, passes] = filtersOf(samples, state)[activeFilter(samples, state)];
  const [wanted, group] = [state.search.toLowerCase(), samples.groups.includes(state.group) && state.group];
  return [...now.keys()].filter((position) => {
    const example = samples.examples[position];
    if ((group && example.group !== group) || !passes(now[position], then[position] ?? now[position], example)) return false;
    const answer = searched[position] ?? now[position];
    if (state.confused && !(example.references[0] === state.confused[0] && answer.text === state.confused[1])) return false;
    return !wanted || searchedTexts(example, answer).some((text) => text?.toLowerCase().includes(wanted));
  });
}

const SHORTEST_FOLDED_START = 300;
const LONGEST_UNFOLDED_PROMPT = 1500;

// Returns [start, question]. The start holds instructions and few-shot examples, and is empty for a short prompt.
function splitPrompt(samples, position) {
  const { prompt, questionLength, sharedLength } = samples.examples[position];
  const paragraphBefore = (index) => Math.max(0, prompt.lastIndexOf("\n\n", Math.min(index, prompt.trimEnd().length - 1) - 2));
  // What this prompt has in common with both its neighbours is not its question.
  const shared = [position > 0 && sharedLength, samples.examples[position + 1]?.sharedLength].filter(isNumber);
  const sharedEnd = shared.length && lowest(shared) < prompt.length ? paragraphBefore(lowest(shared)) : 0;
  let end = questionLength ? prompt.length - questionLength : sharedEnd;
  if (!questionLength && prompt.length - end > LONGEST_UNFOLDED_PROMPT) end = Math.max(end, paragraphBefore(prompt.length - LONGEST_UNFOLDED_PROMPT / 2));
  if (end < SHORTEST_FOLDED_START) return ["", prompt];
  return [prompt.slice(0, end), prompt.slice(end).replace(/^\n+/, "")];
}
