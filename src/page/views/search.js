// Searching a queue or a stream, and acting on all that matches. The search lives in the address.

import { lines } from "../api.js";
import { card, download, h, link, refresh, update } from "../dom.js";
import { button, dangerButton, named, queryForm } from "../form.js";
import { bytes, count, duration, hexadecimal, messages, since } from "../format.js";
import { actions, number, pager, table, text } from "../table.js";
import { death, identity, openMessage, stateOf } from "./message.js";

/** @import { Item } from "../api.js" */
/** @import { Field } from "../form.js" */
/** @import { Place } from "../main.js" */
/**
 * @typedef {object} Run One search, as far as it has come.
 * @property {string} key
 * @property {AbortController} stopper
 * @property {Item[]} found
 * @property {Item} progress
 * @property {"running" | "stopped" | "done"} state
 * @property {number} began
 * @property {number} took
 * @property {string} counts The queue's counts when it began.
 * @property {unknown} [error]
 */

const PAGE_SIZE = 20;
const EXCERPT_BYTES = 120;
/** A search that takes longer than this is not repeated by itself when the queue changes. */
const QUICK_MILLIS = 500;

/** @type {Field[]} */
const CRITERIA = [
  { name: "text", label: "Text in the body" },
  { name: "id", label: "Message id or correlation id" },
  { name: "header", label: "Header", example: "region=EU" },
  { name: "selector", label: "Selector", example: "myHeader > 100 AND JMSType = 'order'" },
  { name: "died_in", label: "Dead-lettered from the queue" },
  {
    name: "reason",
    label: "For the reason",
    choices: ["", "rejected", "expired", "maxlen", "delivery_limit"],
    example: "any",
  },
];

/** @type {Field[]} */
const OF_QUEUES = [
  { name: "state", label: "State", choices: ["", "ready", "delayed", "unacked", "dead"], example: "any" },
  { name: "returns_min", label: "Came back at least so often", type: "number" },
];

/** @type {Field[]} */
const OF_STREAMS = [
  { name: "from", label: "From an offset, an age or a time", example: "first, last, 42, 1h, 2026-01-31 09:00" },
];

/** @type {Run | undefined} */
let run;
/** How far the last change has come, or what came of it. @type {{ key: string, text: string, isBad?: boolean }} */
let outcome = { key: "", text: "" };
let redraw = () => {};

addEventListener("hashchange", () => {
  if (/\/messages(\?|$)/.test(location.hash)) return;
  run?.stopper.abort();
  [run, outcome] = [undefined, { key: "", text: "" }];
});

/** @param {Place} place @param {Item} queue @param {Item} may The user's rights. */
export async function search(place, queue, may) {
  const [key, counts] = [JSON.stringify([place.path, place.query]), countsOf(queue)];
  const isOutdated =
    run?.state === "done" && run.counts !== counts && (run.took < QUICK_MILLIS || queue.messages === 0);
  if (run?.key !== key || isOutdated) start(place, key, counts);
  const current = /** @type {Run} */ (run);
  const draw = () => [
    card(
      "",
      queryForm("Search", [...CRITERIA, ...(queue.type === "stream" ? OF_STREAMS : OF_QUEUES)], place, current.error),
    ),
    ...(current.error ? [] : results(current, place, queue, may)),
  ];
  redraw = () => {
    const shown = document.querySelector("#search");
    if (shown && current === run) update(shown, h("div", {}, draw()));
  };
  return h("div", { id: "search", class: "stack" }, draw());
}

/** @param {Item} queue */
function countsOf({ messages_ready, messages_delayed, messages_unacknowledged, messages_dlx, message_stats }) {
  return [messages_ready, messages_delayed, messages_unacknowledged, messages_dlx, message_stats.publish].join();
}

