// Publishing a message.

import { request } from "../api.js";
import { h } from "../dom.js";
import { object, panel } from "../form.js";

/** @import { Field } from "../form.js" */

/** @param {string} vhost @param {string} exchange @param {string} [fixedKey] */
export function publishPanel(vhost, exchange, fixedKey) {
  /** @type {Field[]} */
  const fields = [
    ...(fixedKey === undefined ? [{ name: "routing_key", label: "Routing key" }] : []),
    { name: "headers", label: "Headers, in JSON", example: '{"test": true}' },
    { name: "properties", label: "Properties, in JSON", example: '{"content_type": "text/plain"}' },
    { name: "payload", label: "Body", type: "lines", isRequired: true },
  ];
  return panel("Publish a test message", "Publish", fields, async (values) => {
    const isRouted = await publish(vhost, { exchange, routing_key: fixedKey ?? "", ...values }, { delivery_mode: 2 });
    return isRouted ? "Published." : h("span", { class: "warn" }, "No queue took the message.");
  });
}

/**
 * Returns whether a queue has taken the message.
 * @param {string} vhost @param {Record<string, string>} values @returns {Promise<boolean>}
 */
export async function publish(
  vhost,
  { exchange, routing_key, headers, properties, payload, payload_encoding },
  defaults = {},
) {
  const all = {
    ...defaults,
    ...object("properties", properties),
    headers: headers.trim() ? object("headers", headers) : null,
  };
  const message = { routing_key, properties: all, payload, payload_encoding };
  return (await request("POST", ["exchanges", vhost, exchange, "publish"], message)).routed;
}
