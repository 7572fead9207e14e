// Charts of what this tab has seen in the last minutes.

import { card, grid, h } from "./dom.js";
import { count } from "./format.js";

/** @import { Item } from "./api.js" */
/** @typedef {{ time: number, values: number[] }} Sample */

const SPAN_MILLIS = 120_000;
const [WIDTH, HEIGHT, LEFT, TOP] = [560, 150, 44, 8];
const TONES = ["accent", "warn", "good"];

/** @type {{ subject: string, samples: Sample[] }} */
let seen = { subject: "", samples: [] };

/** @param {string} subject What is charted. @param {Item} depth @param {Item} counters */
export function charts(subject, depth, counters) {
  const time = performance.now();
  const kept = seen.subject === subject ? seen.samples.filter((sample) => sample.time > time - SPAN_MILLIS) : [];
  const values = [
    depth.messages_ready,
    depth.messages_unacknowledged,
    counters.publish,
    counters.deliver,
    counters.ack,
  ];
  // Over a shorter time, a rate is mostly noise.
  const isDue = kept.length === 0 || time - kept[kept.length - 1].time > 500;
  seen = { subject, samples: isDue ? [...kept, { time, values }] : kept };
  const rates = seen.samples.slice(1).map((sample, place) => {
    const before = seen.samples[place];
    const seconds = (sample.time - before.time) / 1000;
    return {
      ...sample,
      values: [2, 3, 4].map((kind) => Math.max(0, sample.values[kind] - before.values[kind]) / seconds),
    };
  });
  return grid(
    chart("Messages", ["Ready", "Unacked"], seen.samples),
    chart("Messages a second", ["Published", "Delivered", "Acked"], rates),
  );
}

/** @param {string} title @param {string[]} names @param {Sample[]} samples */
function chart(title, names, samples) {
  const highest = Math.max(2, ...samples.flatMap((sample) => sample.values.slice(0, names.length)));
  const step = 10 ** Math.floor(Math.log10(highest));
  const [top, last] = [Math.ceil(highest / step) * step, samples.at(-1)];
  const span = Math.max(10_000, last ? last.time - samples[0].time : 0);
  const x = (/** @type {number} */ time) => WIDTH - (((last?.time ?? time) - time) / span) * (WIDTH - LEFT);
  const y = (/** @type {number} */ value) => TOP + (1 - value / top) * (HEIGHT - TOP);
  const rules = [0, top / 2, top].flatMap((value) => [
    h("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    h(
      "text",
      { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" },
      value.toLocaleString("en", { notation: "compact" }),
    ),
  ]);
  const lines = names.map((_, kind) =>
    h("polyline", { class: TONES[kind], points: samples.map((it) => `${x(it.time)},${y(it.values[kind])}`).join(" ") }),
  );
  const axis = [
    h("text", { x: LEFT, y: HEIGHT + 16 }, `${Math.round(span / 1000)} s ago`),
    h("text", { x: WIDTH, y: HEIGHT + 16, "text-anchor": "end" }, "now"),
  ];
  const legend = names.map((name, kind) => h("span", { class: TONES[kind] }, `● ${name} ${count(last?.values[kind])}`));
  const picture = { viewBox: `0 0 ${WIDTH + 2} ${HEIGHT + 20}`, role: "img", "aria-label": `${title}, over time` };
  return card(title, h("svg", picture, rules, lines, axis), h("div", { class: "row" }, legend));
}
