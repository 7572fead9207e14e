// Numbers and settings, as people read them.

/** @import { Item } from "./api.js" */

/** @param {number | null | undefined} value */
export function count(value) {
  return value?.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }) ?? "–";
}

/** @param {Item} item @param {"publish" | "deliver" | "ack"} kind */
export function rate(item, kind) {
  return count(item.message_stats[`${kind}_details`].rate);
}

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${count(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} millis */
export function duration(millis) {
  const units = { d: 86_400_000, h: 3_600_000, min: 60_000 };
  const [name, size] = Object.entries(units).find(([, size]) => millis >= 2 * size) ?? ["s", 1000];
  return `${Math.max(0, Math.floor(millis / size))} ${name}`;
}

/** @param {Item} object */
export function settings(object) {
  const pair = (/** @type {[string, unknown]} */ [key, value]) =>
    `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`;
  return Object.entries(object).map(pair).join(", ");
}

/** @param {Item} item A queue or an exchange. */
export function features(item) {
  const flags = ["durable", "exclusive", "auto_delete", "internal"].filter((flag) => item[flag]);
  return flags.join(", ").replace("_", "-");
}
