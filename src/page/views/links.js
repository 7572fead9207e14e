import { get, request } from "../api.js";
import { badge, card, h, view } from "../dom.js";
import { addOrReplace, dangerButton, hostField, named, object, panel } from "../form.js";
import { count } from "../format.js";
import { table, text } from "../table.js";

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
  { title: "State", cell: (link) => badge(link.state === "running" ? "good" : "bad", link.state) },
  { title: "Lag", cell: (link) => (typeof link.lag === "number" ? count(link.lag) : ""), isNumber: true },
  { title: "Forwarded", cell: (link) => count(link.forwarded ?? 0), isNumber: true },
  text("Last error", "last_error"),
];

/** @param {import("../main.js").Place} place */
export async function links(place) {
  const mayChange = place.is("policymaker");
  const [hosts, all] = await Promise.all([get(["vhosts"]), get(["links"])]);
  const columns = mayChange ? [...COLUMNS, { title: "", cell: actions, isNumber: true }] : COLUMNS;
  return view("Links", card("", table(all, columns)), mayChange && setter(hosts));
}

/** @param {string | undefined} name @param {string | undefined} uri */
function end(name, uri) {
  return h("div", {}, name, h("div", { class: "quiet" }, uri));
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
    addOrReplace(named(kind, name, vhost), ["parameters", kind, vhost, name], { value: object("Settings", value) }),
  );
}
