// The first view: what needs attention, the figures, and the panels.

import { session } from "./api.js";
import { batches } from "./batches.js";
import { charts } from "./charts.js";
import { h } from "./dom.js";
import { NONE, count, percent, plural, rate, span, total } from "./format.js";
import { deadLetters, isStranded, queues, workers } from "./panels.js";
import { chooseTask } from "./playground.js";
import { requests } from "./requests.js";
import { deployment } from "./status.js";
import { tasks } from "./tasks.js";
import { definitions, notice } from "./widgets.js";

export function overview() {
  const { status, points } = deployment;
  if (!session.caller.operator) {
    const hint = ["These are ", h("strong", session.caller.tenant), "’s own. Workers, queues and charts need an operator’s key."];
    return [h("p.dim", hint), h("div.columns", h("div.column", batches()), h("div.column", requests(), tasks(chooseTask)))];
  }
  return [
    h("div.panel.summary", h("div.charts", charts(points)), figures(status, points.at(-1)?.per_second ?? {})),
    h(
      "div.columns",
      h("div.column", workers(status), queues(status, deployment.queues), batches()),
      h("div.column", requests(), tasks(chooseTask), deadLetters(status)),
    ),
  ];
}

function figures(status, rates) {
  const known = (of) => (status ? of(status) : NONE);
  const oldest = ({ queues }) => (queues.length ? span(Math.max(...queues.map((it) => it.oldest_seconds))) : NONE);
  return definitions("strip", [
    ["Running", known(({ queues }) => count(total(queues, (it) => it.running)))],
    ["Waiting", known(({ queues }) => count(total(queues, (it) => it.waiting)))],
    ["Oldest job", known(oldest)],
    ["Jobs/s", rate(rates.jobs)],
    ["Prompt tokens/s", rate(rates.prompt_tokens)],
    ["Prefix hits", percent(rates.cached_tokens / rates.prompt_tokens)],
    ["Takeovers", known(({ totals }) => count(totals.takeovers))],
    ["Moves", known(({ handovers, migrations }) => count(handovers + migrations))],
  ]);
}

/** What keeps prompts from being answered. */
export function warnings() {
  const { status } = deployment;
  if (!status) return [];
  const stranded = status.queues.filter(isStranded);
  const unserved = [...new Set(stranded.map((it) => it.model))].map((model) => {
    const own = stranded.filter((it) => it.model === model);
    const what = [...new Set(own.map((it) => it.task))].join(", ") + (model && ` on ${model}`);
    const waiting = `${plural(total(own, (it) => it.waiting), "job is", "jobs are")} waiting. `;
    if (status.workers.some((it) => it.model === model && !it.ready)) return notice("warn", `The worker for ${what} is still loading.`, waiting);
    return notice("bad", `No worker takes ${what}.`, waiting, h("code", "headrace doctor"), " says how to start one.");
  });
  const unsettled = ["Requests and batches cannot finish. Start one with ", h("code", "headrace aggregator"), "."];
  return [unserved, !status.aggregators.length && notice("bad", "No aggregator is running.", unsettled)];
}
