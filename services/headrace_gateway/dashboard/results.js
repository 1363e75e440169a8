// Reads a batch's output and error files, as far as its view needs them, and downloads them.

import { send } from "./api.js";

const FIRST_ANSWERS = 5;
const MOST_CHARACTERS = 16 << 20; // that are read of a file, which may have gigabytes
const STOPPED = ["batch_cancelled", "batch_expired"];
const EXAMPLES = 3;

/** A call for a file's bytes. It has no time limit, unlike the others. */
const content = (file) => send(`v1/files/${file}/content`, { signal: null });

/** Yields the objects of a JSONL file, up to MOST_CHARACTERS. Leaving the loop ends the transfer. */
async function* rowsOf(file) {
  const reader = (await content(file)).body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let [rest, read] = ["", 0]; read < MOST_CHARACTERS; ) {
      const { value, done } = await reader.read();
      if (done) return;
      const lines = value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      read += value.length;
      for (const line of lines) yield JSON.parse(line);
    }
  } finally {
    reader.cancel().catch(() => {}); // it has broken, and the loop says so
  }
}

/** The first rows of an output file, each as `{ id, text, error }`. */
export async function firstAnswers(file) {
  const answers = [];
  for await (const row of rowsOf(file)) {
    const { body } = row.response;
    const error = body.choices?.[0]?.error ?? body.error?.message; // as when the reply misses its schema
    if (answers.push({ id: row.custom_id, text: textOf(body), error }) === FIRST_ANSWERS) break;
  }
  return answers;
}

const callText = (call) => `${call.name}(${call.arguments})`;
const itemText = (item) => (item.type === "function_call" ? callText(item) : item.type === "message" && item.content.map((part) => part.text).join(""));

function textOf({ choices: [choice] = [], output, data, results }) {
  if (output) return output.map(itemText).filter(Boolean).join("\n");
  if (!choice) return data ? `Vectors: ${data.length}` : `Documents ranked: ${results?.length}`;
  const { content = choice.text, tool_calls: calls = [] } = choice.message ?? {};
  const text = content || calls.map((it) => callText(it.function)).join("\n");
  return choice.confidence === undefined ? text : `${text} (confidence ${choice.confidence.toFixed(2)})`;
}

/** Why the rows of an error file failed, the commonest first, as `{ message, rows, lines }`. Stopped rows are left out.
 * Messages that differ only in their numbers are one reason, which is worded as it was for its first row. */
export async function failureReasons(file) {
  const reasons = new Map();
  for await (const { error } of rowsOf(file)) {
    if (STOPPED.includes(error.code)) continue;
    const key = error.message.replace(/\d+/g, "0");
    if (!reasons.has(key)) reasons.set(key, { message: error.message, rows: 0, lines: [] });
    const reason = reasons.get(key);
    if (++reason.rows <= EXAMPLES) reason.lines.push(error.line);
  }
  return [...reasons.values()].sort((a, b) => b.rows - a.rows);
}

/** Saves a file. A plain link would not carry the key. */
export async function download(file, name) {
  const href = URL.createObjectURL(await (await content(file)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