/** The criteria in the address, as the API takes them. @param {Place} place @returns {Item} */
function criteria({ query }) {
  const { text, id, selector, died_in, reason, state, returns_min, header, from } = query;
  const [name, ...value] = header?.split("=") ?? [];
  const time = /^\d{4}-/.test(from ?? "") && Date.parse(from);
  const headers = header && { [name.trim()]: value.length > 0 ? value.join("=").trim() : null };
  return {
    text,
    id,
    selector,
    died_in,
    reason,
    state,
    returns_min,
    headers,
    from: time ? `@${Math.floor(time / 1000)}` : from,
  };
}

/** @param {Place} place @param {string} key @param {string} counts */
async function start(place, key, counts) {
  run?.stopper.abort();
  // A search that is repeated shows its old results until it has new ones.
  const old = run?.key === key ? run : undefined;
  /** @type {Run} */
  const own = {
    found: [],
    progress: {},
    state: "running",
    ...old,
    key,
    counts,
    stopper: new AbortController(),
    began: Date.now(),
    took: 0,
  };
  const [page, found] = [Math.max(1, Number(place.query.page) || 1), /** @type {Item[]} */ ([])];
  run = own;
  try {
    const wanted = { ...criteria(place), offset: (page - 1) * PAGE_SIZE, count: PAGE_SIZE, truncate: EXCERPT_BYTES };
    const show = (/** @type {Item} */ progress) => {
      if (!old) Object.assign(own, { found, progress });
      redraw();
    };
    const summary = await follow(place, wanted, (message) => found.push(message), show, own.stopper.signal);
    Object.assign(own, { found, progress: summary, state: "done", took: Date.now() - own.began });
  } catch (error) {
    Object.assign(own, { state: "stopped", error: own.stopper.signal.aborted ? undefined : error });
  }
  redraw();
}

/**
 * Runs a search, and returns its summary.
 * @param {Place} place @param {Item} body @param {(message: Item) => void} take @param {(progress: Item) => void} tell
 * @param {AbortSignal} [signal] @returns {Promise<Item>}
 */
async function follow(place, body, take, tell, signal) {
  for await (const { message, progress, summary, error } of lines([...place.path, "search"], body, signal)) {
    if (message) take(message);
    else if (progress) tell(progress);
    else if (error) throw new Error(error);
    else return summary;
  }
  throw new Error("The node has stopped answering.");
}

/** @param {Run} run @param {Place} place @param {Item} queue @param {Item} may */
function results(run, place, queue, may) {
  const { scanned = 0, total = 0, matched = 0, deaths = [] } = run.progress;
  const status =
    run.state === "done"
      ? h("strong", {}, `${count(matched)} of ${messages(total)} ${matched === 1 ? "matches" : "match"}.`)
      : h(
          "span",
          {},
          `${count(matched)} found in ${count(scanned)} of ${messages(total)}${run.state === "stopped" ? ", and stopped." : "…"}`,
        );
  const top = h(
    "div",
    { class: "row spread" },
    h("span", { role: "status" }, status),
    run.state === "running" && [
      h("progress", { max: total, value: scanned }),
      button("Stop", "the search", async () => run.stopper.abort()),
    ],
    pager(place, Number(place.query.page) || 1, Math.ceil(matched / PAGE_SIZE)),
  );
  const isStale = run.state === "done" && run.took >= QUICK_MILLIS && run.counts !== countsOf(queue);
  const narrowed = (/** @type {Item} */ it) =>
    link(place.path, it.queue, { ...place.query, died_in: it.queue, reason: it.reason, page: "1" });
  const groups = [{ title: "Died in", cell: narrowed }, text("Reason", "reason"), number("Messages", "count")];
  return [
    deaths.length > 0 &&
      h(
        "section",
        { class: "card", "data-key": "deaths" },
        h("h2", {}, "Dead letters"),
        table(deaths.slice(0, 20), groups),
      ),
    card(
      "",
      top,
      isStale &&
        h(
          "p",
          { class: "warn" },
          "The queue has changed since this search. ",
          button("Search again", "", async () => forget()),
        ),
      outcome.key === run.key && h("p", { role: "status", class: outcome.isBad ? "bad" : "good" }, outcome.text),
      run.state === "done" && matched > 0 && bulkButtons(run, place, queue, may),
      run.found.length > 0 && table(run.found, columns(run.key, queue, may)),
    ),
  ];
}

