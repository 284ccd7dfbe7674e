"use strict";

// A score as a coloured mark, and the line that says what the colours mean. No mark relies on its colour alone.

const OUTCOMES = new Map([[1, ["good", "won"]], [0.5, ["plain", "tied"]], [0, ["bad", "lost"]]]);

const shareRight = (samples, score) => (samples.higherIsBetter ? score : 1 - score);

function rightOrWrongMark(samples, { score, several }) {
  const share = shareRight(samples, score);
  const look = share === 1 ? "good" : share === 0 ? "bad" : "partial";
  if (several) return pill(look, `${Math.round(share * several.length)} of ${several.length}`);
  return pill(look, share === 1 ? "right" : "wrong");
}

// A graded score's colour is its change from the step `since`.
function scoreMark(samples, position, step, since) {
  const answer = answersAt(samples, step)[position];
  if (answer.error) return pill("partial", "failed");
  if (answer.score === null) return samples.metric && pill("plain", "no score");
  if (samples.kind === "rightOrWrong") return rightOrWrongMark(samples, answer);
  if (samples.kind === "pairwise" && OUTCOMES.has(answer.score)) return pill(...OUTCOMES.get(answer.score));
  const before = step > since ? answersAt(samples, since)[position]?.score ?? null : null;
  const look = isWorse(samples, answer.score, before) ? "bad" : isWorse(samples, before, answer.score) ? "good" : "plain";
  return pill(look, look !== "plain" && (answer.score > before ? "▲ " : "▼ "), formatScore(answer.score));
}

// The mark of one among a row's several answers. Where the run didn't save its score, the row's may still tell it.
function sampleMark(samples, answer, sample) {
  if (samples.kind !== "rightOrWrong") return sample.score !== null && pill("plain", formatScore(sample.score));
  const score = sample.score ?? ([0, 1].includes(answer.score) ? answer.score : null);
  if (score === null) return el("span", { className: "tick", role: "img", ariaLabel: "not marked" }, "•");
  return tick(shareRight(samples, score) === 1);
}

function tick(isRight) {
  return el("span", { className: `tick ${isRight ? "good" : "bad"}`, role: "img", ariaLabel: isRight ? "right" : "wrong" }, isRight ? "✓" : "✗");
}

function colourKey(samples, { step, since }) {
  if (!samples.metric) return "";
  const failed = samples.hasErrors ? " A row that failed has no score." : "";
  if (samples.kind === "pairwise") return `Green: the judge preferred this run's answer. Red: the other run's. Grey: a tie.${failed}`;
  if (samples.kind === "graded") {
    const colours = step > since ? ` Green: better than at step ${format(since)}. Red: worse. Grey: the same.` : "";
    return `${samples.metric}: ${samples.higherIsBetter ? "higher" : "lower"} is better.${colours}${failed}`;
  }
  if (samples.hasSeveral) return `${samples.metric} counts a row's right samples. Green: all. Amber: some. Red: none.${failed}`;
  return `Green: right by ${samples.metric}. Red: wrong.${failed}`;
}
