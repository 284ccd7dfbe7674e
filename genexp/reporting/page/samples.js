"use strict";

const PAGE_SIZE = 25;

function sampleBrowser(sources) {
  const option = (value, text) => el("option", { value }, text);
  const source = el("select", { id: "source" }, sources.map((each, position) => option(position, each.label)));
  const step = el("select", { id: "step" });
  const filter = el("select", { id: "filter" });
  const search = el("input", { id: "search", type: "search", placeholder: "Search prompts and answers" });
  const [count, subset] = [el("span", { id: "count", className: "note" }), el("p", { id: "subset", className: "note" })];
  const [list, detail] = [el("tbody"), el("div", { id: "example", className: "panel" })];
  const [previous, next] = [el("button", { id: "previous" }, "Previous"), el("button", { id: "next" }, "Next")];
  let samples, isWrong, rightOrWrong, page, followed;

  function chooseSource() {
    const { run, data } = sources[source.value];
    samples = data;
    step.replaceChildren(...samples.steps.map((each, position) => option(position, `step ${each}${each === run.bestStep ? " (selected)" : ""}`)));
    step.value = samples.steps.includes(run.bestStep) ? samples.steps.indexOf(run.bestStep) : samples.steps.length - 1;
    // A graded score, such as CIDEr, has no "wrong", so the filter uses its mean.
    const scores = samples.answers.flat().map(([, score]) => score);
    rightOrWrong = samples.score === "exact_match" || scores.every((score) => score === 0 || score === 1);
    const bar = rightOrWrong ? Number(samples.higherIsBetter) : scores.reduce((sum, score) => sum + score, 0) / scores.length;
    isWrong = (score) => (samples.higherIsBetter ? score < bar : score > bar);
    const byScore = [option("wrong", rightOrWrong ? "wrong answers" : "worse than the mean"), option("right", rightOrWrong ? "right answers" : "better than the mean")];
    filter.replaceChildren(option("all", "all examples"), ...(samples.score ? byScore : []), option("changed", "changed since the step before"));
    subset.textContent = samples.examples.length < samples.total
      ? `Showing a subset: ${format(samples.examples.length)} of ${format(samples.total)} examples, evenly spaced. The samples folder has them all.`
      : "";
    refilter();
  }

  function refilter() {
    page = 0;
    followed = null;
    draw();
  }

  function scorePill(score) {
    if (score === null) return null;
    const text = rightOrWrong && (score === 0 || score === 1) ? (isWrong(score) ? "wrong" : "right") : format(score);
    return el("span", { className: `pill ${isWrong(score) ? "failed" : "finished"}` }, text);
  }

  const answerText = (text) => (text.trim() ? text.replace(/^ /, "") : el("i", { className: "note" }, "(empty)"));
  const picture = (example, className) => example.image && el("img", { className, src: DATA.images[example.image], alt: `example ${example.index}` });

  function matches(position) {
    const [text, score] = samples.answers[step.value][position];
    const example = samples.examples[position];
    const before = samples.answers[step.value - 1]?.[position][0] ?? text;
    const kept = { all: true, wrong: isWrong(score), right: !isWrong(score), changed: before !== text }[filter.value];
    return kept && [example.prompt, text, ...example.references].some((each) => each.toLowerCase().includes(search.value.toLowerCase()));
  }

  function draw() {
    const found = [...samples.examples.keys()].filter(matches);
    const shown = found.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    followed ??= shown[0];
    count.textContent = found.length ? `${format(page * PAGE_SIZE + 1)} to ${format(page * PAGE_SIZE + shown.length)} of ${format(found.length)}` : "No example matches";
    previous.disabled = page === 0;
    next.disabled = (page + 1) * PAGE_SIZE >= found.length;
    list.replaceChildren(...shown.map(listRow));
    drawDetail();
  }

  function listRow(position) {
    const example = samples.examples[position];
    const [text, score] = samples.answers[step.value][position];
    const prompt = example.prompt.length > 100 ? `…${example.prompt.slice(-100)}` : example.prompt;
    const follow = () => { followed = position; draw(); };
    const cell = (...content) => el("td", {}, el("div", { className: "text clamp" }, ...content));
    return el(
      "tr",
      { className: position === followed ? "followed" : "", tabIndex: 0, onclick: follow, onkeydown: (event) => event.key === "Enter" && follow() },
      el("td", {}, example.index), cell(picture(example, "small") || prompt), cell(answerText(text)), cell(example.references[0] ?? ""), el("td", {}, scorePill(score)),
    );
  }

  function drawDetail() {
    const example = samples.examples[followed];
    if (!example) return detail.replaceChildren(note("Pick an example to follow it across steps."));
    const history = samples.steps.map((each, position) => {
      const [text, score] = samples.answers[position][followed];
      return el("tr", { className: position === Number(step.value) ? "followed" : "" }, el("td", {}, each), el("td", { className: "text" }, answerText(text)), el("td", {}, scorePill(score)));
    });
    const block = (title, ...content) => [el("h4", {}, title), ...content];
    detail.replaceChildren(el(
      "div", {},
      el("h3", {}, `Example ${example.index}`), picture(example, "large"),
      example.prompt ? block("Prompt", el("div", { className: "text" }, example.prompt)) : null,
      block("References", ...example.references.map((each) => el("div", { className: "text" }, each))),
      block("Answer at each step", el("table", { id: "history" }, el("tbody", {}, history))),
    ));
  }

  source.onchange = chooseSource;
  step.onchange = () => { page = 0; draw(); };
  filter.onchange = search.oninput = refilter;
  previous.onclick = () => { page -= 1; draw(); };
  next.onclick = () => { page += 1; draw(); };
  for (const [control, label] of [[source, "Evaluator"], [step, "Step"], [filter, "Filter"], [search, "Search"]]) control.ariaLabel = label;
  chooseSource();
  const header = el("thead", {}, el("tr", {}, ["#", "prompt", "answer", "reference", "score"].map((name) => el("th", {}, name))));
  return [
    el("div", { className: "controls" }, source, step, filter, search, count, previous, next),
    subset,
    el("div", { className: "browser" }, el("div", { className: "panel scroll" }, el("table", { id: "samples" }, header, list)), detail),
  ];
}
