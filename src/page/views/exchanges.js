import { get, request } from "../api.js";
import { address, card, grid, h, link, list, view } from "../dom.js";
import { add, dangerButton, hostField, named, object, panel } from "../form.js";
import { count, features, settings } from "../format.js";
import { pagedTable, table, text } from "../table.js";
import { publishPanel } from "./messages.js";

/** @import { Item } from "../api.js" */
/** @import { Column } from "../table.js" */

/** What the API calls the exchange with no name. */
const DEFAULT = "amq.default";

/** @type {Column[]} */
const COLUMNS = [
  { title: "Name", cell: (exchange) => exchangeLink(exchange.vhost, exchange.name), sort: "name" },
  text("Virtual host", "vhost"),
  text("Type", "type"),
  { title: "Features", cell: features },
  text("Policy", "policy"),
];

/** @type {Column[]} */
const BINDINGS = [
  { title: "From", cell: (binding) => exchangeLink(binding.vhost, binding.source) },
  { title: "To", cell: (it) => link([`${it.destination_type}s`, it.vhost, it.destination], it.destination) },
  { title: "Key", cell: (binding) => `${binding.routing_key} ${settings(binding.arguments)}` },
  { title: "", cell: (binding) => binding.source && unbindButton(binding), isNumber: true },
];

const BINDINGS_SHOWN_MAX = 500;

const TYPES = [
  ...["direct", "fanout", "topic", "headers"],
  ...["x-consistent-hash", "x-modulus-hash", "x-random", "x-local-random", "x-recent-history"],
];

/** @param {import("../main.js").Place} place */
export async function exchanges(place) {
  if (place.path.length > 2) return one(place.path[1], place.path[2]);
  const [listed, hosts] = await Promise.all([pagedTable("exchanges", COLUMNS, place), get(["vhosts"])]);
  const fields = [
    hostField(hosts),
    { name: "name", label: "Name", isRequired: true },
    { name: "type", label: "Type", choices: TYPES },
    { name: "options", label: "Arguments, in JSON", example: '{"alternate-exchange": "unrouted"}' },
  ];
  const adder = panel("Add an exchange", "Add", fields, async ({ vhost, name, type, options }) => {
    const [path, exchange] = [
      ["exchanges", vhost, name],
      { type, durable: true, arguments: object("Arguments", options) },
    ];
    return link(path, await add(named("exchange", name, vhost), path, exchange));
  });
  return view("Exchanges", listed, adder);
}

/** @param {string} title @param {Item[]} all */
export function bindings(title, all, total = all.length) {
  const shown = all.slice(0, BINDINGS_SHOWN_MAX);
  return card(
    title,
    table(shown, BINDINGS),
    total > shown.length && h("p", { class: "quiet" }, `And ${total - shown.length} more.`),
  );
}

/** @param {string} vhost @param {string} name */
async function one(vhost, name) {
  const path = ["exchanges", vhost, name];
  const [exchange, outward, inward] = await Promise.all([
    get(path),
    get([...path, "bindings", "source"], { page: "1", page_size: String(BINDINGS_SHOWN_MAX) }),
    get([...path, "bindings", "destination"]),
  ]);
  const facts = list({
    "Virtual host": vhost,
    Type: exchange.type,
    Features: features(exchange),
    Arguments: settings(exchange.arguments),
    Policy: exchange.policy,
    ...(exchange.messages_delayed > 0 && { "Delayed messages": count(exchange.messages_delayed) }),
  });
  const loss = () =>
    get(path).then((now) =>
      now.messages_delayed > 0 ? `, with its ${count(now.messages_delayed)} delayed messages` : "",
    );
  const remove = () => request("DELETE", path).then(() => location.assign(address(["exchanges"])));
  const fields = [
    { name: "queue", label: "Queue", isRequired: true },
    { name: "key", label: "Routing key" },
    { name: "options", label: "Arguments, in JSON" },
  ];
  const bind = panel("Bind a queue", "Bind", fields, async ({ queue, key, options }) => {
    const binding = { routing_key: key, arguments: object("Arguments", options) };
    return request("POST", ["bindings", vhost, "e", name, "q", queue], binding).then(() => "Bound.");
  });
  return view(
    name === DEFAULT ? "The default exchange" : `Exchange ${name}`,
    grid(
      card(
        "Settings",
        facts,
        !name.startsWith("amq.") && h("p", {}, dangerButton("Delete", named("exchange", name, vhost), remove, loss)),
      ),
      bindings("Bindings to it", inward),
    ),
    bindings("Bindings from it", outward.items, outward.total_count),
    name !== DEFAULT && bind,
    publishPanel(vhost, name),
  );
}

/** @param {string} vhost @param {string} name */
function exchangeLink(vhost, name) {
  return link(["exchanges", vhost, name || DEFAULT], name || "(default)");
}

/** @param {Item} binding */
function unbindButton({ vhost, source, destination_type, destination, routing_key, properties_key }) {
  const path = ["bindings", vhost, "e", source, destination_type[0], destination, properties_key];
  return dangerButton(
    "Unbind",
    `${destination} by the key "${routing_key}" from ${named("exchange", source, vhost)}`,
    () => request("DELETE", path),
  );
}
