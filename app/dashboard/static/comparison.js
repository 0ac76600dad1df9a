// Evaluation and comparison of model versions on an uploaded file.

import { buildModelPath, fetchJson } from "./api.js";
import {
  createCard,
  createErrorAlert,
  createField,
  createNotes,
  createSelect,
  createStatGrid,
  createStatusMessage,
  createTable,
  h,
  setChildren,
} from "./dom.js";
import { formatInterval, formatMetric, formatMetricName, formatTarget } from "./format.js";

function renderComparison({ metric: metricName, models, difference, summary, notable_rows: notableRows }) {
  const formatStat = (label, { value, interval }) => [
    `${label}: ${formatMetricName(metricName)}`,
    formatMetric(metricName, value),
    formatInterval(metricName, interval),
  ];
  const stats = models.map((result) => formatStat(result.model, result));
  if (difference) stats.push(formatStat("Difference", difference));
  const [scope, ...findings] = summary;
  const headings = [
    difference ? "Where they differ" : "Where it does worst",
    "File says",
    ...models.map((result) => result.model),
  ];
  const rows = notableRows.map((row) => [row.text, formatTarget(row.target), ...row.predictions.map(formatTarget)]);
  return [
    createStatGrid(stats),
    h("small", {}, scope),
    createNotes(findings),
    rows.length > 0 && createTable(headings, rows),
  ];
}

export function createComparisonCard(model, versions) {
  const resultContainer = h("div.stack");
  const otherVersions = versions.filter((version) => version.id !== model.id).reverse();
  const comparisonSelect = createSelect({}, [...otherVersions.map(({ id }) => [id, id]), ["", "Nothing"]]);
  const fileInput = h("input", { type: "file", required: true });

  async function evaluateFile() {
    const formData = new FormData();
    formData.append("file", fileInput.files[0]);
    const { id: fileId } = await fetchJson("/v1/files", formData);
    try {
      return await fetchJson(`${buildModelPath(model.id)}/evaluation`, {
        file: fileId,
        against: comparisonSelect.value || null,
      });
    } finally {
      await fetchJson(`/v1/files/${fileId}`, null, { method: "DELETE" });
    }
  }

  async function handleSubmit(event) {
    event.preventDefault();
    setChildren(resultContainer, createStatusMessage("Scoring…"));
    setChildren(resultContainer, await evaluateFile().then(renderComparison, createErrorAlert));
  }

  const form = h(
    "form.row",
    { onsubmit: handleSubmit, style: "align-items: end" },
    createField("Labelled file", fileInput),
    createField("Against", comparisonSelect),
    h("button", {}, "Score"),
  );
  return createCard(`Score ${model.id} on a file`, form, resultContainer);
}
