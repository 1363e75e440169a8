// The deployment as /v1/status last described it, and the history of its totals. Only an operator may ask.

import { call, poll, session } from "./api.js";
import { total } from "./format.js";

export const KEPT_SECONDS = 300;
const RATE_SECONDS = 6; // totals advance with heartbeats, so a shorter window would flicker
const LATENCY_SECONDS = 20;
const BREAK_SECONDS = 10; // after a longer silence, as in a hidden tab, lines start afresh
const LINGER_MS = 30_000;
const COUNTERS = ["completion_tokens", "prompt_tokens", "cached_tokens", "jobs"];
const HISTOGRAMS = ["first_token_seconds", "token_gap_seconds", "queue_wait_seconds"];

/** Turns the deployment's running totals into rates and percentiles over time. */
export class History {
  /** Each has its `time`, a rate for each counter, and `{ p50, p95 }` for each histogram. A break has only a time. */
  points = [];
  #samples = [];

  add(totals) {
    const last = this.#samples.at(-1);
    if (totals.time === last?.time) return;
    if (last && !follows(totals, last)) {
      this.#samples = [];
      this.points = [...this.points.filter((it) => it.time < totals.time), { time: totals.time }];
    }
    this.#samples = [...this.#samples.filter((it) => totals.time - it.time <= LATENCY_SECONDS), totals];
    if (this.#samples.length < 2) return;

    const point = { time: totals.time };
    const base = this.#samples.findLast((it) => totals.time - it.time >= RATE_SECONDS) ?? this.#samples[0];
    for (const name of COUNTERS) point[name] = (totals[name] - base[name]) / (totals.time - base.time);
    for (const name of HISTOGRAMS) {
      const counts = totals[name].counts.map((count, index) => count - this.#samples[0][name].counts[index]);
      point[name] = { p50: quantile(totals[name].bounds, counts, 0.5), p95: quantile(totals[name].bounds, counts, 0.95) };
    }
    this.points = [...this.points.filter((it) => totals.time - it.time <= KEPT_SECONDS), point];
  }
}

/** Whether `totals` continues from `last`: not after a silence, or when the totals began again with an empty Redis. */
function follows(totals, last) {
  const numbers = (it) => [...COUNTERS.map((name) => it[name]), ...HISTOGRAMS.flatMap((name) => it[name].counts)];
  const [after, before, seconds] = [numbers(totals), numbers(last), totals.time - last.time];
  return seconds > 0 && seconds <= BREAK_SECONDS && after.length === before.length && after.every((it, i) => it >= before[i]);
}

/** A quantile, interpolated within its bucket, as Prometheus does. Null where nothing was observed. */
function quantile(bounds, counts, share) {
  let rank = share * total(counts);
  if (!rank) return null;
  for (const [index, upper] of bounds.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (rank <= counts[index]) return lower + ((upper - lower) * rank) / counts[index];
    rank -= counts[index];
  }
  return bounds.at(-1);
}

export const deployment = { status: null, queues: [], history: new History() };

const lanes = new Map();

poll(
  1,
  () => session.caller?.operator,
  async () => {
    const status = await call("v1/status");
    deployment.status = status;
    deployment.queues = lingering(status.queues);
    // A batch's rows wait on purpose, and would drown out the figure that people feel.
    deployment.history.add({ ...status.totals, first_token_seconds: status.totals.interactive_first_token_seconds });
  },
);

/** Keeps a lane's row for a while after its last job, or the page would jump with each request. */
function lingering(queues) {
  const time = Date.now();
  for (const [key, queue] of lanes) {
    if (time - queue.seen > LINGER_MS) lanes.delete(key);
    else lanes.set(key, { ...queue, waiting: 0, running: 0, oldest_seconds: null, workers: null });
  }
  for (const queue of queues) {
    const key = [queue.task, queue.priority, queue.tenant, queue.model, queue.revision, queue.version].join(" ");
    lanes.set(key, { ...queue, key, seen: time });
  }
  return [...lanes.values()].sort((a, b) => a.key.localeCompare(b.key));
}
