"use strict";

const MOST_CLASSES_DRAWN = 15;
const MOST_PAIRS = 30;

function showSamples(choices) {
  choose({ filter: null, group: null, label: null, predicted: null, search: null, page: null, example: null, ...choices });
  document.getElementById("controls").scrollIntoView();
}

function groupTable({ groups, groupMetrics }) {
  const rows = groups.toSorted(([a], [b]) => naturally(a, b)).map(([name, count, metrics]) => [
    { value: name, node: linkButton(name, () => showSamples({ group: name })) },
    count,
    ...metrics.map(([value, low, high]) => withInterval(value, range(low, high))),
  ]);
  return rows.length > 0 && sortableTable("groups", ["group", "n", ...groupMetrics], rows);
}

function confusions(cells) {
  const names = [...new Set(cells.flatMap((cell) => cell.slice(0, 2)))].sort(naturally);
  const wrong = cells.filter(([label, predicted]) => label !== predicted).sort((a, b) => b[2] - a[2]);
  const rows = wrong.slice(0, MOST_PAIRS).map(([label, predicted, count]) => [label, predicted, { value: count, node: linkButton(`${format(count)} samples`, () => showSamples({ label, predicted })) }]);
  const pairs = el("div", {}, el("h3", {}, `The ${rows.length} most confused of ${format(wrong.length)} pairs`), sortableTable("confused", ["label", "predicted as", "count"], rows));
  return [names.length <= MOST_CLASSES_DRAWN && confusionChart(cells, names), rows.length > 0 && pairs];
}

function breakdowns({ run, evaluator, step }) {
  const saved = run.evaluators[evaluator]?.[step];
  if (!saved) return null;
  const tables = Object.entries(saved.tables).map(([name, { columns, rows }]) => {
    if (name === "confusion_matrix") return confusions(rows);
    return sortableTable(`${evaluator}-${name}`, columns, name === "per_class" ? rows.toSorted(([a], [b]) => naturally(a, b)) : rows);
  });
  const title = `${evaluator} at step ${step}${DATA.isSweep ? `, ${runLabel(run)}` : ""}`;
  return saved.groups.length + tables.length > 0 && section(title, groupTable(saved), el("div", { className: "grid wide" }, tables));
}
