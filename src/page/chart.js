// Charts of the history that the API keeps, drawn by uPlot.

import { address, card, grid, h } from "./dom.js";
import { count } from "./format.js";
import uPlot from "./vendor/uplot.js";

/** @import { Item } from "./api.js" */
/** @import { Place } from "./main.js" */
/** @typedef {{ sample: number, timestamp: number }} Sample */

/** Each range's length and step, in seconds. */
const RANGES = { "Last hour": [3600, 60], "Last 10 minutes": [600, 5] };
const TONES = ["accent", "warn", "good"];
const HEIGHT = 170;

/** Draws the attribute `data`: the names of the series, and uPlot's columns. */
class TimeChart extends HTMLElement {
  static observedAttributes = ["data"];
  /** @type {uPlot | undefined} */
  plot;
  resizing = new ResizeObserver(() => this.plot?.setSize({ width: this.clientWidth, height: HEIGHT }));

  connectedCallback() {
    const { names, columns } = JSON.parse(this.getAttribute("data") ?? "");
    // A canvas knows no CSS variables, so each colour is read off an element at each drawing.
    const colour = (/** @type {string} */ tone) => {
      const probe = this.appendChild(h("span", { class: tone }));
      return () => getComputedStyle(probe).color;
    };
    const axis = { stroke: colour("quiet"), grid: { stroke: "#8883", width: 1 }, ticks: { show: false } };
    const series = names.map((/** @type {string} */ label, /** @type {number} */ place) => ({
      label,
      stroke: colour(TONES[place]),
      width: 2,
      dash: [[], [9, 5], [2, 4]][place],
      /** @type {uPlot.Series.Value} */
      value: (plot, value, index, at) => count(at === null ? plot.data[index].at(-1) : value),
    }));
    /** @type {uPlot.Options} */
    const options = {
      width: this.clientWidth,
      height: HEIGHT,
      series: [
        { label: "At", value: (_, time) => (time ? new Date(1000 * time).toLocaleTimeString() : "now") },
        ...series,
      ],
      axes: [
        {
          ...axis,
          size: 24,
          space: 90,
          values: (_, ticks) => ticks.map((it) => new Date(1000 * it).toTimeString().slice(0, it % 60 ? 8 : 5)),
        },
        { ...axis, values: (_, ticks) => ticks.map((it) => it.toLocaleString("en", { notation: "compact" })) },
      ],
      scales: {
        x: { range: (plot) => [Math.min(plot.data[0][0], Date.now() / 1000 - 120), Date.now() / 1000] },
        y: { range: (_, __, highest) => [0, Math.max(4, 1.1 * highest)] },
      },
      cursor: { drag: { x: false }, y: false },
    };
    this.plot = new uPlot(options, columns, this);
    this.resizing.observe(this);
  }

  disconnectedCallback() {
    this.resizing.disconnect();
    this.plot?.destroy();
    this.plot = undefined;
    this.replaceChildren();
  }

  attributeChangedCallback() {
    this.plot?.setData(JSON.parse(this.getAttribute("data") ?? "").columns);
  }
}
customElements.define("time-chart", TimeChart);

/** The query that asks the API for the range which the address names. @param {Place} place */
export function history(place) {
  const [age, step] = (
    Object.values(RANGES).find(([age]) => String(age) === place.query.range) ?? RANGES["Last hour"]
  ).map(String);
  return { lengths_age: age, lengths_incr: step, msg_rates_age: age, msg_rates_incr: step };
}

/** @param {Place} place @param {Item} depth @param {Item} counters */
export function charts(place, depth, counters) {
  const lengths = levels("Messages", depth, { Ready: "messages_ready", Unacked: "messages_unacknowledged" });
  return [ranges(place), grid(lengths, rates(counters, { Published: "publish", Delivered: "deliver", Acked: "ack" }))];
}

/** @param {Place} place */
export function ranges(place) {
  const range = (/** @type {[string, number[]]} */ [title, [age]]) => {
    const href = address(place.path, { ...place.query, range: String(age) });
    return h("a", { href, "aria-current": history(place).lengths_age === String(age) && "true" }, title);
  };
  return h("nav", { "aria-label": "The range of the charts" }, Object.entries(RANGES).map(range));
}

/** @param {string} title @param {Item} figures @param {Record<string, string>} keys */
function levels(title, figures, keys) {
  const line = (/** @type {string} */ key) => [
    ...samplesOf(figures, key),
    { timestamp: Date.now(), sample: figures[key] },
  ];
  return chart(title, Object.keys(keys), Object.values(keys).map(line));
}

/** @param {Item} figures @param {Record<string, string>} keys */
export function rates(figures, keys) {
  const line = (/** @type {string} */ key) => {
    const all = samplesOf(figures, key);
    const between = all.slice(1).map(({ sample, timestamp }, place) => ({
      timestamp,
      sample: (1000 * Math.max(0, sample - all[place].sample)) / (timestamp - all[place].timestamp),
    }));
    return [...between, { timestamp: Date.now(), sample: figures[`${key}_details`].rate }];
  };
  return chart("Messages a second", Object.keys(keys), Object.values(keys).map(line));
}

/** The oldest comes first. @param {Item} figures @param {string} key @returns {Sample[]} */
function samplesOf(figures, key) {
  return (figures[`${key}_details`].samples ?? [])
    .filter((/** @type {Sample} */ it) => it.timestamp < Date.now())
    .toReversed();
}

/** @param {string} title @param {string[]} names @param {Sample[][]} lines */
function chart(title, names, lines) {
  const columns = [lines[0].map((it) => it.timestamp / 1000), ...lines.map((line) => line.map((it) => it.sample))];
  return card(title, h("time-chart", { data: JSON.stringify({ names, columns }), "data-key": title }));
}

/** A line of a queue's length, as small as a word. @param {Item} queue */
export function trend(queue) {
  const values = [...samplesOf(queue, "messages").map((it) => it.sample), queue.messages];
  const highest = Math.max(1, ...values);
  const points = values.map(
    (value, place) => `${(80 * place) / Math.max(1, values.length - 1)},${19 - (18 * value) / highest}`,
  );
  const label = `from ${count(values[0])} to ${count(queue.messages)} messages`;
  return h(
    "svg",
    { class: "trend", viewBox: "0 0 80 20", role: "img" },
    h("title", {}, label),
    h("polyline", { points: points.join(" ") }),
  );
}
