// The deployment as /v1/status last described it. Only an operator may ask.

import { call, session } from "./api.js";
import { History } from "./history.js";
import { poll } from "./poll.js";

const LINGER_MS = 30_000;

export const deployment = { status: null, queues: [], history: new History() };

const lanes = new Map();

poll(
  1,
  () => session.caller?.operator,
  async () => {
    const status = await call("v1/status");
    deployment.status = status;
    deployment.queues = lingering(status.queues);
    if (!status.totals) return; // from an earlier release's gateway, behind the same address
    // A batch's rows wait on purpose, and would drown out the figure that people feel.
    deployment.history.add({ ...status.totals, first_token_seconds: status.totals.interactive_first_token_seconds });
  },
);

/** A lane exists only while it has jobs. Its row stays a little longer, or the page would jump with each request. */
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
