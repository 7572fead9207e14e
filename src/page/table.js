// Tables, and lists that the API searches, sorts and pages.

import { get, Refusal } from "./api.js";
import { address, card, h, refresh } from "./dom.js";
import { count } from "./format.js";

/** @import { Item } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Place } from "./main.js" */
/** @typedef {{ title: string, cell: (item: Item) => Child, isNumber?: boolean, sort?: string }} Column */

const PAGE_SIZE = 50;

/** The fields that tell one row of any list from another. */
const IDENTITY = ["vhost", "kind", "name", "user", "source", "destination_type", "destination", "properties_key"];

/** @param {string} title @param {string} key @returns {Column} */
export function text(title, key) {
  return { title, cell: (item) => item[key], sort: key };
}

/** @param {string} title @param {string} key @returns {Column} */
export function number(title, key) {
  return { title, cell: (item) => count(item[key]), isNumber: true, sort: key };
}

/** @param {Item[]} items @param {Column[]} columns @param {Place} [place] The view's address, if it can be sorted. */
export function table(items, columns, place) {
  if (items.length === 0) return h("p", { class: "quiet" }, "None.");
  const row = (/** @type {Item} */ item) =>
    h(
      "tr",
      { "data-key": JSON.stringify(IDENTITY.map((key) => item[key])) },
      columns.map((column) => h("td", { class: column.isNumber && "number" }, column.cell(item))),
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

/** @param {string | string[]} kind The list's path in the API. @param {Column[]} columns @param {Place} place */
export async function pagedTable(kind, columns, place) {
  const load = (/** @type {string} */ page) =>
    get([kind].flat(), { ...place.query, page, page_size: String(PAGE_SIZE) });
  const found = await load(place.query.page ?? "1").catch((error) => {
    // The list has shrunk.
    if (error instanceof Refusal && error.status === 400) return load("1");
    throw error;
  });
  const search = h("input", {
    type: "search",
    placeholder: "Search by name",
    "aria-label": "Search by name",
    "aria-keyshortcuts": "/",
    "data-keep": true,
    value: place.query.name,
    oninput: (event) => {
      const query = Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
      history.replaceState(null, "", address(place.path, { ...query, name: event.target.value, page: "1" }));
      refresh();
    },
  });
  const step = (/** @type {string} */ title, /** @type {number} */ page) => {
    const href = page >= 1 && page <= found.page_count && address(place.path, { ...place.query, page: String(page) });
    return h("a", { href, class: !href && "quiet" }, title);
  };
  const [pages, matches] = [count(Math.max(1, found.page_count)), count(found.filtered_count)];
  const pager = h(
    "div",
    { class: "row" },
    h("span", { class: "quiet" }, `${matches} of ${count(found.total_count)} · page ${count(found.page)} of ${pages}`),
    step("Previous", found.page - 1),
    step("Next", found.page + 1),
  );
  return card("", h("div", { class: "row spread" }, search, pager), table(found.items, columns, place));
}
