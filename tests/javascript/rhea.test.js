// AMQP 1.0 with rhea, and amqplib at the other end.

import assert from "node:assert/strict";
import { on, once } from "node:events";
import { after, before, test } from "node:test";
import amqplib from "amqplib";
import rhea from "rhea";
import { WebSocket } from "ws";
import { eventually, startCluster } from "./cluster.js";

/** @type {Awaited<ReturnType<typeof startCluster>>} */
let cluster;

before(async () => {
  cluster = await startCluster();
});

after(() => cluster?.stop());

/** @param {import("node:test").TestContext} context @param {number} node */
async function connect(context, node) {
  const { hostname: host, port } = new URL(cluster.nodes[node].amqp);
  const connection = rhea
    .create_container()
    .connect({ host, port, username: "guest", password: "guest", reconnect: false });
  await once(connection, "connection_open");
  context.after(() => {
    connection.close();
    return once(connection, "connection_close");
  });
  return connection;
}

/** @param {import("rhea").Sender} sender @param {import("rhea").Message} message */
async function send(sender, message) {
  if (!sender.sendable()) await once(sender, "sendable");
  sender.send(message);
  await once(sender, "accepted");
}

test("more messages than any window holds pass from one node to another, in order", async (context) => {
  const [count, sender] = [20_000, (await connect(context, 0)).open_sender("numbers")];
  let [sent, accepted, received] = [0, 0, 0];
  sender.on("accepted", () => accepted++);
  sender.on("sendable", () => {
    while (sent < count && sender.sendable()) sender.send({ durable: true, body: sent++ });
  });
  for await (const [{ message }] of on((await connect(context, 1)).open_receiver("numbers"), "message")) {
    assert.equal(message.body, received++);
    if (received === count) break;
  }
  await eventually("the outcomes", async () => accepted === count);
  await eventually("an empty queue", async () => (await cluster.api("GET", "queues/%2F/numbers")).messages === 0);
});

test("a request is answered by rhea and by amqplib", async (context) => {
  const [asker, answerer] = [await connect(context, 0), await connect(context, 1)];
  const replies = asker.open_receiver({ source: { dynamic: true } });
  await once(replies, "receiver_open");
  const relay = answerer.open_sender({ target: {} });
  answerer.open_receiver("shout").on("message", ({ message }) => {
    send(relay, { to: message.reply_to, correlation_id: message.message_id, body: message.body.toUpperCase() });
  });
  const other = await amqplib.connect(cluster.nodes[2].amqp);
  context.after(() => other.close());
  const channel = await other.createChannel();
  await channel.assertQueue("reverse");
  const reverse = (/** @type {import("amqplib").ConsumeMessage} */ { content, properties }) =>
    channel.sendToQueue(properties.replyTo, content.reverse(), { correlationId: properties.messageId });
  await channel.consume("reverse", reverse, { noAck: true });

  const ask = async (/** @type {string} */ queue, /** @type {unknown} */ body) => {
    const request = { reply_to: replies.source.address, message_id: queue, body };
    const [[{ message }]] = await Promise.all([once(replies, "message"), send(asker.open_sender(queue), request)]);
    assert.equal(message.correlation_id, queue);
    return message.body;
  };
  assert.equal(await ask("shout", "hello"), "HELLO");
  assert.equal(String((await ask("reverse", rhea.message.data_section(Buffer.from("abc")))).content), "cba");
});

test("a message of many frames passes over WebSocket", async () => {
  const container = rhea.create_container();
  const connection_details = container.websocket_connect(WebSocket)(cluster.nodes[0].webAmqp, ["amqp"], undefined);
  const connection = container.connect({ connection_details, username: "guest", password: "guest", reconnect: false });
  const body = "x".repeat(1 << 20);
  await send(connection.open_sender("web"), { body });
  const [{ message }] = await once(connection.open_receiver("web"), "message");
  assert.equal(message.body, body);
  assert.ok((await cluster.api("GET", "connections")).some((it) => it.protocol === "Web AMQP 1-0"));
  connection.close();
  await once(connection, "connection_close");
});
