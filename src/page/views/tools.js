// Long work that a node does while the page follows it: a migration from RabbitMQ, and a load test.

import { get, isLoggedIn, lines } from "../api.js";
import { h, view } from "../dom.js";
import { editor, form, hostField, reason, typed } from "../form.js";

/** @import { Item } from "../api.js" */
/** @import { Field, Submit } from "../form.js" */

/** The labels give the command's flags, by which the errors and the manual call the fields. @type {Field[]} */
const MIGRATION = [
  { name: "from", label: "Its API, with a user (--from)", example: "http://admin@rabbit:15672", isRequired: true },
  { name: "from_password", label: "That user's password", type: "password", isRequired: true },
  { name: "from_amqp", label: "Its AMQP address (--from-amqp)", example: "the one that it reports" },
  { name: "from_ca", label: "CA file on each node (--from-ca)", example: "the system's" },
  { name: "vhost", label: "Only this virtual host", example: "all" },
  { name: "only", label: "Only this step", choices: ["", "definitions", "messages"], example: "both" },
  { name: "timeout", label: "Seconds to wait for a stuck queue", type: "number", example: "30" },
];

/** @type {Field[]} */
const LOAD = [
  { name: "type", label: "Queue type", choices: ["quorum", "classic", "stream"] },
  { name: "producers", label: "Producers", type: "number", example: "1" },
  { name: "consumers", label: "Consumers", type: "number", example: "1" },
  { name: "size", label: "Bytes in a body", type: "number", example: "1024" },
  { name: "confirm", label: "Most unconfirmed publishes", type: "number", example: "1000" },
  { name: "qos", label: "Prefetch", type: "number", example: "1000" },
  { name: "rate", label: "Each producer's messages a second", type: "number", example: "as many as it can" },
  { name: "time", label: "Seconds", type: "number", example: "10" },
];

export async function tools() {
  const hosts = (await get(["rights"])).filter((/** @type {Item} */ it) => it.configure);
  /** @type {Record<string, Submit>} */
  const previews = {
    "Try it without changing anything": (values, element) =>
      follow(["migration"], { ...typed(MIGRATION, values), dry_run: true }, element),
  };
  /** @type {Submit} */
  const migrate = async (values, element) => {
    const source = values.from.split("@").at(-1);
    const effects = [
      values.only !== "messages" && "Its definitions replace the users and policies of the same names here.",
      values.only !== "definitions" && "Its messages leave it, and come here.",
    ];
    if (!confirm([`Migrate from ${source}?`, ...effects].filter(Boolean).join(" ")))
      throw new Error("Nothing has been changed.");
    return follow(
      ["migration"],
      typed(MIGRATION, values),
      element,
      "Stopped. The queues that it had begun are moved to their ends. Migrate again for the rest.",
    );
  };
  /** @type {Submit} */
  const load = async ({ vhost, ...values }, element) => {
    if (!confirm(`Put load on the virtual host ${vhost}? The cluster's other clients may be slowed.`))
      throw new Error("Nothing has been started.");
    return follow(["load-test", vhost], typed(LOAD, values), element);
  };
  return view(
    "Tools",
    editor("Migrate from RabbitMQ", "", form("Migrate", MIGRATION, migrate, { isKept: true, previews })),
    hosts.length > 0 &&
      editor("Test this node under load", "", form("Start", [hostField(hosts), ...LOAD], load, { isKept: true })),
  );
}

/**
 * Shows a job's lines in its form as they come, and returns them once it has ended. A refusal at the start is thrown.
 * @param {string[]} path @param {Item} body @param {HTMLFormElement} element
 */
async function follow(path, body, element, ifStopped = "Stopped.") {
  const [stopper, log, bar] = [new AbortController(), h("pre", { tabindex: 0, hidden: true }), h("progress")];
  const stop = () => stopper.abort();
  const advice = h("span", { class: "quiet" }, "Leaving this view stops it too.");
  const controls = h("div", { class: "row" }, bar, h("button", { type: "button", onclick: stop }, "Stop"), advice);
  element.querySelector("output")?.replaceChildren(controls, log);
  // Nothing would show the job after its view has gone.
  addEventListener("hashchange", stop, { signal: stopper.signal });
  addEventListener("refresh", () => isLoggedIn() || stop(), { signal: stopper.signal });
  let moved = 0;
  try {
    for await (const { warning, line = warning, total, advance = 0, error, done } of lines(
      path,
      body,
      stopper.signal,
    )) {
      if (done) return h("div", {}, log, h("p", { class: "good" }, "Done."));
      if (error) throw new Error(error);
      if (line) log.append(`${line}\n`);
      if (total) bar.setAttribute("max", total);
      moved = total ? 0 : moved + advance;
      if (moved > 0) bar.setAttribute("value", String(moved));
      log.toggleAttribute("hidden", !log.hasChildNodes());
    }
    throw new Error("The node has stopped answering.");
  } catch (error) {
    if (!stopper.signal.aborted && !log.hasChildNodes()) throw error;
    return h("div", {}, log, h("p", { class: "bad" }, stopper.signal.aborted ? ifStopped : reason(error)));
  } finally {
    stop();
  }
}
