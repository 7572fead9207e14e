// The page in headless Chromium. With SCREENSHOTS set to a directory, the views are also saved there.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

/** @import { Browser, BrowserContextOptions, Locator, Page } from "playwright-core" */
/** @typedef {Page & { questions: string[], answer?: string }} Tab It agrees to every question, with `answer` if it takes one. */

export const MARKUP = `<img src=x onerror="document.title='ran'">`;

export function startBrowser() {
  const executablePath = process.env.CHROMIUM ?? execSync("command -v chromium", { encoding: "utf8" }).trim();
  const args = ["--disable-background-networking", "--disable-component-update", "--disable-quic"];
  return chromium.launch({ executablePath, args });
}

/**
 * Logs in by keyboard. The test fails if the page throws, runs a user's markup, or asks anything of another site.
 * @param {import("node:test").TestContext} context @param {Browser} browser @param {string} url
 * @param {BrowserContextOptions & { user?: string }} [options] @returns {Promise<Tab>}
 */
export async function logIn(context, browser, url, { user = "guest", ...options } = {}) {
  const [page, faults] = [await browser.newPage({ viewport: { width: 1280, height: 720 }, ...options }), []];
  page.questions = [];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (it) => {
    if (new URL(it.url()).origin !== new URL(url).origin || it.url().endsWith("/x")) faults.push(it.url());
  });
  page.on("dialog", (dialog) => {
    if (dialog.type() === "alert") faults.push(dialog.message());
    page.questions.push(dialog.message());
    dialog.accept(page.answer);
  });
  context.after(() => page.close().then(() => assert.deepEqual(faults, [])));
  await page.goto(url);
  await page.locator("input[name=user]:focus").waitFor();
  for (const key of ["Tab", "Enter"]) {
    await page.keyboard.type(user);
    await page.keyboard.press(key);
  }
  return page;
}

/** @param {Page} page @param {string} name */
export async function capture(page, name) {
  if (process.env.SCREENSHOTS)
    await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
}

/** @param {Locator} form @param {Record<string, string | boolean>} values */
export async function fill(form, values) {
  for (const [name, value] of Object.entries(values)) {
    const field = form.locator(`[name=${name}]`);
    if (typeof value === "boolean") await field.setChecked(value);
    else if (await field.evaluate((it) => it.tagName === "SELECT")) await field.selectOption(value);
    else await field.fill(value);
  }
}

/**
 * Sends a form that is folded away, and returns what it says.
 * @param {Page} page @param {string} title @param {Record<string, string | boolean>} values
 */
export async function submit(page, title, values) {
  const panel = page.locator("details", { has: page.getByText(title, { exact: true }) });
  if ((await panel.getAttribute("open")) === null) await panel.locator("summary").press("Enter");
  await fill(panel, values);
  await panel.locator("button[type=submit]").press("Enter");
  return panel.locator("output > div").innerText();
}

/** Sends a form that is open. @param {Page} page @param {string} action @param {Record<string, string | boolean>} values */
export async function send(page, action, values) {
  const form = page.getByRole("form", { name: action, exact: true });
  await fill(form, values);
  await form.locator("button[type=submit]").press("Enter");
  return form;
}
