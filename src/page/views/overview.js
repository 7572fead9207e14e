import { get } from "../api.js";
import { charts } from "../chart.js";
import { badge, card, figures, h, link, view } from "../dom.js";
import { count } from "../format.js";
import { table, text } from "../table.js";
import { nodeCards } from "./cluster.js";

const FINDINGS_SHOWN_MAX = 20;
const OF_QUEUES = [
  "dead_letter_exchange_missing",
  "messages_returning",
  "consumer_not_acking",
  "queue_without_consumer",
];

/** @type {import("../table.js").Column[]} */
const FINDINGS = [
  { title: "Severity", cell: (it) => badge(it.severity === "error" ? "bad" : "warn", it.severity) },
  {
    title: "Where",
    cell: (it) => (OF_QUEUES.includes(it.kind) ? link(["queues", it.vhost, it.name], it.name) : it.name),
  },
  text("Virtual host", "vhost"),
  text("Cause", "cause"),
  text("Next step", "next_step"),
];

/** @param {import("../main.js").Place} place */
export async function overview(place) {
  const [all, found, nodes] = await Promise.all([
    get(["overview"]),
    get(["findings"], { page: "1", page_size: String(FINDINGS_SHOWN_MAX) }),
    place.is("monitoring") && nodeCards(),
  ]);
  const totals = all.object_totals;
  return view(
    "Overview",
    h(
      "p",
      { class: "quiet" },
      `Cluster ${all.cluster_name}, as node ${all.node} sees it. Version ${all.product_version}.`,
    ),
    found.total_count > 0 && card(`Findings (${count(found.total_count)})`, table(found.items, FINDINGS)),
    figures({
      Messages: count(all.queue_totals.messages),
      ...(all.queue_totals.messages_parked > 0 && {
        "Dead letters on their way": count(all.queue_totals.messages_parked),
      }),
      Queues: count(totals.queues),
      Exchanges: count(totals.exchanges),
      Connections: count(totals.connections),
      Channels: count(totals.channels),
      Consumers: count(totals.consumers),
    }),
    charts("overview", all.queue_totals, all.message_stats),
    nodes,
  );
}
