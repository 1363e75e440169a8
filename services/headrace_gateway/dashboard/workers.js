// The workers, with how full each one's batch and KV cache are.

import { h } from "./dom.js";
import { NONE, count, modelName, percent, plural } from "./format.js";
import { clipped, empty, loading, meter, panel, state, table, tag } from "./widgets.js";

const NEARLY_FULL = 0.9;

const COLUMNS = [
  ["Worker", name, "main"],
  ["Role", (it) => tag(it.role), "role"],
  ["State", (it) => state(it.draining ? "draining" : it.ready ? "ready" : "loading"), "status"],
  ["Batch", batch, "gauge"],
  ["KV cache", cache, "gauge"],
];

export function workers(status) {
  if (!status) return panel("Workers", null, loading());
  const rows = status.workers.map((it) => ({ ...it, key: `${it.name} ${it.id}` }));
  const others = ["gateway", "aggregator", "controller"]
    .filter((it) => status[`${it}s`].length)
    .map((it) => plural(status[`${it}s`].length, it));
  const none = empty("No worker is running", "Start one with ", h("code", "headrace worker"), ". Prompts wait until then.");
  return panel("Workers", [plural(rows.length, "worker"), ...others].join(" · "), rows.length ? h("div.cards", table(COLUMNS, rows)) : none);
}

function name(worker) {
  const tasks = Object.keys(worker.tasks).join(", ");
  return [clipped(worker.name, "strong"), clipped(modelName(worker.model) || tasks, "sub", `${worker.model}\n${tasks}`.trim())];
}

function batch({ figures, places, sequences, model }) {
  const jobs = figures.jobs ?? 0;
  if (!places || !model) return h("span.dim", plural(jobs, "job"));
  return gauge(`${count(jobs)} of ${count(places)}`, `${count(sequences)} seq`, [jobs / places]);
}

function cache({ figures: { pages, pages_used: used } }) {
  if (!pages) return h("span.dim", NONE);
  const tone = used / pages >= NEARLY_FULL && "warn";
  return gauge(percent(used / pages), `of ${plural(pages, "page")}`, [used / pages, tone]);
}

const gauge = (figure, detail, part) => [h("span.figures", h("span", figure), h("span.sub", detail)), meter(part)];
