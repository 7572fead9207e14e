import { get, request } from "../api.js";
import { charts, history } from "../chart.js";
import { card, link, view } from "../dom.js";
import { add, dangerButton, editor, form, panel } from "../form.js";
import { contents } from "../format.js";
import { actions, number, pagedTable, table, text } from "../table.js";
import { limitsEditor } from "./limits.js";
import { PERMISSIONS } from "./users.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */
/** @import { Place } from "../main.js" */

/** @type {import("../table.js").Column[]} */
const COLUMNS = [
  { title: "Name", cell: ({ name }) => link(["vhosts", name], name), sort: "name" },
  text("Description", "description"),
  text("Default queue type", "default_queue_type"),
  number("Replicas", "replicas"),
  number("Messages", "messages"),
  actions(({ name, protected_from_deletion: isProtected }) => [
    !isProtected &&
      dangerButton(
        "Delete",
        `the virtual host ${name}`,
        () => request("DELETE", ["vhosts", name]),
        async () => contents(await get(["vhosts", name])),
      ),
  ]),
];

/** @param {Place} place */
export async function virtualHosts(place) {
  if (place.path.length > 1) return one(place);
  const fields = [{ name: "name", label: "Name", isRequired: true }, ...fieldsOf({ replicas: 3 })];
  const adder = panel("Add a virtual host", "Add", fields, (it) =>
    add(`the virtual host ${it.name}`, ["vhosts", it.name], settingsOf(it)),
  );
  return view("Virtual hosts", await pagedTable("vhosts", COLUMNS, place), adder);
}

/** @param {Place} place */
async function one(place) {
  const [path, name] = [place.path, place.path[1]];
  const [host, permissions, [limits]] = await Promise.all([
    get(path, history(place)),
    get([...path, "permissions"]),
    get(["vhost-limits", name]),
  ]);
  const save = (/** @type {Record<string, string>} */ it) =>
    request("PUT", path, settingsOf(it)).then(() => `Saved the virtual host ${name}.`);
  return view(
    `Virtual host ${name}`,
    charts(place, host, host.message_stats),
    editor("Settings", name, form("Save", fieldsOf(host), save, { isKept: true })),
    limitsEditor("vhost", name, limits?.value ?? {}),
    card("Permissions", table(permissions, PERMISSIONS)),
  );
}

/** @param {Item} host @returns {Field[]} */
function fieldsOf(host) {
  return [
    { name: "description", label: "Description", value: host.description },
    {
      name: "default_queue_type",
      label: "Default queue type",
      choices: ["classic", "quorum"],
      value: host.default_queue_type,
    },
    { name: "replicas", label: "Replicas", type: "number", value: String(host.replicas), isRequired: true },
    { name: "tracing", label: "Copy its traffic to the firehose", type: "checkbox", value: host.tracing },
    { name: "protected", label: "Protect it from deletion", type: "checkbox", value: host.protected_from_deletion },
  ];
}

/** @param {Record<string, string>} values */
function settingsOf({ description, default_queue_type, replicas, ...ticks }) {
  return {
    description,
    default_queue_type,
    replicas,
    tracing: "tracing" in ticks,
    protected_from_deletion: "protected" in ticks,
  };
}
