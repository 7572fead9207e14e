// Forms, and buttons that change something.

import { exists, request } from "./api.js";
import { address, h, refresh } from "./dom.js";
import { parse } from "./json.js";

/** @import { Item } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Place } from "./main.js" */
/**
 * @typedef {object} Field
 * @property {string} name As the API has it, if it does, so that a refusal can be traced to the field.
 *   A field hides its form's method of the same name, such as `append` or `reset`.
 * @property {string} label
 * @property {"password" | "number" | "lines" | "checkbox" | "file"} [type]
 * @property {string[]} [choices]
 * @property {string} [value] A checkbox is ticked if it has one.
 * @property {string} [example]
 * @property {boolean} [isRequired]
 */
/** @typedef {(values: Record<string, string>, form: HTMLFormElement) => Promise<Child>} Submit Returns the result. */
/** @typedef {{ isKept?: boolean, previews?: Record<string, Submit> }} Options Previews change nothing, and keep the form. */

/**
 * Builds a form, which is emptied once it has been sent unless it `isKept`. One that is refused keeps what was typed.
 * @param {string} action @param {Field[]} fields @param {Submit} submit @param {Options} [options]
 */
export function form(action, fields, submit, { isKept = false, previews = {} } = {}) {
  const outcome = h("output");
  let isSending = false;
  const send = async (/** @type {HTMLFormElement} */ element, /** @type {Submit} */ act) => {
    if (isSending || !element.reportValidity()) return;
    isSending = true;
    outcome.replaceChildren(h("span", { class: "quiet" }, "Working…"));
    for (const field of element.elements) field.removeAttribute("aria-invalid");
    try {
      outcome.replaceChildren(h("div", {}, await act(valuesOf(element), element)));
      if (act === submit && !isKept) element.reset();
      refresh();
    } catch (error) {
      outcome.replaceChildren(refusal(error, fields));
      const field = element.querySelector(`[name="${culprit(error, fields)?.name}"]`);
      field?.setAttribute("aria-invalid", "true");
      if (field instanceof HTMLElement) field.focus();
    }
    isSending = false;
  };
  const onsubmit = (/** @type {SubmitEvent & { target: HTMLFormElement }} */ event) => {
    event.preventDefault();
    send(event.target, submit);
  };
  // The first click of a double click may have been answered before the second.
  const onclick = (/** @type {MouseEvent} */ event) => event.detail <= 1;
  const others = Object.entries(previews).map(([title, act]) =>
    h("button", { type: "button", onclick: (event) => send(event.target.form, act) }, title),
  );
  const buttons = h("div", { class: "row" }, others, h("button", { type: "submit", onclick }, action));
  return h(
    "form",
    { onsubmit, "aria-label": action },
    fields.map((it) => labelled(it)),
    buttons,
    outcome,
  );
}

/** A form that is folded away. @param {string} title @param {Parameters<typeof form>} parts */
export function panel(title, ...parts) {
  return h("details", { class: "card", "data-keep": title }, h("summary", {}, title), form(...parts));
}

/** A form that is open, and shows what is there now. @param {string} title @param {string} subject @param {Element} content */
export function editor(title, subject, content) {
  return h("section", { class: "card", "data-keep": `${title} ${subject}` }, h("h2", {}, title), content);
}

/**
 * A form whose values live in the address.
 * @param {string} action @param {Field[]} fields @param {Place} place @param {unknown} [error] What they have led to.
 */
export function queryForm(action, fields, place, error) {
  const onsubmit = (/** @type {SubmitEvent & { target: HTMLFormElement }} */ event) => {
    event.preventDefault();
    const given = Object.entries(valuesOf(event.target)).filter(([, value]) => value !== "");
    location.assign(address(place.path, { ...Object.fromEntries(given), asked: String(Date.now()) }));
  };
  const filled = fields.map((it) =>
    labelled({ ...it, value: place.query[it.name] ?? it.value }, Boolean(error) && it === culprit(error, fields)),
  );
  const button = h("div", { class: "row" }, h("button", { type: "submit" }, action));
  return h(
    "form",
    { onsubmit, "aria-label": action },
    filled,
    button,
    h("output", {}, Boolean(error) && refusal(error, fields)),
  );
}

/** @param {HTMLFormElement} element */
function valuesOf(element) {
  return Object.fromEntries([...new FormData(element)].map(([name, value]) => [name, String(value)]));
}

