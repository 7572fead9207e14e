// What the view of a stream has in the place of a queue's counts and consumers.

import { request } from "../api.js";
import { badge, card, figures, h } from "../dom.js";
import { dangerButton, panel } from "../form.js";
import { bytes, count } from "../format.js";
import { actions, number, table, text, token } from "../table.js";

/** @import { Item } from "../api.js" */
/** @import { Column } from "../table.js" */

/** @type {Column[]} */
const READERS = [
  token("Tag", "consumer_tag"),
  text("Name", "reader_name"),
  { title: "Connection", cell: (reader) => reader.channel_details.connection_name },
  { title: "Node", cell: (reader) => reader.channel_details.node },
  { title: "State", cell: (reader) => (reader.active ? badge("good", "active") : badge("quiet", "waiting")) },
  number("Next offset", "offset"),
  number("Lag", "offset_lag"),
];

const STORED_OFFSETS = [text("Name", "name"), number("Offset", "offset"), number("Lag", "offset_lag")];
const PRODUCERS = [text("Name", "name"), number("Last publishing id", "sequence")];

/** The most rows in a table of names, which clients may store by the thousand. */
const NAMES_MAX = 200;

/** @param {Item} stream @param {Item} may The user's rights. */
export function streamParts(stream, may) {
  const totals = figures({
    Messages: count(stream.messages),
    Size: bytes(stream.stream_bytes),
    "First offset": count(stream.first_offset),
    "Last offset": count(stream.last_offset),
    Readers: count(stream.consumers),
    "Greatest lag": count(stream.offset_lag),
  });
  const names = (/** @type {string} */ title, /** @type {Item[]} */ rows, /** @type {Column[]} */ columns) => {
    const rest = rows.length > NAMES_MAX && h("p", { class: "quiet" }, `And ${count(rows.length - NAMES_MAX)} more.`);
    return card(title, table(rows.slice(0, NAMES_MAX), columns), rest);
  };
  const path = ["queues", stream.vhost, stream.name, "offsets"];
  const forget = actions(({ name }) => [
    may.read && dangerButton("Delete", `the stored offset ${name}`, () => request("DELETE", [...path, name])),
  ]);
  /** @type {import("../form.js").Field[]} */
  const fields = [
    { name: "name", label: "The reader's name", isRequired: true },
    { name: "offset", label: "The last offset that it has read", type: "number", isRequired: true },
  ];
  const store = panel("Set a stored offset", "Set", fields, ({ name, offset }) =>
    request("PUT", [...path, name], { offset }).then(() => `The offset of ${name} is ${offset}.`),
  );
  const clients = [
    card("Readers", table(stream.consumer_details, READERS)),
    names("Stored offsets", stream.stored_offsets, [...STORED_OFFSETS, forget]),
    may.read && store,
    names("Named producers", stream.producers, PRODUCERS),
  ];
  return { totals, clients };
}
