import { get, request } from "../api.js";
import { badge, card, h, link, tabs, view } from "../dom.js";
import { addOrReplace, dangerButton, editor, form, hostField, named, object, panel, told } from "../form.js";
import { count, settings } from "../format.js";
import { actions, number, pagedTable, table, text } from "../table.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */

const KINDS = {
  user: { path: "policies", title: "Policies", action: "Set a policy", tag: "policymaker" },
  operator: {
    path: "operator-policies",
    title: "Operator policies",
    action: "Set an operator policy",
    tag: "administrator",
  },
};
const TARGETS = ["queues", "exchanges", "all", "classic_queues", "quorum_queues", "streams"];
const MATCHES_SHOWN_MAX = 50;

/** @param {import("../main.js").Place} place */
export async function policies(place) {
  const [, given, vhost, name] = place.path;
  const kind = given === "operator" ? "operator" : "user";
  const { path, title, action, tag } = KINDS[kind];
  if (name) return one([path, vhost, name]);
  const mayChange = place.is(tag);
  /** @type {import("../table.js").Column[]} */
  const columns = [
    {
      title: "Name",
      cell: (it) => (mayChange ? link(["policies", kind, it.vhost, it.name], it.name) : it.name),
      sort: "name",
    },
    text("Virtual host", "vhost"),
    text("Pattern", "pattern"),
    text("Applies to", "apply-to"),
    number("Priority", "priority"),
    { title: "Definition", cell: definition, isText: true },
    actions((it) => [
      mayChange &&
        dangerButton("Delete", named("policy", it.name, it.vhost), () => request("DELETE", [path, it.vhost, it.name])),
    ]),
  ];
  const [hosts, listed] = await Promise.all([get(["vhosts"]), pagedTable(path, columns, place)]);
  const fields = [hostField(hosts), { name: "name", label: "Name", isRequired: true }, ...fieldsOf({ priority: 0 })];
  const setter = panel(
    action,
    "Set",
    fields,
    (it) => addOrReplace(named("policy", it.name, it.vhost), [path, it.vhost, it.name], policyOf(it)),
    {
      previews: { "Show what it matches": (it) => matches([path, it.vhost, it.name], policyOf(it)) },
    },
  );
  return view(
    title,
    tabs(place.path, { Policies: ["policies"], "Operator policies": ["policies", "operator"] }),
    listed,
    mayChange && setter,
  );
}

/** @param {string[]} path The policy's in the API. */
async function one(path) {
  const policy = await get(path);
  const subject = named("policy", policy.name, policy.vhost);
  const fields = form(
    "Save",
    fieldsOf(policy),
    async (it) => told(`Saved ${subject}.`, await request("PUT", path, policyOf(it))),
    {
      isKept: true,
      previews: { "Show what it would match": (it) => matches(path, policyOf(it)) },
    },
  );
  return view(
    `Policy ${policy.name}`,
    editor("Settings", subject, fields),
    card("What it matches now", await matches(path, policy)),
  );
}

/** @param {Item} policy @returns {Field[]} */
function fieldsOf(policy) {
  const value = policy.definition && JSON.stringify(policy.definition, null, 2);
  return [
    { name: "pattern", label: "Pattern", example: "^orders\\.", value: policy.pattern, isRequired: true },
    { name: "apply-to", label: "Applies to", choices: TARGETS, value: policy["apply-to"] },
    { name: "priority", label: "Priority", type: "number", value: String(policy.priority), isRequired: true },
    {
      name: "definition",
      label: "Definition, in JSON",
      type: "lines",
      example: '{"max-length": 1000}',
      value,
      isRequired: true,
    },
  ];
}

/** @param {Record<string, string>} values */
function policyOf({ pattern, "apply-to": target, priority, definition }) {
  return { pattern, "apply-to": target, priority, definition: object("definition", definition) };
}

/** @param {string[]} path @param {Item} policy */
async function matches(path, policy) {
  const [[, vhost, name], query] = [path, { page: "1", page_size: String(MATCHES_SHOWN_MAX) }];
  const { items, total_count: total } = await request("POST", [...path, "matches"], policy, query);
  /** @type {import("../table.js").Column[]} */
  const columns = [
    { title: "Name", cell: (it) => link([`${it.kind}s`, vhost, it.name], it.name) },
    text("Kind", "kind"),
    {
      title: "Policy that applies",
      cell: (it) => (it.policy === name ? badge("good", "this one") : (it.policy ?? "none")),
    },
  ];
  return h("div", {}, h("p", {}, `Matches: ${count(total)}.`), total > 0 && table(items, columns));
}

/** @param {Item} policy */
function definition({ definition, keys_without_effect: idle }) {
  return h("div", {}, settings(definition), idle && h("div", {}, badge("warn", `without effect: ${idle.join(", ")}`)));
}
