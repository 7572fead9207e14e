// Definitions and backups, out and in.

import { get, getFile, request, upload } from "../api.js";
import { badge, download, h, view } from "../dom.js";
import { editor, form, told } from "../form.js";
import { count, messages } from "../format.js";
import { sentences, table, text } from "../table.js";

/** @import { Item } from "../api.js" */
/** @import { Field, Submit } from "../form.js" */

const CHANGES_SHOWN_MAX = 200;

/** @type {Record<string, Parameters<typeof badge>[0]>} */
const TONES = { add: "good", change: "warn", delete: "bad", keep: "quiet" };

/** @type {import("../table.js").Column[]} */
const CHANGES = [
  { title: "Action", cell: ({ action }) => badge(TONES[action], action) },
  text("Section", "section"),
  text("Virtual host", "vhost"),
  text("Name", "name"),
  sentences("Detail", "detail"),
];

/** @type {Field} */
const FILE = { name: "file", label: "File", type: "file", isRequired: true };

/** @type {Field[]} */
const RESTORE = [
  FILE,
  { name: "vhost", label: "Only this virtual host", example: "all" },
  { name: "queue", label: "Only this queue of it", example: "all" },
  { name: "as", label: "Under the name", example: "its own" },
  { name: "appends", label: "Add to queues that hold messages", type: "checkbox" },
];

export async function definitions() {
  const names = (await get(["rights"])).map((/** @type {Item} */ host) => host.name);
  /** @type {Field} */
  const host = { name: "vhost", label: "Virtual host", choices: ["", ...names], example: "all, with the users" };
  /** @type {Field} */
  const prune = { name: "prune", label: "Delete what the file lacks, unless it is in use", type: "checkbox" };
  const previews = {
    "Preview the changes": /** @type {Submit} */ (
      async (...parts) => describe("Nothing has been changed.", await send(true, ...parts))
    ),
  };
  return view(
    "Definitions",
    editor(
      "Export",
      "",
      form("Download the definitions", [host], ({ vhost }) => save("definitions.json", pathOf(vhost))),
    ),
    editor("Import", "", form("Import", [FILE, host, prune], importFile, { previews })),
    editor(
      "Back up the definitions and the messages",
      "",
      form("Download a backup", [], () => save("lockstep.backup", ["backup"])),
    ),
    editor("Restore", "", form("Restore", RESTORE, restore)),
  );
}

/** @param {string} vhost */
function pathOf(vhost) {
  return vhost ? ["definitions", vhost] : ["definitions"];
}

/** @param {string} name @param {string[]} path */
async function save(name, path) {
  download(name, await getFile(path));
  return `Downloaded ${name}. It may hold passwords and their hashes.`;
}

/** @param {boolean} isDry @param {Record<string, string>} values @param {HTMLFormElement} element */
function send(isDry, { vhost, prune }, element) {
  return upload(pathOf(vhost), element.file.files[0], { dry_run: String(isDry), prune: String(Boolean(prune)) });
}

/** @type {Submit} */
async function importFile(...parts) {
  const planned = await send(true, ...parts);
  if (!confirm(`Import the file? ${sums(planned.changes)}`)) throw new Error("Nothing has been changed.");
  return describe("Imported.", { ...planned, ...(await send(false, ...parts)) });
}

/** @param {Item[]} changes */
function sums(changes) {
  const parts = [...Map.groupBy(changes, (it) => it.action)].map(
    ([action, all]) => `${count(all.length)} to ${action}`,
  );
  return parts.length > 0 ? `It has ${new Intl.ListFormat("en").format(parts)}.` : "It matches the cluster.";
}

/** @param {string} done @param {Item} answer */
function describe(done, answer) {
  const shown = answer.changes.toSorted((/** @type {Item} */ left, /** @type {Item} */ right) =>
    right.action.localeCompare(left.action),
  );
  return h(
    "div",
    {},
    h("p", {}, told(`${done} ${sums(answer.changes)}`, answer)),
    shown.length > 0 && table(shown.slice(0, CHANGES_SHOWN_MAX), CHANGES),
  );
}

/** @type {Submit} */
async function restore({ file: _, appends, ...selection }, element) {
  const file = element.file.files[0];
  if (!confirm(`Restore ${file.name} into this cluster?`)) throw new Error("Nothing has been changed.");
  const given = Object.fromEntries(Object.entries(selection).filter(([, value]) => value));
  const id = [file.name, file.size, file.lastModified].join();
  const answer = await upload(["restore"], file, { ...given, id, append: String(Boolean(appends)), keep: "true" });
  // The progress is forgotten only now, so that a repeat after a lost answer adds nothing twice.
  for (const { vhost, progress } of answer.kept) {
    await request("DELETE", ["restore", vhost, progress]).catch(() =>
      answer.not_honoured.push(`another restore of this file may add nothing to the virtual host ${vhost}`),
    );
  }
  const resumed = answer.resumed ? "An earlier try had begun, and this one went on from there. " : "";
  const paused = answer.paused.length > 0 ? ` These links are paused: ${answer.paused.join(", ")}.` : "";
  return told(`${resumed}Restored ${messages(answer.messages)}.${paused}`, answer);
}
