// The playground tab: run a model next to its base model or another version, and show code for the same request.

import { fetchJson, getApiKey, resolveUrl, streamEvents } from "./api.js";
import {
  createBarChart,
  createCard,
  createErrorAlert,
  createField,
  createSelect,
  createStatGrid,
  h,
  setChildren,
} from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";

const MAX_OCCLUSION_SPANS = 60;
const MAX_OCCLUSION_TEXT_LENGTH = 5000;
const STREAMING_ROUTES = ["/v1/generate", "/v1/summarize"];

const computeLogOdds = (probability) => Math.log((probability + 1e-9) / (1 - probability + 1e-9));
const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function createUnreadableNote() {
  return h("p.note", {}, "The base model cannot read much of this text: its vocabulary lacks the characters.");
}

/** Render `text` with `spans` highlighted. Span offsets count code points, whereas strings index UTF-16 units. */
function highlightSpans(text, spans) {
  const codePoints = [...text];
  const sliceText = (start, end) => codePoints.slice(start, end).join("");
  const segments = spans.map(({ start, end, label, score }, index) => [
    sliceText(spans[index - 1]?.end ?? 0, start),
    h("mark", { title: formatPercent(score) }, sliceText(start, end), label && h("small", {}, label)),
  ]);
  return h("p.text", {}, segments, sliceText(spans.at(-1)?.end ?? 0));
}

async function fetchPredictions(model, inputs, signal) {
  const response = await fetchJson(model.route, { model: model.id, input: inputs }, { signal });
  return response.data;
}

/**
 * Render an occlusion attribution for the longest field of `input`.
 * Each span of words is removed in turn, and shaded by the resulting drop in the log-odds of `label`.
 */
async function renderAttribution(model, input, label, score, signal) {
  const [fieldName, text] = Object.entries(input).reduce((longest, entry) =>
    entry[1].length > longest[1].length ? entry : longest,
  );
  const words = [...new Intl.Segmenter(undefined, { granularity: "word" }).segment(text)].filter(
    (segment) => segment.isWordLike,
  );
  if (words.length < 2 || text.length > MAX_OCCLUSION_TEXT_LENGTH) return null;

  const wordsPerSpan = Math.ceil(words.length / MAX_OCCLUSION_SPANS);
  const spans = [];
  for (let wordIndex = 0; wordIndex < words.length; wordIndex += wordsPerSpan) {
    const lastWord = words[Math.min(wordIndex + wordsPerSpan, words.length) - 1];
    spans.push({ start: words[wordIndex].index, end: lastWord.index + lastWord.segment.length });
  }
  const occludedInputs = spans.map(({ start, end }) => ({
    ...input,
    [fieldName]: text.slice(0, start) + text.slice(end),
  }));
  const predictions = await fetchPredictions(model, occludedInputs, signal);
  const logOddsDrops = predictions.map(({ scores }) =>
    Math.max(computeLogOdds(score) - computeLogOdds(scores[label]), 0),
  );
  const maxDrop = Math.max(...logOddsDrops, 0.5);
  const segments = spans.map(({ start, end }, index) => {
    const colorPercent = (45 * logOddsDrops[index]) / maxDrop;
    const style = `background: color-mix(in srgb, var(--color-accent) ${colorPercent}%, transparent)`;
    return [text.slice(spans[index - 1]?.end ?? 0, start), h("mark", { style }, text.slice(start, end))];
  });
  return [
    h("small", {}, `The words that point to “${label}”`),
    h("p.text", {}, segments, text.slice(spans.at(-1).end)),
  ];
}

async function showGeneration(model, input, container, signal) {
  const output = h("p.text");
  const prompt = model.owned_by === "base" ? Object.values(input).join("\n") : input;
  for await (const event of streamEvents(model.route, { model: model.id, input: prompt }, signal)) {
    const [delta] = event.data;
    output.append(delta.text);
    const lengthNote = delta.finish_reason === "length" && h("small", {}, "It stopped at its length limit.");
    setChildren(container, output, lengthNote, delta.unreadable && createUnreadableNote());
  }
}

async function showPrediction(model, input, container, signal) {
  const [prediction] = await fetchPredictions(model, [input], signal);
  if (prediction.unreadable) {
    setChildren(container, createUnreadableNote());
  } else if (prediction.entities) {
    const emptyNote = prediction.entities.length === 0 && h("small", {}, "It found no entities.");
    setChildren(container, highlightSpans(Object.values(input)[0], prediction.entities), emptyNote);
  } else if ("value" in prediction) {
    setChildren(container, createStatGrid([["Value", formatNumber(prediction.value)]]));
  } else if ("answer" in prediction) {
    const { answer, start, end } = prediction;
    const passage = Object.values(input).find((text) => [...text].slice(start, end).join("") === answer);
    setChildren(
      container,
      createStatGrid([["Answer", answer ?? "None in this passage"]]),
      passage && highlightSpans(passage, [prediction]),
    );
  } else {
    const rankedScores = Object.entries(prediction.scores).sort(([, a], [, b]) => b - a);
    const labelText = prediction.label ?? (prediction.labels.join(", ") || "No label");
    const summary = [
      createStatGrid([["Prediction", labelText]]),
      createBarChart(rankedScores.slice(0, 5), 1, formatPercent),
    ];
    setChildren(container, summary);
    if (prediction.labels?.length === 0) return;
    const [topLabel, topScore] = rankedScores[0];
    setChildren(container, summary, await renderAttribution(model, input, topLabel, topScore, signal));
  }
}

