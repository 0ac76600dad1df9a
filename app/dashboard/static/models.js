// The model list page and the model version page with its tabs.

import { buildModelPath, fetchJson, JOBS_PATH, sendRequest } from "./api.js";
import { createComparisonCard } from "./comparison.js";
import { createActionButton, createBadge, createCard, createEmptyState, createLink, createTable, h } from "./dom.js";
import { renderResultsTab } from "./evaluation.js";
import {
  formatCoverage,
  formatMetric,
  formatMetricName,
  formatPrimaryMetric,
  formatTask,
  formatTimestamp,
  isLowerBetter,
} from "./format.js";
import { renderPlaygroundTab } from "./playground.js";

const TABS = {
  results: { label: "Results", render: renderResultsTab },
  try: { label: "Try it", render: renderPlaygroundTab },
  versions: { label: "Versions", render: renderVersionsTab },
  card: { label: "Card", render: renderModelCardTab },
};

const isProduction = (model) => model.aliases.includes("production");
const createAliasBadges = (model) => model.aliases.map((alias) => [" ", createBadge(alias, "alias")]);
const createModelLink = (model) => [createLink(`models/${model.id}`, model.id), createAliasBadges(model)];

/** Fetch every version of every model. Base models, which have no `name`, are excluded. */
async function fetchAllVersions() {
  const models = [];
  let page;
  do {
    const query = models.length > 0 ? `?after=${encodeURIComponent(models.at(-1).id)}` : "";
    page = await fetchJson(`/v1/models${query}`);
    models.push(...page.data);
  } while (page.has_more);
  return models.filter((model) => model.name);
}

export async function renderModelsPage() {
  const versionsByName = Map.groupBy(await fetchAllVersions(), (model) => model.name);
  const rows = [...versionsByName.values()].map((versions) => {
    const model = versions.findLast(isProduction) ?? versions.at(-1);
    return [
      createModelLink(model),
      formatPrimaryMetric(model),
      formatTask(model.task),
      createLink(`models/${model.id}/versions`, versions.length),
      formatTimestamp(model.created),
    ];
  });
  const content =
    rows.length > 0
      ? createCard(null, createTable(["Model", "Result", "Predicts", "Versions", "Created"], rows, "table.list"))
      : createEmptyState("No models yet", "A model appears here when its job has finished.");
  return h("div", {}, h("h1", {}, "Models"), content);
}

function createPromoteButton(model, versions, errorContainer) {
  if (isProduction(model)) return null;
  const isRollback = versions.find(isProduction)?.version > model.version;
  return createActionButton("button", isRollback ? "Roll back to this" : "Promote", errorContainer, async () => {
    await fetchJson(`/v1/models/${model.name}/aliases/production`, { version: model.version }, { method: "PUT" });
    dispatchEvent(new Event("aliaschange"));
  });
}

function createDistillButton(model, errorContainer) {
  if (model.task !== "classification" || !model.job_id) return null;
  return createActionButton("button", "Distil a smaller one", errorContainer, async () => {
    const job = await fetchJson(JOBS_PATH, { teacher: model.id });
    location.hash = `#/jobs/${job.id}`;
  });
}

function renderCreatedCell(version) {
  const timestamp = formatTimestamp(version.created);
  return version.job_id ? createLink(`jobs/${version.job_id}`, timestamp) : `${timestamp}, imported`;
}

function renderVersionsTab(model, versions) {
  const errorContainer = h("div");
  const newestFirst = versions.toReversed();
  const metricNames = [...new Set(versions.flatMap((version) => Object.keys(version.metrics)))];
  const createRow = (heading, renderCell) => [h("th", { scope: "row" }, heading), ...newestFirst.map(renderCell)];

  function createMetricRow(name) {
    const values = versions.map((version) => version.metrics[name]).filter(Number.isFinite);
    const bestValue = isLowerBetter(name) ? Math.min(...values) : Math.max(...values);
    return createRow(formatMetricName(name), (version) => {
      const value = version.metrics[name];
      const isBest = versions.length > 1 && value === bestValue;
      return [
        h(isBest ? "b" : "span", {}, formatMetric(name, value)),
        h("small", {}, ` ${formatCoverage(name, version)}`),
      ];
    });
  }

  const rows = [
    ...metricNames.map(createMetricRow),
    createRow("Base", (version) => version.base),
    createRow("Created", renderCreatedCell),
    createRow("", (version) => createPromoteButton(version, versions, errorContainer)),
  ];
  const description = `Callers who ask for “${model.name}” get the version marked production. Each version was measured on its own held-out rows.`;
  const table = createTable(["", ...newestFirst.map(createModelLink)], rows);
  return [
    createCard(null, h("p.muted", {}, description), errorContainer, table),
    createComparisonCard(model, versions),
  ];
}

async function renderModelCardTab(model) {
  const response = await sendRequest(`${buildModelPath(model.id)}/card?format=html`);
  const element = h("section.card.stack.document");
  element.innerHTML = await response.text(); // The service renders the card without raw HTML, links or images.
  return element;
}

export async function renderModelPage(modelId, activeTab = "results", signal) {
  const [model, allVersions] = await Promise.all([fetchJson(buildModelPath(modelId)), fetchAllVersions()]);
  const versions = allVersions.filter((version) => version.name === model.name && !version.error);
  const errorContainer = h("div");
  const header = h(
    "div.row",
    {},
    h("h1", {}, model.id, createAliasBadges(model)),
    createDistillButton(model, errorContainer),
    activeTab !== "versions" && createPromoteButton(model, versions, errorContainer),
  );
  const tabLinks = Object.entries(TABS).map(([name, { label }]) =>
    h("a", { href: `#/models/${model.id}/${name}`, "aria-current": name === activeTab && "page" }, label),
  );
  const content = await (TABS[activeTab] ?? TABS.results).render(model, versions, signal);
  return h("div", {}, header, errorContainer, h("nav.tabs", { "aria-label": "This model" }, tabLinks), content);
}
