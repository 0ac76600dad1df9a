// DOM construction. String children always become text nodes, so user text is never parsed as HTML.

/** Create an element, hyperscript style. `selector` is "tag.class", and "on..." attributes are event listeners. */
export function h(selector, attributes, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, children);
}

/** Replace the children of `element` and return it. Arrays are flattened; null, undefined and false are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const createCard = (title, ...children) => h("section.card.stack", {}, title && h("h2", {}, title), children);
export const createField = (label, control) => h("label", {}, h("span", {}, label), control);
export const createBadge = (text, className = text) => h(`span.badge.${className}`, {}, text);
export const createErrorAlert = (error) => h("p.note.error", { role: "alert" }, error.message);
export const createStatusMessage = (text) => h("p.muted", { role: "status" }, text);
export const createNotes = (messages) => messages.map((message) => h("p.note", {}, message));
export const createLink = (route, ...children) => h("a", { href: `#/${route}` }, children);

/** Create a select element from [value, label] pairs. */
export function createSelect(attributes, options, selectedValue) {
  const createOption = ([value, label]) => h("option", { value, selected: value === selectedValue }, label);
  return h("select", attributes, options.map(createOption));
}

/** Create a scrollable table. A cell is either content or a complete td or th element. */
export function createTable(headings, rows, selector = "table") {
  const createCell = (cell) => (cell?.matches?.("td, th") ? cell : h("td", {}, cell));
  const headerCells = headings.map((heading) => h("th", { scope: "col" }, heading));
  const bodyRows = rows.map((row) => h("tr", {}, row.map(createCell)));
  const table = h(selector, {}, h("thead", {}, h("tr", {}, headerCells)), h("tbody", {}, bodyRows));
  return h("div.scroll", { tabindex: 0 }, table);
}

/** Create a grid of statistics from [label, value, caption] entries. The caption is optional. */
export function createStatGrid(stats) {
  const tiles = stats.map(([label, value, caption]) =>
    h("div", {}, h("span.muted", {}, label), h("b", {}, value), caption && h("small", {}, caption)),
  );
  return h("div.figures", {}, tiles);
}

/** Create a horizontal bar chart from [label, value] entries. */
export function createBarChart(entries, maxValue, formatValue) {
  const bars = entries.map(([label, value]) => [
    h("span", {}, label),
    h("progress", { value, max: maxValue, "aria-label": label }),
    h("span.muted", {}, formatValue(value)),
  ]);
  return h("div.bars", {}, bars);
}

export function createEmptyState(title, description) {
  const trainLink = h("a.button.primary", { href: "#/train" }, "Train a model");
  return h("section.card.stack.empty", {}, h("h2", {}, title), h("p.muted", {}, description), trainLink);
}

/** Create a button that is disabled while the async `handleClick` runs, and shows its error in `errorContainer`. */
export function createActionButton(selector, label, errorContainer, handleClick) {
  const button = h(selector, { type: "button" }, label);
  button.addEventListener("click", async () => {
    button.disabled = true;
    setChildren(errorContainer);
    await handleClick().catch((error) => setChildren(errorContainer, createErrorAlert(error)));
    button.disabled = false;
  });
  return button;
}
