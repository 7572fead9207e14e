// The load of `cargo bench -- cpu-scripts` through amqplib: `load.js URI QUEUE COUNT SIZE WINDOW`.

import { promisify } from "node:util";
import amqp from "amqplib";

const [uri, queue] = process.argv.slice(2);
const [count, size, window] = process.argv.slice(4).map(Number);

async function publish() {
  const connection = await amqp.connect(uri);
  const channel = await connection.createConfirmChannel();
  const send = promisify(channel.sendToQueue.bind(channel));
  const body = Buffer.alloc(size);
  let left = count;
  const sendInTurn = async () => {
    while (left-- > 0) await send(queue, body, { persistent: true });
  };
  await Promise.all(Array.from({ length: window }, sendInTurn));
  await connection.close();
}

async function consume() {
  const connection = await amqp.connect(uri);
  const channel = await connection.createChannel();
  await channel.prefetch(window);
  let left = count;
  await new Promise((resolve) =>
    channel.consume(queue, (message) => {
      channel.ack(message);
      if (--left === 0) resolve();
    }),
  );
  await channel.close();
  await connection.close();
}

await Promise.all([publish(), consume()]);
