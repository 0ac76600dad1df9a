// The Results tab: the evaluation of a model version on its validation rows.

import { buildModelPath, fetchJson, sendRequest } from "./api.js";
import { createActionButton, createCard, createNotes, createStatGrid, createTable, h } from "./dom.js";
import { formatCount, formatMetricStats, formatNumber, formatPercent, formatRowCount, formatTarget } from "./format.js";

const MAX_MATRIX_LABELS = 16;

const sumValues = (values) => values.reduce((total, value) => total + value, 0);

/** Count the misclassifications that involve each label, as the true or the predicted one. */
function countErrorsByLabel(matrix) {
  const errorCounts = new Map();
  for (const [actual, row] of matrix) {
    for (const [predicted, count] of row) {
      if (actual === predicted) continue;
      for (const label of [actual, predicted]) errorCounts.set(label, (errorCounts.get(label) ?? 0) + count);
    }
  }
  return errorCounts;
}

function createConfusionCard(confusion, labels) {
  const matrix = new Map(Object.entries(confusion).map(([label, row]) => [label, new Map(Object.entries(row))]));
  const errorCounts = countErrorsByLabel(matrix);
  const visibleLabels = labels
    .toSorted((a, b) => (errorCounts.get(b) ?? 0) - (errorCounts.get(a) ?? 0))
    .slice(0, MAX_MATRIX_LABELS)
    .sort();

  function createCell(actual, predicted) {
    const count = matrix.get(actual)?.get(predicted) ?? 0;
    const rowFraction = count ? count / sumValues([...matrix.get(actual).values()]) : 0;
    const colorPercent = rowFraction ? 12 + 33 * rowFraction : 0;
    const colorVariable = actual === predicted ? "--color-accent" : "--color-error";
    const style = `background: color-mix(in srgb, var(${colorVariable}) ${colorPercent}%, var(--color-background))`;
    return h("td", { style }, count || "");
  }

  const rows = visibleLabels.map((actual) => [
    h("th", { scope: "row" }, actual),
    ...visibleLabels.map((predicted) => createCell(actual, predicted)),
  ]);
  const truncationNote =
    labels.length > visibleLabels.length && ` These are the ${visibleLabels.length} most confused.`;
  return createCard(
    "Confusion matrix",
    h("small", {}, "Rows are true labels, and columns predictions.", truncationNote),
    createTable(["", ...visibleLabels], rows, "table.matrix"),
  );
}

async function createLabelErrorsCard(model) {
  const path = `${buildModelPath(model.id)}/wrong_labels`;
  const { data: labelErrors } = await fetchJson(path).catch((error) => {
    if (error.status === 404) return { data: [] };
    throw error;
  });
  if (labelErrors.length === 0) return null;

  async function downloadCsv() {
    const response = await sendRequest(`${path}?format=csv`);
    h("a", { href: URL.createObjectURL(await response.blob()), download: "wrong-labels.csv" }).click();
  }

  const errorContainer = h("div");
  const downloadButton = createActionButton(
    "button",
    `Download all ${formatCount(labelErrors.length)}`,
    errorContainer,
    downloadCsv,
  );
  const rows = labelErrors.slice(0, 100).map((row) => [row.text, row.label, row.suggested, row.line]);
  return createCard(
    null,
    h("div.row", {}, h("h2", {}, "Labels that look wrong"), downloadButton),
    errorContainer,
    h(
      "small",
      {},
      "In training the model preferred another label for these rows, and its final scores confirm the doubt. Correct the file where it is right, and train again.",
    ),
    createTable(["Text", "File says", "Suggested", "Line"], rows),
  );
}

function createSummaryCard(evaluation) {
  const warnings = [
    !evaluation.beats_baseline && `This version does not beat its baseline, ${evaluation.baseline_name}.`,
    !evaluation.held_out && "These figures are from training rows, so they do not show how it does on new data.",
    evaluation.held_out &&
      evaluation.rows < 50 &&
      `With ${formatRowCount(evaluation.rows)}, this is only a rough measure. More examples would help.`,
    evaluation.unmeasured_labels.length > 0 &&
      `These labels have no validation rows, so no figure covers them: ${evaluation.unmeasured_labels.slice(0, 50).join(", ")}.`,
  ];
  const teacherNote =
    "accuracy" in evaluation.teacher &&
    ` Its teacher's accuracy on these rows is ${formatPercent(evaluation.teacher.accuracy)}.`;
  return createCard(
    null,
    createStatGrid(formatMetricStats(evaluation)),
    h("small", {}, `The baseline is ${evaluation.baseline_name}.`, teacherNote),
    createNotes(warnings.filter(Boolean)),
  );
}

function createPerClassCard(metricsByLabel) {
  const rows = Object.entries(metricsByLabel)
    .filter(([, metrics]) => metrics.support)
    .sort(([, a], [, b]) => a.f1 - b.f1)
    .map(([label, { precision, recall, f1, support }]) => [
      label,
      formatPercent(precision),
      formatPercent(recall),
      formatNumber(f1),
      formatCount(support),
    ]);
  if (rows.length === 0) return null;
  return createCard("Each label, weakest first", createTable(["Label", "Precision", "Recall", "F1", "Count"], rows));
}

function createMistakesCard(mistakes) {
  if (mistakes.length === 0) return createCard("Worst mistakes", h("p.muted", {}, "It made none on these rows."));
  const rows = mistakes.map((mistake) => [
    [mistake.text, mistake.text_pair && h("p.muted", {}, mistake.text_pair)],
    formatTarget(mistake.label),
    [formatTarget(mistake.predicted), mistake.score && h("small", {}, ` ${formatPercent(mistake.score)}`)],
    mistake.line,
  ]);
  return createCard(
    "Worst mistakes",
    h("small", {}, "Where the model was most sure, and wrong. Often it is the file that is wrong."),
    createTable(["Text", "File says", "Model says", "Line"], rows),
  );
}

function createCoverageCard(thresholds) {
  const rows = thresholds.map((row) => [row.min_score, formatPercent(row.coverage), formatPercent(row.accuracy)]);
  return createCard(
    "Answering only when sure",
    h("small", {}, "With min_score, less sure answers come back with no label."),
    createTable(["min_score", "Rows answered", "Accuracy on those"], rows),
  );
}

export async function renderResultsTab(model) {
  const evaluation = await fetchJson(`${buildModelPath(model.id)}/evaluation`);
  if (!evaluation.rows) {
    return createCard(
      "Not measured",
      h("p.muted", {}, "This model was imported, so there are no held-out rows to measure it on."),
    );
  }
  return [
    createSummaryCard(evaluation),
    h(
      "div.columns",
      {},
      createPerClassCard(evaluation.per_class ?? {}),
      evaluation.confusion && createConfusionCard(evaluation.confusion, model.labels),
    ),
    evaluation.mistakes && createMistakesCard(evaluation.mistakes),
    evaluation.confusion && (await createLabelErrorsCard(model)),
    evaluation.coverage && createCoverageCard(evaluation.coverage),
  ];
}
