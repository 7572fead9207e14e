// The page's views and forms.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { after, before, test } from "node:test";
import rhea from "rhea";
import { capture, fill, logIn, MARKUP, send, startBrowser, submit } from "./browser.js";
import { BINARY, eventually, startCluster } from "./cluster.js";
import { startIssuer } from "./issuer.js";

/** @type {Awaited<ReturnType<typeof startCluster>>} */
let cluster;
/** @type {Awaited<ReturnType<typeof startIssuer>>} */
let issuer;
/** @type {import("playwright-core").Browser} */
let browser;

before(async () => {
  issuer = await startIssuer();
  const oauth2 = ["[oauth2]", 'resource_server_id = "broker"', `issuer = "${issuer.url}"`, 'client_id = "page"'];
  cluster = await startCluster(oauth2.join("\n"));
  browser = await startBrowser();
});

after(() => Promise.all([browser?.close(), cluster?.stop(), issuer?.stop()]));

/** @param {import("node:test").TestContext} context @param {string} place */
function visit(context, place, user = "guest") {
  return logIn(context, browser, `${cluster.nodes[0].url}/#/${place}`, { user });
}

/** @param {import("playwright-core").Page} page @param {string} name A queue, which is declared first. */
async function openQueue(page, name) {
  await cluster.api("PUT", `queues/%2F/${name}`, {});
  await page.goto(`${cluster.nodes[0].url}/#/queues/%2F/${name}`);
  await page.getByRole("heading", { name: `Queue ${name}` }).waitFor();
}

test("a wrong login is told so, and a user sees only the views that are theirs", async (context) => {
  const refused = await visit(context, "", "nobody");
  await refused.getByText("the user name or password is wrong").waitFor();
  await capture(refused, "login");
  await cluster.api("PUT", "users/ann", { password: "ann", tags: "management" });
  const page = await visit(context, "", "ann");
  await page.getByRole("heading", { name: "Overview" }).waitFor();
  assert.deepEqual(await page.locator("header nav a").allInnerTexts(), [
    "Overview",
    "Queues",
    "Exchanges",
    "Connections",
    "Policies",
    "MQTT",
  ]);
  await cluster.api("PUT", "permissions/%2F/ann", { configure: "", write: "", read: ".*" });
  await openQueue(page, "shown");
  await page.getByRole("button", { name: /^Purge/ }).waitFor();
  assert.equal(await page.locator("main details, main button[aria-label^=Delete]").count(), 0);
  await cluster.api("PUT", "users/ann", { tags: "" });
  await page.getByText(/You have been logged out: .*tag/).waitFor();
  await cluster.api("PUT", "users/ann", { tags: "management" });
  await send(page, "Log in", { user: "ann", password: "ann" });
  await page.getByRole("button", { name: "Log out" }).click();
  await page.getByRole("heading", { name: "Log in" }).waitFor();
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
});

test("the overview begins with what is wrong, and leads to the queue", async (context) => {
  const [name, path] = ["<b>astray</b>", `queues/%2F/${encodeURIComponent("<b>astray</b>")}`];
  await cluster.api("PUT", path, { durable: true, arguments: { "x-dead-letter-exchange": "<i>gone</i>" } });
  const page = await visit(context, "");
  await page.getByText("dead-letter exchange '<i>gone</i>' does not exist").waitFor();
  await page.getByRole("link", { name }).click();
  await page.getByRole("heading", { name: `Queue ${name}` }).waitFor();
  await cluster.api("DELETE", path);
});

