// One message in a dialog: all of it, and what can be done with it.

import { get, lines, request } from "../api.js";
import { download, h, link, list } from "../dom.js";
import { button, dangerButton, form, named } from "../form.js";
import { bodyOf, bytes, duration, hexadecimal, settings, since } from "../format.js";
import { laidOut } from "../json.js";
import { publish } from "./publish.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */

/** A browser takes seconds to lay out more. The download has the rest. */
const SHOWN_BYTES_MAX = 1 << 20;
const DEATH_HEADER = /^x-(death$|(first|last)-death-)/;

/** What tells a message from the others of its queue or stream. @param {Item} message */
export function identity({ id, offset }) {
  return id ?? `at offset ${offset}`;
}

/**
 * @param {Item} queue @param {Item} listed The message as a search has listed it, with its body cut.
 * @param {Item} may The user's rights. @param {(outcome: string) => void} onChange
 */
export async function openMessage(queue, listed, may, onChange) {
  const path = ["queues", queue.vhost, queue.name, "messages"];
  const message = await whole(path, listed);
  const subject = `message ${identity(message)} of ${named("queue", queue.name, queue.vhost)}`;
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog", { "aria-label": subject }));
  const change = async (/** @type {string} */ route, /** @type {string | undefined} */ to, before = "") => {
    await request("POST", [...path, route], { ids: [message.id], to });
    dialog.close();
    const destination = `the queue ${to ?? message.dead_lettered_from}`;
    onChange(
      before +
        (route === "delete" ? `Deleted message ${message.id}.` : `Moved message ${message.id} to ${destination}.`),
    );
    return "";
  };
  const isMovable = Boolean(message.id) && message.state !== "unacked";
  const origin = message.dead_lettered_from;
  const moveFields = [{ name: "to", label: "To the queue", value: origin ?? "", isRequired: true }];
  const save = async () => download(`${queue.name}-${message.id ?? message.offset}`, new Blob([bodyOf(message)]));
  dialog.append(
    h(
      "div",
      { class: "row spread" },
      h("h2", {}, `Message ${identity(message)}`),
      button("Close", "", async () => dialog.close()),
    ),
    facts(message),
    body(message),
    h(
      "p",
      { class: "row" },
      button("Download the body", "", save),
      isMovable && dangerButton("Delete", subject, () => change("delete", undefined)),
    ),
    // Without a queue named, a dead letter also gets back the exchange and the key that it had.
    isMovable && may.write_default
      ? form(origin ? "Redrive" : "Move", moveFields, ({ to }) => change("redrive", to === origin ? undefined : to))
      : "",
    may.write_default && message.payload_bytes <= SHOWN_BYTES_MAX
      ? resend(queue, message, isMovable && (() => change("delete", undefined, "Sent the edited message. ")))
      : "",
  );
  dialog.addEventListener("close", () => dialog.remove());
  addEventListener("hashchange", () => dialog.close(), { once: true });
  document.body.appendChild(dialog).showModal();
}

/** @param {string[]} path @param {Item} listed @returns {Promise<Item>} */
async function whole(path, { id, offset }) {
  if (!id) {
    const [found] = await get(path, { from: String(offset), count: "1" });
    if (found?.offset === offset) return found;
  } else {
    for await (const line of lines([...path, "search"], { message: id, count: 1 }))
      if (line.message) return line.message;
  }
  throw new Error("The message is no longer there.");
}

