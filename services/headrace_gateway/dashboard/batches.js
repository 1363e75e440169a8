// Batches with their progress, the unfinished ones first.

import { abort, call, now, poll, pollNow, session } from "./api.js";
import { h, href, redraw, route } from "./dom.js";
import { count, rate, sentence, span, total } from "./format.js";
import { age, clipped, empty, loading, meter, panel, state } from "./widgets.js";

const UNFINISHED = ["validating", "in_progress", "finalizing", "cancelling"];
const MOST = 100; // in one call
const FEW = 4;
const IN_SIGHT_SECONDS = 600; // for which a cancelled batch keeps its place

let rows = null;
let everything = false;
let confirming = ""; // the batch whose Cancel has been pressed once
let failure = null;

export const isOpen = (batch) => UNFINISHED.includes(batch.status);
const isInSight = (batch) => isOpen(batch) || now() - batch.cancelled_at < IN_SIGHT_SECONDS;
const done = ({ request_counts: counts }) => counts.completed + counts.failed;

const refresh = poll(
  2,
  () => session.caller && route().view === "overview",
  async () => {
    // A long batch can be far down the list. Once that is known, read only as far as it.
    let limit = rows && !everything ? Math.min(rows.findLastIndex(isInSight) + 2 + FEW, MOST) : MOST;
    const read = () => call("v1/batches", { query: { limit, tenant: session.caller.operator && "*" } });
    let page = await read();
    if (page.has_more && limit < MOST && page.first_id !== rows[0]?.id) {
      limit = MOST; // new ones may have pushed it further down
      page = await read();
    }
    rows = session.caller.operator ? page.data : await withWarnings(page.data);
  },
);

/** Asks each stalled batch's own route for its warning, which the list lacks. A tenant has no queues to look at. */
async function withWarnings(found) {
  const isStill = (it) => it.status === "in_progress" && rows?.some((before) => before.id === it.id && done(before) === done(it));
  for (const batch of found.filter(isStill).slice(0, FEW)) batch.warning = (await call(`v1/batches/${batch.id}`)).warning;
  return found;
}

export function batches() {
  if (!rows) return panel("Batches", null, loading());
  if (!rows.length) return panel("Batches", null, empty("No batches", h("code", "headrace run FILE"), " makes one from a file of prompts."));
  const [open, first, others] = [rows.filter(isOpen), rows.filter(isInSight), rows.filter((it) => !isInSight(it))];
  const shown = [...first, ...others.slice(0, everything ? MOST : Math.max(FEW - first.length, 1))];
  const left = total(open, (it) => it.request_counts.total - done(it));
  return panel(
    "Batches",
    open.length > 0 && `${count(open.length)} running · ${count(left)} rows to go`,
    h("ul.items", shown.map(item)),
    (everything || shown.length < rows.length) && h("button.more", { onclick: toggle }, everything ? "Show fewer" : "Show more"),
  );
}

function item(batch) {
  const { id, tenant, status, metadata, request_counts: counts } = batch;
  const labels = Object.entries(metadata ?? {}).map(([name, value]) => `${name}: ${value}`);
  const [[, answered], ...others] = tally(batch);
  const mishaps = others.filter(([name, rows]) => rows && name !== "to go").map(([name, rows]) => `${count(rows)} ${name}`);
  const figures = counts.total ? [`${count(answered)} of ${count(counts.total)} rows answered`, ...mishaps, ...outlook(batch)] : [];
  const problem = problemOf(batch);
  return h(
    "li",
    { key: id },
    h("div.line.batch", h("a.clip.mono.grow", { href: href({ batch: id }), title: id }, id), state(status), age(batch.created_at), cancelButton(batch)),
    counts.total > 0 && progress(batch),
    h("div.line.wraps", h("span.sub", figures.join(" · ")), clipped([session.caller.keys && tenant, ...labels].filter(Boolean).join(" · "), "sub grow end")),
    problem && h("p.sub.prose.problem", sentence(problem)),
  );
}

export const problemOf = (batch) => (failure?.id === batch.id && failure.message) || batch.errors?.data[0]?.message || batch.warning;

/** What became of a batch's rows, as `[name, rows]`. The API counts stopped rows as failed, and says how many at the end. */
export function tally(batch) {
  const { request_counts: counts, stopped_rows: stopped } = batch;
  const stop = batch.cancelling_at ? "cancelled" : batch.expired_at ? "expired" : "";
  const unanswered = () => {
    if (!stop) return [["failed", counts.failed], ...(isOpen(batch) ? [["to go", counts.total - done(batch)]] : [])];
    if (stopped === undefined) return [[`failed or ${stop}`, counts.total - counts.completed]];
    return [["failed", counts.failed - stopped], [stop, stopped]];
  };
  return [["answered", counts.completed], ...unanswered()];
}

export function progress(batch) {
  const { answered, failed = 0 } = Object.fromEntries(tally(batch));
  const all = batch.request_counts.total;
  return meter([answered / all, !isOpen(batch) && "faint"], [failed / all, "bad"]);
}

const outlook = ({ pace }) => (pace ? [`${rate(pace.rows_per_second)} rows/s`, `about ${span(pace.seconds_left)} left`] : []);

export function cancelButton({ id, tenant, status }) {
  if (!session.caller.abort || !["validating", "in_progress"].includes(status)) return null;
  const askToConfirm = (which) => {
    confirming = which;
    redraw();
  };
  async function onclick(event) {
    if (confirming !== id) return askToConfirm(id);
    if (event.detail > 1) return; // a double click does not count as confirming
    failure = await abort(id, tenant).then(() => null, ({ message }) => ({ id, message }));
    askToConfirm("");
    pollNow();
  }
  return h("button.small", { class: confirming === id && "danger", onclick, onblur: () => askToConfirm("") }, confirming === id ? "Really cancel?" : "Cancel");
}

function toggle() {
  everything = !everything;
  redraw();
  refresh();
}
