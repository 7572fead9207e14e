// MQTT's sessions and retained messages.

import { request } from "../api.js";
import { badge, h, link, view } from "../dom.js";
import { dangerButton, named } from "../form.js";
import { bytes } from "../format.js";
import { number, pagedTable, text } from "../table.js";

/** @import { Item } from "../api.js" */
/** @import { Column } from "../table.js" */

/** The most filters that a session's row shows. */
const FILTERS_MAX = 3;

/** @param {Item} session */
function filters({ subscriptions }) {
  const shown = subscriptions.slice(0, FILTERS_MAX).map((/** @type {Item} */ it) => it.filter);
  return [
    ...shown,
    ...(subscriptions.length > FILTERS_MAX ? [`and ${subscriptions.length - FILTERS_MAX} more`] : []),
  ].join(", ");
}

/** @param {string} action @param {string} what @param {string} kind @returns {Column} */
function removal(action, what, kind) {
  const button = (/** @type {Item} */ { vhost, name }) =>
    dangerButton(action, named(what, name, vhost), () => request("DELETE", ["mqtt", kind, vhost, name]));
  return { title: "", cell: button, isNumber: true };
}

/** @type {Column[]} */
const SESSIONS = [
  {
    title: "Client id",
    cell: (it) => (it.queue ? link(["queues", it.vhost, it.queue], it.name) : it.name),
    sort: "name",
  },
  text("Virtual host", "vhost"),
  text("User", "user"),
  { title: "State", cell: (it) => (it.connected ? badge("good", "connected") : badge("quiet", "offline")) },
  { title: "Subscriptions", cell: filters },
  number("Messages", "messages"),
  removal("Delete", "session", "sessions"),
];

/** @type {Column[]} */
const RETAINED = [
  text("Topic", "name"),
  text("Virtual host", "vhost"),
  { title: "Size", cell: (it) => bytes(it.payload_bytes), sort: "payload_bytes", isNumber: true },
  removal("Clear", "topic", "retained"),
];

/** @param {import("../main.js").Place} place */
export async function mqtt(place) {
  if (place.path[1] === "retained") {
    const listed = await pagedTable(["mqtt", "retained"], RETAINED, place);
    return view("Retained messages", h("p", {}, link(["mqtt"], "Show the sessions")), listed);
  }
  const listed = await pagedTable(["mqtt", "sessions"], SESSIONS, place);
  return view("MQTT sessions", h("p", {}, link(["mqtt", "retained"], "Show the retained messages")), listed);
}
