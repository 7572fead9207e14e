import { get, request } from "../api.js";
import { h } from "../dom.js";
import { dangerButton, named, object, panel } from "../form.js";
import { bytes, duration, hexadecimal, settings } from "../format.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */

export const SHOWN_BYTES_MAX = 10_000;

/** @param {string} vhost @param {string} exchange @param {string} [fixedKey] */
export function publishPanel(vhost, exchange, fixedKey) {
  /** @type {Field[]} */
  const fields = [
    ...(fixedKey === undefined ? [{ name: "key", label: "Routing key" }] : []),
    { name: "headers", label: "Headers, in JSON", example: '{"test": true}' },
    { name: "payload", label: "Body", type: "lines", isRequired: true },
  ];
  return panel("Publish a test message", "Publish", fields, async ({ key, headers, payload }) => {
    const properties = { delivery_mode: 2, headers: headers.trim() ? object("Headers", headers) : null };
    const message = { routing_key: fixedKey ?? key, properties, payload, payload_encoding: "string" };
    const { routed } = await request("POST", ["exchanges", vhost, exchange, "publish"], message);
    return routed ? "Published." : h("span", { class: "warn" }, "No queue took the message.");
  });
}

/** @param {string} vhost @param {string} queue */
export function browsePanel(vhost, queue) {
  const path = ["queues", vhost, queue, "messages"];
  /** @type {Field[]} */
  const fields = [
    { name: "state", label: "Which", choices: ["ready", "delayed", "unacked", "dead"] },
    { name: "offset", label: "How many to pass over", type: "number", value: "0", isRequired: true },
    { name: "count", label: "How many to show", type: "number", value: "10", isRequired: true },
    { name: "to", label: "The queue that Move sends to", example: "the one it was dead-lettered from" },
  ];
  const show = async (/** @type {Record<string, string>} */ { state, offset, count }) => {
    const messages = await get(path, { state, offset, count, truncate: String(SHOWN_BYTES_MAX) });
    const described = messages.map((/** @type {Item} */ message) => describe(message, path));
    return messages.length > 0 ? h("div", {}, described) : `No message is ${state} there.`;
  };
  return panel("Browse messages", "Show", fields, show, true);
}

/** @param {Item} message @param {(string | false)[]} place What tells the message from the others. */
export function messageBlock(message, place) {
  const [{ routing_key, properties, payload, payload_bytes }, digits] = [message, hexadecimal(message)];
  const facts = [
    ...place,
    `Key ${routing_key}`,
    bytes(payload_bytes) + (payload_bytes > SHOWN_BYTES_MAX ? ", cut short" : ""),
    digits !== null && "in hexadecimal",
    settings(properties),
  ];
  return h("div", {}, h("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")), h("pre", {}, digits ?? payload));
}

/** @param {Item} message @param {string[]} path */
function describe(message, path) {
  const { id, state, returns, due_in } = message;
  const place = [id, returns > 0 && `came back ${returns}×`, due_in !== null && `due in ${duration(due_in)}`];
  const block = messageBlock(message, place);
  const subject = `message ${id} of ${named("queue", path[2], path[1])}`;
  const change = (/** @type {string} */ route, /** @type {string | undefined} */ to) =>
    request("POST", [...path, route], { ids: [id], to }).then(() => block.remove());
  const typed = () => block.closest("form")?.to.value || undefined;
  const destination = async () => {
    const queue = typed() ?? message.dead_lettered_from;
    if (!queue) throw new Error("This message was never dead-lettered, so name the queue that Move sends to.");
    return ` to the queue ${queue}`;
  };
  const move = dangerButton("Move", subject, () => change("redrive", typed()), destination);
  const discard = dangerButton("Discard", subject, () => change("delete", undefined));
  if (state !== "unacked") block.append(h("p", { class: "row" }, move, discard));
  return block;
}
