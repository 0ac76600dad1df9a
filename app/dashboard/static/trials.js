// The trials of a hyperparameter search: a quality-latency chart and a table.

import { drawChart } from "./charts.js";
import { createBadge, createCard, createLink, createTable, h } from "./dom.js";
import { formatMetric, formatMetricName } from "./format.js";

/** Return the last path segment of `baseModel` without special characters, which Plotly would interpret as markup. */
function sanitizeSeriesName(baseModel) {
  const shortName = baseModel.split("/").pop();
  return shortName.replace(/[^\w.-]/g, "");
}

export function createTrialsCard(trials, metricName) {
  const chart = h("div.chart", { role: "img", "aria-label": "Quality against latency" });
  const finishedTrials = trials.filter((trial) => trial.quality != null);
  const trialsByBaseModel = Map.groupBy(finishedTrials, (trial) => trial.model);
  const seriesList = [...trialsByBaseModel].map(([baseModel, group]) => ({
    name: sanitizeSeriesName(baseModel),
    mode: "markers",
    points: group.map((trial) => [trial.latency_ms, trial.quality]),
  }));
  if (finishedTrials.length > 0) setTimeout(() => drawChart(chart, seriesList, "Milliseconds for one input"));

  const metricLabel = formatMetricName(metricName);
  const rows = trials.map(({ hyperparameters, ...trial }, index) => [
    createLink(`jobs/${trial.id}`, trial.fine_tuned_model ?? `Trial ${index + 1}`),
    createBadge(trial.status),
    trial.model,
    hyperparameters.learning_rate,
    hyperparameters.n_epochs,
    hyperparameters.lora_rank,
    formatMetric(metricName, trial.quality),
    trial.latency_ms?.toFixed(1),
  ]);
  const table = createTable(["Trial", "Status", "Base", "Rate", "Epochs", "Rank", metricLabel, "ms"], rows);
  return createCard(`Trials: ${metricLabel} against latency`, finishedTrials.length > 0 && chart, table);
}
