import { get, request } from "../api.js";
import { badge, card, h, view } from "../dom.js";
import { addOrReplace, dangerButton, hostField, named, object, panel } from "../form.js";
import { settings } from "../format.js";
import { number, table, text } from "../table.js";

/** @import { Item } from "../api.js" */

const KINDS = [
  { path: "policies", title: "Policies", action: "Set a policy", tag: "policymaker" },
  { path: "operator-policies", title: "Operator policies", action: "Set an operator policy", tag: "administrator" },
];

/** @param {import("../main.js").Place} place */
export async function policies(place) {
  const [hosts, ...lists] = await Promise.all([get(["vhosts"]), ...KINDS.map(({ path }) => get([path]))]);
  const sections = KINDS.flatMap(({ path, title, action, tag }, kind) => [
    card(title, table(lists[kind], columns(path, place.is(tag)))),
    place.is(tag) && setter(path, action, hosts),
  ]);
  return view("Policies", sections);
}

/** @param {string} path @param {boolean} mayChange @returns {import("../table.js").Column[]} */
function columns(path, mayChange) {
  const remove = (/** @type {Item} */ { vhost, name }) =>
    mayChange && dangerButton("Delete", named("policy", name, vhost), () => request("DELETE", [path, vhost, name]));
  return [
    text("Name", "name"),
    text("Virtual host", "vhost"),
    text("Pattern", "pattern"),
    text("Applies to", "apply-to"),
    number("Priority", "priority"),
    { title: "Definition", cell: definition },
    { title: "", cell: remove, isNumber: true },
  ];
}

/** @param {Item} policy */
function definition({ definition, keys_without_effect: idle }) {
  return h("div", {}, settings(definition), idle && h("div", {}, badge("warn", `without effect: ${idle.join(", ")}`)));
}

/** @param {string} path @param {string} action @param {Item[]} hosts */
function setter(path, action, hosts) {
  /** @type {import("../form.js").Field[]} */
  const fields = [
    hostField(hosts),
    { name: "name", label: "Name", isRequired: true },
    { name: "pattern", label: "Pattern", example: "^orders\\.", isRequired: true },
    {
      name: "apply-to",
      label: "Applies to",
      choices: ["queues", "exchanges", "all", "classic_queues", "quorum_queues"],
    },
    { name: "priority", label: "Priority", type: "number", value: "0" },
    { name: "definition", label: "Definition, in JSON", example: '{"max-length": 1000}', isRequired: true },
  ];
  return panel(action, "Set", fields, async ({ vhost, name, definition, ...rest }) =>
    addOrReplace(named("policy", name, vhost), [path, vhost, name], {
      ...rest,
      definition: object("Definition", definition),
    }),
  );
}
