// Three real nodes on the loopback interface.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";

export const BINARY = process.env.LOCKSTEP_BIN ?? join(import.meta.dirname, "../../target/debug/lockstep");

/** @typedef {{ name: string, url: string, amqp: string, mqtt: string, stomp: string, webAmqp: string, process: import("node:child_process").ChildProcess }} Node */

/** @param {number} count @returns {Promise<string[]>} */
export async function freeAddresses(count) {
  const servers = Array.from({ length: count }, () => createServer().listen(0, "127.0.0.1"));
  await Promise.all(servers.map((server) => once(server, "listening")));
  const addresses = servers.map((server) => `127.0.0.1:${server.address().port}`);
  await Promise.all(servers.map((server) => once(server.close(), "close")));
  return addresses;
}

/** @param {string} what @param {() => Promise<unknown>} holds */
export async function eventually(what, holds) {
  for (const end = Date.now() + 60_000; !(await holds().catch(() => false)); await setTimeout(20)) {
    if (Date.now() > end) throw new Error(`gave up waiting for ${what}`);
  }
}

/** @param {string} config The text of each node's configuration file. */
export async function startCluster(config = "", names = ["n1", "n2", "n3"]) {
  const [directory, addresses] = [mkdtempSync(join(tmpdir(), "page-")), await freeAddresses(7 * (names.length + 1))];
  const peers = addresses.splice(0, names.length);
  writeFileSync(join(directory, "lockstep.toml"), config);
  /** @type {(name: string, ...more: string[]) => Node} */
  const start = (name, ...more) => {
    const [http, amqp, mqtt, stomp, webAmqp] = addresses.splice(0, 5);
    const flags = ["--node", name, "--data-dir", join(directory, name), "--http-addr", http, "--amqp-addr", amqp];
    const env = {
      LOCKSTEP_CONFIG: join(directory, "lockstep.toml"),
      LOCKSTEP_WEB_MQTT_ADDR: mqtt,
      LOCKSTEP_WEB_STOMP_ADDR: stomp,
      LOCKSTEP_WEB_AMQP_ADDR: webAmqp,
      LOCKSTEP_CLUSTER_SECRET: "a secret for the page's tests",
      LOCKSTEP_LOG: "error",
    };
    const process = spawn(BINARY, ["serve", ...flags, ...more], { env, stdio: ["ignore", "ignore", "inherit"] });
    return {
      name,
      url: `http://${http}`,
      amqp: `amqp://${amqp}`,
      mqtt: `ws://${mqtt}/ws`,
      stomp: `ws://${stomp}/ws`,
      webAmqp: `ws://${webAmqp}/ws`,
      process,
    };
  };
  const nodes = names.map((name) => start(name, "--peers", names.map((it, place) => `${it}=${peers[place]}`).join()));
  for (const node of nodes) await eventually("readiness", async () => (await fetch(`${node.url}/health/ready`)).ok);
  return {
    nodes,
    /** Starts one more node. @param {string} name @param {string} contact */
    join(name, contact) {
      nodes.push(start(name, "--peer-addr", addresses.pop(), "--join", contact));
    },
    /** @param {string} method @param {string} path @param {object} [body] */
    async api(method, path, body) {
      const headers = { authorization: `Basic ${btoa("guest:guest")}` };
      const response = await fetch(`${nodes[0].url}/api/${path}`, { method, headers, body: JSON.stringify(body) });
      const text = await response.text();
      if (!response.ok) throw new Error(`${method} ${path}: ${text}`);
      return text && JSON.parse(text);
    },
    async stop() {
      const running = nodes.filter((node) => node.process.kill("SIGKILL"));
      await Promise.all(running.map((node) => once(node.process, "exit")));
      rmSync(directory, { recursive: true });
    },
  };
}
