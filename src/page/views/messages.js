import { get, request } from "../api.js";
import { h } from "../dom.js";
import { dangerButton, object, panel } from "../form.js";
import { bytes, duration, settings } from "../format.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */

const SHOWN_BYTES_MAX = 10_000;

/** @param {string} vhost @param {string} exchange @param {string} [fixedKey] */
export function publishPanel(vhost, exchange, fixedKey) {
  /** @type {Field[]} */
  const fields = [
    ...(fixedKey === undefined ? [{ name: "key", label: "Routing key" }] : []),
    { name: "headers", label: "Headers, in JSON", example: '{"test": true}' },
    { name: "payload", label: "Body", type: "lines" },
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
    { name: "state", label: "Which", choices: ["ready", "delayed", "unacked"] },
    { name: "offset", label: "How many to pass over", type: "number", value: "0", isRequired: true },
    { name: "count", label: "How many to show", type: "number", value: "10", isRequired: true },
    { name: "to", label: "The queue that Move sends to", example: "the one it was dead-lettered from" },
  ];
  return panel("Browse messages", "Show", fields, async ({ state, offset, count, to }) => {
    const messages = await get(path, { state, offset, count, truncate: String(SHOWN_BYTES_MAX) });
    const described = messages.map((/** @type {Item} */ message) => describe(message, path, to));
    return messages.length > 0 ? h("div", {}, described) : `No message is ${state} there.`;
  });
}

/** @param {Item} message @param {string[]} path @param {string} to */
function describe(message, path, to) {
  const { id, state, returns, due_in, routing_key, properties, payload, payload_bytes, payload_encoding } = message;
  const facts = [
    id,
    `Key ${routing_key}`,
    bytes(payload_bytes) + (payload_bytes > SHOWN_BYTES_MAX ? ", cut short" : ""),
    payload_encoding === "base64" && "in base64",
    returns > 0 && `came back ${returns}×`,
    due_in !== null && `due in ${duration(due_in)}`,
    settings(properties),
  ];
  const block = h("div", {}, h("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")), h("pre", {}, payload));
  const change = (/** @type {string} */ action, /** @type {string} */ route, /** @type {string} */ subject) =>
    dangerButton(action, subject, () =>
      request("POST", [...path, route], { ids: [id], to: to || null }).then(() => block.remove()),
    );
  const destination = to || message.dead_lettered_from;
  const move = destination && change("Move", "redrive", `message ${id} to ${destination}`);
  if (state !== "unacked") block.append(h("p", { class: "row" }, move, change("Discard", "delete", `message ${id}`)));
  return block;
}
