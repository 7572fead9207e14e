import { get, request } from "../api.js";
import { charts, history, trend } from "../chart.js";
import { address, card, figures, grid, h, link, list, tabs, view } from "../dom.js";
import { add, dangerButton, hostField, named, object, panel, typed } from "../form.js";
import { bytes, contents, count, duration, features, settings } from "../format.js";
import { actions, number, pagedTable, perSecond, table, text } from "../table.js";
import { bindings, bindPanel } from "./bindings.js";
import { replicas } from "./cluster.js";
import { CONSUMERS, closeButton } from "./connections.js";
import { findingsOfQueue } from "./overview.js";
import { publishPanel } from "./publish.js";
import { routing } from "./routing.js";
import { search } from "./search.js";
import { streamParts } from "./streams.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */
/** @import { Place } from "../main.js" */
/** @import { Column } from "../table.js" */

const CONSUMERS_SHOWN_MAX = 200;

/** @param {Item} queue */
const oldest = ({ oldest_message_age: age }) => (typeof age === "number" ? duration(age) : "–");

/** @type {Column[]} */
const COLUMNS = [
  { title: "Name", cell: (queue) => link(["queues", queue.vhost, queue.name], queue.name), sort: "name" },
  text("Virtual host", "vhost"),
  number("Ready", "messages_ready"),
  { title: "Last 10 min", cell: trend, isNumber: true, sort: "messages_details.rate" },
  { title: "Oldest", cell: oldest, isNumber: true, sort: "oldest_message_age" },
  number("Delayed", "messages_delayed"),
  number("Unacked", "messages_unacknowledged"),
  number("Dead, waiting", "messages_dlx"),
  number("Consumers", "consumers"),
  perSecond("In / s", "publish"),
  perSecond("Out / s", "deliver"),
  text("Type", "type"),
  { title: "Policy", cell: (queue) => queue.policy },
];

/** @type {Column[]} */
const FATES = [
  { title: "Fate", cell: (it) => it.fate.replaceAll("_", "-") },
  { title: "Reason", cell: (it) => it.reason.replaceAll("_", " ") },
  number("Messages", "count"),
];

/** @type {Field[]} */
const ARGUMENTS = [
  {
    name: "x-queue-type",
    label: "Type",
    choices: ["", "classic", "quorum", "stream"],
    example: "the virtual host's default",
  },
  { name: "x-message-ttl", label: "Message TTL, in milliseconds", type: "number" },
  { name: "x-dead-letter-exchange", label: "Dead-letter exchange", example: "amq.default, or another" },
  { name: "x-dead-letter-routing-key", label: "Dead-letter routing key" },
  { name: "x-delivery-limit", label: "Delivery limit", type: "number" },
  { name: "x-max-length", label: "Most messages", type: "number" },
  { name: "x-max-length-bytes", label: "Most bytes", type: "number" },
  {
    name: "x-overflow",
    label: "When it is full",
    choices: ["", "reject-publish", "reject-publish-dlx"],
    example: "drop-head",
  },
  { name: "x-max-priority", label: "Highest priority", type: "number" },
  { name: "x-max-age", label: "A stream's retention", example: "7D" },
  { name: "x-single-active-consumer", label: "Single active consumer", type: "checkbox" },
];

/** @param {Place} place */
export async function queues(place) {
  if (place.path.length > 2) return one(place);
  const query = { lengths_age: "600", lengths_incr: "30" };
  const [listed, rights] = await Promise.all([pagedTable("queues", COLUMNS, place, { query }), get(["rights"])]);
  const hosts = rights.filter((/** @type {Item} */ it) => it.configure);
  /** @type {Field[]} */
  const fields = [
    hostField(hosts),
    { name: "name", label: "Name", isRequired: true },
    ...ARGUMENTS,
    { name: "auto_delete", label: "Delete it when its last consumer leaves", type: "checkbox" },
    { name: "arguments", label: "Other arguments, in JSON", example: '{"x-expires": 60000}' },
  ];
  const adder = panel("Add a queue", "Add", fields, async ({ vhost, name, ...values }) => {
    const given = { ...object("arguments", values.arguments), ...typed(ARGUMENTS, values) };
    if (given["x-dead-letter-exchange"] === "amq.default") given["x-dead-letter-exchange"] = "";
    const [path, queue] = [
      ["queues", vhost, name],
      { durable: true, auto_delete: "auto_delete" in values, arguments: given },
    ];
    return link(path, await add(named("queue", name, vhost), path, queue));
  });
  return view("Queues", listed, hosts.length > 0 && adder);
}