test("traffic shows in the charts, a queue's consumers and the connections, light and dark", async (context) => {
  const flags = [
    "--uri",
    cluster.nodes[1].amqp,
    "-u",
    "orders",
    "--rate",
    "500",
    "-c",
    "100",
    "-q",
    "50",
    "--time",
    "120",
  ];
  const load = spawn(BINARY, ["perf", ...flags], { stdio: "ignore" });
  context.after(() => load.kill());
  const page = await visit(context, "");
  await page.locator(".u-series", { hasText: /^Published[1-9]/ }).waitFor();
  await page.getByRole("link", { name: "Last 10 minutes" }).click();
  await page.locator("time-chart .u-over").last().hover();
  await page.locator(".u-series", { hasText: /^At\d+:\d+/ }).waitFor();
  await capture(page, "overview");
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.getByRole("button", { name: "Dark" }).press("Enter");
  await page.getByRole("button", { name: "Light" }).waitFor();
  assert.notEqual(await background(), light);
  await capture(page, "overview-dark");

  await page.getByRole("link", { name: "Queues" }).press("Enter");
  await page.getByRole("link", { name: "orders" }).press("Enter");
  await page
    .getByRole("row")
    .filter({ hasText: /guest\s*n2\s*active/ })
    .waitFor();
  assert.equal(await page.getByText("★ leader").count(), 1);
  await capture(page, "queue-dark");
  await page.getByRole("link", { name: "Connections" }).click();
  await page.getByText("3 of 3").waitFor();
  await capture(page, "connections-dark");
  await page
    .getByRole("button", { name: /^Close/ })
    .first()
    .click();
  await page.getByText("3 of 3").waitFor({ state: "detached" });
});

test("a connection of AMQP 1.0 leads to its links", async (context) => {
  const { hostname: host, port } = new URL(cluster.nodes[2].amqp);
  const connection = rhea.connect({ host, port, username: "guest", password: "guest", reconnect: false });
  context.after(() => connection.close());
  await once(connection.open_receiver({ name: MARKUP, source: { dynamic: true } }), "receiver_open");
  const page = await visit(context, "connections");
  await page.getByRole("row").filter({ hasText: "AMQP 1-0" }).getByRole("link").click();
  await page.getByRole("heading", { name: "Receivers (1)" }).waitFor();
  await page.getByRole("cell", { name: MARKUP, exact: true }).waitFor();
  await capture(page, "connection");
});

test("names and bodies stay text, from declaring a queue to deleting it", async (context) => {
  const page = await visit(context, "queues");
  await submit(page, "Add a queue", { name: MARKUP });
  await page.getByRole("link", { name: "Exchanges" }).click();
  await submit(page, "Add an exchange", { name: MARKUP });
  await capture(page, "exchanges");
  await page.getByRole("link", { name: MARKUP, exact: true }).click();
  assert.equal(await submit(page, "Bind a queue or an exchange", { queue: MARKUP, routing_key: "a b/c" }), "Bound.");
  assert.equal(await submit(page, "Publish a test message", { routing_key: "a b/c", payload: MARKUP }), "Published.");
  await capture(page, "exchange");
  await page.getByRole("link", { name: MARKUP, exact: true }).last().click();
  await page.getByRole("heading", { name: `Queue ${MARKUP}` }).waitFor();
  await capture(page, "queue");
  await page.getByRole("link", { name: "Routing" }).click();
  await send(page, "Trace", { exchange: MARKUP, routing_key: "a b/c" });
  await page.getByText("It would reach 1 queue.").waitFor();
  await page.getByRole("link", { name: "Messages" }).click();
  await page.getByRole("button", { name: /^Open message/ }).click();
  assert.equal(await page.locator("pre").innerText(), MARKUP);
  assert.deepEqual(
    [await page.locator("main img, dialog img").count(), await page.title()],
    [0, `Queue ${MARKUP} · Lockstep`],
  );
  await send(page, "Move", { to: "orders" });
  await page.getByText("0 of 0 messages match.").waitFor();
  await page.locator("main").getByRole("link", { name: "Overview" }).click();
  await page.getByRole("button", { name: /^Unbind/ }).click();
  await page.getByText("a b/c", { exact: true }).waitFor({ state: "detached" });
  await page.getByRole("button", { name: /^Delete/ }).click();
  await page.getByRole("heading", { name: "Queues" }).waitFor();
  await assert.rejects(cluster.api("GET", `queues/%2F/${encodeURIComponent(MARKUP)}`), /no queue/);
});

