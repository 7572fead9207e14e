import { request } from "../api.js";
import { badge, h, view } from "../dom.js";
import { dangerButton } from "../form.js";
import { bytes, duration } from "../format.js";
import { number, pagedTable, text } from "../table.js";

/** @type {import("../table.js").Column[]} */
const COLUMNS = [
  { title: "Client", cell: client, sort: "name" },
  text("User", "user"),
  text("Virtual host", "vhost"),
  text("Node", "node"),
  { title: "State", cell: (it) => badge(it.state === "running" ? "good" : "bad", it.state), sort: "state" },
  { title: "TLS", cell: (it) => it.ssl_protocol ?? "no" },
  number("Channels", "channels"),
  { title: "Received", cell: (it) => bytes(it.recv_oct), isNumber: true, sort: "recv_oct" },
  { title: "Sent", cell: (it) => bytes(it.send_oct), isNumber: true, sort: "send_oct" },
  { title: "Open for", cell: (it) => duration(Date.now() - it.connected_at), isNumber: true, sort: "connected_at" },
  {
    title: "",
    cell: (it) => dangerButton("Close", `the connection ${it.name}`, () => request("DELETE", ["connections", it.name])),
  },
];

/** @param {import("../main.js").Place} place */
export async function connections(place) {
  return view("Connections", await pagedTable("connections", COLUMNS, place));
}

/** A client may put anything in its properties. @param {import("../api.js").Item} connection */
function client({ name, client_properties: { connection_name, product } }) {
  return h(
    "div",
    {},
    name,
    h(
      "div",
      { class: "quiet" },
      [connection_name, product].find((it) => typeof it === "string"),
    ),
  );
}
