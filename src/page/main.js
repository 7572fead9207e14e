// Logging in, choosing a view by the address, and keeping it fresh.

import { get, isLoggedIn, logIn, logOut, Refusal } from "./api.js";
import { address, card, h, refresh, update, view } from "./dom.js";
import { form, reason } from "./form.js";
import { beginSignOn, finishSignOn } from "./sign-on.js";
import { cluster } from "./views/cluster.js";
import { connections } from "./views/connections.js";
import { definitions } from "./views/definitions.js";
import { exchanges } from "./views/exchanges.js";
import { links } from "./views/links.js";
import { mqtt } from "./views/mqtt.js";
import { findings, overview } from "./views/overview.js";
import { policies } from "./views/policies.js";
import { queues } from "./views/queues.js";
import { tools } from "./views/tools.js";
import { users } from "./views/users.js";
import { virtualHosts } from "./views/virtual-hosts.js";

/** @import { Item } from "./api.js" */
/** @typedef {{ path: string[], query: Record<string, string>, user: string, is: (tag: string) => boolean }} Place */

const REFRESH_MILLIS = 2000;
const THEME = "lockstep.theme";

/** @type {{ name: string, title: string, render: (place: Place) => Promise<Element>, tags?: string[] }[]} */
const VIEWS = [
  { name: "", title: "Overview", render: overview },
  { name: "cluster", title: "Cluster", render: cluster, tags: ["monitoring"] },
  { name: "queues", title: "Queues", render: queues },
  { name: "exchanges", title: "Exchanges", render: exchanges },
  { name: "connections", title: "Connections", render: connections },
  { name: "policies", title: "Policies", render: policies },
  { name: "links", title: "Links", render: links, tags: ["policymaker", "monitoring"] },
  { name: "mqtt", title: "MQTT", render: mqtt },
  { name: "users", title: "Users", render: users, tags: ["administrator"] },
  { name: "vhosts", title: "Virtual hosts", render: virtualHosts, tags: ["administrator"] },
  { name: "definitions", title: "Definitions", render: definitions, tags: ["administrator"] },
  { name: "tools", title: "Tools", render: tools, tags: ["administrator"] },
  { name: "findings", title: "", render: findings },
];

const [header, notices, main] = ["header", "#notices", "main"].map(
  (selector) => /** @type {HTMLElement} */ (document.querySelector(selector)),
);

/** The subject that `main` shows. A new subject gets new elements, and the same one is updated in place. */
let subject = "";
let latestLoad = 0;
let timer = 0;
/** Why the node has ended the login. */
let dismissal = "";

async function load() {
  const own = ++latestLoad;
  clearTimeout(timer);
  if (!isLoggedIn()) return showLogin();
  const { top, content, warnings } = await gather();
  if (own !== latestLoad) return;
  if (!isLoggedIn()) return showLogin();
  if (top) update(header, top);
  update(
    notices,
    h(
      "div",
      {},
      warnings.map((warning) => h("p", {}, warning)),
    ),
  );
  const wanted = location.hash.split("?")[0] || "#/";
  if (content || wanted !== subject) show(wanted, content ?? h("div"));
  if (!document.hidden) timer = setTimeout(load, REFRESH_MILLIS);
}

/** @returns {Promise<{ top?: Element, content?: Element, warnings: string[] }>} */
async function gather() {
  const [path, query] = location.hash.slice(2).split("?");
  const chosen = VIEWS.find((it) => it.name === path.split("/")[0]) ?? VIEWS[0];
  let top;
  try {
    const user = await get(["whoami"]).catch((error) => {
      if (error instanceof Refusal && error.status === 401) {
        logOut();
        dismissal = `You have been logged out: ${error.message}.`;
      }
      throw error;
    });
    const is = (/** @type {string} */ tag) => user.tags.includes(tag) || user.tags.includes("administrator");
    top = bar(
      user,
      VIEWS.filter((it) => it.title && (it.tags?.some(is) ?? true)),
      chosen,
    );
    if (chosen.tags?.some(is) === false) {
      return {
        top,
        content: view(chosen.title, card("", `This view needs the tag ${chosen.tags.join(" or ")}.`)),
        warnings: [],
      };
    }
    const place = {
      user: user.name,
      path: path.split("/").map(decodeURIComponent),
      query: Object.fromEntries(new URLSearchParams(query)),
      is,
    };
    const [content, warnings] = await Promise.all([chosen.render(place), alarms()]);
    return { top, content, warnings };
  } catch (error) {
    const isGone = error instanceof Refusal && error.status === 404;
    return isGone
      ? { top, content: view("Not found", card("", error.message)), warnings: [] }
      : { top, warnings: [reason(error)] };
  }
}

