// Logging in at an OAuth 2 issuer, by authorization code with PKCE. The node exchanges the code for the tokens.

import { askForToken, get, Refusal } from "./api.js";

const ATTEMPT = "lockstep.sign-on";

/** @param {ArrayBuffer | Uint8Array} bytes */
function base64Url(bytes) {
  return btoa(String.fromCharCode(...new Uint8Array(bytes)))
    .replace(/\+/g, "-")
    .replace(/\//g, "_")
    .replace(/=/g, "");
}

const randomText = () => base64Url(crypto.getRandomValues(new Uint8Array(32)));
const ownAddress = () => location.origin + location.pathname;

/** Sends the browser to the issuer, which sends it back with a code. */
export async function beginSignOn() {
  if (!crypto.subtle) throw new Refusal(400, "Single sign-on needs the page to be opened over https.");
  const { authorization_endpoint: endpoint, ...settings } = (await get(["auth"])).login;
  const [state, verifier] = [randomText(), randomText()];
  sessionStorage.setItem(ATTEMPT, JSON.stringify({ state, verifier, view: location.hash }));
  const query = {
    ...settings,
    response_type: "code",
    redirect_uri: ownAddress(),
    state,
    code_challenge: base64Url(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(verifier))),
    code_challenge_method: "S256",
  };
  const target = new URL(endpoint);
  for (const [name, value] of Object.entries(query)) target.searchParams.set(name, value);
  location.assign(target);
}

/** Logs in with the code in the address, if the issuer has just sent the browser back. */
export async function finishSignOn() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("state")) return;
  const attempt = JSON.parse(sessionStorage.getItem(ATTEMPT) ?? "{}");
  sessionStorage.removeItem(ATTEMPT);
  history.replaceState(null, "", ownAddress() + (attempt.view ?? ""));
  // Another site could otherwise log this tab in as somebody of its choice.
  if (answer.get("state") !== attempt.state) throw new Refusal(400, "This tab did not begin that login. Try again.");
  if (!answer.has("code")) throw new Refusal(401, `The issuer has refused the login: ${answer.get("error")}`);
  await askForToken({ code: answer.get("code"), code_verifier: attempt.verifier, redirect_uri: ownAddress() });
  await get(["whoami"]);
}
