// Changing the cluster's members and replicas, and repairing a virtual host.

import { get, request } from "../api.js";
import { badge, card, h } from "../dom.js";
import { button, dangerButton, panel } from "../form.js";
import { bytes, count } from "../format.js";
import { actions, number, table, text } from "../table.js";

/** @import { Item } from "../api.js" */

/** For each kind of finding that has one, the repair's name and its route. @type {Record<string, string[]>} */
const REPAIRS = { no_leader: ["Recover", "recovery"], entry_failing: ["Set aside the entry of", "set-aside"] };

/** @param {Item} cluster @param {boolean} mayChange */
export function membership({ nodes, moves }, mayChange) {
  const state = (/** @type {Item} */ { state, awaits_share: awaits }) =>
    badge(
      state === "running" ? "good" : state === "down" ? "bad" : "warn",
      awaits && state === "running" ? "new, and due its share" : state,
    );
  const columns = [
    text("Node", "name"),
    { title: "State", cell: state },
    text("Address", "address"),
    number("Replicas", "replicas"),
    number("Leads", "leads"),
    number("Connections", "connections"),
    actions((node) => (mayChange && nodes.length > 1 ? nodeButtons(node) : [])),
  ];
  const contact = nodes.find((/** @type {Item} */ node) => node.state === "running")?.address;
  const advice =
    nodes.some((/** @type {Item} */ node) => node.state === "down") &&
    h(
      "div",
      {},
      "To replace a node that is gone for good, start a new one with an empty directory and the cluster's secret. Once it is listed here, remove the old one.",
      h("pre", {}, `LOCKSTEP_CLUSTER_SECRET=… lockstep serve --node NEW --peer-addr HOST:PORT --join ${contact}`),
    );
  const rebalance = () => request("POST", ["cluster", "rebalance"]);
  return card(
    "Members",
    table(nodes, columns),
    moves.slice(0, 20).map(describeMove),
    advice,
    mayChange &&
      nodes.length > 1 &&
      h(
        "p",
        {},
        dangerButton(
          "Rebalance",
          "the replicas and leaders",
          rebalance,
          async () => ", which closes the connections of those that move",
        ),
      ),
  );
}

/** @param {Item} node */
function nodeButtons({ name, state }) {
  const [path, subject] = [["cluster", "nodes", name], `node ${name}`];
  return [
    state === "running" &&
      dangerButton(
        "Drain",
        subject,
        () => request("PUT", [...path, "drain"]),
        async () => ", which closes its connections",
      ),
    state === "drained" && button("Resume", subject, () => request("DELETE", [...path, "drain"])),
    state !== "leaving" &&
      dangerButton(
        "Remove",
        subject,
        () => request("DELETE", path),
        async () => " for good, and move its replicas to the others",
      ),
  ];
}

/** @param {Item} move */
function describeMove({ vhost, to, from }) {
  const arriving = to.map(
    (/** @type {Item} */ { node, fetched_bytes: done, snapshot_bytes: total, lag }) =>
      ` to ${node} (${total ? `${bytes(done)} of ${bytes(total)}` : `${count(lag)} entries behind`})`,
  );
  const leaving = from.map((/** @type {string} */ node) => ` off ${node}`);
  return h("p", { class: "warn" }, `Moving ${vhost ?? "users and settings"}${[...arriving, ...leaving].join(",")}`);
}

/** @param {Item} finding */
export function repairButton({ kind, vhost }) {
  if (!(kind in REPAIRS)) return false;
  const [[action, route], subject] = [REPAIRS[kind], `the virtual host ${vhost}`];
  const repair = async () => {
    const { plan, action: what, loss } = await get(["vhosts", vhost, route]);
    if (confirm(`${what}\n\n${loss}\n\nGo ahead?`))
      await request("POST", ["vhosts", vhost, route], undefined, { plan });
  };
  return button(action, subject, repair, "bad");
}

/** @param {Item} cluster @param {Item[]} groups */
export function clusterPanels({ nodes }, groups) {
  const changes = ["add", "remove"];
  const place = panel(
    "Add or remove a replica",
    "Change",
    [
      { name: "change", label: "Change", choices: changes },
      { name: "vhost", label: "Virtual host", value: groups[1]?.vhost, isRequired: true },
      { name: "node", label: "Node", isRequired: true },
    ],
    async ({ change, vhost, node }) => {
      await request(change === "add" ? "PUT" : "DELETE", ["replicas", vhost, node]);
      return "The cluster is making the change.";
    },
  );
  const waive = panel(
    "Let nodes serve without a required plugin",
    "Save",
    [
      { name: "plugin", label: "Plugin", isRequired: true },
      { name: "waived", label: "Waive it. Without the tick it is required again.", type: "checkbox", value: "on" },
    ],
    async ({ plugin, waived }) => {
      await request(waived ? "PUT" : "DELETE", ["cluster", "plugins", plugin, "waiver"]);
      return `The plugin ${plugin} is ${waived ? "waived" : "required"}.`;
    },
  );
  const rename = panel(
    "Rename the cluster",
    "Rename",
    [{ name: "name", label: "Name", isRequired: true }],
    ({ name }) => request("PUT", ["cluster-name"], { name }).then(() => `The cluster is called ${name}.`),
  );
  return [
    nodes.length > 1 && place,
    nodes.some((/** @type {Item} */ node) => node.plugins.length > 0) && waive,
    rename,
  ];
}
