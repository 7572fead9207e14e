// The HTTP API. The login lives in this tab and goes out only as a header, so no other site can have it sent.

import { parse } from "./json.js";

/** @typedef {Record<string, any>} Item An object as the API describes it. */

const LOGIN = "lockstep.login";
const REFRESH_TOKEN = "lockstep.refresh";
const RENEWAL_TIME = "lockstep.renewal";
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
  const encoded = btoa(String.fromCharCode(...new TextEncoder().encode(`${user}:${password}`)));
  sessionStorage.setItem(LOGIN, `Basic ${encoded}`);
}

/** Logs in with the tokens that the issuer gives for a code or a refresh token. @param {Item} grant */
export async function askForToken(grant) {
  const tokens = await send("POST", ["auth", "token"], grant, {});
  sessionStorage.setItem(LOGIN, `Bearer ${tokens.access_token}`);
  // The node counts an expired token as a failed login, so it is renewed before that.
  sessionStorage.setItem(RENEWAL_TIME, String(Date.now() + 800 * Number(tokens.expires_in ?? Infinity)));
  if (tokens.refresh_token) sessionStorage.setItem(REFRESH_TOKEN, tokens.refresh_token);
}

export function logOut() {
  sessionStorage.removeItem(LOGIN);
  sessionStorage.removeItem(REFRESH_TOKEN);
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
  try {
    if (isAboutToExpire()) await renew();
    return await send(method, path, body, query);
  } catch (error) {
    const token = sessionStorage.getItem(REFRESH_TOKEN);
    if (!token || !(error instanceof Refusal && error.status === 401 && error.message.endsWith("expired"))) throw error;
    await renew();
    return send(method, path, body, query);
  }
}

/** @type {Promise<void> | undefined} */
let renewal;

/** A refresh token may be good for one use, so the requests that need a new token together share one renewal. */
function renew() {
  renewal ??= askForToken({ refresh_token: sessionStorage.getItem(REFRESH_TOKEN) }).finally(() => {
    renewal = undefined;
  });
  return renewal;
}

function isAboutToExpire() {
  return sessionStorage.getItem(REFRESH_TOKEN) !== null && Date.now() >= Number(sessionStorage.getItem(RENEWAL_TIME));
}

/**
 * @param {string} method @param {string[]} path @param {Item | undefined} body @param {Record<string, string>} query
 * @returns {Promise<any>}
 */
async function send(method, path, body, query) {
  // A browser would take such a name for a step up the path, and so act on something else.
  if (path.some((part) => /^\.{0,2}$/.test(part))) throw new Refusal(400, "A name cannot be empty, or only dots.");
  const response = await fetch(`api/${path.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`, {
    method,
    body: body && JSON.stringify(body),
    credentials: "omit",
    signal: AbortSignal.timeout(TIMEOUT_MILLIS),
    headers: {
      authorization: sessionStorage.getItem(LOGIN) ?? "",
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
  if (!response.ok) throw new Refusal(response.status, answer?.detail ?? answer?.reason ?? response.statusText);
  return answer;
}
