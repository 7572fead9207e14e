// What the view of a stream has in the place of a queue's counts, consumers and messages.

import { get } from "../api.js";
import { badge, card, figures, h } from "../dom.js";
import { panel } from "../form.js";
import { bytes, count } from "../format.js";
import { number, table, text } from "../table.js";
import { messageBlock, SHOWN_BYTES_MAX } from "./messages.js";

/** @import { Item } from "../api.js" */
/** @import { Column } from "../table.js" */

/** @type {Column[]} */
const READERS = [
  text("Tag", "consumer_tag"),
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

/** @param {Item} stream */
export function streamParts(stream) {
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
  const readers = [
    card("Readers", table(stream.consumer_details, READERS)),
    names("Stored offsets", stream.stored_offsets, STORED_OFFSETS),
    names("Named producers", stream.producers, PRODUCERS),
  ];
  return { totals, readers, browse: browsePanel(stream.vhost, stream.name) };
}

/** @param {string} vhost @param {string} stream */
function browsePanel(vhost, stream) {
  /** @type {import("../form.js").Field[]} */
  const fields = [
    { name: "from", label: "From: first, last, an offset, an age such as 1h, or a date and time", value: "first" },
    { name: "count", label: "How many to show", type: "number", value: "10", isRequired: true },
  ];
  const show = async (/** @type {Record<string, string>} */ { from, count }) => {
    const time = /^\d{4}-/.test(from) && Date.parse(from);
    const query = { from: time ? `@${Math.floor(time / 1000)}` : from, count, truncate: String(SHOWN_BYTES_MAX) };
    const blocks = (await get(["queues", vhost, stream, "messages"], query)).map((/** @type {Item} */ message) =>
      messageBlock(message, [`Offset ${message.offset}`, new Date(message.appended_at).toLocaleString()]),
    );
    return blocks.length > 0 ? h("div", {}, blocks) : "The stream has no message from there on.";
  };
  return panel("Browse messages", "Show", fields, show, true);
}