test("users, permissions, limits and policies are set through their forms", async (context) => {
  const page = await visit(context, "users");
  assert.match(
    await submit(page, "Add a user", { name: "bob", password: "bob", monitoring: true }),
    /^Added the user bob/,
  );
  await capture(page, "users");
  await page.getByRole("link", { name: "bob", exact: true }).click();
  assert.equal(
    await submit(page, "Set permissions", { read: "^orders$" }),
    "Added the permissions of bob in the virtual host /.",
  );
  await submit(page, "Set topic permissions", { write: "^eu" });
  await send(page, "Save the limits", { "max-channels": "7" });
  for (const shown of ["^orders$", "^eu", "Saved the limits."]) await page.getByText(shown, { exact: true }).waitFor();
  assert.deepEqual((await cluster.api("GET", "users/bob")).limits, { "max-channels": 7 });
  await capture(page, "user");
  await page.getByRole("link", { name: "Policies" }).click();
  const policy = { name: "bounded", pattern: "^orders$", definition: '{"max-length": 5}' };
  assert.equal(await submit(page, "Set a policy", policy), "Added the policy bounded in the virtual host /.");
  assert.match(
    await submit(page, "Set a policy", { ...policy, definition: '{"max-lenght": 5}' }),
    /did you mean 'max-length'/,
  );
  assert.match(await submit(page, "Set a policy", { definition: "{" }), /^Definition, in JSON: /);
  await page.getByRole("cell", { name: "max-length: 5" }).waitFor();
  await capture(page, "policies");
  await page.getByRole("link", { name: "bounded" }).click();
  await page.getByRole("row", { name: "orders queue this one" }).waitFor();
  await send(page, "Save", { pattern: "^shown$" });
  await page.getByRole("row", { name: "shown queue this one" }).waitFor();
  await capture(page, "policy");
});

test("a queue's form has fields for its settings, and says what really happened", async (context) => {
  const [page, title] = [await visit(context, "queues"), "Add a queue"];
  const typo = { name: "typed", "x-queue-type": "quorum", arguments: '{"x-message-tll": 5}' };
  assert.match(await submit(page, title, typo), /^Other arguments.*did you mean 'x-message-ttl'/);
  assert.equal(await page.locator("[name=arguments]:focus[aria-invalid]").inputValue(), typo.arguments);
  await capture(page, "queue-refused");
  assert.match(await submit(page, title, { arguments: "", "x-message-ttl": "5000" }), /^Added the queue typed/);
  const { arguments: given } = await cluster.api("GET", "queues/%2F/typed");
  assert.deepEqual(given, { "x-queue-type": "quorum", "x-message-ttl": 5000 });
  assert.match(await submit(page, title, { name: "typed" }), /There already is the queue typed/);
});

test("definitions are downloaded, previewed and imported", async (context) => {
  const page = await visit(context, "definitions");
  const [download] = await Promise.all([page.waitForEvent("download"), send(page, "Download the definitions", {})]);
  const file = JSON.parse(readFileSync(await download.path(), "utf8"));
  file.queues.push({ vhost: "/", name: `${MARKUP}!`, durable: true });
  const form = page.getByRole("form", { name: "Import" });
  const buffer = Buffer.from(JSON.stringify(file));
  await form.locator("[name=file]").setInputFiles({ name: "wanted.json", mimeType: "application/json", buffer });
  await fill(form, { prune: true });
  await page.getByRole("button", { name: "Preview the changes" }).click();
  await page.getByText("Nothing has been changed. It has 1 to add.").waitFor();
  await page.getByRole("cell", { name: `${MARKUP}!` }).waitFor();
  await capture(page, "definitions");
  await send(page, "Import", {});
  await page.getByText(/^Imported\./).waitFor();
  await cluster.api("DELETE", `queues/%2F/${encodeURIComponent(`${MARKUP}!`)}`);
});

