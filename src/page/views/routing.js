// A picture of the routing around an exchange or a queue, laid out by dagre, and the way that a message would take.

import { get, request } from "../api.js";
import { address, card, h, link } from "../dom.js";
import { object, queryForm } from "../form.js";
import { count, messages, rate, settings } from "../format.js";
import { sentences, table } from "../table.js";
import { Graph, layout } from "../vendor/dagre.js";
import { DEFAULT } from "./bindings.js";

/** @import { Item } from "../api.js" */
/** @import { Place } from "../main.js" */

const [CHARACTER_WIDTH, CHARACTERS_MAX] = [7, 28];

/** @type {Record<string, string>} */
const EDGES = { alternate: "no match", dead_letter: "dead letters", link: "" };

/** @param {Place} place */
export async function routing(place) {
  const [kind, vhost, name] = place.path;
  const fields = [
    { name: "exchange", label: "Exchange", value: kind === "exchanges" ? name : DEFAULT, isRequired: true },
    { name: "routing_key", label: "Routing key" },
    { name: "headers", label: "Headers, in JSON", example: '{"region": "EU"}' },
  ];
  const [graph, { trace, error }] = await Promise.all([get(place.path), ask(place)]);
  const cut =
    !graph.complete && h("p", { class: "quiet" }, "Only the nearest are shown. Follow one to see what lies around it.");
  return [
    card("", h("div", { class: "scroll" }, picture(graph, vhost, trace?.steps ?? [])), cut),
    card(
      "Where would a message go? Nothing is published.",
      queryForm("Trace", fields, place, error),
      trace && verdict(trace, vhost),
    ),
  ];
}

/** @param {Place} place @returns {Promise<{ trace?: Item, error?: unknown }>} */
async function ask({ path, query: { exchange, routing_key, headers = "" } }) {
  try {
    const message = { routing_key, properties: { headers: object("headers", headers) } };
    return exchange ? { trace: await request("POST", ["exchanges", path[1], exchange, "trace"], message) } : {};
  } catch (error) {
    return { error };
  }
}

/** @param {Item} trace @param {string} vhost */
function verdict({ queue_count: amount, steps }, vhost) {
  const end = (/** @type {Item | undefined} */ it) => it && link(pathOf(it, vhost), titleOf(it));
  /** @type {import("../table.js").Column[]} */
  const columns = [
    { title: "From", cell: (step) => end(step.from) },
    { title: "To", cell: (step) => end(step.to) ?? "nowhere" },
    sentences("Why", "why"),
    { title: "Bindings", cell: (step) => keysOf(step.bindings ?? []) },
  ];
  const sum =
    amount > 0 ? `It would reach ${count(amount)} queue${amount > 1 ? "s" : ""}.` : "It would reach no queue.";
  return h("div", {}, h("p", { role: "status", class: amount > 0 ? "good" : "bad" }, sum), table(steps, columns));
}

/** @param {Item} graph @param {string} vhost @param {Item[]} steps */
function picture({ nodes, edges }, vhost, steps) {
  const graph = new Graph({ multigraph: true }).setGraph({
    rankdir: "LR",
    marginx: 4,
    marginy: 4,
    nodesep: 16,
    ranksep: 40,
  });
  const widthOf = (/** @type {string[]} */ ...lines) =>
    CHARACTER_WIDTH * Math.max(...lines.map((line) => shortened(line).length));
  for (const [place, node] of nodes.entries())
    graph.setNode(String(place), { width: widthOf(...linesOf(node)) + 20, height: 58 });
  for (const { from, to, kind, bindings } of edges) {
    graph.setEdge(
      String(from),
      String(to),
      { width: widthOf(EDGES[kind] ?? keysOf(bindings)), height: 16, labelpos: "l" },
      kind,
    );
  }
  layout(graph);
  const isSame = (/** @type {Item | undefined} */ left, /** @type {Item} */ right) =>
    left?.kind === right.kind && left?.name === right.name;
  const arrows = edges.map((/** @type {Item} */ { from, to, kind, bindings }) => {
    const [{ points, x, y }, label] = [graph.edge(String(from), String(to), kind), EDGES[kind] ?? keysOf(bindings)];
    const isTaken = steps.some((step) => isSame(step.from, nodes[from]) && isSame(step.to, nodes[to]));
    return h(
      "g",
      { class: `${kind}${isTaken ? " taken" : ""}` },
      h("polyline", {
        points: points.map((/** @type {Item} */ it) => `${it.x},${it.y}`).join(" "),
        "marker-end": "url(#arrow)",
      }),
      label && h("text", { x, y: y + 4 }, h("title", {}, label), shortened(label)),
    );
  });
  const boxes = nodes.map((/** @type {Item} */ node, /** @type {number} */ place) => {
    const [{ x, y, width, height }, lines] = [graph.node(String(place)), linesOf(node)];
    const marks = [
      place === 0 && "centre",
      (node.exists === false || node.state === "failed") && "bad",
      steps.some((step) => isSame(step.to, node)) && "taken",
    ];
    return h(
      "svg:a",
      { href: address(pathOf(node, vhost)), class: marks.filter(Boolean).join(" "), "aria-label": lines.join(", ") },
      h("title", {}, lines[0]),
      h("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: node.kind === "exchange" ? 20 : 3 }),
      lines.map((line, row) => h("text", { x, y: y - 12 + 16 * row, class: row === 0 && "name" }, shortened(line))),
    );
  });
  const head = {
    id: "arrow",
    viewBox: "0 0 8 8",
    refX: 8,
    refY: 4,
    markerWidth: 8,
    markerHeight: 8,
    markerUnits: "userSpaceOnUse",
    orient: "auto",
  };
  const { width, height } = graph.graph();
  return h(
    "svg",
    { class: "graph", width, height },
    h("marker", head, h("polyline", { points: "0,0 8,4 0,8" })),
    arrows,
    boxes,
  );
}

/** @param {Item} node */
function linesOf(node) {
  if (node.exists === false) return [titleOf(node), node.kind, "does not exist"];
  if (node.kind === "exchange")
    return [titleOf(node), `${node.type ?? "direct"} exchange`, `${rate(node, "publish_in")} published / s`];
  if (node.kind !== "queue")
    return [node.name, `${node.kind}, ${node.state}`, `${count(node.forwarded ?? 0)} forwarded`];
  return [
    node.name,
    `${messages(node.messages)}, ${count(node.consumers)} cons.`,
    `${rate(node, "publish")} in, ${rate(node, "deliver")} out / s`,
  ];
}

/** @param {Item} node */
function titleOf({ name }) {
  return name || "(default)";
}

/** @param {Item} node @param {string} vhost */
function pathOf({ kind, name }, vhost) {
  return ["queue", "exchange"].includes(kind) ? [`${kind}s`, vhost, name || DEFAULT, "routing"] : ["links"];
}

/** @param {Item[]} bindings */
function keysOf(bindings) {
  return bindings.map((it) => `${it.routing_key} ${settings(it.arguments)}`.trim()).join(", ");
}

/** @param {string} text */
function shortened(text) {
  return text.length > CHARACTERS_MAX ? `${text.slice(0, CHARACTERS_MAX - 1)}…` : text;
}
