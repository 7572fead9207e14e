// Forms, and buttons that destroy something.

import { exists, request } from "./api.js";
import { h, refresh } from "./dom.js";
import { parse } from "./json.js";

/** @import { Item } from "./api.js" */
/** @import { Child } from "./dom.js" */
/**
 * @typedef {object} Field
 * @property {string} name
 * @property {string} label
 * @property {"password" | "number" | "lines"} [type]
 * @property {string[]} [choices]
 * @property {string} [value]
 * @property {string} [example]
 * @property {boolean} [isRequired]
 */
/** @typedef {(values: Record<string, string>) => Promise<Child>} Submit Returns the result to show. */

/**
 * Builds a form, which is emptied once it has been sent unless it only reads.
 * @param {string} action @param {Field[]} fields @param {Submit} submit
 */
export function form(action, fields, submit, isQuery = false) {
  const outcome = h("output");
  let isSending = false;
  const onsubmit = async (/** @type {SubmitEvent & { target: HTMLFormElement }} */ event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    const values = Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, String(value)]));
    outcome.replaceChildren();
    try {
      const result = await submit(values);
      if (!isQuery) event.target.reset();
      outcome.append(h("div", {}, result));
      refresh();
    } catch (error) {
      outcome.append(h("div", { class: "bad" }, reason(error)));
    }
    isSending = false;
  };
  // The first click of a double click may have been answered before the second.
  const onclick = (/** @type {MouseEvent} */ event) => event.detail <= 1;
  const button = h("div", { class: "row" }, h("button", { type: "submit", onclick }, action));
  return h("form", { onsubmit, "aria-label": action }, fields.map(labelled), button, outcome);
}

/** A form that is folded away. @param {string} title @param {Parameters<typeof form>} parts */
export function panel(title, ...parts) {
  return h("details", { class: "card", "data-keep": title }, h("summary", {}, title), form(...parts));
}

/** Creates or, after asking, replaces. @param {string} subject @param {string[]} path @param {Item} body */
export async function addOrReplace(subject, path, body) {
  const isThere = await exists(path);
  if (isThere && !confirm(`Replace ${subject}?`)) throw new Error(`Left ${subject} as it was.`);
  const answer = await request("PUT", path, body);
  const done = `${isThere ? "Replaced" : "Added"} ${subject}.`;
  return answer ? h("span", { class: "warn" }, `${done} But note ${answer.not_honoured}`) : done;
}

/** Creates what cannot be replaced. @param {string} subject @param {string[]} path @param {Item} body */
export async function add(subject, path, body) {
  if (await exists(path)) throw new Error(`There already is ${subject}.`);
  await request("PUT", path, body);
  return `Added ${subject}.`;
}

/** @param {string} kind @param {string} name @param {string} vhost */
export function named(kind, name, vhost) {
  return `the ${kind} ${name} in the virtual host ${vhost}`;
}

/** @param {Field} field */
function labelled({ name, label, type, choices, value, example, isRequired }) {
  const common = { name, placeholder: example, required: isRequired };
  if (choices)
    return h(
      "label",
      {},
      label,
      h(
        "select",
        common,
        choices.map((it) => h("option", { value: it }, it)),
      ),
    );
  if (type === "lines") return h("label", {}, label, h("textarea", { ...common, rows: 3 }, value));
  return h("label", {}, label, h("input", { ...common, type, value }));
}

/**
 * @param {string} action @param {string} subject @param {() => Promise<unknown>} act
 * @param {() => Promise<string>} [detail] The rest of the question, as things stand when the button is pressed.
 */
export function dangerButton(action, subject, act, detail = async () => "") {
  const onclick = async (/** @type {MouseEvent} */ event) => {
    try {
      if (event.detail <= 1 && confirm(`${action} ${subject}${await detail()}?`)) await act().then(refresh);
    } catch (error) {
      alert(reason(error));
    }
  };
  const label = `${action} ${subject}`;
  return h("button", { type: "button", class: "bad", "aria-label": label, "data-key": label, onclick }, action);
}

/** @param {string} label @param {string} text @returns {Item} */
export function object(label, text) {
  try {
    return parse(text.trim() || "{}");
  } catch (error) {
    throw new Error(`${label}: ${reason(error)}`);
  }
}

/** @param {Item[]} hosts @returns {Field} */
export function hostField(hosts) {
  return { name: "vhost", label: "Virtual host", choices: hosts.map((host) => host.name) };
}

/** @param {unknown} error */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
