import { get, request } from "../api.js";
import { charts } from "../chart.js";
import { address, badge, card, figures, grid, h, link, list, view } from "../dom.js";
import { add, dangerButton, hostField, named, object, panel } from "../form.js";
import { bytes, contents, count, features, rate, settings } from "../format.js";
import { number, pagedTable, table, text } from "../table.js";
import { replicas } from "./cluster.js";
import { bindings } from "./exchanges.js";
import { browsePanel, publishPanel } from "./messages.js";
import { streamParts } from "./streams.js";

/** @import { Column } from "../table.js" */

/** @type {Column[]} */
const COLUMNS = [
  { title: "Name", cell: (queue) => link(["queues", queue.vhost, queue.name], queue.name), sort: "name" },
  text("Virtual host", "vhost"),
  { title: "Type", cell: (queue) => queue.type },
  { title: "Policy", cell: (queue) => queue.policy },
  number("Ready", "messages_ready"),
  number("Unacked", "messages_unacknowledged"),
  number("Dead", "messages_dlx"),
  number("Consumers", "consumers"),
  { title: "In / s", cell: (queue) => rate(queue, "publish"), isNumber: true },
  { title: "Out / s", cell: (queue) => rate(queue, "deliver"), isNumber: true },
];

/** @type {Column[]} */
const CONSUMERS = [
  text("Tag", "consumer_tag"),
  { title: "Channel", cell: (consumer) => consumer.channel_details.name },
  { title: "User", cell: (consumer) => consumer.channel_details.user },
  { title: "Node", cell: (consumer) => consumer.channel_details.node },
  { title: "State", cell: (consumer) => (consumer.active ? badge("good", "active") : badge("quiet", "waiting")) },
  { title: "Acks", cell: (consumer) => (consumer.ack_required ? "yes" : "no") },
  number("Prefetch", "prefetch_count"),
  { title: "Selector", cell: (consumer) => consumer.arguments["x-selector"] ?? "" },
];

/** @type {Column[]} */
const FATES = [
  { title: "Fate", cell: (it) => it.fate.replaceAll("_", "-") },
  { title: "Reason", cell: (it) => it.reason.replaceAll("_", " ") },
  number("Messages", "count"),
];

/** @param {import("../main.js").Place} place */
export async function queues(place) {
  if (place.path.length > 2) return one(place.path[1], place.path[2]);
  const [listed, hosts] = await Promise.all([pagedTable("queues", COLUMNS, place), get(["vhosts"])]);
  const fields = [
    hostField(hosts),
    { name: "name", label: "Name", isRequired: true },
    { name: "options", label: "Arguments, in JSON", example: '{"x-max-length": 1000}' },
  ];
  const adder = panel("Add a queue", "Add", fields, async ({ vhost, name, options }) => {
    const [path, queue] = [["queues", vhost, name], { durable: true, arguments: object("Arguments", options) }];
    return link(path, await add(named("queue", name, vhost), path, queue));
  });
  return view("Queues", listed, adder);
}

/** @param {string} vhost @param {string} name */
async function one(vhost, name) {
  const path = ["queues", vhost, name];
  const [queue, bound, group] = await Promise.all([get(path), get([...path, "bindings"]), get([...path, "replicas"])]);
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
  const isStream = queue.type === "stream";
  const actions = h(
    "p",
    { class: "row" },
    !isStream && dangerButton("Purge", subject, purge, async () => contents(await get(path), false)),
    dangerButton("Delete", subject, remove, async () => contents(await get(path))),
  );
  const overview = [
    charts(address(path), queue, queue.message_stats),
    grid(card("Settings", facts, actions), bindings("Bindings", bound)),
  ];
  if (isStream) {
    const { totals, readers, browse } = streamParts(queue);
    return view(
      `Stream ${name}`,
      totals,
      ...overview,
      ...readers,
      replicas(group),
      publishPanel(vhost, "amq.default", name),
      browse,
    );
  }
  return view(
    `Queue ${name}`,
    figures({
      Ready: count(queue.messages_ready),
      Delayed: count(queue.messages_delayed),
      Unacked: count(queue.messages_unacknowledged),
      ...(queue.messages_awaiting_room > 0 && { "Due, and waiting for room": count(queue.messages_awaiting_room) }),
      ...(queue.messages_dlx > 0 && { "Dead letters that wait": count(queue.messages_dlx) }),
      "Ready bodies": bytes(queue.message_bytes_ready),
      Consumers: count(queue.consumers),
    }),
    ...overview,
    card("Consumers", table(queue.consumer_details, CONSUMERS)),
    card("Dead-lettered, dropped and refused", table(queue.fates, FATES)),
    replicas(group),
    publishPanel(vhost, "amq.default", name),
    browsePanel(vhost, name),
  );
}
