// The HTTP API. The login lives in this tab and goes out only as a header, so no other site can have it sent.

import { parse } from "./json.js";

/** @typedef {Record<string, any>} Item An object as the API describes it. */

const LOGIN = "lockstep.login";
const TIMEOUT_MILLIS = 15_000;

export class Refusal extends Error {
  /** @param {number} status @param {string} reason */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

/** @param {string} user @param {string} password */
export function logIn(user, password) {
  sessionStorage.setItem(LOGIN, btoa(String.fromCharCode(...new TextEncoder().encode(`${user}:${password}`))));
}

export function logOut() {
  sessionStorage.removeItem(LOGIN);
}

export function isLoggedIn() {
  return sessionStorage.getItem(LOGIN) !== null;
}

/** @param {string[]} path @param {Record<string, string>} [query] @returns {Promise<any>} */
export function get(path, query = {}) {
  return request("GET", path, undefined, query);
}

/** @param {string[]} path */
export function exists(path) {
  return get(path).then(
    () => true,
    (error) => (error instanceof Refusal && error.status === 404 ? false : Promise.reject(error)),
  );
}

/**
 * @param {string} method @param {string[]} path @param {Item} [body] @param {Record<string, string>} [query]
 * @returns {Promise<any>}
 */
export async function request(method, path, body, query = {}) {
  // A browser would take such a name for a step up the path, and so act on something else.
  if (path.some((part) => /^\.{0,2}$/.test(part))) throw new Refusal(400, "A name cannot be empty, or only dots.");
  const response = await fetch(`api/${path.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`, {
    method,
    body: body && JSON.stringify(body),
    credentials: "omit",
    signal: AbortSignal.timeout(TIMEOUT_MILLIS),
    headers: {
      authorization: `Basic ${sessionStorage.getItem(LOGIN)}`,
      "content-type": "application/json",
      "x-requested-with": "page",
    },
  }).catch(() => {
    throw new Refusal(0, "This node does not answer. What is shown may be out of date.");
  });
  const answer = await response
    .text()
    .then(parse)
    .catch(() => null);
  if (!response.ok) throw new Refusal(response.status, answer?.reason ?? response.statusText);
  return answer;
}
