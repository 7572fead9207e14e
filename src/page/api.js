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
  const tokens = await read(
    await send("POST", ["auth", "token"], JSON.stringify(grant), {}, AbortSignal.timeout(TIMEOUT_MILLIS)),
  );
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
  return read(await open(method, path, body && JSON.stringify(body), query, AbortSignal.timeout(TIMEOUT_MILLIS)));
}

/**
 * Sends a file, with no limit on how long the answer takes.
 * @param {string[]} path @param {Blob} file @param {Record<string, string>} query @returns {Promise<any>}
 */
export async function upload(path, file, query) {
  return read(await open("POST", path, file, query));
}

/** Fetches a file, with no limit on how long that takes. @param {string[]} path */
export async function getFile(path) {
  return (await open("GET", path, undefined, {})).blob();
}

/**
 * Yields the lines of JSON with which a request is answered, as they come.
 * @param {string[]} path @param {Item} body @param {AbortSignal} [signal] @returns {AsyncGenerator<Item>}
 */
export async function* lines(path, body, signal) {
  const response = await open("POST", path, JSON.stringify(body), {}, signal);
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const [first, ...others] = piece.value.split("\n");
    const all = [rest + first, ...others];
    rest = all.pop() ?? "";
    yield* all.map(parse);
  }
}

/** @type {typeof send} */
async function open(...parts) {
  try {
    if (isAboutToExpire()) await renew();
    return await send(...parts);
  } catch (error) {
    const token = sessionStorage.getItem(REFRESH_TOKEN);
    if (!token || !(error instanceof Refusal && error.status === 401 && error.message.endsWith("expired"))) throw error;
    await renew();
    return send(...parts);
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
 * @param {string} method @param {string[]} path @param {string | Blob | undefined} body
 * @param {Record<string, string>} query @param {AbortSignal} [signal]
 */
async function send(method, path, body, query, signal) {
  // A browser would take such a name for a step up the path, and so act on something else.
  if (path.some((part) => /^\.{0,2}$/.test(part))) throw new Refusal(400, "A name cannot be empty, or only dots.");
  const response = await fetch(`api/${path.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`, {
    method,
    body,
    credentials: "omit",
    signal,
    headers: {
      authorization: sessionStorage.getItem(LOGIN) ?? "",
      "content-type": "application/json",
      "x-requested-with": "page",
    },
  }).catch(() => {
    throw new Refusal(0, "This node does not answer. What is shown may be out of date.");
  });
  if (response.ok) return response;
  const answer = await read(response);
  throw new Refusal(response.status, answer?.detail ?? answer?.reason ?? response.statusText);
}

/** @param {Response} response @returns {Promise<any>} */
function read(response) {
  return response
    .text()
    .then(parse)
    .catch(() => null);
}