function forget() {
  run = undefined;
  refresh();
}

/** @param {string} key The search's. @param {Item} queue @param {Item} may @returns {import("../table.js").Column[]} */
function columns(key, queue, may) {
  const changed = (/** @type {string} */ text) => {
    outcome = { key, text };
    forget();
  };
  const state = (/** @type {Item} */ it) => [
    it.appended_at ? new Date(it.appended_at).toLocaleString() : stateOf(it),
    it.returns > 0 && `came back ${it.returns}×`,
    it.due_in > 0 && `due in ${duration(it.due_in)}`,
    it.holder && `held by ${it.holder.client_name ?? it.holder.name ?? it.holder.node} for ${since(it.held_since)}`,
    it.dead_lettered_from && `died ${death(it)}`,
  ];
  return [
    { title: queue.type === "stream" ? "Offset" : "Id", cell: (it) => it.id ?? it.offset },
    { title: queue.type === "stream" ? "Appended" : "State", cell: (it) => state(it).filter(Boolean).join(" · ") },
    text("Routing key", "routing_key"),
    { title: "Size", cell: (it) => bytes(it.payload_bytes), isNumber: true },
    { title: "Body", cell: (it) => h("code", { class: "line" }, hexadecimal(it) ?? it.payload) },
    actions((it) => [button("Open", `message ${identity(it)}`, () => openMessage(queue, it, may, changed))]),
  ];
}

/** @param {Run} run @param {Place} place @param {Item} queue @param {Item} may */
function bulkButtons({ key, progress: { matched, deaths, as_of } }, place, queue, may) {
  const subject = `${matched === 1 ? "the message that matches" : `all ${count(matched)} that match`} in ${named("queue", queue.name, queue.vhost)}`;
  const tell = (/** @type {string} */ text, isBad = false) => {
    outcome = { key, text, isBad };
    redraw();
  };
  const change = async (/** @type {string} */ action, /** @type {string | undefined} */ to) => {
    const verb = action === "delete" ? "Deleted" : "Moved";
    let done = `${verb} 0 messages`;
    const note = (/** @type {Item} */ it) => {
      done = `${verb} ${messages(it.moved ?? it.deleted)}`;
      tell(`${done} so far…`);
    };
    try {
      const summary = await follow(place, { ...criteria(place), as_of, action, to }, () => {}, note);
      note(summary);
      const left = summary.left.map((/** @type {Item} */ it) => ` ${messages(it.count)} stayed: ${it.cause}.`);
      tell(`${done}.${left.join("")}`, left.length > 0);
    } catch (error) {
      tell(`${done}, and then stopped: ${error instanceof Error && error.message}`, true);
    }
    forget();
  };
  const move = async () => {
    const to = prompt(`Move ${subject} to which queue?`);
    if (to) await change("redrive", to);
  };
  const save = async () => {
    /** @type {Blob[]} */
    const parts = [];
    const keep = (/** @type {Item} */ message) => parts.push(new Blob([JSON.stringify(message), "\n"]));
    await follow(place, { ...criteria(place), count: -1 }, keep, () =>
      tell(`Fetched ${messages(parts.length)} so far…`),
    );
    download(`${queue.name}.jsonl`, new Blob(parts));
    tell(`Downloaded ${messages(parts.length)}.`);
  };
  const isMovable = queue.type !== "stream" && place.query.state !== "unacked";
  return h(
    "p",
    { class: "row" },
    isMovable &&
      may.write_default &&
      deaths.length > 0 &&
      dangerButton(
        "Redrive",
        subject,
        () => change("redrive", undefined),
        async () => ", each to the queue in which it died",
      ),
    isMovable && may.write_default && button("Move", subject, move, "bad"),
    isMovable && dangerButton("Delete", subject, () => change("delete", undefined)),
    button("Download", subject, save),
    h("span", { class: "quiet" }, "all that match"),
  );
}
