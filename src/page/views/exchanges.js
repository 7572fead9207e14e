import { get, request } from "../api.js";
import { history, ranges, rates } from "../chart.js";
import { address, card, grid, h, link, list, tabs, view } from "../dom.js";
import { add, dangerButton, hostField, named, object, panel, typed } from "../form.js";
import { count, features, settings } from "../format.js";
import { number, pagedTable, perSecond, text } from "../table.js";
import { BINDINGS_SHOWN_MAX, bindings, bindPanel, DEFAULT, exchangeLink } from "./bindings.js";
import { publishPanel } from "./publish.js";
import { routing } from "./routing.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */
/** @import { Place } from "../main.js" */

/** @type {import("../table.js").Column[]} */
const COLUMNS = [
  { title: "Name", cell: (exchange) => exchangeLink(exchange.vhost, exchange.name), sort: "name" },
  text("Virtual host", "vhost"),
  text("Type", "type"),
  { title: "Features", cell: features },
  text("Policy", "policy"),
  number("Delayed", "messages_delayed"),
  perSecond("In / s", "publish_in"),
  perSecond("Out / s", "publish_out"),
];

/** @type {Field[]} */
const ARGUMENTS = [
  { name: "alternate-exchange", label: "Alternate exchange" },
  {
    name: "x-delayed-type",
    label: "How x-delayed-message routes",
    choices: ["", "direct", "fanout", "topic", "headers"],
  },
];

/** @param {Place} place */
export async function exchanges(place) {
  if (place.path.length > 2) return one(place);
  const [listed, rights, { exchange_types: types }] = await Promise.all([
    pagedTable("exchanges", COLUMNS, place),
    get(["rights"]),
    get(["overview"], { columns: "exchange_types" }),
  ]);
  const hosts = rights.filter((/** @type {Item} */ it) => it.configure);
  /** @type {Field[]} */
  const fields = [
    hostField(hosts),
    { name: "name", label: "Name", isRequired: true },
    { name: "type", label: "Type", choices: types.map((/** @type {Item} */ it) => it.name) },
    ...ARGUMENTS,
    { name: "arguments", label: "Other arguments, in JSON", example: '{"hash-header": "user"}' },
    { name: "internal", label: "Internal, so no client publishes to it", type: "checkbox" },
    { name: "auto_delete", label: "Delete it with its last binding", type: "checkbox" },
  ];
  const adder = panel("Add an exchange", "Add", fields, async ({ vhost, name, type, ...values }) => {
    const [path, given] = [
      ["exchanges", vhost, name],
      { ...object("arguments", values.arguments), ...typed(ARGUMENTS, values) },
    ];
    const exchange = {
      type,
      durable: true,
      internal: "internal" in values,
      auto_delete: "auto_delete" in values,
      arguments: given,
    };
    return link(path, await add(named("exchange", name, vhost), path, exchange));
  });
  return view("Exchanges", listed, hosts.length > 0 && adder);
}

/** @param {Place} place */
async function one(place) {
  const [path, [, , name, part]] = [place.path.slice(0, 3), place.path];
  const title = name === DEFAULT ? "The default exchange" : `Exchange ${name}`;
  const top = tabs(place.path, { Overview: path, Routing: [...path, "routing"] });
  return view(title, top, await (part === "routing" ? routing(place) : summary(place)));
}

/** @param {Place} place */
async function summary(place) {
  const [path, [, vhost, name]] = [place.path, place.path];
  const [exchange, outward, inward, [may]] = await Promise.all([
    get(path, history(place)),
    get([...path, "bindings", "source"], { page: "1", page_size: String(BINDINGS_SHOWN_MAX) }),
    get([...path, "bindings", "destination"]),
    get(["rights", vhost, name]),
  ]);
  const facts = list({
    "Virtual host": vhost,
    Type: exchange.type,
    Features: features(exchange),
    Arguments: settings(exchange.arguments),
    Policy: exchange.policy,
    ...(exchange.type === "x-delayed-message" && { "Delayed messages": count(exchange.messages_delayed) }),
  });
  const loss = () =>
    get(path).then((now) =>
      now.messages_delayed > 0 ? `, with its ${count(now.messages_delayed)} delayed messages` : "",
    );
  const remove = () => request("DELETE", path).then(() => location.assign(address(["exchanges"])));
  const mayDelete = may.configure && !name.startsWith("amq.");
  return [
    exchange.message_stats && ranges(place),
    exchange.message_stats && rates(exchange.message_stats, { In: "publish_in", Out: "publish_out" }),
    grid(
      card(
        "Settings",
        facts,
        mayDelete && h("p", {}, dangerButton("Delete", named("exchange", name, vhost), remove, loss)),
      ),
      bindings("Bindings to it", inward, may.write),
    ),
    bindings("Bindings from it", outward.items, may.read, outward.total_count),
    may.read && name !== DEFAULT && bindPanel(vhost, { exchange: name }),
    may.write && !exchange.internal && publishPanel(vhost, name),
  ];
}
