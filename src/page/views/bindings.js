// The bindings of a queue or an exchange.

import { request } from "../api.js";
import { card, h, link } from "../dom.js";
import { dangerButton, named, object, panel } from "../form.js";
import { settings } from "../format.js";
import { actions, table } from "../table.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */

/** What the API calls the exchange with no name. */
export const DEFAULT = "amq.default";

export const BINDINGS_SHOWN_MAX = 100;

/** @param {string} title @param {Item[]} all @param {boolean} mayChange */
export function bindings(title, all, mayChange, total = all.length) {
  /** @type {import("../table.js").Column[]} */
  const columns = [
    { title: "From", cell: (binding) => exchangeLink(binding.vhost, binding.source) },
    { title: "To", cell: (it) => link([`${it.destination_type}s`, it.vhost, it.destination], it.destination) },
    { title: "Key", cell: (binding) => `${binding.routing_key} ${settings(binding.arguments)}` },
    actions((binding) => [mayChange && binding.source && unbindButton(binding)]),
  ];
  const shown = all.slice(0, BINDINGS_SHOWN_MAX);
  return card(
    title,
    table(shown, columns),
    total > shown.length && h("p", { class: "quiet" }, `And ${total - shown.length} more.`),
  );
}

/** @param {string} vhost @param {{ queue: string } | { exchange: string }} known The end that the view is of. */
export function bindPanel(vhost, known) {
  /** @type {Field[]} */
  const other =
    "queue" in known
      ? [{ name: "exchange", label: "Exchange", isRequired: true }]
      : [
          { name: "kind", label: "Kind", choices: ["queue", "exchange"] },
          { name: "queue", label: "Name", isRequired: true },
        ];
  const fields = [
    ...other,
    { name: "routing_key", label: "Routing key" },
    { name: "arguments", label: "Arguments, in JSON" },
  ];
  return panel(
    "queue" in known ? "Bind it to an exchange" : "Bind a queue or an exchange",
    "Bind",
    fields,
    async (values) => {
      const { exchange, kind = "queue", queue, routing_key } = /** @type {Item} */ ({ ...values, ...known });
      await request("POST", ["bindings", vhost, "e", exchange, kind[0], queue], {
        routing_key,
        arguments: object("arguments", values.arguments),
      });
      return "Bound.";
    },
  );
}

/** @param {string} vhost @param {string} name */
export function exchangeLink(vhost, name) {
  return link(["exchanges", vhost, name || DEFAULT], name || "(default)");
}

/** @param {Item} binding */
function unbindButton({ vhost, source, destination_type, destination, routing_key, properties_key }) {
  const path = ["bindings", vhost, "e", source, destination_type[0], destination, properties_key];
  const subject = `${destination} by the key "${routing_key}" from ${named("exchange", source, vhost)}`;
  return dangerButton("Unbind", subject, () => request("DELETE", path));
}
