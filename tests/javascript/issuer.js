// An OpenID Connect issuer on the loopback interface, which logs in "ada" at once and insists on PKCE.

import { createHash, generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";

/** @param {object} value */
const encoded = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");

export async function startIssuer() {
  const { publicKey, privateKey } = generateKeyPairSync("ed25519");
  /** @type {Map<string | null, string | null>} */
  const challenges = new Map();

  function token() {
    const scope = "broker.tag:management broker.read:*/*";
    const claims = { iss: url, aud: "broker", sub: "ada", scope, exp: Math.floor(Date.now() / 1000) + 600 };
    const signed = `${encoded({ alg: "EdDSA", kid: "only" })}.${encoded(claims)}`;
    return `${signed}.${sign(null, Buffer.from(signed), privateKey).toString("base64url")}`;
  }

  /** @param {string} path @param {URLSearchParams} form */
  function answer(path, form) {
    if (path === "/keys") return { keys: [{ ...publicKey.export({ format: "jwk" }), kid: "only" }] };
    if (path !== "/token") {
      const endpoints = { authorization_endpoint: `${url}/authorize`, token_endpoint: `${url}/token` };
      return { issuer: url, jwks_uri: `${url}/keys`, ...endpoints };
    }
    const proof = createHash("sha256").update(form.get("code_verifier") ?? "");
    const isProven = challenges.get(form.get("code")) === proof.digest("base64url");
    return isProven ? { access_token: token() } : { error: "invalid_grant" };
  }

  const server = createServer(async (request, response) => {
    const { pathname, searchParams: query } = new URL(request.url ?? "", url);
    if (pathname === "/authorize") {
      const back = new URLSearchParams({ code: randomUUID(), state: query.get("state") ?? "" });
      challenges.set(back.get("code"), query.get("code_challenge"));
      response.writeHead(302, { location: `${query.get("redirect_uri")}?${back}` }).end();
    } else {
      response.end(JSON.stringify(answer(pathname, new URLSearchParams(await text(request)))));
    }
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${server.address().port}`;
  return { url, stop: () => once(server.close(), "close") };
}
