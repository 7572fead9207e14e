import { request } from "../api.js";
import { h } from "../dom.js";
import { object, panel } from "../form.js";
import { bytes, settings } from "../format.js";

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
export function peekPanel(vhost, queue) {
  /** @type {Field[]} */
  const fields = [
    { name: "count", label: "How many. They go back, which counts as a delivery.", type: "number", value: "1" },
  ];
  return panel("Look at messages", "Get and requeue", fields, async ({ count }) => {
    const get = { count, ackmode: "ack_requeue_true", encoding: "auto", truncate: SHOWN_BYTES_MAX };
    const messages = await request("POST", ["queues", vhost, queue, "get"], get);
    return messages.length > 0 ? h("div", {}, messages.flatMap(describe)) : "No message is ready.";
  });
}

/** @param {Item} message */
function describe({ routing_key, properties, payload, payload_bytes, payload_encoding }) {
  const size = bytes(payload_bytes) + (payload_bytes > SHOWN_BYTES_MAX ? ", cut short" : "");
  const facts = [`Key ${routing_key}`, size, payload_encoding === "base64" && "in base64", settings(properties)];
  return [h("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")), h("pre", {}, payload)];
}
