// Connections, channels and consumers.

import { get, request } from "../api.js";
import { badge, card, grid, h, link, list, tabs, view } from "../dom.js";
import { button, named } from "../form.js";
import { bytes, count, duration, settings, since } from "../format.js";
import { actions, number, pagedTable, perSecond, table, text, token } from "../table.js";

/** @import { Item } from "../api.js" */
/** @import { Place } from "../main.js" */
/** @import { Column } from "../table.js" */

const ROWS_SHOWN_MAX = 500;
const PARTS = {
  Connections: ["connections"],
  Channels: ["connections", "channels"],
  Consumers: ["connections", "consumers"],
};

/** A consumer that holds as many as its prefetch gets no more. @param {Item} it */
function prefetch({ prefetch_count: limit, messages_unacknowledged: held, consumer_tag: tag }) {
  return `${count(limit)}${tag !== undefined && limit > 0 && held >= limit ? ", full" : ""}`;
}

/** @type {Column[]} */
const HOLDING = [
  { ...number("Prefetch", "prefetch_count"), cell: prefetch },
  number("Unacked", "messages_unacknowledged"),
  { title: "Held for", cell: (it) => since(it.unacknowledged_since), isNumber: true, sort: "unacknowledged_since" },
];

/** @type {Column[]} */
const CHANNELS = [
  {
    title: "Channel",
    cell: (it) => client(it.connection_details.name, it.connection_details.client_name, it.name),
    sort: "name",
  },
  text("User", "user"),
  text("Virtual host", "vhost"),
  { title: "Mode", cell: (it) => (it.confirm && "confirms") || (it.transactional && "transactions") },
  number("Consumers", "consumer_count"),
  ...HOLDING,
  perSecond("In / s", "publish"),
  perSecond("Out / s", "deliver_get"),
];

/** @type {Column[]} */
export const CONSUMERS = [
  token("Tag", "consumer_tag"),
  {
    title: "Connection",
    cell: ({ channel_details: it }) => client(it.connection_name, it.client_name),
    sort: "channel_details.name",
  },
  { title: "User", cell: (consumer) => consumer.channel_details.user, sort: "channel_details.user" },
  { title: "Node", cell: (consumer) => consumer.channel_details.node },
  { title: "State", cell: (consumer) => (consumer.active ? badge("good", "active") : badge("quiet", "waiting")) },
  { title: "Acks", cell: (consumer) => (consumer.ack_required ? "yes" : "no") },
  ...HOLDING,
  { title: "Selector", cell: (consumer) => consumer.arguments["x-selector"] ?? "" },
];

/** @type {Column} */
const QUEUE = {
  title: "Queue",
  cell: ({ queue }) => link(["queues", queue.vhost, queue.name], queue.name),
  sort: "queue.name",
};

/** @param {Place} place */
export async function connections(place) {
  const [part, options] = [place.path[1], { hint: "Search by name, client or user" }];
  if (part === "channels")
    return view("Channels", tabs(place.path, PARTS), await pagedTable(part, CHANNELS, place, options));
  if (part === "consumers")
    return view("Consumers", tabs(place.path, PARTS), await pagedTable(part, [QUEUE, ...CONSUMERS], place, options));
  if (part) return one(part, place);
  /** @type {Column[]} */
  const columns = [
    { title: "Client", cell: (it) => client(it.name, givenName(it)), sort: "name" },
    text("User", "user"),
    text("Virtual host", "vhost"),
    text("Node", "node"),
    text("Protocol", "protocol"),
    { title: "State", cell: (it) => badge(it.state === "running" ? "good" : "bad", it.state), sort: "state" },
    { title: "TLS", cell: (it) => it.ssl_protocol ?? "no" },
    number("Channels", "channels"),
    { title: "Received", cell: (it) => bytes(it.recv_oct), isNumber: true, sort: "recv_oct" },
    { title: "Sent", cell: (it) => bytes(it.send_oct), isNumber: true, sort: "send_oct" },
    { title: "Open for", cell: (it) => since(it.connected_at), isNumber: true, sort: "connected_at" },
    actions((it) => [closeButton(it, place)]),
  ];
  return view("Connections", tabs(place.path, PARTS), await pagedTable("connections", columns, place, options));
}

/** @param {Item} connection @param {Place} place */
export function closeButton({ name, user, vhost }, place) {
  const subject = named("connection", `${name} of ${user}`, vhost);
  const close = async () => {
    const reason = prompt(`Close ${subject}? The client is told this reason:`, `Closed by ${place.user}`);
    if (reason !== null) await request("DELETE", ["connections", name], undefined, { reason });
  };
  return (place.is("administrator") || place.user === user) && button("Close", subject, close, "bad");
}

/** @param {string} name @param {Place} place */
async function one(name, place) {
  const connection = await get(["connections", name]);
  const [channels, consumers, sessions] = await Promise.all([
    connection.protocol.endsWith("0-9-1") && get(["connections", name, "channels"]),
    get(["consumers"], { search: name }),
    connection.protocol.endsWith("1-0") && get(["connections", name, "sessions"]),
  ]);
  const facts = list({
    Client: givenName(connection),
    User: connection.rights_of ? `none, with the rights of ${connection.rights_of}` : connection.user,
    "Virtual host": connection.vhost,
    Node: connection.node,
    Protocol: connection.protocol,
    State: connection.state,
    TLS:
      connection.ssl &&
      [connection.ssl_protocol, connection.ssl_cipher, connection.peer_cert_subject].filter(Boolean).join(", "),
    Heartbeat: connection.timeout > 0 && duration(1000 * connection.timeout),
    "Open for": since(connection.connected_at),
    "Received and sent": `${bytes(connection.recv_oct)} and ${bytes(connection.send_oct)}`,
  });
  const own = consumers.filter((/** @type {Item} */ it) => it.channel_details.connection_name === name);
  return view(
    name,
    grid(
      card("Connection", facts, h("p", {}, closeButton(connection, place))),
      card("The client's properties", h("p", { class: "text" }, settings(connection.client_properties))),
    ),
    channels && rows("Channels", channels, CHANNELS),
    sessions && links("Senders", sessions, "incoming_links", "target_address"),
    sessions && links("Receivers", sessions, "outgoing_links", "source_address"),
    rows("Consumers", own, [QUEUE, ...CONSUMERS]),
  );
}

/** @param {string} title @param {Item[]} sessions @param {string} key @param {string} addressKey */
function links(title, sessions, key, addressKey) {
  const all = sessions.flatMap((it) =>
    it[key].map((/** @type {object} */ link) => ({ ...link, session: it.channel_number })),
  );
  const columns = [text("Name", "link_name"), text("Address", addressKey), number("Session", "session")];
  return rows(title, all, [...columns, number("Deliveries", "delivery_count"), number("Credit", "credit")]);
}

/** @param {string} title @param {Item[]} all @param {Column[]} columns */
function rows(title, all, columns) {
  return card(`${title} (${all.length})`, table(all.slice(0, ROWS_SHOWN_MAX), columns));
}

/** A client may put anything in its properties. @param {Item} connection */
function givenName({ client_name, client_id, container_id, client_properties: { product } }) {
  return [client_name, client_id, container_id, product].find((it) => typeof it === "string");
}

/** @param {string} connection @param {string | undefined} given */
function client(connection, given, name = connection) {
  return h(
    "div",
    {},
    link(["connections", connection], name),
    !name.startsWith(`${given} [`) && h("div", { class: "quiet" }, given),
  );
}
