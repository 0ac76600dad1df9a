// Entry point: hash routing and sign-in.

import { fetchJson, getApiKey, setApiKey } from "./api.js";
import { createCard, createErrorAlert, createField, createLink, h, setChildren } from "./dom.js";
import { renderJobPage, renderJobsPage } from "./jobs.js";
import { renderModelPage, renderModelsPage } from "./models.js";
import { renderSystemPage } from "./system.js";
import { renderTrainPage } from "./train.js";

const mainElement = document.querySelector("main");
const signOutButton = document.querySelector("#sign-out");
let navigationController = new AbortController();

function showSignInPage() {
  const keyInput = h("input", {
    type: "password",
    required: true,
    autocomplete: "current-password",
    pattern: "[ -~]+",
  });

  function handleSubmit(event) {
    event.preventDefault();
    setApiKey(keyInput.value.trim());
    showCurrentRoute();
  }

  navigationController.abort();
  const card = createCard(
    "Sign in",
    getApiKey() && createErrorAlert(new Error("That key is wrong, or has been revoked.")),
    h("form.stack", { onsubmit: handleSubmit }, createField("API key", keyInput), h("button.primary", {}, "Sign in")),
    h("small", {}, "The service printed one at its first start. “finetune keys create” makes another."),
  );
  setChildren(mainElement, h("div", { style: "max-width: 26rem; margin: 3rem auto" }, card));
  keyInput.focus();
}

async function renderRoute(section, id, tab, signal) {
  if (section === "jobs") return id ? renderJobPage(id, signal) : renderJobsPage(signal);
  if (section === "models") return id ? renderModelPage(id, tab, signal) : renderModelsPage();
  if (section === "system") return renderSystemPage();
  const { data: models } = await fetchJson("/v1/models");
  if (section === "train") return renderTrainPage(signal);
  location.replace(models.some((model) => model.name) ? "#/models" : "#/train");
}

async function showCurrentRoute() {
  navigationController.abort();
  navigationController = new AbortController();
  const { signal } = navigationController;
  let content;
  try {
    const [section, id, tab] = location.hash.slice(2).split("/").map(decodeURIComponent);
    for (const link of document.querySelectorAll("header nav a")) {
      link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
    }
    content = await renderRoute(section, id, tab, signal);
  } catch (error) {
    content = h("div", {}, createErrorAlert(error), h("p", {}, createLink("models", "Go to the models")));
  }
  if (signal.aborted) return;
  signOutButton.hidden = !getApiKey();
  setChildren(mainElement, content).focus({ preventScroll: true });
  document.title = [mainElement.querySelector("h1")?.textContent, "finetune"].filter(Boolean).join(" · ");
}

function signOut() {
  setApiKey(null);
  signOutButton.hidden = true;
  showCurrentRoute();
}

signOutButton.addEventListener("click", signOut);
addEventListener("unauthorized", showSignInPage);
addEventListener("hashchange", showCurrentRoute);
addEventListener("aliaschange", showCurrentRoute);
showCurrentRoute();