/** @param {Place} place */
async function one(place) {
  const [path, [, vhost, name, part]] = [place.path.slice(0, 3), place.path];
  const [queue, [may]] = await Promise.all([get(path, part ? {} : history(place)), get(["rights", vhost, name])]);
  const top = tabs(place.path, {
    Overview: path,
    Messages: may.read && [...path, "messages"],
    Routing: [...path, "routing"],
  });
  const show = () => {
    if (part === "messages") return search(place, queue, may);
    return part === "routing" ? routing(place) : summary(place, queue, may);
  };
  return view(`${queue.type === "stream" ? "Stream" : "Queue"} ${name}`, top, await show());
}

/** @param {Place} place @param {Item} queue @param {Item} may The user's rights. */
async function summary(place, queue, may) {
  const [path, { vhost, name }, isStream] = [place.path, queue, queue.type === "stream"];
  const [bound, group, found] = await Promise.all([
    get([...path, "bindings"]),
    get([...path, "replicas"]),
    findingsOfQueue(vhost, name),
  ]);
  const facts = list({
    "Virtual host": vhost,
    Type: queue.type,
    Features: features(queue),
    Arguments: settings(queue.arguments),
    Policies: [queue.policy, queue.operator_policy].filter(Boolean).join(", "),
    "Set by policy": settings(queue.effective_policy_definition),
    Deduplication: queue.deduplication.ids + queue.deduplication.duplicates > 0 ? settings(queue.deduplication) : "",
  });
  const remove = () => request("DELETE", path).then(() => location.assign(address(["queues"])));
  const [subject, purge] = [named("queue", name, vhost), () => request("DELETE", [...path, "contents"])];
  const buttons = h(
    "p",
    { class: "row" },
    may.read && !isStream && dangerButton("Purge", subject, purge, async () => contents(await get(path), false)),
    may.configure && dangerButton("Delete", subject, remove, async () => contents(await get(path))),
  );
  const { totals, clients } = isStream ? streamParts(queue, may) : queueParts(queue, place);
  return [
    found,
    totals,
    ...charts(place, queue, queue.message_stats),
    ...clients,
    grid(card("Settings", facts, buttons), bindings("Bindings", bound, may.write)),
    replicas(group),
    may.write && bindPanel(vhost, { queue: name }),
    may.write_default && publishPanel(vhost, "amq.default", name),
  ];
}

/** @param {Item} queue @param {Place} place */
function queueParts(queue, place) {
  const totals = figures({
    Ready: count(queue.messages_ready),
    "The oldest has waited": oldest(queue),
    Delayed: count(queue.messages_delayed),
    Unacked: count(queue.messages_unacknowledged),
    ...(queue.messages_awaiting_room > 0 && { "Due, and waiting for room": count(queue.messages_awaiting_room) }),
    ...(queue.messages_dlx > 0 && { "Dead letters that wait for their exchange": count(queue.messages_dlx) }),
    "Ready bodies": bytes(queue.message_bytes_ready),
    Consumers: count(queue.consumers),
  });
  const close = actions(({ channel_details: it }) => [
    closeButton({ ...it, name: it.connection_name, vhost: queue.vhost }, place),
  ]);
  const consumers = card(
    "Consumers",
    table(queue.consumer_details.slice(0, CONSUMERS_SHOWN_MAX), [...CONSUMERS, close]),
  );
  return {
    totals,
    clients: [
      consumers,
      queue.fates.length > 0 && card("Dead-lettered, dropped and refused", table(queue.fates, FATES)),
    ],
  };
}
