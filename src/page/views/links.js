import { get, request } from "../api.js";
import { badge, h, view } from "../dom.js";
import { addOrReplace, dangerButton, hostField, named, object, panel, typed } from "../form.js";
import { count } from "../format.js";
import { pagedTable, text } from "../table.js";

/** @import { Item } from "../api.js" */
/** @import { Column } from "../table.js" */

const KINDS = ["shovel", "mirror", "federation-upstream", "federation-upstream-set"];

/** @type {Column[]} */
const COLUMNS = [
  text("Name", "name"),
  text("Kind", "kind"),
  text("Virtual host", "vhost"),
  { title: "From", cell: (link) => end(link.src_queue ?? link.src_exchange, link.src_uri) },
  { title: "To", cell: (link) => end(link.dest_queue ?? link.dest_exchange, link.dest_uri) },
  text("Node", "node"),
  { title: "State", cell: state, isText: true, sort: "state" },
  { title: "Lag", cell: (link) => (typeof link.lag === "number" ? count(link.lag) : ""), isNumber: true },
  { title: "Forwarded", cell: (link) => count(link.forwarded ?? 0), isNumber: true },
];

/** @param {import("../main.js").Place} place */
export async function links(place) {
  const mayChange = place.is("policymaker");
  const columns = mayChange ? [...COLUMNS, { title: "", cell: actions, isNumber: true }] : COLUMNS;
  const [hosts, listed] = await Promise.all([get(["vhosts"]), pagedTable("links", columns, place)]);
  return view("Links", listed, mayChange && [shovelPanel(hosts), setter(hosts)]);
}

/** @param {Item} link */
function state({ state, last_error: error }) {
  const shown = badge(state === "running" ? "good" : state === "unused" ? "quiet" : "bad", state);
  const note = state === "unused" ? "No policy uses this upstream." : error && `Last error: ${error}`;
  return h("div", {}, shown, note && h("div", { class: state === "failed" ? "bad" : "quiet" }, note));
}

/** @param {Item[]} hosts */
function shovelPanel(hosts) {
  const example = "amqp:// for this virtual host";
  const ends = [
    { name: "src-uri", label: "From the broker", example },
    { name: "src-queue", label: "From the queue", isRequired: true },
    { name: "dest-uri", label: "To the broker", example },
    { name: "dest-queue", label: "To the queue", isRequired: true },
  ];
  const fields = [hostField(hosts), { name: "name", label: "Name", isRequired: true }, ...ends];
  return panel("Add a shovel between two queues", "Add", fields, ({ vhost, name, ...values }) => {
    const own = `amqp:///${encodeURIComponent(vhost)}`;
    const value = { "src-uri": own, "dest-uri": own, ...typed(ends, values) };
    return addOrReplace(named("shovel", name, vhost), ["parameters", "shovel", vhost, name], { value });
  });
}

/** @param {string | undefined} name @param {string | undefined} uri */
function end(name, uri) {
  return h("div", {}, name, h("div", { class: "quiet wraps" }, uri));
}

/** @param {Item} link */
function actions({ kind, vhost, name, state, src_uri }) {
  const component = kind === "federation" ? "federation-upstream" : kind;
  const [path, subject] = [["parameters", component, vhost, name], named(component, name, vhost)];
  const resume = () => request("POST", [...path, "resume"]);
  return h(
    "div",
    { class: "row" },
    state === "paused" &&
      dangerButton("Resume", subject, resume, async () => `, which reads from ${src_uri ?? "its source"}`),
    dangerButton(kind === "mirror" ? "Promote" : "Delete", subject, () => request("DELETE", path)),
  );
}

/** @param {Item[]} hosts */
function setter(hosts) {
  const example = '{"src-uri": "amqp://", "src-queue": "a", "dest-uri": "amqp://", "dest-queue": "b"}';
  /** @type {import("../form.js").Field[]} */
  const fields = [
    hostField(hosts),
    { name: "kind", label: "Kind", choices: KINDS },
    { name: "name", label: "Name", isRequired: true },
    { name: "value", label: "Settings, in JSON", type: "lines", example, isRequired: true },
  ];
  return panel("Set a link", "Set", fields, async ({ vhost, kind, name, value }) =>
    addOrReplace(named(kind, name, vhost), ["parameters", kind, vhost, name], { value: object("value", value) }),
  );
}