/** @param {Item} message */
function facts({ properties: { headers, ...properties }, holder, ...message }) {
  const all = {
    State: stateOf(message),
    Appended: message.appended_at && new Date(message.appended_at).toLocaleString(),
    "Came back": message.returns > 0 && `${message.returns}×`,
    "Due in": typeof message.due_in === "number" && duration(message.due_in),
    "Held by":
      holder &&
      h(
        "span",
        {},
        holder.name ? link(["connections", holder.name], holder.name) : `node ${holder.node}`,
        ` for ${since(message.held_since)}`,
      ),
    Died: death(message),
    "All its deaths": deaths(headers?.["x-death"]),
    Exchange: message.exchange || "(default)",
    "Routing key": message.routing_key,
    Properties: settings(properties),
    Headers: settings(Object.fromEntries(Object.entries(headers ?? {}).filter(([name]) => !DEATH_HEADER.test(name)))),
    Size: bytes(message.payload_bytes),
  };
  return list(Object.fromEntries(Object.entries(all).filter(([, value]) => value)));
}

/** @param {Item} message */
export function stateOf({ state }) {
  return state === "dead" ? "dead, and waiting for its dead-letter exchange" : state;
}

/** Lays out an `x-death` header. A publisher may have put anything there. @param {unknown} header */
function deaths(header) {
  const line = (/** @type {unknown} */ it) => h("div", {}, it instanceof Object ? settings(it) : String(it));
  return header !== undefined && h("div", {}, [header].flat().map(line));
}

/** @param {Item} message */
export function death({ dead_lettered_from: queue, death_reason: reason, died_at: time }) {
  return queue && [`in ${queue}`, reason?.replace("_", " "), time && `${since(time)} ago`].filter(Boolean).join(", ");
}

/** @param {Item} message */
function body(message) {
  const isCut = message.payload_bytes > SHOWN_BYTES_MAX;
  const start = { ...message, payload: isCut ? message.payload.slice(0, SHOWN_BYTES_MAX / 4) : message.payload };
  const digits = hexadecimal(start);
  const notes = [
    digits !== null && "The body is shown in hexadecimal.",
    isCut && "This is its start. The download has all of it.",
  ];
  return h(
    "div",
    {},
    h("pre", { tabindex: 0 }, digits ?? laidOut(start.payload)),
    h("p", { class: "quiet" }, notes.filter(Boolean).join(" ")),
  );
}

/**
 * An edited message is published like any other, so permissions and plugins apply. The original goes only after that.
 * @param {Item} queue @param {Item} message @param {false | (() => Promise<string>)} discard
 */
function resend(queue, message, discard) {
  const { headers = {}, user_id: _, ...properties } = message.properties;
  const own = Object.entries(headers).filter(
    ([name]) => !DEATH_HEADER.test(name) && !["x-delivery-count", "x-delay"].includes(name),
  );
  const { payload, payload_encoding } = message;
  /** @type {Field[]} */
  const fields = [
    { name: "exchange", label: "Exchange", value: "amq.default", isRequired: true },
    { name: "routing_key", label: "Routing key", value: message.dead_lettered_from ?? queue.name },
    {
      name: "headers",
      label: "Headers, in JSON",
      value: own.length > 0 ? JSON.stringify(Object.fromEntries(own)) : "",
    },
    { name: "properties", label: "Properties, in JSON", value: JSON.stringify(properties) },
    {
      name: "payload",
      label: payload_encoding === "string" ? "Body" : "Body, in base64",
      type: "lines",
      value: payload,
    },
    ...(discard
      ? [/** @type {Field} */ ({ name: "discard", label: "Then delete the original", type: "checkbox", value: "on" })]
      : []),
  ];
  /** @type {import("../form.js").Submit} */
  const send = async (values) => {
    // A text area turns every line end into a line feed.
    const text = payload.includes("\r\n") ? values.payload.replace(/\r?\n/g, "\r\n") : values.payload;
    if (!(await publish(queue.vhost, { ...values, payload: text, payload_encoding })))
      throw new Error("'routing_key': no queue took the message.");
    const stays = (/** @type {Error} */ error) =>
      h("span", { class: "warn" }, `Sent, but the original was not deleted: ${error.message}`);
    return values.discard && discard ? discard().catch(stays) : "Sent.";
  };
  return h("details", {}, h("summary", {}, "Edit it and send it again"), form("Send", fields, send, { isKept: true }));
}
