import { get, request } from "../api.js";
import { card, link, view } from "../dom.js";
import { add, addOrReplace, dangerButton, editor, form, hostField, panel } from "../form.js";
import { settings } from "../format.js";
import { actions, pagedTable, table, text } from "../table.js";
import { limitsEditor } from "./limits.js";

/** @import { Column } from "../table.js" */
/** @import { Field } from "../form.js" */

const TAGS = {
  management: "may use this page",
  policymaker: "may also set policies and links",
  monitoring: "may also see all nodes and connections",
  administrator: "may do everything",
  impersonator: "may publish as any user",
};

/** @type {Column[]} */
const USERS = [
  { title: "Name", cell: ({ name }) => link(["users", name], name), sort: "name" },
  { title: "Tags", cell: (user) => user.tags.join(", ") },
  { title: "Has a password", cell: (user) => (user.password_hash ? "yes" : "no") },
  { title: "Limits", cell: (user) => settings(user.limits) },
  actions(({ name }) => [dangerButton("Delete", `the user ${name}`, () => request("DELETE", ["users", name]))]),
];

/** @type {Column[]} */
export const PERMISSIONS = [
  { title: "User", cell: ({ user }) => link(["users", user], user) },
  text("Virtual host", "vhost"),
  text("Configure", "configure"),
  text("Write", "write"),
  text("Read", "read"),
  actions(({ user, vhost }) => [
    dangerButton("Revoke", permissionsOf(user, vhost), () => request("DELETE", ["permissions", vhost, user])),
  ]),
];

/** @type {Column[]} */
const TOPIC_PERMISSIONS = [
  text("Virtual host", "vhost"),
  text("Exchange", "exchange"),
  text("Write", "write"),
  text("Read", "read"),
  actions(({ user, vhost, exchange }) => [
    dangerButton("Revoke", `${permissionsOf(user, vhost)} on ${exchange}`, () =>
      request("DELETE", ["topic-permissions", vhost, user, exchange]),
    ),
  ]),
];

/** @param {import("../main.js").Place} place */
export async function users(place) {
  if (place.path.length > 1) return one(place.path[1]);
  /** @type {Field[]} */
  const fields = [
    { name: "name", label: "Name", isRequired: true },
    { name: "password", label: "Password", type: "password", example: "none, for a certificate" },
    ...tagFields([]),
  ];
  const adder = panel("Add a user", "Add", fields, async ({ name, password, ...values }) => {
    const tags = tagsOf([], values);
    const done = await add(`the user ${name}`, ["users", name], { password, tags });
    const isKeptOut = tags.every((tag) => tag === "impersonator");
    return link(
      ["users", name],
      `${done}${isKeptOut ? " They cannot log in to this page." : ""} They have no permissions yet.`,
    );
  });
  return view("Users", await pagedTable("users", USERS, place), adder);
}

/** @param {string} name */
async function one(name) {
  const path = ["users", name];
  const [user, permissions, topics, hosts] = await Promise.all([
    get(path),
    get([...path, "permissions"]),
    get([...path, "topic-permissions"]),
    get(["rights"]),
  ]);
  /** @type {Field[]} */
  const fields = [
    { name: "password", label: "New password", type: "password", example: "unchanged" },
    ...tagFields(user.tags),
  ];
  const save = async (/** @type {Record<string, string>} */ { password, ...values }) => {
    await request("PUT", path, { password: password || undefined, tags: tagsOf(user.tags, values) });
    return `Saved the user ${name}.`;
  };
  const patterns = (/** @type {string[]} */ ...labels) =>
    labels.map((label) => ({ name: label.toLowerCase(), label, value: ".*" }));
  const topicFields = [
    hostField(hosts),
    { name: "exchange", label: "Exchange", value: "amq.topic", isRequired: true },
    ...patterns("Write", "Read"),
  ];
  return view(
    `User ${name}`,
    editor("Login", name, form("Save", fields, save, { isKept: true })),
    card("Permissions", table(permissions, PERMISSIONS.slice(1))),
    panel(
      "Set permissions",
      "Set",
      [hostField(hosts), ...patterns("Configure", "Write", "Read")],
      ({ vhost, ...grant }) => addOrReplace(permissionsOf(name, vhost), ["permissions", vhost, name], grant),
    ),
    card("Topic permissions", table(topics, TOPIC_PERMISSIONS)),
    panel("Set topic permissions", "Set", topicFields, async ({ vhost, ...grant }) => {
      await request("PUT", ["topic-permissions", vhost, name], grant);
      return `Set ${permissionsOf(name, vhost)} on ${grant.exchange}.`;
    }),
    limitsEditor("user", name, user.limits),
  );
}

/** @param {string[]} own @returns {Field[]} */
function tagFields(own) {
  return Object.entries(TAGS).map(([name, meaning]) => ({
    name,
    label: `${name}: ${meaning}`,
    type: "checkbox",
    value: own.includes(name) ? "on" : "",
  }));
}

/** Tags that give no rights have no field, and stay. @param {string[]} own @param {Record<string, string>} values */
function tagsOf(own, values) {
  return [...Object.keys(TAGS).filter((tag) => values[tag]), ...own.filter((tag) => !Object.hasOwn(TAGS, tag))];
}

/** @param {string} user @param {string} vhost */
function permissionsOf(user, vhost) {
  return `the permissions of ${user} in the virtual host ${vhost}`;
}