test("a backup is downloaded, and one of its queues is restored under another name", async (context) => {
  const page = await visit(context, "vhosts");
  await submit(page, "Add a virtual host", { name: "small" });
  await cluster.api("PUT", "queues/small/q", { durable: true });
  await cluster.api("POST", "exchanges/small/amq.default/publish", { routing_key: "q", payload: "saved" });
  await page.getByRole("link", { name: "small", exact: true }).click();
  await send(page, "Save the limits", { "max-queues": "2" });
  await page.getByText("Saved the limits.").waitFor();
  await page.getByRole("link", { name: "Definitions" }).click();
  const [download] = await Promise.all([page.waitForEvent("download"), send(page, "Download a backup", {})]);
  await page.locator("[aria-label=Restore] [name=file]").setInputFiles(await download.path());
  const forgotten = page.waitForResponse((it) => it.request().method() === "DELETE" && it.ok());
  await send(page, "Restore", { vhost: "small", queue: "q", as: "copy" });
  await Promise.all([page.getByText("Restored 1 message.").waitFor(), forgotten]);
  assert.equal((await cluster.api("GET", "queues/small/copy/messages"))[0].payload, "saved");
  await cluster.api("DELETE", "vhosts/small");
});

test("a migration is tried, is refused with its cause, and moves the messages", async (context) => {
  const [source, name] = [await startCluster("", ["old"]), "<b>moved</b>"];
  context.after(() => source.stop());
  await source.api("PUT", "vhosts/old", {});
  await source.api("PUT", "permissions/old/guest", { configure: ".*", write: ".*", read: ".*" });
  await source.api("PUT", `queues/old/${encodeURIComponent(name)}`, { durable: true });
  await source.api("POST", "exchanges/old/amq.default/publish", { routing_key: name, payload: "kept" });
  const page = await visit(context, "tools");
  const form = await send(page, "Migrate", { from: source.nodes[0].url, from_password: "wrong", vhost: "old" });
  await form.getByText(/cannot read the API at --from: .*password is wrong/).waitFor();
  await fill(form, { from_password: "guest" });
  await form.getByRole("button", { name: /^Try it/ }).click();
  await form.getByText("Would move 1 message in all. Nothing was changed.").waitFor();
  await form.getByText("Done.").waitFor();
  await assert.rejects(cluster.api("GET", "vhosts/old"));
  await send(page, "Migrate", {});
  await form.getByText(`Moved 1 message of queue '${name}' in vhost 'old'.`).waitFor();
  await form.getByText("Done.").waitFor();
  await capture(page, "tools");
  assert.match(page.questions.at(-1), /^Migrate from http:\S+\? Its definitions replace .* Its messages leave it/);
  assert.equal((await cluster.api("GET", `queues/old/${encodeURIComponent(name)}/messages`))[0].payload, "kept");
  await cluster.api("DELETE", "vhosts/old");
});

test("a load test shows its rates, runs alone, and leaves no queue when it is stopped", async (context) => {
  const page = await visit(context, "tools");
  const queues = async () => (await cluster.api("GET", "queues")).filter((it) => it.name.startsWith("lockstep-perf"));
  const form = await send(page, "Start", { time: "61", rate: "50" });
  await form.getByText("Seconds: 'time' has to be from 1 to 60").waitFor();
  await send(page, "Start", { time: "1" });
  await form.getByText(/in all: .* (\d+) sent in \S+, \1 received/).waitFor();
  await form.getByText("Done.").waitFor();
  await send(page, "Start", { time: "60" });
  await form.getByText(/ 2 s: sent/).waitFor();
  const limits = { "x-queue-type": "quorum", "x-max-length-bytes": 256 << 20, "x-expires": 60_000 };
  assert.deepEqual(
    (await queues()).map((it) => it.arguments),
    [limits],
  );
  await assert.rejects(cluster.api("POST", "load-test/%2F", {}), /is running a migration or a load test/);
  await form.getByRole("button", { name: "Stop" }).click();
  await form.getByText("Stopped.").waitFor();
  await eventually("the queue's deletion", async () => (await queues()).length === 0);
});

test("a form starts clean, says what a user can do, and is sent once by a double click", async (context) => {
  const [page, title] = [await visit(context, "users"), "Add a user"];
  await submit(page, title, { name: "root", password: "root", administrator: true });
  assert.match(await submit(page, title, { name: "intern", password: "intern" }), /They cannot log in to this page/);
  assert.deepEqual((await cluster.api("GET", "users/intern")).tags, []);
  assert.equal(await submit(page, title, { name: "intern", password: "other" }), "There already is the user intern.");

  await openQueue(page, "once");
  await page.getByText("Publish a test message").click();
  for (const delay of [0, 200]) {
    await page.locator("[name=payload]").fill(`after ${delay}`);
    await page.getByRole("button", { name: "Publish" }).dblclick({ delay });
    await page.getByText("Published.").waitFor();
  }
  await submit(page, "Publish a test message", { payload: "last" });
  const messages = await cluster.api("GET", "queues/%2F/once/messages");
  assert.deepEqual(
    messages.map((it) => it.payload),
    ["after 0", "after 200", "last"],
  );
});

