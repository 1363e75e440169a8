// The small parts that the views share.

import { now } from "./api.js";
import { h, href } from "./dom.js";
import { moment, span, words } from "./format.js";

const TONES = {
  good: ["completed", "ready"],
  busy: ["running", "in_progress", "finalizing", "validating"],
  warn: ["expired", "draining", "loading", "cancelling"],
  bad: ["failed", "silent"],
};
const ICONS = {
  close: "M4 4l8 8M12 4l-8 8",
  alert: "M8 2.2 14.3 13.3H1.7zM8 6.5v3M8 11.4v.1",
  theme: "M6.8 2.3a5.8 5.8 0 1 0 6.9 6.9A5 5 0 0 1 6.8 2.3z",
};

const icon = (name) => h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": true }, h("path", { d: ICONS[name] }));

export const iconButton = (name, label, onclick) =>
  h("button.bare", { type: "button", "aria-label": label, title: label, onclick }, icon(name));

export function panel(title, aside, ...body) {
  const head = h("header", h("h2", title), h("div.aside", aside));
  return h("section.panel", { key: title, "aria-label": title }, head, body);
}

/** A column is `[heading, cell of a row, class]`, and each row has a `key`. */
export function table(columns, rows) {
  columns = columns.filter(Boolean);
  const cells = (row) => columns.map(([name, cell, style]) => h("td", { class: style, "data-label": name }, cell(row)));
  return h(
    "div.rows",
    h(
      "table",
      h("thead", h("tr", columns.map(([name, , style]) => h("th", { scope: "col", class: style }, name)))),
      h("tbody", rows.map((row) => h("tr", { key: row.key }, cells(row)))),
    ),
  );
}

export const empty = (title, ...hint) => h("div.empty", h("p.strong", title), hint.length > 0 && h("p", hint));

export const loading = () => h("div.loading", { role: "img", "aria-label": "Loading" }, h("i"), h("i"), h("i"));

export function state(name) {
  const tone = Object.keys(TONES).find((it) => TONES[it].includes(name));
  return h("span.state", { class: tone }, words(name));
}

export const tag = (text, tone) => h("span.tag", { class: tone }, text);

export const notice = (tone, title, ...detail) =>
  h("div.notice", { key: title, class: tone }, icon("alert"), h("p", h("strong", title), " ", detail));

/** A bar of `[share, tone]` parts. Screen readers skip it, as it only illustrates the figure beside it. */
export const meter = (...parts) =>
  h("span.meter", { "aria-hidden": true }, parts.map(([share, tone]) => h("i", { class: tone, "--share": Math.min(share || 0, 1) })));

/** One line that is cut where it is too long, and whole in its tooltip. */
export const clipped = (text, style, title = text) => h("span.clip", { class: style, title }, text);

export const age = (time) => h("span.dim", { title: moment(time) }, span(now() - time));

export const timelineLink = (request, tenant) => h("a.clip.mono", { href: href({ request, tenant }), title: request }, request);

export const definitions = (style, pairs) =>
  h("dl", { class: style }, pairs.filter(Boolean).map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))));

/** A drop-down whose `options` are `[value, text]`. */
export function select(label, value, options, choose) {
  const onchange = (event) => choose(event.target.value);
  const items = options.map(([it, text]) => h("option", { key: it, value: it }, text));
  return h("select", { key: label, "aria-label": label, value, onchange }, items);
}
