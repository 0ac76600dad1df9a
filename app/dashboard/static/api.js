// REST client. The API key is kept in sessionStorage, so it lasts until the tab is closed.

export const JOBS_PATH = "/v1/fine_tuning/jobs";
const API_KEY_STORAGE_KEY = "key";
const POLL_INTERVAL_MS = 1000;
const SSE_DATA_PREFIX = "data: ";

export const buildModelPath = (modelId) => `/v1/models/${encodeURIComponent(modelId)}`;
export const resolveUrl = (path) => new URL(`.${path}`, location.href).href;
export const getApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_KEY);

export function setApiKey(apiKey) {
  if (apiKey) sessionStorage.setItem(API_KEY_STORAGE_KEY, apiKey);
  else sessionStorage.removeItem(API_KEY_STORAGE_KEY);
}

/** Send a request and return the Response. On an HTTP error, throw an Error with a `status` property. */
export async function sendRequest(path, body, { method = body ? "POST" : "GET", signal = undefined } = {}) {
  const isJson = body && !(body instanceof FormData);
  const headers = {};
  if (isJson) headers["Content-Type"] = "application/json";
  if (getApiKey()) headers.Authorization = `Bearer ${getApiKey()}`;
  const options = { method, headers, signal, body: isJson ? JSON.stringify(body) : body };
  const response = await fetch(resolveUrl(path), options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("Cannot connect to the service. Is it running?");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const errorBody = await response.json().catch(() => ({}));
  const message = errorBody.error?.message ?? `The service returned HTTP ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function fetchJson(path, body, options) {
  const response = await sendRequest(path, body, options);
  return response.json();
}

/** Send a streaming request and yield the JSON payload of each server-sent event. */
export async function* streamEvents(path, body, signal) {
  const response = await sendRequest(path, { ...body, stream: true }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const messages = (buffer + value).split("\n\n");
    buffer = messages.pop();
    for (const message of messages) {
      if (!message.startsWith(`${SSE_DATA_PREFIX}{`)) continue;
      const event = JSON.parse(message.slice(SSE_DATA_PREFIX.length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/**
 * Call `refresh` now, then repeatedly until it returns a truthy value or `signal` aborts.
 * An error of the first call is thrown. Later calls pass their error, or null on success, to `setError`.
 */
export async function startPolling(signal, refresh, setError) {
  async function pollAgain() {
    if (signal.aborted) return;
    try {
      const isDone = await refresh();
      setError(null);
      if (isDone) return;
    } catch (error) {
      setError(error);
    }
    setTimeout(pollAgain, POLL_INTERVAL_MS);
  }

  if (!(await refresh())) setTimeout(pollAgain, POLL_INTERVAL_MS);
}
