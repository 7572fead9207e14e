// An operator's jobs, done with the page alone.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, test } from "node:test";
import amqp from "amqplib";
import { capture, logIn, MARKUP, send, startBrowser, submit } from "./browser.js";
import { eventually, freeAddresses, startCluster } from "./cluster.js";

/** @type {Awaited<ReturnType<typeof startCluster>>} */
let cluster;
/** @type {import("playwright-core").Browser} */
let browser;
/** @type {import("amqplib").ChannelModel} */
let stuck;

/** @param {import("node:test").TestContext} context @param {string} place */
function visit(context, place, options = {}) {
  return logIn(context, browser, `${cluster.nodes[0].url}/#/${place}`, options);
}

// A consumer is found to be stuck only after a minute, which passes during the other tests.
before(async () => {
  [cluster, browser] = await Promise.all([startCluster(), startBrowser()]);
  stuck = await amqp.connect(cluster.nodes[0].amqp, { clientProperties: { connection_name: `billing ${MARKUP}` } });
  const channel = await stuck.on("error", () => {}).createChannel();
  await channel.assertQueue("invoices");
  await channel.prefetch(3);
  await channel.consume("invoices", () => {});
  for (let number = 0; number < 10; number++) channel.sendToQueue("invoices", Buffer.from(`invoice ${number}`));
});

after(() => Promise.all([browser?.close(), cluster?.stop()]));

test("one poison message is found among 100,000 dead letters, and is redriven", async (context) => {
  const connection = await amqp.connect(cluster.nodes[0].amqp);
  const channel = await connection.createConfirmChannel();
  const mortal = { deadLetterExchange: "", deadLetterRoutingKey: "dead" };
  await channel.assertQueue("dead");
  await channel.assertQueue("offers", { ...mortal, messageTtl: 0 });
  await channel.assertQueue("orders", mortal);
  for (let number = 0; number < 100_000; number++) {
    channel.sendToQueue("offers", Buffer.from(`{"offer":${number}}`));
    if (number % 5000 === 0) await channel.waitForConfirms();
    if (number !== 70_000) continue;
    for (const note of [MARKUP, "fine"]) channel.sendToQueue("orders", Buffer.from(JSON.stringify({ note })));
    await channel.waitForConfirms();
    for (let count = 0; count < 2; count++) channel.reject(await channel.get("orders"), false);
  }
  await eventually("the dead letters", async () => (await channel.checkQueue("dead")).messageCount === 100_002);
  await connection.close();

  const page = await visit(context, "queues?sort=messages_ready&sort_reverse=true");
  await page.locator("tbody a").first().press("Enter");
  await page.getByRole("link", { name: "Messages" }).press("Enter");
  await page.getByRole("row", { name: "offers expired 100,000" }).waitFor();
  assert.ok((await page.evaluate(() => document.body.scrollHeight)) < 2000);
  await capture(page, "search");
  await send(page, "Search", { text: "ONERROR" });
  await page.getByText("1 of 100,002 messages matches.").waitFor();
  await page.getByRole("button", { name: /^Open/ }).press("Enter");
  assert.equal(await page.locator("pre").innerText(), JSON.stringify({ note: MARKUP }, null, 2));
  await capture(page, "message");
  await send(page, "Redrive", {});
  await page.getByText(/^Moved message \S+ to the queue /).waitFor();
  await page.getByText("0 of 100,001 messages match.").waitFor();

  await send(page, "Search", { text: "", died_in: "orders" });
  await page.getByText("1 of 100,001 messages matches.").waitFor();
  const [download] = await Promise.all([page.waitForEvent("download"), page.getByText("Download").click()]);
  assert.equal(JSON.parse(readFileSync(await download.path(), "utf8")).payload, '{"note":"fine"}');
  await page.getByRole("button", { name: /^Open/ }).click();
  await page.getByText("Edit it and send it again").click();
  await send(page, "Send", { payload: "mended" });
  await page.getByText("0 of 100,000 messages match.").waitFor();
  const bodies = (await cluster.api("GET", "queues/%2F/orders/messages")).map((it) => it.payload);
  assert.deepEqual(bodies, [JSON.stringify({ note: MARKUP }), "mended"]);

  await send(page, "Search", { died_in: "", text: '"offer":9999' });
  await page.getByRole("button", { name: /^Delete all 11 that match/ }).click();
  await page.getByText("Deleted 11 messages.").waitFor();
  await send(page, "Search", { selector: "total >" });
  await page.getByText(/^Selector: /).waitFor();
});