test("a focused button stays with its connection when an earlier one leaves", async (context) => {
  const { hostname: host, port } = new URL(cluster.nodes[1].amqp);
  const clients = [];
  for (const container_id of ["early", "chosen", "bystander"]) {
    clients.push(rhea.connect({ host, port, container_id, username: "guest", password: "guest", reconnect: false }));
    await once(
      clients
        .at(-1)
        .on("error", () => {})
        .on("disconnected", () => {}),
      "connection_open",
    );
  }
  context.after(() => clients[2].close());
  const page = await visit(context, "connections?sort=connected_at");
  const row = (/** @type {string} */ name) => page.getByRole("row").filter({ hasText: name });
  await row("chosen").getByRole("button").focus();
  clients[0].close();
  await row("early").waitFor({ state: "detached" });
  await page.keyboard.press("Enter");
  await row("chosen").waitFor({ state: "detached" });
  assert.equal(await row("bystander").count(), 1);
});

test("a question names what would go, and purged messages leave the list", async (context) => {
  const page = await visit(context, "queues");
  await openQueue(page, "asked");
  await submit(page, "Publish a test message", { payload: "later", headers: '{"x-delay": 600000}' });
  await page.getByRole("button", { name: /^Purge/ }).click();
  await eventually("the purge", async () => (await cluster.api("GET", "queues/%2F/asked")).messages === 0);
  assert.deepEqual(page.questions, [
    "Purge the queue asked in the virtual host /, with its 0 ready and 1 delayed messages?",
  ]);
  await submit(page, "Publish a test message", { payload: "now" });
  await page.getByRole("link", { name: "Messages" }).click();
  await page.getByText("1 of 1 message matches.").waitFor();
  await cluster.api("DELETE", "queues/%2F/asked/contents");
  await page.getByRole("cell", { name: "now" }).waitFor({ state: "detached" });
});

test("a large number stays exact, and a body that is not text is shown as bytes", async (context) => {
  const page = await visit(context, "queues");
  await openQueue(page, "exact");
  await submit(page, "Publish a test message", { payload: "text", headers: '{"id": 1234567890123456789}' });
  for (const payload of ["AAAAKg==", "/wA="]) {
    await cluster.api("POST", "exchanges/%2F/amq.default/publish", {
      routing_key: "exact",
      payload,
      payload_encoding: "base64",
    });
  }
  await page.getByRole("link", { name: "Messages" }).click();
  await page.getByRole("button", { name: /^Open/ }).first().click();
  await page.getByText("id: 1234567890123456789").waitFor();
  assert.deepEqual(await page.locator("td code").allInnerTexts(), ["text", "00 00 00 2A", "FF 00"]);
});

test("a stream shows its offsets and a stored offset's lag, and is browsed from an offset", async (context) => {
  await cluster.api("PUT", "queues/%2F/log", { durable: true, arguments: { "x-queue-type": "stream" } });
  for (const payload of ["zero", "one", "<b>two</b>"]) {
    await cluster.api("POST", "exchanges/%2F/amq.default/publish", { routing_key: "log", payload });
  }
  await cluster.api("PUT", "queues/%2F/log/offsets/billing", { offset: 0 });
  const page = await visit(context, "queues/%2F/log");
  await page.getByRole("heading", { name: "Stream log" }).waitFor();
  await page.getByRole("row", { name: "billing 0 2" }).waitFor();
  await capture(page, "stream");
  await page.getByRole("link", { name: "Messages" }).click();
  await send(page, "Search", { from: "1" });
  await page.getByText(/^2 of \d messages match/).waitFor();
  assert.deepEqual(await page.locator("td code").allInnerTexts(), ["one", "<b>two</b>"]);
  await cluster.api("DELETE", "queues/%2F/log");
});

