// The job list page and the job detail page.

import { fetchJson, JOBS_PATH, startPolling } from "./api.js";
import { drawChart } from "./charts.js";
import {
  createActionButton,
  createBadge,
  createCard,
  createEmptyState,
  createErrorAlert,
  createLink,
  createNotes,
  createStatGrid,
  createTable,
  h,
  setChildren,
} from "./dom.js";
import {
  formatCount,
  formatDuration,
  formatMetricName,
  formatMetricStats,
  formatPrimaryMetric,
  formatTask,
  formatTimestamp,
} from "./format.js";
import { createTrialsCard } from "./trials.js";

const CHART_METRICS = ["accuracy", "macro_f1", "micro_f1", "f1", "pearson"];

function createProgressBar({ progress }) {
  return h("progress", { value: progress.step, max: progress.total_steps ?? 1, "aria-label": "Progress" });
}

function showError(container, error) {
  setChildren(container, error && createErrorAlert(error));
}

/** Return a function that renders into `container` only if its arguments changed, so polling keeps focus and selection. */
function memoizeRender(container, render) {
  let previousKey;
  return (...state) => {
    const key = JSON.stringify(state);
    if (key === previousKey) return;
    previousKey = key;
    setChildren(container, render(...state));
  };
}

function renderJobList(jobs) {
  if (jobs.length === 0) return createEmptyState("No jobs yet", "A job turns a file of examples into a model.");
  const rows = jobs.map((job) => [
    createLink(`jobs/${job.id}`, job.fine_tuned_model ?? job.suffix),
    createBadge(job.status),
    job.finished_at ? formatPrimaryMetric(job) : createProgressBar(job),
    formatTask(job.task),
    formatTimestamp(job.created_at),
  ]);
  return createCard(null, createTable(["Job", "Status", "Result", "Predicts", "Created"], rows, "table.list"));
}

export async function renderJobsPage(signal) {
  const listContainer = h("div.stack");
  const errorContainer = h("div");
  const updateList = memoizeRender(listContainer, renderJobList);

  async function refreshJobs() {
    const { data: jobs } = await fetchJson(`${JOBS_PATH}?limit=100`);
    updateList(jobs);
    return jobs.every((job) => job.finished_at);
  }

  await startPolling(signal, refreshJobs, (error) => showError(errorContainer, error));
  const header = h("div.row", {}, h("h1", {}, "Jobs"), h("a.button", { href: "#/train" }, "New job"));
  return h("div", {}, header, errorContainer, listContainer);
}

function formatJobStatus(job) {
  const { step, total_steps: totalSteps, seconds_left: secondsLeft } = job.progress;
  if (job.status !== "running") return { queued: "Waiting for a worker", paused: "Paused" }[job.status];
  if ((step || job.trials) && step < totalSteps) return `About ${formatDuration(secondsLeft)} left`;
  return step ? "Measuring the model" : "Getting ready";
}

function renderJobStatus(job) {
  if (job.status === "succeeded") {
    return createCard(
      null,
      createStatGrid(formatMetricStats(job)),
      h("small", {}, `Trained for ${formatDuration(job.train_seconds)}.`),
    );
  }
  if (job.finished_at) {
    return job.error ? createErrorAlert(job.error) : h("p.muted", {}, "This job was cancelled, and made no model.");
  }
  const { step, total_steps: totalSteps } = job.progress;
  const unit = job.trials ? "Trial" : "Step";
  const counter = totalSteps && h("span.muted", {}, `${unit} ${formatCount(step)} of ${formatCount(totalSteps)}`);
  return createCard(
    null,
    h("div.row", {}, h("h2", { role: "status" }, formatJobStatus(job)), counter),
    createProgressBar(job),
  );
}

function renderEventLog(events) {
  const rows = events.map((event) => [formatTimestamp(event.created_at), h(`span.${event.level}`, {}, event.message)]);
  return createTable(["Time", "Event"], rows);
}

/** Build the chart series of one metric. A job that resumes from a checkpoint repeats steps, and the last value is used. */
function buildSeries(events, metricKey, name, mode) {
  const valuesByStep = new Map(
    events.filter(({ data }) => data?.[metricKey] != null).map(({ data }) => [data.step, data[metricKey]]),
  );
  return { name, mode, points: [...valuesByStep].sort(([a], [b]) => a - b) };
}

