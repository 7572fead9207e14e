// Tables, and lists that the API searches, sorts and pages.

import { get, Refusal } from "./api.js";
import { address, card, h, refresh } from "./dom.js";
import { count, rate } from "./format.js";

/** @import { Item } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Place } from "./main.js" */
/** @typedef {{ title: string, cell: (item: Item) => Child, isNumber?: boolean, isText?: boolean, sort?: string }} Column */

const PAGE_SIZE = 50;

/** The fields that tell one row of any list from another. */
const IDENTITY = "vhost kind name user source destination_type destination properties_key exchange id".split(" ");

/** @param {string} title @param {string} key @returns {Column} */
export function text(title, key) {
  return { title, cell: (item) => item[key], sort: key };
}

/** @param {string} title @param {string} key @returns {Column} */
export function number(title, key) {
  return { title, cell: (item) => count(item[key]), isNumber: true, sort: key };
}

/** A column of the rate of one of `message_stats`. @param {string} title @param {string} kind @returns {Column} */
export function perSecond(title, kind) {
  return { title, cell: (item) => rate(item, kind), isNumber: true, sort: `message_stats.${kind}_details.rate` };
}

/** A column of sentences, which wrap wherever they have to. @param {string} title @param {string} key @returns {Column} */
export function sentences(title, key) {
  return { ...text(title, key), isText: true };
}

/** A column of generated names, which are long and have no spaces. @param {string} title @param {string} key @returns {Column} */
export function token(title, key) {
  return { ...text(title, key), cell: (item) => h("div", { class: "wraps" }, item[key]) };
}

/** A column of buttons. @param {(item: Item) => Child[]} buttons @returns {Column} */
export function actions(buttons) {
  return { title: "", cell: (item) => h("div", { class: "row buttons" }, buttons(item)), isNumber: true };
}

/** @param {Item[]} items @param {Column[]} columns @param {Place} [place] The view's address, if it can be sorted. */
export function table(items, columns, place) {
  if (items.length === 0) return h("p", { class: "quiet" }, "None.");
  const row = (/** @type {Item} */ item) =>
    h(
      "tr",
      { "data-key": JSON.stringify(IDENTITY.map((key) => item[key])) },
      columns.map((column) =>
        h("td", { class: (column.isNumber && "number") || (column.isText && "text") }, column.cell(item)),
      ),
    );
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      columns.map((column) => heading(column, place)),
    ),
  );
  return h("div", { class: "scroll" }, h("table", {}, head, h("tbody", {}, items.map(row))));
}

/** @param {Column} column @param {Place} [place] */
function heading({ title, isNumber, sort }, place) {
  const attributes = { scope: "col", class: isNumber && "number" };
  if (!place || !sort) return h("th", attributes, title);
  const [isSorted, isReversed] = [place.query.sort === sort, place.query.sort_reverse === "true"];
  const sort_reverse = String(isSorted ? !isReversed : Boolean(isNumber));
  const href = address(place.path, { ...place.query, sort, sort_reverse, page: "1" });
  const [order, arrow] = isReversed ? ["descending", " ↓"] : ["ascending", " ↑"];
  return h("th", { ...attributes, "aria-sort": isSorted && order }, h("a", { href }, title, isSorted && arrow));
}

/**
 * @param {string | string[]} kind The list's path in the API. @param {Column[]} columns @param {Place} place
 * @param {{ hint?: string, query?: Record<string, string> }} [options]
 */
export async function pagedTable(kind, columns, place, { hint = "Search by name", query = {} } = {}) {
  const load = (/** @type {string} */ page) =>
    get([kind].flat(), { ...place.query, ...query, page, page_size: String(PAGE_SIZE) });
  const found = await load(place.query.page ?? "1").catch((error) => {
    // The list has shrunk.
    if (error instanceof Refusal && error.status === 400) return load("1");
    throw error;
  });
  const search = h("input", {
    type: "search",
    placeholder: hint,
    "aria-label": hint,
    size: 32,
    "aria-keyshortcuts": "/",
    value: place.query.search,
    oninput: (event) => {
      const query = Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
      history.replaceState(null, "", address(place.path, { ...query, search: event.target.value, page: "1" }));
      refresh();
    },
  });
  const steps = pager(
    place,
    found.page,
    found.page_count,
    `${count(found.filtered_count)} of ${count(found.total_count)} · `,
  );
  return card("", h("div", { class: "row spread" }, search, steps), table(found.items, columns, place));
}

/** @param {Place} place @param {number} current @param {number} last */
export function pager(place, current, last, before = "") {
  const step = (/** @type {string} */ title, /** @type {number} */ page) => {
    const href = page >= 1 && page <= last && address(place.path, { ...place.query, page: String(page) });
    return h("a", { href, class: !href && "quiet" }, title);
  };
  const where = h("span", { class: "quiet" }, `${before}page ${count(current)} of ${count(Math.max(1, last))}`);
  return h("div", { class: "row" }, where, step("Previous", current - 1), step("Next", current + 1));
}
