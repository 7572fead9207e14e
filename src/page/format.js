// Numbers and settings, as people read them.

/** @import { Item } from "./api.js" */

/** Control characters, other than those that lay text out. */
const UNPRINTABLE = /[^\P{Cc}\t\n\r]/u;

/** @param {number | null | undefined} value */
export function count(value) {
  return value?.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }) ?? "–";
}

/** @param {Item} item @param {string} kind */
export function rate(item, kind) {
  return count(item.message_stats?.[`${kind}_details`].rate ?? 0);
}

/** @param {number | null | undefined} time In milliseconds since 1970. */
export function since(time) {
  return time ? duration(Date.now() - time) : "";
}

/** @param {number} amount */
export function messages(amount) {
  return `${count(amount)} message${amount === 1 ? "" : "s"}`;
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
    `${key}: ${typeof value === "string" && !UNPRINTABLE.test(value) ? value : JSON.stringify(value)}`;
  return Object.entries(object).map(pair).join(", ");
}

/** @param {Item} item A queue or an exchange. */
export function features(item) {
  const flags = ["durable", "exclusive", "auto_delete", "internal"].filter((flag) => item[flag]);
  return flags.join(", ").replace("_", "-");
}

/** @param {Item} message */
export function bodyOf({ payload, payload_encoding }) {
  return payload_encoding === "string"
    ? new TextEncoder().encode(payload)
    : Uint8Array.from(atob(payload), (it) => it.charCodeAt(0));
}

/** The bytes of a body in hexadecimal, unless it is printable text. @param {Item} message */
export function hexadecimal(message) {
  if (message.payload_encoding === "string" && !UNPRINTABLE.test(message.payload)) return null;
  return Array.from(bodyOf(message), (byte) => byte.toString(16).padStart(2, "0").toUpperCase()).join(" ");
}

/** Describes what a deletion would lose. @param {Item} holder A queue or a virtual host. @param {boolean} [hasUnacked] */
export function contents(holder, hasUnacked = true) {
  const amounts = [
    `${count(holder.messages_ready)} ready`,
    `${count(holder.messages_delayed)} delayed`,
    hasUnacked && `${count(holder.messages_unacknowledged)} unacked`,
    holder.messages_dlx > 0 && `${count(holder.messages_dlx)} dead-lettered`,
  ];
  return `, with its ${new Intl.ListFormat("en").format(amounts.filter((it) => it !== false))} messages`;
}
