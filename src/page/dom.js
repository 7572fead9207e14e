// Building and updating elements. Text only ever becomes text nodes, never markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

const SVG_TAGS = ["svg", "g", "marker", "polyline", "rect", "text", "title"];
const HANDLERS = ["onclick", "oninput", "onsubmit"];

/** @param {string} tag @param {Attributes} [attributes] @param {...(Child | Child[])} children @returns {Element} */
export function h(tag, attributes = {}, ...children) {
  const element =
    SVG_TAGS.includes(tag) || tag === "svg:a"
      ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
      : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) Reflect.set(element, name, value);
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) {
    if (child || child === 0) element.append(child instanceof Node ? child : String(child));
  }
  return element;
}

/**
 * Makes the children of `shown` like those of `wanted`, leaving alone what is the same, so that the focus and a
 * selection stay. What is marked `data-keep` belongs to the user, and is not touched. What has a `data-key` is only
 * ever updated to what has the same, so that a focused button never comes to act on something else.
 * @param {Element} shown @param {Element} wanted
 */
export function update(shown, wanted) {
  const olds = Map.groupBy([...shown.childNodes], keyOf);
  const pairs = [...wanted.childNodes].map((next) => ({ next, old: olds.get(keyOf(next))?.shift() }));
  for (const surplus of [...olds.values()].flat()) surplus.remove();
  pairs.forEach(({ old, next }, place) => {
    let kept = old ?? next;
    if (old instanceof Element && next instanceof Element && isSameKind(old, next)) updateElement(old, next);
    else if (old && !old.isEqualNode(next)) {
      old.replaceWith(next);
      kept = next;
    }
    if (shown.childNodes[place] !== kept) shown.insertBefore(kept, shown.childNodes[place] ?? null);
  });
}

/** @param {Node} node */
function keyOf(node) {
  return node instanceof Element ? (node.getAttribute("data-key") ?? node.getAttribute("data-keep")) : null;
}

/** @param {Element} old @param {Element} next */
function isSameKind(old, next) {
  return old.tagName === next.tagName && old.getAttribute("data-keep") === next.getAttribute("data-keep");
}

/** @param {Element} old @param {Element} next */
function updateElement(old, next) {
  if (old.hasAttribute("data-keep")) return;
  // A field that shows a part of the address follows it, and otherwise keeps what has been typed.
  const isReset = old.matches("input, select") && old.getAttribute("value") !== next.getAttribute("value");
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(next, name));
  if (!customElements.get(old.localName)) update(old, next);
  if (isReset) Reflect.set(old, "value", next.getAttribute("value") ?? "");
}

/** @param {string} title @param {...(Child | Child[])} children */
export function view(title, ...children) {
  return h("div", { class: "view" }, h("h1", {}, title), ...children);
}

/** @param {string} title @param {...(Child | Child[])} children */
export function card(title, ...children) {
  return h("section", { class: "card" }, title && h("h2", {}, title), ...children);
}

/** @param {...(Child | Child[])} cards */
export function grid(...cards) {
  return h("div", { class: "grid" }, ...cards);
}

/** @param {"good" | "warn" | "bad" | "quiet" | "accent"} tone @param {string} text */
export function badge(tone, text) {
  return h("span", { class: `badge ${tone}` }, text);
}

/** @param {Record<string, Child>} facts */
export function list(facts) {
  return h(
    "dl",
    {},
    Object.entries(facts).flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value || "–")]),
  );
}

/** @param {Record<string, string>} values */
export function figures(values) {
  const figure = (/** @type {[string, string]} */ [name, value]) =>
    h("div", { class: "card" }, h("span", { class: "quiet" }, name), h("strong", {}, value));
  return h("div", { class: "grid figures" }, Object.entries(values).map(figure));
}

/** @param {string[]} path @param {Record<string, string>} [query] */
export function address(path, query = {}) {
  const search = String(new URLSearchParams(query));
  return `#/${path.map(encodeURIComponent).join("/")}${search && `?${search}`}`;
}

/** @param {string[]} path @param {string} text @param {Record<string, string>} [query] */
export function link(path, text, query = {}) {
  return h("a", { href: address(path, query) }, text);
}

/** @param {string[]} current The path of the view that is shown. @param {Record<string, string[] | false>} paths */
export function tabs(current, paths) {
  const tab = (/** @type {[string, string[] | false]} */ [title, path]) =>
    path && h("a", { href: address(path), "aria-current": address(path) === address(current) && "page" }, title);
  return h("nav", { "aria-label": "Parts of this view" }, Object.entries(paths).map(tab));
}

/** Has the browser save a file. @param {string} name @param {Blob} content */
export function download(name, content) {
  const href = URL.createObjectURL(content);
  /** @type {HTMLElement} */ (h("a", { href, download: name })).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Reloads the current view now. */
export function refresh() {
  dispatchEvent(new Event("refresh"));
}
