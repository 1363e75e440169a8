// One request, in the drawer: its timeline, and a button that aborts it.

import { abort, call, now, poll, pollNow, requestPath, session } from "./api.js";
import { h, href, keptForAddress, redraw, route } from "./dom.js";
import { count, latency, moment, plural, sentence, total, words } from "./format.js";
import { deployment } from "./status.js";
import { age, definitions, empty, loading, notice, state } from "./widgets.js";
import { wordsFor } from "./work.js";

// What each kind is called, its tone, and the words before its worker's name.
const KINDS = new Map([
  ["queued", ["Queued"]],
  ["started", ["Started", "busy", "on"]],
  ["first_token", ["First token", "busy", "from"]],
  ["call", ["Model call", "busy", "by"]],
  ["call_failed", ["Failed model call", "bad", "by"]],
  ["step", ["Step", "busy", "on"]],
  ["step_failed", ["Failed step", "bad", "on"]],
  ["moved", ["Moved", "warn", "to"]],
  ["returned", ["Handed back", "warn", "by"]],
  ["retried", ["Retried", "bad", "after losing"]],
  ["stage", ["Next stage queued", "busy", "by"]],
  ["dead", ["Given up as a dead letter", "bad", "after losing"]],
  ["finished", ["Finished", "good", "on"]],
  ["completed", ["Completed", "good"]],
  ["failed", ["Failed", "bad"]],
  ["expired", ["Expired", "warn"]],
]);
const MOST_BARS = 12;
const PHASES = { waiting: "Waiting", reading: "Before the first token", writing: "Generating" };
const MISHAPS = ["moved", "returned", "retried", "dead"];
const SURELY_KEPT = 100; // events; a timeline with more may have had no room for its later calls and steps
const AT_ONCE_SECONDS = 0.02;
const MOST_TENANTS_SEARCHED = 50;
const SEARCH_CUT = `only ${MOST_TENANTS_SEARCHED} tenants were searched, so add &tenant=NAME to the address`;
const REQUEST_ID = /^[\w:-][\w.:-]{0,127}$/;
const NO_ID = "that is no request’s id, which has up to 128 letters, digits, dashes, underscores and dots, and no dot first";

const current = keptForAddress(); // the `timeline`, several tenants' `namesakes`, or why it is `missing`; `aborting`; the abort's `failure`

const isOpen = (timeline) => ["queued", "running"].includes(timeline.status);

poll(
  1,
  () => session.caller && route().request && !current().missing && !current().namesakes && (!current().timeline || isOpen(current().timeline)),
  async () => {
    const [into, { request, tenant }, { caller }] = [current(), route(), session];
    const known = into.timeline?.tenant || tenant;
    const candidates = known ? [known] : [...new Set([caller.tenant, ...caller.tenants])].slice(0, MOST_TENANTS_SEARCHED);
    const refusals = [];
    const noted = (error) => ([400, 403, 404].includes(error.status) ? void refusals.push(error.message) : Promise.reject(error));
    const ask = (candidate) => call(requestPath(request, "timeline"), { query: { tenant: candidate } }).catch(noted);
    const found = REQUEST_ID.test(request) ? (await Promise.all(candidates.map(ask))).filter(Boolean) : [];
    if (found.length === 1) [into.timeline] = found;
    else if (found.length) into.namesakes = found;
    else into.missing = [refusals[0] ?? NO_ID, !known && candidates.length < caller.tenants.length && SEARCH_CUT].filter(Boolean).join("; ");
  },
);

export const timelineTitle = () => wordsFor(current().timeline?.kind).title;

export function timelineView() {
  const { request, tenant } = route();
  const { timeline, namesakes, missing, failure } = current();
  if (!request) return null;
  const owner = timeline?.tenant || tenant;
  const dead = deployment.status?.dead_letters.filter((it) => it.id === request && it.tenant === owner) ?? [];
  return [
    timeline?.warning && notice("warn", "It is waiting.", `${sentence(timeline.warning)}.`),
    failure && notice("bad", "It was not aborted.", sentence(failure.message)),
    dead.map((it) => notice("bad", `${sentence(wordsFor(timeline?.kind).job)} ${it.index} is a dead letter.`, `${sentence(it.reason)}.`)),
    missing ? absence(missing, dead) : namesakes ? choice(namesakes) : timeline ? details(timeline) : loading(),
  ];
}

function choice(timelines) {
  const link = ({ id, tenant }) => h("a.clip.grow", { href: href({ request: id, tenant }) }, tenant);
  const items = timelines.map((it) => h("li", h("div.line", link(it), state(it.status), age(it.created))));
  return h("section.listing", h("h3", `${plural(timelines.length, "tenant")} have a request with this id`), h("ul.items", items));
}

const absence = (why, dead) =>
  empty("No timeline", `${sentence(why)}.`, dead.length > 0 && " A batch’s rows have none: see the batch’s error file.");

