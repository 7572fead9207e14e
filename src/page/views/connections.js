import { get, request } from "../api.js";
import { badge, card, h, link, view } from "../dom.js";
import { dangerButton, named } from "../form.js";
import { bytes, duration } from "../format.js";
import { number, pagedTable, table, text } from "../table.js";

/** @type {import("../table.js").Column[]} */
const COLUMNS = [
  { title: "Client", cell: client, sort: "name" },
  text("User", "user"),
  text("Virtual host", "vhost"),
  text("Node", "node"),
  text("Protocol", "protocol"),
  { title: "State", cell: (it) => badge(it.state === "running" ? "good" : "bad", it.state), sort: "state" },
  { title: "TLS", cell: (it) => it.ssl_protocol ?? "no" },
  number("Channels", "channels"),
  { title: "Received", cell: (it) => bytes(it.recv_oct), isNumber: true, sort: "recv_oct" },
  { title: "Sent", cell: (it) => bytes(it.send_oct), isNumber: true, sort: "send_oct" },
  { title: "Open for", cell: (it) => duration(Date.now() - it.connected_at), isNumber: true, sort: "connected_at" },
  {
    title: "",
    cell: (it) =>
      dangerButton("Close", named("connection", `${it.name} of ${it.user}`, it.vhost), () =>
        request("DELETE", ["connections", it.name]),
      ),
  },
];

const LINKS_SHOWN_MAX = 500;

/** @param {string} addressKey */
const linkColumns = (addressKey) => [
  text("Name", "link_name"),
  text("Address", addressKey),
  number("Session", "session"),
  number("Deliveries", "delivery_count"),
  number("Credit", "credit"),
];

/** @param {import("../main.js").Place} place */
export async function connections(place) {
  if (place.path.length > 1) return linksOf(place.path[1]);
  return view("Connections", await pagedTable("connections", COLUMNS, place));
}

/** @param {string} name A connection that speaks AMQP 1.0. */
async function linksOf(name) {
  /** @type {import("../api.js").Item[]} */
  const sessions = await get(["connections", name, "sessions"]);
  const links = (/** @type {string} */ title, /** @type {string} */ key, /** @type {string} */ addressKey) => {
    const all = sessions.flatMap((it) =>
      it[key].map((/** @type {object} */ link) => ({ ...link, session: it.channel_number })),
    );
    return card(`${title} (${all.length})`, table(all.slice(0, LINKS_SHOWN_MAX), linkColumns(addressKey)));
  };
  return view(
    name,
    links("Senders", "incoming_links", "target_address"),
    links("Receivers", "outgoing_links", "source_address"),
  );
}

/** A client may put anything in its properties. @param {import("../api.js").Item} connection */
function client({ name, container_id, client_properties: { connection_name, product } }) {
  return h(
    "div",
    {},
    container_id === null ? name : link(["connections", name], name),
    h(
      "div",
      { class: "quiet" },
      [connection_name, container_id, product].find((it) => typeof it === "string"),
    ),
  );
}
