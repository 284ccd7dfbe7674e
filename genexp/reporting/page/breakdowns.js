"use strict";

// One evaluation in detail: its groups, and the tables that its evaluator saved.

const MOST_CLASSES_DRAWN = 15;

function showSamples(choices) {
  const { step } = currentState();
  choose({ filter: null, since: null, step, group: null, label: null, predicted: null, search: null, page: null, example: null, ...choices });
  goToSamples();
}

// Returns each group's curve of one metric, by the group's name.
function groupCurves(savedByStep, metric) {
  const curvesByGroup = new Map();
  for (const [step, saved] of Object.entries(savedByStep)) {
    const column = saved.groupMetrics.indexOf(metric);
    for (const [name, , metrics] of saved.groups) {
      if (!curvesByGroup.has(name)) curvesByGroup.set(name, { step: [], value: [], low: [], high: [] });
      const [value, low, high] = metrics[column] ?? [];
      if (value === null || value === undefined) continue;
      const point = { step: Number(step), value, low, high };
      for (const [part, values] of Object.entries(curvesByGroup.get(name))) values.push(point[part]);
    }
  }
  return curvesByGroup;
}

function changeIn(curve, from, to) {
  const [before, after] = [from, to].map((step) => curve.value[curve.step.indexOf(step)]);
  return isNumber(before) && isNumber(after) ? after - before : null;
}

// With more groups than colours, the chart has the chosen one, and those that rose or fell the most.
function groupChart({ run, evaluator, steps, group }, metric, curvesByGroup) {
  const change = (name) => changeIn(curvesByGroup.get(name), steps[0], steps.at(-1)) ?? 0;
  const all = [...curvesByGroup.keys()].sort(naturally);
  const byChange = all.toSorted((a, b) => change(a) - change(b));
  const extremes = byChange.flatMap((name, place) => [name, byChange.at(-1 - place)]);
  const wanted = [...new Set([group, ...extremes])].filter((name) => curvesByGroup.has(name)).slice(0, COLOURS.length);
  const lines = all.filter((name) => wanted.includes(name)).map((name, place) => ({
    label: name, tag: bothEnds(name, 24), colour: COLOURS[place], curve: curvesByGroup.get(name), hasBand: name === group,
  }));
  const which = lines.length < all.length ? `: ${lines.length} of ${all.length}, which rose or fell the most` : "";
  return lineChart("groups", `${metric} by group${which}`, lines, directions[`eval/${evaluator}/macro/${metric}`]);
}

// Returns the columns that follow a group's scores, and a function that gives a group's cells.
function trendColumns({ run, evaluator, since, step }, metric, curvesByGroup) {
  const values = [...curvesByGroup.values()].flatMap((curve) => curve.value).filter(isNumber);
  const [bottom, top] = [lowest(values), highest(values)];
  const changeOf = (name) => {
    const paired = run.groupChanges[`eval/${evaluator}/by/${name}/${metric}`];
    if (paired?.from !== since || paired?.to !== step) return withRemark(changeIn(curvesByGroup.get(name), since, step), null, signed);
    return { value: paired.difference, node: [changeCell(paired).node, " ", verdictPill(paired.verdict)] };
  };
  const cellsOf = (name) => {
    const curve = curvesByGroup.get(name);
    return [changeOf(name), { value: changeIn(curve, curve.step[0], curve.step.at(-1)), node: sparkline(curve, bottom, top) }];
  };
  return [[`change in ${metric} from step ${format(since)}`, "all steps"], cellsOf];
}

const breakdownTitle = (what, { run, evaluator, step }) => titled(`${evaluator} at step ${format(step)}, ${what}`, run);

function groups(state) {
  const savedByStep = state.run.evaluators[state.evaluator];
  const saved = savedByStep?.[state.step];
  if (!saved?.groups.length) return null;
  const metric = saved.groupMetrics.includes(state.groupMetric) ? state.groupMetric : saved.groupMetrics[0];
  const hasCurves = state.steps.length > 1 && metric !== undefined;
  const curvesByGroup = groupCurves(savedByStep, metric);
  const [moreColumns, moreCells] = hasCurves ? trendColumns(state, metric, curvesByGroup) : [[], () => []];
  const rows = saved.groups.toSorted(([a], [b]) => naturally(a, b)).map(([name, count, metrics]) => [
    { value: name, node: samplesNode(state.place, state.evaluator) ? linkButton(name, () => showSamples({ group: name })) : breakable(name) },
    count,
    ...metrics.map(([value, low, high]) => withInterval(value, range(low, high))),
    ...moreCells(name),
  ]);
  const options = saved.groupMetrics.map((name) => el("option", { value: name, selected: name === metric }, name));
  const select = el("select", { id: "group-metric", onchange: () => choose({ groupMetric: select.value }) }, options);
  return section(
    breakdownTitle("by group", state),
    hasCurves && options.length > 1 && el("div", { className: "controls" }, el("label", {}, "Curves and change of ", select)),
    hasCurves && groupChart(state, metric, curvesByGroup),
    sortableTable("groups", ["group", "n", ...saved.groupMetrics, ...moreColumns], rows),
  );
}

function confusions(cells) {
  const names = [...new Set(cells.flatMap((cell) => cell.slice(0, 2)))].sort(naturally);
  const wrong = cells.filter(([label, predicted]) => label !== predicted).sort((a, b) => b[2] - a[2]);
  const rows = wrong.map(([label, predicted, count]) => (
    [label, predicted, { value: count, node: linkButton(counted(count, "sample"), () => showSamples({ label, predicted })) }]
  ));
  const pairs = el("div", {}, el("h3", {}, counted(rows.length, "confused pair")), sortableTable("confused", ["label", "predicted as", "count"], rows));
  return [rows.length > 0 && pairs, names.length <= MOST_CLASSES_DRAWN && confusionChart(cells, names)];
}

// Rows in which a column of scores has the same digits throughout, also where a score is 0 or 1.
function withEvenDigits(columns, rows) {
  const hasFractions = columns.map((_, column) => rows.some((row) => isNumber(row[column]) && !Number.isInteger(row[column])));
  return rows.map((row) => row.map((cell, column) => (hasFractions[column] ? withRemark(cell) : cell)));
}

function savedTables(state) {
  const saved = state.run.evaluators[state.evaluator]?.[state.step];
  const tables = Object.entries(saved?.tables ?? {}).map(([name, { columns, rows }]) => {
    if (name === "confusion_matrix") return confusions(rows);
    const ordered = name === "per_class" ? rows.toSorted(([a], [b]) => naturally(a, b)) : rows;
    const table = sortableTable(`${state.evaluator}-${name}`, columns, withEvenDigits(columns, ordered));
    return el("div", {}, el("h3", {}, name.replaceAll("_", " ")), table);
  });
  return tables.length > 0 && section(breakdownTitle("in tables", state), el("div", { className: "grid wide" }, tables));
}