test("stomp.js reaches MQTT.js in a browser, and the page shows and removes the session and a retained message", async (context) => {
  await cluster.api("PUT", "users/web", { password: "secret", tags: "" });
  await cluster.api("PUT", "permissions/%2F/web", { configure: ".*", write: ".*", read: ".*" });
  const site = createServer((_, response) => response.end("<!doctype html>")).listen(0, "127.0.0.1");
  await once(site, "listening");
  const shop = await browser.newPage();
  context.after(() => shop.close().then(() => site.close()));
  await shop.goto(`http://127.0.0.1:${site.address().port}`);
  for (const script of ["mqtt/dist/mqtt.min.js", "@stomp/stompjs/bundles/stomp.umd.min.js"]) {
    await shop.addScriptTag({ path: `${import.meta.dirname}/node_modules/${script}` });
  }
  const exchange = async ([mqttUrl, brokerURL, clientId]) => {
    const asGuest = await mqtt.connectAsync(mqttUrl, { reconnectPeriod: 0 }).catch((error) => error.code);
    const login = { username: "web", password: "secret", clientId, clean: false, reconnectPeriod: 0 };
    const device = await mqtt.connectAsync(mqttUrl, login);
    await device.subscribeAsync("lamps/+/set", { qos: 2 });
    device.on("message", (topic, body) =>
      device.publish(topic.replace("set", "state"), body, { qos: 2, retain: true }),
    );
    const panel = new StompJs.Client({ brokerURL, connectHeaders: { login: "web", passcode: "secret" } });
    const { headers, body } = await new Promise((resolve) => {
      panel.onConnect = () => {
        panel.subscribe("/topic/lamps.*.state", resolve);
        panel.publish({ destination: "/topic/lamps.hall.set", body: "é".repeat(50_000) });
      };
      panel.activate();
    });
    await Promise.all([panel.deactivate(), device.endAsync()]);
    return [asGuest, headers.destination, body.length];
  };
  const result = await shop.evaluate(exchange, [cluster.nodes[1].mqtt, cluster.nodes[2].stomp, MARKUP]);
  assert.deepEqual(result, [4, "/topic/lamps.hall.state", 50_000]);

  const page = await visit(context, "mqtt");
  await page.getByRole("row", { name: "web offline lamps/+/set" }).getByText(MARKUP, { exact: true }).waitFor();
  await capture(page, "mqtt");
  await page.getByRole("row", { name: "web offline" }).getByRole("button", { name: "Delete" }).click();
  await page.getByRole("link", { name: "Show the retained messages" }).click();
  await page.getByRole("row", { name: "lamps/hall/state" }).getByRole("button", { name: "Clear" }).click();
  const isEmpty = async (/** @type {string} */ kind) => (await cluster.api("GET", `mqtt/${kind}`)).length === 0;
  await eventually("their removal", async () => (await isEmpty("sessions")) && (await isEmpty("retained")));
  await cluster.api("DELETE", "users/web");
});

test("a link is set, shows its state without its password, and is deleted", async (context) => {
  const page = await visit(context, "links");
  const shovel = { "src-uri": "amqp://", "src-queue": MARKUP, "dest-uri": "amqp://", "dest-queue": "archive" };
  assert.match(await submit(page, "Set a link", { name: "move", value: "{}" }), /is missing/);
  assert.match(await submit(page, "Set a link", { name: "move", value: JSON.stringify(shovel) }), /^Added/);
  const refused = { ...shovel, "src-uri": "amqp://ann:hunter2@127.0.0.1:1" };
  assert.match(await submit(page, "Set a link", { name: "stuck", value: JSON.stringify(refused) }), /^Added/);
  await page.getByText("running", { exact: true }).waitFor();
  await page.getByRole("cell", { name: /cannot connect/ }).waitFor();
  assert.ok(!(await page.locator("table").innerText()).includes("hunter2"));
  assert.equal(await page.locator("main img").count(), 0);
  await capture(page, "links");
  for (const name of ["move", "stuck"]) await page.getByRole("button", { name: `Delete the shovel ${name}` }).click();
  await page.getByText("None.").waitFor();
});

