// Display formatting of numbers, dates, tasks and metrics.

export const TASK_LABELS = {
  classification: "One label",
  multilabel: "Several labels",
  regression: "A number",
  token_classification: "Entities",
  question_answering: "An answer from a passage",
  generation: "A completion or a reply",
  summarization: "A summary",
  translation: "A translation or a rewrite",
};
const METRIC_LABELS = {
  macro_f1: "Macro-F1",
  micro_f1: "Micro-F1",
  f1: "F1",
  mae: "Mean error",
  rmse: "RMSE",
  bleu: "BLEU",
  rouge1: "ROUGE-1",
  rouge2: "ROUGE-2",
  rougeL: "ROUGE-L",
  exact_match: "Exact match",
};
const PERCENTAGE_METRICS = new Set(["accuracy", "exact_match", "precision", "recall"]);
const PRIMARY_METRIC_ORDER = ["micro_f1", "accuracy", "f1", "pearson", "rougeL", "loss"];

export const isLowerBetter = (metricName) => ["loss", "perplexity", "mae", "rmse"].includes(metricName);
export const formatMetricName = (name) => METRIC_LABELS[name] ?? name[0].toUpperCase() + name.slice(1);
export const formatCount = (count) => count.toLocaleString("en");
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const formatRowCount = (rowCount) => `${formatCount(rowCount)} ${rowCount === 1 ? "row" : "rows"}`;

export function formatNumber(value) {
  if (Math.abs(value) >= 1000) return formatCount(Math.round(value));
  return value.toFixed(Math.abs(value) >= 10 ? 1 : 3);
}

export function formatMetric(metricName, value) {
  if (value == null) return "–";
  return PERCENTAGE_METRICS.has(metricName) ? formatPercent(value) : formatNumber(value);
}

export function formatTimestamp(unixSeconds) {
  return new Date(unixSeconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.max(Math.round(seconds), 1)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function formatInterval(metricName, interval) {
  return `95%: ${interval.map((bound) => formatMetric(metricName, bound)).join(" to ")}`;
}

/** Format the confidence interval and the row count of one metric of a job or a model. */
export function formatCoverage(metricName, { intervals, metric_rows: metricRows }) {
  const interval = intervals?.[metricName];
  const rowCount = metricRows?.[metricName];
  const parts = [interval && formatInterval(metricName, interval), rowCount && formatRowCount(rowCount)];
  return parts.filter(Boolean).join(", ");
}

/** Format the one metric of a job or a model that a list shows. */
export function formatPrimaryMetric(result) {
  const name = PRIMARY_METRIC_ORDER.find((candidate) => candidate in (result.metrics ?? {}));
  if (!name) return typeof result.error === "string" ? "Damaged" : "–";
  const coverage = formatCoverage(name, result);
  return `${formatMetricName(name)} ${formatMetric(name, result.metrics[name])}${coverage && ` (${coverage})`}`;
}

/** Return a [label, value, caption] entry for each metric, as createStatGrid takes them. */
export function formatMetricStats(result) {
  return Object.entries(result.metrics).map(([name, value]) => {
    const captionParts = [formatCoverage(name, result), `baseline ${formatMetric(name, result.baseline[name])}`];
    return [formatMetricName(name), formatMetric(name, value), captionParts.filter(Boolean).join("; ")];
  });
}

/** Format a target or a prediction of any task. */
export function formatTarget(value) {
  if (Array.isArray(value)) {
    return value.map((item) => (item.label ? `${item.text} (${item.label})` : item)).join(", ") || "none";
  }
  return typeof value === "number" ? formatNumber(value) : (value ?? "–");
}

export function formatTask(task) {
  return TASK_LABELS[task] ?? task;
}