/** The field that a refusal names first. @param {unknown} error @param {Field[]} fields */
function culprit(error, fields) {
  const place = (/** @type {Field} */ { name }) => reason(error).search(`'${name}'|(invalid|its|the) ${name}\\b`);
  return fields.filter((it) => place(it) >= 0).sort((left, right) => place(left) - place(right))[0];
}

/** @param {unknown} error @param {Field[]} fields */
function refusal(error, fields) {
  const field = culprit(error, fields);
  return h("div", { class: "bad" }, field && `${field.label}: `, reason(error).replace(`'${field?.name}': `, ""));
}

/** Creates or, after asking, replaces. @param {string} subject @param {string[]} path @param {Item} body */
export async function addOrReplace(subject, path, body) {
  const isThere = await exists(path);
  if (isThere && !confirm(`Replace ${subject}?`)) throw new Error(`Left ${subject} as it was.`);
  return told(`${isThere ? "Replaced" : "Added"} ${subject}.`, await request("PUT", path, body));
}

/** Creates what cannot be replaced. @param {string} subject @param {string[]} path @param {Item} body */
export async function add(subject, path, body) {
  if (await exists(path)) throw new Error(`There already is ${subject}.`);
  await request("PUT", path, body, { strict: "true" });
  return `Added ${subject}.`;
}

/** Says what was done, with whatever of it has no effect. @param {string} done @param {Item | null} answer */
export function told(done, answer) {
  const notes = answer?.not_honoured ?? [];
  return notes.length > 0 ? h("span", { class: "warn" }, `${done} But note ${notes.join("; ")}`) : done;
}

/** @param {string} kind @param {string} name @param {string} vhost */
export function named(kind, name, vhost) {
  return `the ${kind} ${name} in the virtual host ${vhost}`;
}

/** @param {Field} field */
function labelled({ name, label, type, choices, value, example, isRequired }, isInvalid = false) {
  const common = { name, placeholder: example, required: isRequired, "aria-invalid": isInvalid && "true" };
  if (choices) {
    const options = choices.map((it) => h("option", { value: it, selected: it === value }, it || example));
    return h("label", {}, label, h("select", { ...common, value }, options));
  }
  if (type === "checkbox")
    return h("label", { class: "tick" }, h("input", { name, type, checked: Boolean(value) }), label);
  if (type === "lines") return h("label", { class: "wide" }, label, h("textarea", { ...common, rows: 4 }, value));
  return h("label", {}, label, h("input", { ...common, type, value }));
}

/** A button that tells of a refusal. @param {string} action @param {string} subject @param {() => Promise<unknown>} act */
export function button(action, subject, act, tone = "") {
  const onclick = (/** @type {MouseEvent} */ event) => {
    if (event.detail <= 1) act().then(refresh, (error) => alert(reason(error)));
  };
  const label = `${action} ${subject}`.trim();
  return h("button", { type: "button", class: tone, "aria-label": label, "data-key": label, onclick }, action);
}

/**
 * A button that asks first.
 * @param {string} action @param {string} subject @param {() => Promise<unknown>} act
 * @param {() => Promise<string>} [detail] The rest of the question, as things stand when the button is pressed.
 */
export function dangerButton(action, subject, act, detail = async () => "") {
  return button(action, subject, async () => confirm(`${action} ${subject}${await detail()}?`) && act(), "bad");
}

/** @param {string} name The field's. @param {string} text @returns {Item} */
export function object(name, text) {
  try {
    const parsed = parse(text.trim() || "{}");
    if (typeof parsed === "object" && parsed !== null) return parsed;
    throw new Error('it has to be an object, such as {"name": "value"}');
  } catch (error) {
    throw new Error(`'${name}': ${reason(error)}`);
  }
}

/** The fields that have been filled in, each with its type. @param {Field[]} fields @param {Record<string, string>} values */
export function typed(fields, values) {
  const value = (/** @type {Field} */ { name, type }) =>
    type === "number" ? Number(values[name]) : type === "checkbox" || values[name];
  return Object.fromEntries(fields.filter(({ name }) => values[name]).map((field) => [field.name, value(field)]));
}

/** @param {Item[]} hosts @returns {Field} */
export function hostField(hosts) {
  return { name: "vhost", label: "Virtual host", choices: hosts.map((host) => host.name) };
}

/** @param {unknown} error */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
