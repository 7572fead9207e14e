import { get, request } from "../api.js";
import { card, view } from "../dom.js";
import { add, addOrReplace, dangerButton, panel } from "../form.js";
import { contents, count, settings } from "../format.js";
import { pagedTable, table, text } from "../table.js";

/** @import { Column } from "../table.js" */
/** @import { Field } from "../form.js" */

/** @type {Column[]} */
const USERS = [
  text("Name", "name"),
  { title: "Tags", cell: (user) => user.tags.join(", ") },
  { title: "Has a password", cell: (user) => (user.password_hash ? "yes" : "no") },
  { title: "Limits", cell: (user) => settings(user.limits) },
  {
    title: "",
    cell: ({ name }) => dangerButton("Delete", `the user ${name}`, () => request("DELETE", ["users", name])),
    isNumber: true,
  },
];

/** @type {Column[]} */
const PERMISSIONS = [
  text("User", "user"),
  text("Virtual host", "vhost"),
  text("Configure", "configure"),
  text("Write", "write"),
  text("Read", "read"),
  {
    title: "",
    cell: ({ user, vhost }) =>
      dangerButton("Revoke", permissionsOf(user, vhost), () => request("DELETE", ["permissions", vhost, user])),
    isNumber: true,
  },
];

/** @type {Column[]} */
const HOSTS = [
  text("Name", "name"),
  text("Description", "description"),
  text("Default queue type", "default_queue_type"),
  { title: "Messages", cell: (host) => count(host.messages), isNumber: true },
  {
    title: "",
    cell: ({ name }) =>
      dangerButton(
        "Delete",
        `the virtual host ${name}`,
        () => request("DELETE", ["vhosts", name]),
        async () => contents(await get(["vhosts", name])),
      ),
    isNumber: true,
  },
];

/** @type {Field[]} */
const USER_FIELDS = [
  { name: "name", label: "Name", isRequired: true },
  { name: "password", label: "Password. If it is empty, it stays as it is.", type: "password" },
  {
    name: "tags",
    label: "Tags. If it is empty, they stay as they are; a comma removes them.",
    example: "management, policymaker, monitoring, administrator",
  },
];

/** @param {import("../main.js").Place} place */
export async function users(place) {
  const [listed, permissions, hosts] = await Promise.all([
    pagedTable("users", USERS, place),
    get(["permissions"]),
    get(["vhosts"]),
  ]);
  const wanted = (place.query.name ?? "").toLowerCase();
  const theirs = permissions.filter((/** @type {import("../api.js").Item} */ it) =>
    it.user.toLowerCase().includes(wanted),
  );
  const patterns = ["Configure", "Write", "Read"].map((label) => ({ name: label.toLowerCase(), label, value: ".*" }));
  const grantFields = [
    { name: "user", label: "User", isRequired: true },
    { name: "vhost", label: "Virtual host", value: "/" },
    ...patterns,
  ];
  return view(
    "Users",
    listed,
    panel("Add or change a user", "Save", USER_FIELDS, ({ name, password, tags }) =>
      addOrReplace(`the user ${name}`, ["users", name], { password: password || undefined, tags: tags || undefined }),
    ),
    card("Permissions", table(theirs, PERMISSIONS)),
    panel("Set permissions", "Set", grantFields, ({ user, vhost, ...grant }) =>
      addOrReplace(permissionsOf(user, vhost), ["permissions", vhost, user], grant),
    ),
    card("Virtual hosts", table(hosts, HOSTS)),
    panel("Add a virtual host", "Add", [{ name: "name", label: "Name", isRequired: true }], ({ name }) =>
      add(`the virtual host ${name}`, ["vhosts", name], {}),
    ),
  );
}

/** @param {string} user @param {string} vhost */
function permissionsOf(user, vhost) {
  return `the permissions of ${user} in the virtual host ${vhost}`;
}
