// The lanes that have jobs: how many, how old, and whether any worker would take them.

import { h } from "./dom.js";
import { NONE, count, modelName, span } from "./format.js";
import { clipped, empty, loading, panel, table, tag } from "./widgets.js";

const MOST = 100;

export const isStranded = (queue) => queue.workers === 0 && queue.waiting > 0;

const number = (value) => h("span", { class: !value && "dim" }, count(value));

export function queues(status, rows) {
  if (!status) return panel("Queues", null, loading());
  const severalModels = new Set([...rows, ...status.models].map((it) => it.model).filter(Boolean)).size > 1;
  const task = (it) => [
    clipped(it.task, "strong"),
    severalModels && clipped(modelName(it.model), "sub", it.model),
    clipped(`${it.priority} · ${it.tenant}`, "sub whose"), // where there is no room for their columns
  ];
  const columns = [
    ["Task", task, "main"],
    ["Tenant", (it) => clipped(it.tenant), "tenant"],
    ["Priority", (it) => h("span.dim", it.priority), "role"],
    ["Waiting", (it) => number(it.waiting), "number"],
    ["Running", (it) => number(it.running), "number"],
    ["Oldest", (it) => (it.oldest_seconds == null ? h("span.dim", NONE) : span(it.oldest_seconds)), "number"],
    ["Workers", (it) => (isStranded(it) ? tag("none", "bad") : (it.workers ?? h("span.dim", NONE))), "number"],
  ];
  if (!rows.length) return panel("Queues", null, empty("The queue is empty", "No prompt is waiting or running."));
  const aside = rows.length > MOST && `the ${MOST} most pressing of ${count(rows.length)} lanes`;
  return panel("Queues", aside, h("div.queues", table(columns, mostPressing(rows))));
}

/** Those with no worker, and then those with the oldest jobs. They keep their order, so that rows do not jump. */
function mostPressing(rows) {
  const ranked = rows.toSorted((a, b) => isStranded(b) - isStranded(a) || (b.oldest_seconds ?? -1) - (a.oldest_seconds ?? -1));
  const kept = new Set(ranked.slice(0, MOST));
  return rows.filter((it) => kept.has(it));
}
