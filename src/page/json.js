// JSON whose numbers stay exact, also past the 53 bits that a JavaScript number has.

const raw = Reflect.get(JSON, "rawJSON");

/** Parses a large integer into an object that `JSON.stringify` writes back. @param {string} text @returns {any} */
export function parse(text) {
  /** @param {string} _ @param {unknown} value @param {{ source: string }} [found] */
  const exact = (_, value, found) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? raw(found?.source) : value;
  return JSON.parse(text, exact);
}

/** Indents text that is JSON, with every number as it was written, and returns any other as it is. @param {string} text */
export function laidOut(text) {
  /** @param {string} _ @param {unknown} value @param {{ source: string }} [found] */
  const exact = (_, value, found) => (typeof value === "number" ? raw(found?.source) : value);
  try {
    return JSON.stringify(JSON.parse(text, exact), null, 2);
  } catch {
    return text;
  }
}
