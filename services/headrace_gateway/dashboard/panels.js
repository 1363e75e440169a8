// The operator's panels: workers, queues and dead letters.

import { now } from "./api.js";
import { h } from "./dom.js";
import { NONE, count, modelName, percent, plural, span } from "./format.js";
import { taskNamed } from "./tasks.js";
import { age, clipped, empty, loading, meter, panel, state, table, tag, timelineLink } from "./widgets.js";
import { wordsFor } from "./work.js";

const NEARLY_FULL = 0.9;
const MOST_LANES = 100;

const WORKER_COLUMNS = [
  ["Worker", name, "main"],
  ["Role", (it) => tag(role(it)), "kind"],
  ["State", (it) => state(it.silent ? "silent" : it.draining ? "draining" : it.ready ? "ready" : "loading"), "status"],
  ["Jobs", held, "gauge"],
  ["KV cache", cache, "gauge"],
];

/** The workers, with how full each one and its KV cache are. A process has a row for each model, and one for its custom tasks. */
export function workers(status) {
  if (!status) return panel("Workers", null, loading());
  const rows = status.workers.map((it) => ({ ...it, key: `${it.name} ${it.id}` }));
  const others = ["gateway", "aggregator", "controller"]
    .filter((it) => status[`${it}s`].length)
    .map((it) => plural(status[`${it}s`].length, it));
  const none = empty("No worker is running", "Start one with ", h("code", "headrace worker"), ". Prompts wait until then.");
  const deaths = status.deaths.length > 0 && h("ul.items.rows", status.deaths.map(death));
  return panel("Workers", [plural(new Set(rows.map((it) => it.name)).size, "worker"), ...others].join(" · "), rows.length ? h("div.cards", table(WORKER_COLUMNS, rows)) : none, deaths);
}

const death = ({ name, time }) =>
  h("li", { key: name }, h("p.prose.problem", h("strong", name), ` died or hung, and its jobs went back to the queue ${span(now() - time)} ago.`));

function name(worker) {
  const tasks = Object.keys(worker.tasks).join(", ");
  return [clipped(worker.name, "strong"), clipped(modelName(worker.model) || tasks, "sub", `${worker.model}\n${tasks}`.trim())];
}

/** Only a worker that generates text can prefill or decode. Any other is called by the kind of work that it does. */
const role = ({ kind, role }) => (kind === "text" ? role : kind === "task" ? "tasks" : (kind ?? "solver"));

function held({ figures, places, sequences, kind }) {
  const jobs = figures.jobs ?? 0;
  // A job of many texts takes several places, so their number would say nothing of how full the worker is.
  if (!places || !kind || wordsFor(kind).pooled) return h("span.dim", plural(jobs, "job"));
  return gauge(`${count(jobs)} of ${count(places)}`, kind === "text" && `${count(sequences)} seq`, [jobs / places]);
}

function cache({ figures: { pages, pages_used: used } }) {
  if (!pages) return h("span.dim", NONE);
  const tone = used / pages >= NEARLY_FULL && "warn";
  return gauge(percent(used / pages), `of ${plural(pages, "page")}`, [used / pages, tone]);
}

const gauge = (figure, detail, part) => [h("span.figures", h("span", figure), h("span.sub", detail)), meter(part)];

export const isStranded = (queue) => queue.workers === 0 && queue.waiting > 0;

const number = (value) => h("span", { class: !value && "dim" }, count(value));

/** The lanes that have jobs: how many, how old, and whether any worker would take them. */
export function queues(status, rows) {
  if (!status) return panel("Queues", null, loading());
  const severalModels = new Set([...rows, ...status.models].map((it) => it.model).filter(Boolean)).size > 1;
  const task = (it) => [
    clipped(it.task, "strong"),
    severalModels && it.model && clipped(modelName(it.model), "sub", it.model),
    taskNamed(it.task) && clipped(`custom task, version ${it.version}`, "sub"),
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
  if (!rows.length) return panel("Queues", null, empty("The queue is empty", "No job is waiting or running."));
  const packed = rows.some((it) => wordsFor(it.task).pooled) && "in jobs; one may hold many texts";
  const aside = rows.length > MOST_LANES ? `the ${MOST_LANES} most pressing of ${count(rows.length)} lanes` : packed;
  return panel("Queues", aside, h("div.queues", table(columns, mostPressing(rows))));
}

/** Picks the lanes with no worker, and then those with the oldest jobs. They keep their order, so rows do not jump. */
function mostPressing(rows) {
  const ranked = rows.toSorted((a, b) => isStranded(b) - isStranded(a) || (b.oldest_seconds ?? -1) - (a.oldest_seconds ?? -1));
  const kept = new Set(ranked.slice(0, MOST_LANES));
  return rows.filter((it) => kept.has(it));
}

/** The prompts that kept killing their workers. */
export function deadLetters(status) {
  if (!status) return panel("Dead letters", null, loading());
  const { dead_letters: latest, dead_letter_count: all } = status;
  if (!latest.length) return panel("Dead letters", null, empty("None", "A prompt that keeps killing workers ends up here."));
  const aside = all > latest.length ? `latest ${latest.length} of ${count(all)}` : count(all);
  return panel("Dead letters", aside, h("ul.items.rows", latest.map(letter)));
}

const letter = ({ time, tenant, id, index, task, reason }) =>
  h(
    "li",
    { key: [time, tenant, id, index].join(" ") },
    h("div.line", timelineLink(id, tenant), clipped(`${tenant} · ${task} · ${taskNamed(task) ? "run" : wordsFor(task).job} ${index}`, "sub grow"), age(time)),
    h("p.sub.prose", reason),
  );