test("the picture of the routing shows where a message would go, also on a phone", async (context) => {
  await cluster.api("PUT", "exchanges/%2F/shop", { type: "topic", arguments: { "alternate-exchange": "amq.fanout" } });
  await cluster.api("POST", "bindings/%2F/e/shop/q/orders", { routing_key: "order.*" });
  await cluster.api("POST", "bindings/%2F/e/shop/q/offers", { routing_key: "offer.#" });
  const page = await visit(context, "exchanges/%2F/shop/routing");
  await send(page, "Trace", { routing_key: "order.new" });
  await page.getByRole("row", { name: "shop orders A binding's pattern matches the key. order.*" }).waitFor();
  assert.equal(await page.locator(".graph .dead_letter").count(), 2);
  await capture(page, "routing");
  await send(page, "Trace", { routing_key: "refund" });
  await page.getByText("It would reach no queue.").waitFor();

  const phone = await visit(context, "", { viewport: { width: 375, height: 667 }, isMobile: true });
  const views = { "": "Overview", queues: "Queues", "queues/%2F/orders/routing": "Queue orders", cluster: "Cluster" };
  for (const [place, name] of Object.entries(views)) {
    await phone.goto(`${cluster.nodes[0].url}/#/${place}`);
    await phone.getByRole("heading", { name, exact: true }).waitFor();
    assert.ok((await phone.locator("header").boundingBox()).height < 100);
    assert.deepEqual(await phone.evaluate(() => [document.documentElement.scrollWidth, scrollY]), [375, 0], name);
    await capture(phone, `phone-${name.replace(" ", "-")}`);
  }
});

test("over TLS and under an alarm, the page says what is wrong and goes on working", async (context) => {
  const [directory, [address]] = [mkdtempSync(join(tmpdir(), "tls-")), await freeAddresses(1)];
  const [cert, key] = [join(directory, "cert"), join(directory, "key")];
  const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3 -subj /CN=localhost";
  execFileSync("openssl", [...request.split(" "), "-out", cert, "-keyout", key], { stdio: "ignore" });
  const config = { https_addr: address, tls_cert: cert, tls_key: key, disk_free_limit: "1000TiB" };
  const lines = Object.entries(config).map(([name, value]) => `${name} = "${value}"`);
  const lone = await startCluster(lines.join("\n"), ["solo"]);
  context.after(() => lone.stop().then(() => rmSync(directory, { recursive: true })));
  const page = await logIn(context, browser, `https://${address}/`, { ignoreHTTPSErrors: true });
  await page.getByRole("alert").getByText("Node solo is low on disk. Publishers are blocked.").waitFor();
  await page.getByRole("cell", { name: "The certificate ends in 2 days." }).waitFor();
  await capture(page, "alarm");
  await page.getByRole("link", { name: "Queues" }).click();
  await submit(page, "Add a queue", { name: "q" });
  await page.getByRole("link", { name: "q", exact: true }).click();
  assert.match(await submit(page, "Publish a test message", { payload: "kept" }), /disk/);
  assert.equal(await page.locator("[name=payload]").inputValue(), "kept");
});

test("a finding leads to the consumer that keeps a queue stuck, which is closed with a reason", async (context) => {
  const page = await visit(context, "");
  const finding = page.getByRole("row").filter({ hasText: "invoices" }).filter({ hasText: "acked none" });
  await finding.getByRole("link").click({ timeout: 90_000 });
  await page.getByRole("row", { name: /billing <img .* active yes 3, full 3 \d+ (s|min)/ }).waitFor();
  await capture(page, "stuck");
  await page.getByRole("link", { name: "Connections" }).click();
  await page.getByRole("searchbox").fill("BILLING");
  await page.locator("tbody a").click();
  await page.getByRole("heading", { name: "Channels (1)" }).waitFor();
  const closed = new Promise((resolve) => stuck.once("close", resolve));
  page.answer = "it acks nothing";
  await page.getByRole("button", { name: /^Close/ }).click();
  assert.match((await closed).message, /it acks nothing/);
});

test("a dead leader is replaced, and a node is drained and resumed", async (context) => {
  const { leader } = await cluster.api("GET", "queues/%2F/orders");
  const [dead, alive] = [true, false].map((is) => cluster.nodes.find((node) => (node.name === leader) === is));
  const page = await logIn(context, browser, `${alive.url}/#/queues/%2F/orders/messages`);
  await page.getByText("2 of 2 messages match.").waitFor();
  dead.process.kill("SIGKILL");
  await send(page, "Search", { text: "mended" });
  await page.getByText("1 of 2 messages matches.").waitFor();
  await page.locator("header").getByRole("link", { name: "Overview" }).click();
  await page.getByRole("row", { name: "The node does not answer." }).getByRole("link", { name: leader }).click();
  const advice = await page.locator("pre", { hasText: "--join" }).innerText();
  await capture(page, "cluster-down");
  cluster.join("n4", advice.split(" ").at(-1));
  await page.getByRole("row", { name: /^n4 (running|new, and due its share)/ }).waitFor();
  await page.getByRole("button", { name: `Remove node ${leader}` }).click();
  await page.getByRole("cell", { name: leader, exact: true }).waitFor({ state: "detached" });
  await page.getByRole("row", { name: /^\/ .*✓ agree/ }).waitFor();
  await page.getByRole("button", { name: "Drain node n4" }).click();
  await page.getByRole("button", { name: "Resume node n4" }).click();
  await page.getByRole("row", { name: /^n4 (running|new, and due its share) \S+ 1 / }).waitFor();
});