export async function renderJobPage(jobId, signal) {
  const jobPath = `${JOBS_PATH}/${encodeURIComponent(jobId)}`;
  const header = h("div.row");
  const pollErrorContainer = h("div.stack");
  const actionErrorContainer = h("div.stack");
  const summaryContainer = h("div.stack");
  const trialsContainer = h("div.stack");
  const warningsContainer = h("div.stack");
  const logContainer = h("div.stack");
  const lossChart = h("div.chart", { role: "img", "aria-label": "Loss by step" });
  const scoreChart = h("div.chart", { role: "img", "aria-label": "Validation scores by step" });
  const lossCard = createCard("Loss (lower is better)", lossChart);
  const scoreCard = createCard("On held-out rows", scoreChart);
  const updateHeader = memoizeRender(header, renderHeader);
  const updateTrials = memoizeRender(trialsContainer, createTrialsCard);
  const updateWarnings = memoizeRender(warningsContainer, createNotes);
  const updateLog = memoizeRender(logContainer, renderEventLog);
  const events = [];

  function createControlButton(label, action, confirmation) {
    return createActionButton("button", label, actionErrorContainer, async () => {
      if (confirmation && !confirm(confirmation)) return;
      updateJob(await fetchJson(`${jobPath}/${action}`, {}));
    });
  }

  async function deleteJob() {
    if (!confirm("Delete this job with its report and its log? Its model keeps working.")) return;
    await fetchJson(jobPath, null, { method: "DELETE" });
    location.hash = "#/jobs";
  }

  function renderHeader(suffix, status, modelId, isFinished) {
    return [
      h("h1", {}, modelId ?? suffix, " ", createBadge(status)),
      !isFinished && [
        status === "paused" ? createControlButton("Resume", "resume") : createControlButton("Pause", "pause"),
        createControlButton("Cancel", "cancel", "Cancel this job? What it has learned is lost."),
      ],
      isFinished && createActionButton("button", "Delete", actionErrorContainer, deleteJob),
      modelId && [
        h("a.button", { href: `#/models/${modelId}` }, "See the results"),
        h("a.button.primary", { href: `#/models/${modelId}/try` }, "Try it"),
      ],
    ];
  }

  function updateJob(job) {
    updateHeader(job.suffix, job.status, job.fine_tuned_model, job.finished_at);
    const rowCount = formatCount(job.report.rows.used);
    const description = `${formatTask(job.task)} for each input, learned from ${rowCount} rows, starting from ${job.model}.`;
    setChildren(summaryContainer, h("p.muted", {}, description), renderJobStatus(job));
    if (job.trials) updateTrials(job.trials, job.quality_metric);
    updateWarnings(job.report.warnings);
  }

  function drawCharts() {
    const trainingLoss = buildSeries(events, "train_loss", "Training", "lines");
    const validationLoss = buildSeries(events, "valid_loss", "Validation", "lines+markers");
    const scoreSeries = CHART_METRICS.map((name) =>
      buildSeries(events, `valid_${name}`, formatMetricName(name), "lines+markers"),
    ).filter(({ points }) => points.length > 0);
    lossCard.hidden = trainingLoss.points.length === 0;
    scoreCard.hidden = scoreSeries.length === 0;
    if (!lossCard.hidden) {
      drawChart(lossChart, [trainingLoss, validationLoss]).then(() => {
        if (!scoreCard.hidden) drawChart(scoreChart, scoreSeries);
      });
    }
    // Showing scoreCard narrows lossCard, and Plotly resizes a drawn chart only on a window resize event.
    if (lossChart.data) dispatchEvent(new Event("resize"));
  }

  async function refreshJob() {
    const job = await fetchJson(jobPath);
    const cursor = events.length > 0 ? `&after=${events.at(-1).id}` : "";
    const page = await fetchJson(`${jobPath}/events?order=asc${cursor}`);
    events.push(...page.data);
    updateJob(job);
    updateLog(events.filter((event) => !event.data).reverse());
    if (page.data.length > 0) setTimeout(drawCharts);
    return job.finished_at && !page.has_more;
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts, { signal });
  await startPolling(signal, refreshJob, (error) => showError(pollErrorContainer, error));
  return h(
    "div",
    {},
    header,
    pollErrorContainer,
    actionErrorContainer,
    summaryContainer,
    trialsContainer,
    h("div.columns", {}, lossCard, scoreCard),
    warningsContainer,
    createCard("Events", logContainer),
  );
}
