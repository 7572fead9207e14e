import { get } from "../api.js";
import { charts, history } from "../chart.js";
import { badge, card, figures, h, link, view } from "../dom.js";
import { count } from "../format.js";
import { pagedTable, sentences, table, text } from "../table.js";
import { nodeCards } from "./cluster.js";

/** @import { Item } from "../api.js" */
/** @import { Place } from "../main.js" */

const FINDINGS_SHOWN_MAX = 10;

/** For each kind of finding that is about a queue, the part of its view that helps. @type {Record<string, string[]>} */
const OF_QUEUES = {
  dead_letter_exchange_missing: ["routing"],
  messages_returning: ["messages"],
  consumer_not_acking: [],
  queue_without_consumer: [],
};

/** @param {Item} finding */
function where({ kind, vhost, name }) {
  if (kind in OF_QUEUES)
    return link(
      ["queues", vhost, name, ...OF_QUEUES[kind]],
      name,
      kind === "messages_returning" ? { returns_min: "2" } : {},
    );
  if (kind === "unroutable_publishes") return link(["exchanges"], "Exchanges");
  return kind === "link_failing" ? link(["links"], name, { search: name }) : link(["cluster"], name || "Cluster");
}

/** @type {import("../table.js").Column[]} */
const FINDINGS = [
  { title: "Severity", cell: (it) => badge(it.severity === "error" ? "bad" : "warn", it.severity), sort: "severity" },
  { title: "Where", cell: where, sort: "name" },
  text("Virtual host", "vhost"),
  sentences("Cause", "cause"),
  sentences("Next step", "next_step"),
];

/** @param {Place} place */
export async function overview(place) {
  const [all, found, nodes] = await Promise.all([
    get(["overview"], history(place)),
    get(["findings"], { page: "1", page_size: String(FINDINGS_SHOWN_MAX) }),
    place.is("monitoring") && nodeCards(),
  ]);
  const totals = all.object_totals;
  const rest = found.total_count > FINDINGS_SHOWN_MAX && link(["findings"], "Show all");
  return view(
    "Overview",
    h(
      "p",
      { class: "quiet" },
      `Cluster ${all.cluster_name}, as node ${all.node} sees it. Version ${all.product_version}.`,
    ),
    found.total_count > 0
      ? card(`Findings (${count(found.total_count)})`, table(found.items, FINDINGS), rest)
      : card("", h("span", { class: "good" }, "Nothing is found to be wrong.")),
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
    charts(place, all.queue_totals, all.message_stats),
    nodes,
  );
}

/** @param {Place} place */
export async function findings(place) {
  return view("Findings", await pagedTable("findings", FINDINGS, place, { hint: "Search by name or cause" }));
}

/** What is wrong with one queue. @param {string} vhost @param {string} name */
export async function findingsOfQueue(vhost, name) {
  const found = (await get(["findings"], { name })).filter(
    (/** @type {Item} */ it) => it.kind in OF_QUEUES && it.vhost === vhost && it.name === name,
  );
  const describe = (/** @type {Item} */ it) => h("p", {}, h("strong", { class: "warn" }, it.cause), ` ${it.next_step}`);
  return found.length > 0 && h("section", { class: "card", "data-key": "findings" }, found.map(describe));
}
