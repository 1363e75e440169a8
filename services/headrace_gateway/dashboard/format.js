// Numbers and times as they are shown. What is not known is a dash.

export const NONE = "–";

export const count = (value) => Math.round(value).toLocaleString("en");

export const plural = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;

export function rate(value) {
  if (value == null) return NONE;
  return value && value < 9.95 ? value.toFixed(1) : count(value);
}

export const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : NONE);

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

export const moment = (time) => new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const words = (name) => name.replaceAll("_", " ");

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Without its publisher or folder. */
export const modelName = (model) => model.split("/").findLast(Boolean) ?? "";

export const total = (items, of = (it) => it) => items.reduce((sum, it) => sum + of(it), 0);
