// Forms, and buttons that destroy something.

import { h, refresh } from "./dom.js";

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
/** @typedef {(values: Record<string, string>) => Promise<Child>} Submit Gives what is to be shown. */

/** @param {string} action @param {Field[]} fields @param {Submit} submit */
export function form(action, fields, submit) {
  const outcome = h("output");
  const onsubmit = async (/** @type {SubmitEvent & { target: HTMLFormElement }} */ event) => {
    event.preventDefault();
    const values = Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, String(value)]));
    outcome.replaceChildren();
    try {
      outcome.append(h("div", {}, await submit(values)));
      refresh();
    } catch (error) {
      outcome.append(h("div", { class: "bad" }, reason(error)));
    }
  };
  const button = h("div", { class: "row" }, h("button", { type: "submit" }, action));
  return h("form", { onsubmit, "aria-label": action }, fields.map(labelled), button, outcome);
}

/** A form that is folded away. @param {string} title @param {string} action @param {Field[]} fields @param {Submit} submit */
export function panel(title, action, fields, submit) {
  return h("details", { class: "card", "data-keep": title }, h("summary", {}, title), form(action, fields, submit));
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

/** @param {string} action @param {string} subject @param {() => Promise<unknown>} act */
export function dangerButton(action, subject, act) {
  const onclick = async () => {
    if (confirm(`${action} ${subject}?`)) await act().then(refresh, (error) => alert(reason(error)));
  };
  return h("button", { type: "button", class: "bad", "aria-label": `${action} ${subject}`, onclick }, action);
}

/** @param {string} label @param {string} text @returns {import("./api.js").Item} */
export function object(label, text) {
  try {
    return JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw new Error(`${label}: ${reason(error)}`);
  }
}

/** @param {import("./api.js").Item[]} hosts @returns {Field} */
export function hostField(hosts) {
  return { name: "vhost", label: "Virtual host", choices: hosts.map((host) => host.name) };
}

/** @param {unknown} error */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
