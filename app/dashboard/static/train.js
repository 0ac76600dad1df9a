// The training page: file upload, job settings, data report and job submission.

import { fetchJson, JOBS_PATH } from "./api.js";
import {
  createActionButton,
  createBarChart,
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
import { formatCount, formatDuration, formatTarget, TASK_LABELS } from "./format.js";

const AUTOMATIC_OPTION = ["", "Automatic"];
const MAX_TEXT_LENGTH = 300;
const MAX_CHART_LABELS = 300;

const toArray = (value) => (value == null ? [] : [value].flat());
const truncateText = (text) => (text.length > MAX_TEXT_LENGTH ? `${text.slice(0, MAX_TEXT_LENGTH)}…` : text);

function createDataReportCard(report) {
  const { rows: rowCounts, input_tokens: inputTokens } = report;
  const stats = createStatGrid([
    ["Rows used", formatCount(rowCounts.used), `${formatCount(rowCounts.validation)} held out to measure on`],
    ["Rows skipped", formatCount(rowCounts.skipped)],
    [
      "Typical length",
      `${formatCount(inputTokens?.median ?? 0)} tokens`,
      `longest ${formatCount(inputTokens?.max ?? 0)}`,
    ],
    ["Training time", `about ${formatDuration(report.estimated_seconds)}`],
  ]);
  const skippedRows = report.skipped.map((row) => [row.line, row.reason]);
  return createCard(
    "Data report",
    stats,
    report.schema_name && h("p.muted", {}, `Recognized schema: ${report.schema_name}`),
    createNotes(report.warnings),
    skippedRows.length > 0 &&
      h("details", {}, h("summary", {}, "Skipped rows"), createTable(["Line", "Reason"], skippedRows)),
  );
}

function createExamplesCard(examples) {
  const hasTextPairs = examples.some((example) => "text_pair" in example);
  const headings = hasTextPairs ? ["Input", "Second input", "Target"] : ["Input", "Target"];
  const rows = examples.map((example) => {
    const inputs = hasTextPairs ? [example.text, example.text_pair] : [example.text];
    return [...inputs, formatTarget(example.target)].map(truncateText);
  });
  return createCard("What the model will learn from", createTable(headings, rows));
}

function createLabelCountsCard(countsByLabel) {
  const labelCounts = Object.entries(countsByLabel).sort(([, a], [, b]) => b - a);
  if (labelCounts.length === 0) return null;
  const [, maxCount] = labelCounts[0];
  const chart = createBarChart(labelCounts.slice(0, MAX_CHART_LABELS), maxCount, formatCount);
  return createCard(`${formatCount(labelCounts.length)} labels`, h("div.scroll", { tabindex: 0 }, chart));
}

function renderReport(report) {
  return [
    createDataReportCard(report),
    h("div.columns", {}, createExamplesCard(report.examples), createLabelCountsCard(report.labels)),
  ];
}

/**
 * Create the form controls, which edit `request` in place and then call `onChange`.
 * `request` holds only the user's overrides. A control without one shows the value inferred in `plan`.
 */
function createControls(request, columns, plan, onChange) {
  function setField(group, name, value) {
    if (group) request[group] ??= {};
    const parent = group ? request[group] : request;
    if (value === "" || value?.length === 0) delete parent[name];
    else parent[name] = value;
    if (group && Object.keys(parent).length === 0) delete request[group];
    onChange();
  }

  function createInputField(label, group, name, attributes = {}) {
    const getValue = (source) => (group ? source?.[group] : source)?.[name];
    const onchange = ({ target }) =>
      setField(group, name, target.type === "number" && target.value ? Number(target.value) : target.value);
    const placeholder = getValue(plan) ?? "Automatic";
    return createField(label, h("input", { id: name, value: getValue(request), placeholder, onchange, ...attributes }));
  }

  function createSelectField(label, group, name, options, selectedValue, parseValue = (value) => value) {
    const onchange = ({ target }) => setField(group, name, target.value && parseValue(target.value));
    return createField(label, createSelect({ id: name, onchange }, [AUTOMATIC_OPTION, ...options], selectedValue));
  }

  function getColumnIndices(role) {
    const selection = toArray(request.columns?.[role] ?? plan?.columns[role]);
    return selection.map((column) => (typeof column === "number" ? column : columns.indexOf(column)));
  }

  function createColumnField(label, role) {
    const indices = getColumnIndices(role);
    const options = columns.map((name, index) => [index, name]);
    return createSelectField(label, "columns", role, options, indices.length === 1 ? indices[0] : "", Number);
  }

  function toggleTextColumn(toggledIndex) {
    const previousIndices = getColumnIndices("text");
    const indices = [...columns.keys()].filter((index) => previousIndices.includes(index) !== (index === toggledIndex));
    setField("columns", "text", indices.length === 1 ? indices[0] : indices);
  }

  function createTextColumnCheckbox(name, index) {
    const checked = getColumnIndices("text").includes(index);
    const checkbox = h("input", {
      type: "checkbox",
      id: `text-${index}`,
      checked,
      onchange: () => toggleTextColumn(index),
    });
    return h("label", {}, checkbox, ` ${name}`);
  }

  const tuningOptions = Object.entries({ lora: "LoRA", full: "All weights" });
  const headerOptions = Object.entries({ true: "Column names", false: "Data" });
  const decimalOptions = Object.entries({ ".": "Point", ",": "Comma" });
  return {
    basic: [
      h("fieldset", {}, h("legend", {}, "The model reads"), h("div.row", {}, columns.map(createTextColumnCheckbox))),
      h(
        "div.fields",
        {},
        createColumnField("It predicts the column", "target"),
        createSelectField("Which holds", null, "task", Object.entries(TASK_LABELS), request.task ?? plan?.task),
        createInputField("Model name", null, "suffix"),
      ),
    ],
    advanced: [
      createColumnField("Second text of a pair", "text_pair"),
      createInputField("Base model", null, "model"),
      createSelectField("Tuning", null, "tuning", tuningOptions, request.tuning),
      createInputField("Epochs", "hyperparameters", "n_epochs", { type: "number", min: 1 }),
      createInputField("Learning rate", "hyperparameters", "learning_rate", { type: "number", step: "any" }),
      createInputField("Minutes to search for better settings", "search", "minutes", {
        type: "number",
        min: 1,
        placeholder: "No search",
      }),
      createSelectField("First row", "format", "header", headerOptions, String(request.format?.header), JSON.parse),
      createInputField("Encoding", "format", "encoding"),
      createInputField("Delimiter", "format", "delimiter"),
      createInputField("Sheet", "format", "sheet"),
      createInputField("JSON key", "format", "key"),
      createInputField("Between labels", "format", "label_separator"),
      createSelectField("Decimal mark", "format", "decimal", decimalOptions, request.format?.decimal),
    ],
  };
}

function renderJobForm(fileId, signal) {
  const request = { training_file: fileId };
  const basicControls = h("div.stack");
  const advancedControls = h("div.fields");
  const statusContainer = h("div.stack");
  const sampleContainer = h("div.stack");
  const reportContainer = h("div.stack");
  const advancedSection = h("details", {}, h("summary", {}, "More settings"), advancedControls);
  const startButton = createActionButton("button.primary", "Start training", statusContainer, submitJob);
  let latestRequestId = 0;

  async function submitJob() {
    const job = await fetchJson(JOBS_PATH, request);
    location.hash = `#/jobs/${job.id}`;
  }

  async function refreshPreview() {
    latestRequestId += 1;
    const requestId = latestRequestId;
    startButton.disabled = true;
    setChildren(statusContainer, createStatusMessage("Reading the file…"));
    const [{ value: sample }, { value: plan, reason: previewError }] = await Promise.allSettled([
      fetchJson(`/v1/files/${fileId}/rows`, request.format ?? {}, { signal }),
      fetchJson(`${JOBS_PATH}/preview`, request, { signal }),
    ]);
    if (requestId !== latestRequestId) return;

    const focusedId = document.activeElement.id;
    const controls = createControls(request, sample?.columns ?? [], plan, refreshPreview);
    setChildren(basicControls, controls.basic);
    setChildren(advancedControls, controls.advanced);
    if (focusedId) document.getElementById(focusedId)?.focus();
    const error = previewError ?? plan.error;
    setChildren(statusContainer, error && createErrorAlert(error));
    setChildren(reportContainer, plan && renderReport(plan.report));
    setChildren(
      sampleContainer,
      sample && createCard("First rows of the file", createTable(sample.columns, sample.rows.slice(0, 8))),
    );
    // Expand the section if the error message names one of its fields.
    advancedSection.open ||= /format\.|text_pair/.test(previewError?.message);
    startButton.disabled = Boolean(error);
  }

  refreshPreview();
  const settingsCard = createCard(
    "What to learn",
    basicControls,
    advancedSection,
    statusContainer,
    h("div.row", {}, startButton),
  );
  return [settingsCard, reportContainer, sampleContainer];
}

export function renderTrainPage(signal) {
  const title = h("h2", {}, "Drop a file here, or choose one");
  const formContainer = h("div.stack");
  const fileInput = h("input", { type: "file", onchange: () => uploadFile(fileInput.files[0]) });
  const dropZone = h(
    "label.dropzone",
    { ondragover: handleDrag, ondragleave: handleDrag, ondrop: handleDrop },
    title,
    h("p.muted", {}, "CSV, Excel, JSON, Parquet, Arrow, CoNLL, plain text or a labelling tool’s export, also as .zip or .gz"),
    fileInput,
  );

  function handleDrag(event) {
    event.preventDefault();
    dropZone.classList.toggle("drag-over", event.type === "dragover");
  }

  function handleDrop(event) {
    handleDrag(event);
    uploadFile(event.dataTransfer.files[0]);
  }

  async function uploadFile(file) {
    if (!file) return;
    const formData = new FormData();
    formData.append("file", file);
    dropZone.classList.add("has-file");
    setChildren(title, file.name);
    setChildren(formContainer, createStatusMessage("Uploading…"));
    const upload = fetchJson("/v1/files", formData, { signal });
    setChildren(formContainer, await upload.then(({ id }) => renderJobForm(id, signal), createErrorAlert));
    fileInput.value = "";
  }

  return h(
    "div",
    {},
    h("h1", {}, "Train a model"),
    h(
      "p.muted",
      {},
      "Bring examples: a column of texts, and a column with the right answer for each. A few hundred rows are a good start.",
    ),
    dropZone,
    formContainer,
  );
}
