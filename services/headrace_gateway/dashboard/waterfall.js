// A timeline as bars: one for each prompt, coloured by what its job was doing.

import { h } from "./dom.js";
import { latency } from "./format.js";

const MOST_BARS = 12;
const PHASES = { waiting: "Waiting", reading: "Before the first token", writing: "Generating" };
const MISHAPS = ["moved", "returned", "retried", "dead"];

export function waterfall(events, start, end) {
  const jobs = [...new Set(events.map((it) => it.job).filter((job) => job !== null))].sort((a, b) => a - b);
  const at = (time) => Math.min(Math.max((time - start) / (end - start || 1), 0), 1);
  const bars = (jobs.length ? jobs.slice(0, MOST_BARS) : [null]).map((job) => {
    const own = events.filter((it) => it.job === job);
    return h(
      "div.bar",
      { key: job },
      jobs.length > 1 && h("span.sub", job),
      h(
        "div.track",
        phases(own, start, end).map(({ phase, from, to }) =>
          h("i", { class: phase, title: `${PHASES[phase]}: ${latency(to - from)}`, "--from": at(from), "--to": at(to) }),
        ),
        own.filter((it) => MISHAPS.includes(it.kind)).map((it) => h("b", { class: it.kind, "--from": at(it.time) })),
      ),
    );
  });
  const legend = Object.entries(PHASES).map(([phase, name]) => h("span", h("i", { class: phase }), name));
  return h("div.waterfall", { "aria-hidden": true }, bars, h("p.legend", legend));
}

function phases(events, start, end) {
  const found = [{ phase: "waiting", from: start, to: end }];
  let begun = false;
  for (const { kind, time } of events) {
    begun = kind === "first_token" || (begun && kind !== "stage");
    const phase = phaseAfter(kind, begun);
    if (phase === undefined) continue;
    found.at(-1).to = time;
    if (phase === null) break;
    found.push({ phase, from: time, to: end });
  }
  return found;
}

/** Null where the job ends, and undefined where it goes on as before. */
function phaseAfter(kind, begun) {
  if (["finished", "dead"].includes(kind)) return null;
  if (["returned", "retried", "stage"].includes(kind)) return "waiting";
  if (["started", "first_token"].includes(kind)) return begun ? "writing" : "reading";
}