/** @returns {Promise<string[]>} */
async function alarms() {
  const { alarms, ready, reason: why, unavailable_vhosts: unavailable } = await get(["alarms"]);
  const describe = (/** @type {Item} */ { node, resource, reason }) => {
    if (resource === "divergence") return `A replica on ${node} differs from the others, and is being repaired.`;
    if (resource === "certificate") return `The certificate of node ${node} needs attention: ${reason}`;
    return `Node ${node} is low on ${resource}. Publishers are blocked.`;
  };
  return [
    ...alarms.map(describe),
    ...(unavailable.length
      ? [`These virtual hosts are not serving, and are left out: ${unavailable.join(", ")}.`]
      : []),
    ...(ready ? [] : [`This node is not ready: ${why ?? "it is starting"}.`]),
  ];
}

/** @param {string} wanted @param {Element} content */
function show(wanted, content) {
  document.title = `${content.querySelector("h1")?.textContent ?? "Error"} · Lockstep`;
  if (wanted === subject) return update(main, h("div", {}, content));
  subject = wanted;
  main.replaceChildren(content);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  header.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function showLogin() {
  if (subject === "login") return;
  /** @type {import("./form.js").Field[]} */
  const fields = [
    { name: "user", label: "User", isRequired: true },
    { name: "password", label: "Password", type: "password", isRequired: true },
  ];
  const submit = async (/** @type {Record<string, string>} */ { user, password }) => {
    logIn(user, password);
    await get(["whoami"]).catch((error) => {
      logOut();
      throw error;
    });
    return "";
  };
  update(header, h("div", {}, brand()));
  notices.replaceChildren(dismissal && h("p", {}, dismissal));
  dismissal = "";
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  show("login", h("div", { class: "view login" }, h("h1", {}, "Log in"), card("", form("Log in", fields, submit))));
  main.querySelector("input")?.focus();
  const view = main.querySelector(".login");
  const offer = () => view?.append(h("button", { type: "button", onclick: signOn }, "Log in with single sign-on"));
  get(["auth"]).then(({ oauth_enabled: isEnabled }) => isEnabled && offer(), warn);
}

function signOn() {
  beginSignOn().catch(warn);
}

/** @param {unknown} error */
function warn(error) {
  update(notices, h("div", {}, h("p", {}, reason(error))));
}

function brand() {
  return h("span", { class: "brand" }, h("img", { src: "icon.svg", alt: "", width: 22, height: 22 }), "Lockstep");
}

/** @param {Item} user @param {typeof VIEWS} views @param {(typeof VIEWS)[0]} chosen */
function bar(user, views, chosen) {
  const links = views.map((it) =>
    h("a", { href: address([it.name]), "aria-current": it === chosen && "page" }, it.title),
  );
  const leave = () => {
    logOut();
    refresh();
  };
  return h(
    "div",
    {},
    brand(),
    h("nav", {}, links),
    h("span", { class: "quiet" }, user.name),
    h("button", { type: "button", onclick: switchTheme }, isDark() ? "Light" : "Dark"),
    h("button", { type: "button", onclick: leave }, "Log out"),
  );
}

function isDark() {
  const chosen = localStorage.getItem(THEME);
  return chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
}

function switchTheme() {
  localStorage.setItem(THEME, isDark() ? "light" : "dark");
  applyTheme();
  refresh();
}

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
}

addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  const isTyping = document.activeElement?.matches("input, textarea, select");
  if (event.key === "/" && !isTyping && search instanceof HTMLElement) {
    event.preventDefault();
    search.focus();
  }
});
for (const event of ["hashchange", "refresh", "visibilitychange"]) addEventListener(event, load);
// The browser would put a view back where it was scrolled to before that view has loaded.
history.scrollRestoration = "manual";
applyTheme();
finishSignOn().then(load, (error) => {
  logOut();
  showLogin();
  warn(error);
});