function details(timeline) {
  const { kind, events, tasks, inputs, usage, created, model } = timeline;
  const { input, job, busy, pooled } = wordsFor(kind);
  const start = events[0]?.time ?? created;
  const last = events.at(-1)?.time ?? start;
  const end = isOpen(timeline) ? Math.max(now(), last) : last;
  const until = (kind) => {
    const found = events.find((it) => it.kind === kind);
    return latency(found && found.time - start);
  };
  const jobs = total(Object.values(tasks));
  const followed = jobsOf(events).length;
  const partial = timeline.status === "completed" && followed > 0 && followed < jobs;
  const ended = (kind) => count(events.filter((it) => [kind, `${kind}_failed`].includes(it.kind)).length) + (partial || events.length > SURELY_KEPT ? "+" : "");
  const isCustom = kind === "task";
  return [
    h("div.line.actions", h("span.grow", { role: "status" }, state(timeline.status)), abortButton(timeline)),
    definitions("strip boxed", [
      ["Queue wait", until("started")],
      !busy && ["First token", until("first_token")],
      pooled && [sentence(`${input}s`), count(inputs)],
      isCustom && ["Model calls", ended("call")],
      isCustom && ["Steps", ended("step")],
      [isOpen(timeline) ? "So far" : "In all", latency(end - start)],
    ]),
    definitions("pairs", [
      (isCustom || !busy) && ["Task", Object.entries(tasks).map(([task, own]) => (jobs > 1 ? `${task} × ${count(own)}` : task)).join(", ")],
      !(isCustom && model === "auto") && ["Model", model], // each of a task's calls may name its own
      ["Tenant", timeline.tenant],
      ["Accepted", moment(created)],
      usage?.total_tokens > 0 && ["Tokens", `${count(usage.prompt_tokens)} in${pooled ? "" : `, ${count(usage.completion_tokens)} out`}`],
    ]),
    waterfall(events, start, end, busy),
    h("ol.events", { "aria-label": "Timeline" }, grouped(events).map((it) => step(it, start, jobs > 1 && job))),
    partial && h("p.sub", `Of ${plural(jobs, job)}, only the first few and those with a mishap are followed.`),
  ];
}

const jobsOf = (events) => [...new Set(events.map((it) => it.job).filter((job) => job !== null))].sort((a, b) => a - b);

/** Merges the events that happen to several jobs at once into one step. */
function grouped(events) {
  const steps = [];
  for (const event of events) {
    const last = steps.at(-1);
    const same = !event.name && last?.kind === event.kind && last.worker === event.worker && event.time - last.time < AT_ONCE_SECONDS;
    if (!same) steps.push({ ...event, jobs: [] });
    if (event.job !== null) steps.at(-1).jobs.push(event.job);
  }
  return steps;
}

/** One line of the timeline. Where the request has several jobs, `noun` is the word for one. */
function step({ time, kind, jobs, worker, name }, start, noun) {
  const [title, tone, before = "on"] = KINDS.get(kind) ?? [sentence(words(kind))];
  return h(
    "li",
    { class: tone },
    h("span.when", { title: moment(time) }, `+${latency(time - start)}`),
    h("p.prose", h("span.strong", title), name && [" ", h("bdi", name)], worker && [h("span.dim", ` ${before} `), h("bdi", worker)]),
    noun && jobs.length > 0 && h("span.sub", { title: jobs.join(", ") }, jobs.length > 1 ? plural(jobs.length, noun) : `${noun} ${jobs}`),
  );
}

function abortButton(timeline) {
  const into = current();
  async function onclick() {
    Object.assign(into, { aborting: true, failure: null });
    document.querySelector("#drawer header button").focus(); // this button is about to go
    redraw();
    await abort(timeline.id, timeline.tenant).catch((failure) => Object.assign(into, { aborting: false, failure }));
    pollNow();
  }
  const label = into.aborting ? "Aborting…" : "Abort";
  return session.caller.abort && isOpen(timeline) && h("button.danger", { disabled: into.aborting, onclick }, label);
}

/** Draws a timeline as bars: one for each job, coloured by what it was doing. With `busy`, all its work is one phase. */
function waterfall(events, start, end, busy) {
  const names = busy ? { waiting: PHASES.waiting, writing: busy } : PHASES;
  const jobs = jobsOf(events);
  const at = (time) => Math.min(Math.max((time - start) / (end - start || 1), 0), 1);
  const bars = (jobs.length ? jobs.slice(0, MOST_BARS) : [null]).map((job) => {
    const own = events.filter((it) => it.job === job);
    return h(
      "div.bar",
      { key: job },
      jobs.length > 1 && h("span.sub", job),
      h(
        "div.track",
        phases(own, start, end, Boolean(busy)).map(({ phase, from, to }) =>
          h("i", { class: phase, title: `${names[phase]}: ${latency(to - from)}`, "--from": at(from), "--to": at(to) }),
        ),
        own.filter((it) => MISHAPS.includes(it.kind)).map((it) => h("b", { class: it.kind, "--from": at(it.time) })),
      ),
    );
  });
  const legend = Object.entries(names).map(([phase, name]) => h("span", h("i", { class: phase }), name));
  return h("div.waterfall", { "aria-hidden": true }, bars, h("p.legend", legend));
}

function phases(events, start, end, undivided) {
  const found = [{ phase: "waiting", from: start, to: end }];
  let begun = false;
  for (const { kind, time } of events) {
    begun = undivided || kind === "first_token" || (begun && kind !== "stage");
    const phase = phaseAfter(kind, begun);
    if (phase === undefined) continue;
    found.at(-1).to = time;
    if (phase === null) break;
    found.push({ phase, from: time, to: end });
  }
  return found;
}

/** The phase that an event begins: null where the job ends, and undefined where it goes on as before. */
function phaseAfter(kind, begun) {
  if (["finished", "dead"].includes(kind)) return null;
  if (["returned", "retried", "stage"].includes(kind)) return "waiting";
  if (["started", "first_token"].includes(kind)) return begun ? "writing" : "reading";
}