function formatCurlSnippet(model, input) {
  const lines = [`curl ${quoteForShell(resolveUrl(model.route))} -H 'Content-Type: application/json'`];
  if (getApiKey()) lines.push('-H "Authorization: Bearer $FINETUNE_API_KEY"');
  lines.push(`-d ${quoteForShell(JSON.stringify({ model: model.id, input }))}`);
  return lines.join(" \\\n  ");
}

function formatPythonSnippet(model, input) {
  const baseUrl = resolveUrl("/").slice(0, -1);
  const comment = getApiKey() ? "  # reads FINETUNE_API_KEY" : "";
  const methodName = model.route.slice("/v1/".length);
  return [
    "from finetune import Client",
    "",
    `client = Client(${JSON.stringify(baseUrl)})${comment}`,
    `print(client.${methodName}(${JSON.stringify(model.id)}, ${JSON.stringify(input)}))`,
  ].join("\n");
}

function createSnippetCard(title, code) {
  const codeBlock = h("pre", { tabindex: 0 }, code);

  async function copyCode({ target }) {
    getSelection().selectAllChildren(codeBlock);
    // The Clipboard API exists only in secure contexts (HTTPS or localhost).
    await (navigator.clipboard?.writeText(code) ?? document.execCommand("copy"));
    target.textContent = "Copied";
  }

  const copyButton = h("button", { onclick: copyCode, "aria-label": `Copy the ${title} call` }, "Copy");
  return createCard(null, h("div.row", {}, h("h2", {}, title), copyButton), codeBlock);
}

function createSnippetCards(model, fieldValues) {
  const input = model.inputs.length === 1 ? fieldValues[model.inputs[0]] : fieldValues;
  return [
    createSnippetCard("curl", formatCurlSnippet(model, input)),
    createSnippetCard("Python", formatPythonSnippet(model, input)),
  ];
}

/** List the base model, if it can generate text, and then the other versions that take the same inputs. */
function listComparableModels(model, versions) {
  const models = versions
    .filter((version) => version.id !== model.id && version.inputs.join() === model.inputs.join())
    .reverse();
  if (STREAMING_ROUTES.includes(model.route) && model.job_id) {
    models.unshift({ ...model, id: model.base, owned_by: "base", title: `${model.base}, untuned` });
  }
  return models;
}

export function renderPlaygroundTab(model, versions, signal) {
  const comparableModels = listComparableModels(model, versions);
  const comparisonOptions = comparableModels.map(({ id, title }, index) => [index, title ?? id]);
  const comparisonSelect = createSelect({}, [...comparisonOptions, ["", "Nothing"]]);
  const textAreas = model.inputs.map((name) =>
    h("textarea", { rows: 3, required: !model.optional_inputs.includes(name), onkeydown: handleKeyDown }),
  );
  const resultsContainer = h("div.columns", { "aria-live": "polite" });
  const snippetsContainer = h("div.columns", {}, createSnippetCards(model, readInput("Your text")));
  let requestController = new AbortController();

  function readInput(defaultText = "") {
    return Object.fromEntries(model.inputs.map((name, index) => [name, textAreas[index].value || defaultText]));
  }

  function createResultCard(selectedModel) {
    const container = h("div.stack", {}, h("p.muted", {}, "Working…"));
    const showResult = STREAMING_ROUTES.includes(selectedModel.route) ? showGeneration : showPrediction;
    const requestSignal = AbortSignal.any([signal, requestController.signal]);
    showResult(selectedModel, readInput(), container, requestSignal).catch((error) =>
      setChildren(container, createErrorAlert(error)),
    );
    return createCard(selectedModel.title ?? selectedModel.id, container);
  }

  function handleKeyDown(event) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  }

  function handleSubmit(event) {
    event.preventDefault();
    requestController.abort();
    requestController = new AbortController();
    setChildren(snippetsContainer, createSnippetCards(model, readInput()));
    const selectedModels = [model, comparableModels[comparisonSelect.value]].filter(Boolean);
    setChildren(resultsContainer, selectedModels.map(createResultCard));
  }

  const fields = textAreas.map((textArea, index) =>
    createField(model.inputs.length > 1 ? model.inputs[index] : "Text", textArea),
  );
  const actions = h(
    "div.row",
    { style: "align-items: end" },
    comparableModels.length > 0 && createField("Compare with", comparisonSelect),
    h("button.primary", {}, "Run"),
  );
  const form = h("form.card.stack", { onsubmit: handleSubmit }, fields, actions);
  return [form, resultsContainer, snippetsContainer];
}
