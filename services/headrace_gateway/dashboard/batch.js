// One batch, in the drawer: what became of its rows, why some failed, its first answers and its files.

import { call, poll, session } from "./api.js";
import { cancelButton, isOpen, problemOf, progress, tally } from "./batches.js";
import { h, keptForAddress, redraw, route } from "./dom.js";
import { count, moment, plural, sentence, total } from "./format.js";
import { download, failureReasons, firstAnswers } from "./results.js";
import { definitions, empty, loading, notice, state } from "./widgets.js";

const MOST_REASONS = 10;
const MOST_ANSWER_CHARACTERS = 400;
const GONE = "gone"; // in place of what was to be read from a file

// The `batch`, or why it is `missing`; once it has ended, its `results`; the file that it is `saving`, and that `failure`.
const current = keptForAddress();

// An operator may watch any tenant's batch, but may not read its files.
const isReadable = (batch) => batch.tenant === session.caller.tenant;

poll(
  1,
  () => session.caller && route().batch && !current().missing && !current().results,
  async () => {
    const [into, { caller }] = [current(), session];
    try {
      into.batch = await call(`v1/batches/${encodeURIComponent(route().batch)}`, { query: { tenant: caller.operator ? "*" : caller.tenant } });
    } catch (error) {
      if (error.status !== 404) throw error;
      into.missing = error;
      return;
    }
    if (isOpen(into.batch)) return;
    redraw();
    into.results = isReadable(into.batch) ? await resultsOf(into.batch) : {};
  },
);

async function resultsOf({ output_file_id: output, error_file_id: errors }) {
  const unlessGone = (error) => (error.status === 404 ? GONE : Promise.reject(error));
  const [answers, reasons] = await Promise.all([output && firstAnswers(output).catch(unlessGone), errors && failureReasons(errors).catch(unlessGone)]);
  return { answers, reasons };
}

export function batchView() {
  const { batch, missing, results } = current();
  if (!route().batch) return null;
  if (missing) return empty("No such batch", "Check the id. One that has ended is kept only as long as its files.");
  if (!batch) return loading();
  const [problem, ended] = [problemOf(batch), batch[`${batch.status}_at`]];
  return [
    problem && notice(isOpen(batch) ? "warn" : "bad", sentence(problem)),
    h("div.line.actions", h("span.grow", { role: "status" }, state(batch.status)), cancelButton(batch)),
    batch.request_counts.total > 0 && [definitions("strip boxed", tally(batch).map(([name, rows]) => [sentence(name), count(rows)])), progress(batch)],
    definitions("pairs", [
      ["Rows", count(batch.request_counts.total)],
      ["Tenant", batch.tenant],
      ["Accepted", moment(batch.created_at)],
      !isOpen(batch) && ["Ended", moment(ended)],
      !isOpen(batch) && ["Tokens", `${count(batch.usage.input_tokens)} in, ${count(batch.usage.output_tokens)} out`],
      ...Object.entries(batch.metadata ?? {}),
    ]),
    contents(batch, results),
  ];
}

function contents(batch, results) {
  if (!isReadable(batch)) return h("p.dim", "Its answers, its failures’ reasons and its files need a key of ", h("strong", batch.tenant), ".");
  if (isOpen(batch)) return h("p.dim", "Its answers, its failures’ reasons and its files will be here when it has ended.");
  if (!results) return loading();
  const { answers, reasons } = results;
  const [hasAnswers, hasErrors] = [answers, reasons].map(Array.isArray);
  const { failure } = current();
  return [
    (hasAnswers || hasErrors) &&
      h("div.line.wraps", hasAnswers && saveButton(batch, "output", "Download answers"), hasErrors && saveButton(batch, "error", "Download errors")),
    failure && notice("bad", "It was not downloaded.", sentence(failure.message)),
    [answers, reasons].includes(GONE) &&
      h("p.dim", hasAnswers || hasErrors ? "Its other file has" : "Its files have", " been collected or deleted. ", h("code", "headrace run"), " deletes them once it has their rows."),
    hasErrors && failures(batch, reasons),
    hasAnswers && answers.length > 0 && list("First answers", answers.map(answer)),
  ];
}

const list = (title, items, ...after) => h("section.listing", { key: title, "aria-label": title }, h("h3", title), h("ul.items", items), after);

function failures(batch, reasons) {
  const shown = reasons.slice(0, MOST_REASONS);
  const failed = batch.stopped_rows === undefined ? total(reasons, (it) => it.rows) : batch.request_counts.failed - batch.stopped_rows;
  const others = failed - total(shown, (it) => it.rows);
  const reason = ({ message, rows, lines }) =>
    h("li", h("p.prose", sentence(message)), h("p.sub", `${plural(rows, "row")} · line${rows > 1 ? "s" : ""} ${lines.join(", ")}${rows > lines.length ? ", …" : ""}`));
  return failed > 0 && list("Failures", shown.map(reason), others > 0 && h("p.sub", `The error file has ${plural(others, "more failure")}.`));
}

function answer({ id, text, error }) {
  const shown = text.length > MOST_ANSWER_CHARACTERS ? `${text.slice(0, MOST_ANSWER_CHARACTERS).toWellFormed()}…` : text;
  return h("li", h("p.sub.mono.prose", id), shown ? h("p.prose", shown) : h("p.dim", "No text"), error && notice("bad", sentence(error)));
}

function saveButton(batch, kind, label) {
  const into = current();
  async function onclick() {
    if (into.saving) return;
    Object.assign(into, { saving: kind, failure: null });
    redraw();
    await download(batch[`${kind}_file_id`], `${batch.id}_${kind}.jsonl`).catch((failure) => (into.failure = failure));
    into.saving = null;
    redraw();
  }
  return h("button", { onclick }, into.saving === kind ? "Downloading…" : label);
}
