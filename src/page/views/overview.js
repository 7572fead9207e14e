import { get } from "../api.js";
import { charts } from "../chart.js";
import { figures, h, view } from "../dom.js";
import { count } from "../format.js";
import { nodeCards } from "./cluster.js";

/** @param {import("../main.js").Place} place */
export async function overview(place) {
  const [all, nodes] = await Promise.all([get(["overview"]), place.is("monitoring") && nodeCards()]);
  const totals = all.object_totals;
  return view(
    "Overview",
    h(
      "p",
      { class: "quiet" },
      `Cluster ${all.cluster_name}, as node ${all.node} sees it. Version ${all.product_version}.`,
    ),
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
