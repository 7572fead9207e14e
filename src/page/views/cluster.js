import { get } from "../api.js";
import { badge, card, grid, h, list, view } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { actions, number, table, text } from "../table.js";
import { clusterPanels, membership, repairButton } from "./members.js";

/** @import { Item } from "../api.js" */

/** Under load a healthy follower is always a few entries behind. */
const LAG_WORTH_NOTING = 100;

/** @type {Record<string, Parameters<typeof badge>>} */
const AGREEMENTS = {
  agreed: ["good", "✓ agree"],
  partial: ["warn", "not all compared"],
  unknown: ["quiet", "not compared yet"],
  diverged: ["bad", "✗ diverged"],
};

/** @param {import("../main.js").Place} place */
export async function cluster(place) {
  const [nodes, groups, members] = await Promise.all([nodeCards(), get(["replicas"]), get(["cluster"])]);
  const mayChange = place.is("administrator");
  const ofNode = (/** @type {Item} */ { node }) => ({
    title: node,
    cell: (/** @type {Item} */ group) => {
      const replica = group.replicas.find((/** @type {Item} */ replica) => replica.node === node);
      return replica ? standing(replica) : "";
    },
  });
  const found = mayChange ? await get(["findings"], { page: "1", page_size: "500" }) : { items: [] };
  const columns = [
    { title: "Virtual host", cell: (/** @type {Item} */ group) => group.vhost ?? h("em", {}, "Users and settings") },
    ...groups[0].replicas.map(ofNode),
    {
      title: "Replicas",
      cell: (/** @type {Item} */ group) => h("span", { title: group.verdict }, badge(...AGREEMENTS[group.agreement])),
    },
    actions(({ vhost }) => found.items.filter((/** @type {Item} */ it) => it.vhost === vhost).map(repairButton)),
  ];
  return view(
    "Cluster",
    nodes,
    membership(members, mayChange),
    card("Who leads, who lags, and whether they agree", table(groups, columns)),
    mayChange && clusterPanels(members, groups),
  );
}

export async function nodeCards() {
  return grid((await get(["nodes"])).map(nodeCard));
}

/** @param {Item} node */
function nodeCard(node) {
  const alarm = (node.disk_free_alarm && "low on disk") || (node.mem_alarm && "low on memory");
  const running = node.being_drained ? badge("warn", "drained") : badge("good", "running");
  const state = node.running && !alarm ? running : badge("bad", alarm || "not answering");
  const facts = node.running && {
    Memory: `${bytes(node.mem_used)} of ${bytes(node.mem_limit)}`,
    "Disk free": bytes(node.disk_free),
    Connections: count(node.sockets_used),
    "Up for": duration(node.uptime),
    ...(node.certificate_expiry && { "Certificate expires in": duration(node.certificate_expiry * 1000 - Date.now()) }),
  };
  return card("", h("h2", { class: "row spread" }, node.name, state), facts && list(facts));
}

/** @param {Item} group */
export function replicas(group) {
  const columns = [
    text("Node", "node"),
    { title: "Role", cell: standing },
    number("Term", "term"),
    number("Written", "last_written"),
    number("Committed", "commit_index"),
    number("Applied", "last_applied"),
    number("Compared at", "snapshot_index"),
    {
      title: "Digest",
      cell: (/** @type {Item} */ replica) => h("code", { title: replica.digest }, replica.digest?.slice(0, 12)),
    },
  ];
  const verdict = h("p", { class: "row" }, badge(...AGREEMENTS[group.agreement]), group.verdict);
  return card("Replicas", table(group.replicas, columns), verdict);
}

/** @param {Item} replica */
function standing({ role, lag, membership }) {
  if (role === "leader") return badge("accent", "★ leader");
  if (membership === "learner" && lag !== null) return badge("warn", `learner, ${count(lag)} behind`);
  if (role !== "follower") return badge("bad", role === "candidate" ? "no leader" : "not answering");
  return lag >= LAG_WORTH_NOTING ? badge("warn", `lags by ${count(lag)}`) : badge("quiet", "follower");
}
