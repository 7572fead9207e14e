// The limits of a user or a virtual host.

import { request } from "../api.js";
import { editor, form } from "../form.js";

/** @import { Item } from "../api.js" */

/** @param {"user" | "vhost"} kind @param {string} holder @param {Item} limits */
export function limitsEditor(kind, holder, limits) {
  /** @type {import("../form.js").Field[]} */
  const fields = ["connections", "channels", ...(kind === "vhost" ? ["queues"] : [])].map((what) => ({
    name: `max-${what}`,
    label: `Most ${what}`,
    type: "number",
    example: "no limit",
    value: limits[`max-${what}`]?.toString(),
  }));
  const save = async (/** @type {Record<string, string>} */ values) => {
    for (const { name } of fields)
      await request("PUT", [`${kind}-limits`, holder, name], { value: values[name] || -1 });
    return "Saved the limits.";
  };
  return editor("Limits", holder, form("Save the limits", fields, save, { isKept: true }));
}
