// Numbers and times as they are shown. What is not known is a dash.

export const NONE = "–";

// Made once: a long table formats thousands of values a second.
const NUMBERS = new Intl.NumberFormat("en");
const MOMENTS = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });

export const count = (value) => NUMBERS.format(Math.round(value));

export const plural = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;

export function rate(value) {
  if (value == null) return NONE;
  return value && value < 9.95 ? value.toFixed(1) : count(value);
}

export function percent(share) {
  if (!Number.isFinite(share)) return NONE;
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(100 * share)}%`;
}

/** A latency, to two or three figures. */
export function latency(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 0.9995) return `${seconds < 0.00995 ? Number((1000 * seconds).toFixed(1)) : count(1000 * seconds)} ms`;
  return seconds < 100 ? `${Number(seconds.toPrecision(3))} s` : span(seconds);
}

/** An age, in its largest unit. */
export function span(seconds) {
  for (const [unit, size] of [["d", 86_400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${Math.floor(seconds / size)} ${unit}`;
  }
  return `${Math.max(0, Math.round(seconds))} s`;
}

export const moment = (time) => MOMENTS.format(1000 * time);

export const words = (name) => name.replaceAll("_", " ");

/** Capitalises the first word, unless it is a name such as max_tokens. */
export const sentence = (text) => text.replace(/^[a-z](?![a-z]*_)/, (it) => it.toUpperCase());

/** A model's name without its publisher or folder. */
export const modelName = (model) => model.split("/").findLast(Boolean) ?? "";

/** Parses JSON. Where the browser can, an integer too large for JavaScript is kept as written, to be written again. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, context) => (Math.abs(typeof value === "number" && value) > Number.MAX_SAFE_INTEGER && JSON.rawJSON ? JSON.rawJSON(context.source) : value));

export const pretty = (value) => JSON.stringify(value, null, 2);

export const total = (items, of = (it) => it) => items.reduce((sum, it) => sum + of(it), 0);
