// The deployment as /v1/status last described it, and the rates and percentiles that it gave. Only an operator may ask.

import { call, poll, session } from "./api.js";

export const KEPT_SECONDS = 300;
const BREAK_SECONDS = 20; // after a longer silence, as in a hidden tab, lines start afresh
const LINGER_MS = 30_000;

/** Each of the `points` is a status's `recent`. One that has only a time is a break in the charts' lines. */
export const deployment = { status: null, queues: [], points: [] };

const lanes = new Map();

poll(
  1,
  () => session.caller?.operator,
  async () => {
    const status = await call("v1/status");
    deployment.status = status;
    deployment.queues = lingering(status.queues);
    deployment.points = extended(deployment.points, status);
  },
);

/** Adds a status's figures to the points, and drops those that are too old. */
function extended(points, { recent, totals }) {
  const current = recent?.seconds <= BREAK_SECONDS; // or else they are an average over the time in which nobody asked
  const point = current ? recent : { time: totals.time };
  const kept = points.filter((it) => it.time < point.time && point.time - it.time <= KEPT_SECONDS);
  if (!kept.length) return current ? [point] : [];
  return [...kept, ...(point.time - kept.at(-1).time > BREAK_SECONDS ? [{ time: kept.at(-1).time }] : []), point];
}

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
