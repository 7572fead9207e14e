// JSON whose whole numbers stay exact, also past the 53 bits that a JavaScript number has.

/** Parses a large integer into an object that `JSON.stringify` writes back. @param {string} text @returns {any} */
export function parse(text) {
  /** @param {string} _ @param {unknown} value @param {{ source: string }} [found] */
  const exact = (_, value, found) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? Reflect.get(JSON, "rawJSON")(found?.source) : value;
  return JSON.parse(text, exact);
}