test("another site cannot have a logged-in browser change anything, or frame the page", async (context) => {
  const { url } = cluster.nodes[0];
  const body = `<input name='{"users":[{"name":"intruder"}],"x":"' value='"}'>`;
  const html = `<iframe src="${url}"></iframe><form method=post enctype=text/plain action="${url}/api/definitions">${body}<button>Go`;
  const site = createServer((_, response) => response.setHeader("content-type", "text/html").end(html)).listen(
    0,
    "127.0.0.1",
  );
  await once(site, "listening");
  const page = await browser.newPage({ httpCredentials: { username: "guest", password: "guest" } });
  context.after(() => page.close().then(() => site.close()));
  assert.equal((await page.goto(`${url}/api/whoami`)).status(), 200);
  await page.goto(`http://127.0.0.1:${site.address().port}`);
  assert.equal(await page.frameLocator("iframe").locator("header").count(), 0);
  const [response] = await Promise.all([page.waitForResponse(`${url}/api/definitions`), page.getByText("Go").click()]);
  assert.equal(response.status(), 403);
  await assert.rejects(cluster.api("GET", "users/intruder"), /no user/);
});

test("a queue is found among 100,000 by keyboard, and the focus outlives a refresh", async (context) => {
  const queues = Array.from({ length: 100_000 }, (_, number) => ({
    name: `job-${number}`,
    vhost: "many",
    durable: true,
  }));
  await cluster.api("POST", "definitions", { vhosts: [{ name: "many" }], queues });
  const page = await visit(context, "queues");
  await page.getByRole("link", { name: "Next" }).press("Enter");
  await page.getByText(/page 2 of 2,001/).waitFor();
  await page.keyboard.press("/");
  await page.keyboard.type("job-9999");
  await page.getByText(/^11 of 100,00/).waitFor();
  await capture(page, "queues");
  await page.getByRole("link", { name: "job-99995" }).focus();
  await cluster.api("DELETE", "queues/many/job-99999");
  await page.getByText(/^10 of 100,00/).waitFor();
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: "Queue job-99995" }).waitFor();
  await cluster.api("DELETE", "vhosts/many");
});

test("single sign-on leads back to the view that was asked for, and a code from elsewhere is refused", async (context) => {
  const page = await browser.newPage();
  context.after(() => page.close());
  await page.goto(`${cluster.nodes[0].url}/?state=foreign&code=foreign`);
  await page.getByText("This tab did not begin that login").waitFor();
  await page.goto(`${cluster.nodes[0].url}/#/exchanges`);
  await page.getByRole("button", { name: "Log in with single sign-on" }).press("Enter");
  await page.getByRole("link", { name: "amq.topic" }).first().waitFor();
  await page.getByText("ada").first().waitFor();
  assert.equal(page.url(), `${cluster.nodes[0].url}/#/exchanges`);
});

test("the cluster's view shows agreement, a lost node, and the loss of the majority", async (context) => {
  const page = await visit(context, "cluster");
  const row = page.getByRole("row").filter({ has: page.getByRole("cell", { name: "/", exact: true }) });
  await row.filter({ hasText: "★ leader" }).filter({ hasText: "✓ agree" }).waitFor();
  await capture(page, "cluster");
  cluster.nodes[2].process.kill("SIGKILL");
  await row.filter({ hasText: "★ leader" }).filter({ hasText: "not answering" }).waitFor();
  cluster.nodes[1].process.kill("SIGKILL");
  await page.getByRole("alert").getByText("cannot reach a majority").waitFor();
  await capture(page, "cluster-down");
});

test("the page's libraries are the files of the versions that package.json names", () => {
  const released = {
    "uplot.js": "uplot/dist/uPlot.esm.js",
    "uplot.css": "uplot/dist/uPlot.min.css",
    "dagre.js": "@dagrejs/dagre/dist/dagre.esm.js",
  };
  const read = (/** @type {string} */ path) => readFileSync(new URL(path, import.meta.url), "utf8");
  for (const [own, theirs] of Object.entries(released))
    assert.ok(read(`../../src/page/vendor/${own}`) === read(`node_modules/${theirs}`), own);
});
