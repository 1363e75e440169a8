// One answer in the playground: it is asked for, streamed, timed and perhaps stopped.

import { abort, call, requestPath, send, session } from "./api.js";
import { redraw } from "./dom.js";
import { parseExactly, pretty } from "./format.js";

const BROKEN = "The connection broke before the answer ended.";
const RESUMING = "The connection broke. The answer will go on when the gateway is back";
const UNCONFIRMED = "The gateway has not confirmed the abort, so the request may still be running.";
const RETRY_MS = 1000;
const ABANDON_TRIES = 60;

const clock = () => performance.now() / 1000;
const newId = () => crypto.getRandomValues(new BigUint64Array(2)).reduce((id, it) => id + it.toString(16).padStart(16, "0"), "");
const pause = () => new Promise((wake) => setTimeout(wake, RETRY_MS));

/** Aborts a request that got no receipt. A 404 is tried again too, since the request may still be on its way. */
async function abandon(id) {
  for (let tries = 0; tries < ABANDON_TRIES; tries++) {
    if (await abort(id).then(() => true, () => false)) return;
    await pause();
  }
}

export class Answer {
  id = "";
  task = "";
  text = "";
  reasoning = "";
  draft = ""; // shown until the text comes
  progress = ""; // a custom task's latest, as JSON
  output = ""; // what that task returned, as JSON
  remark = ""; // why the gateway is silent
  error = "";
  unstopped = ""; // why an abort has not arrived
  votes = null;
  finish = null;
  tokens = null;
  over = false;
  #sent = clock();
  #first = null;
  #last = null;
  #queued = false;
  #accepted = false;
  #position = ""; // in the stream
  #stopping = false;
  #restored = false; // after a reload, so its times say nothing
  #connection = new AbortController();

  constructor(prompt) {
    this.prompt = prompt;
  }

  get firstTokenSeconds() {
    return this.#first && this.#first - this.#sent;
  }

  /** The rate from the first token on. Text that came in one piece is timed from the start. */
  get tokensPerSecond() {
    if (!this.tokens || !this.#last) return null;
    const streamed = this.#last - this.#first > 0.02;
    return streamed ? (this.tokens - 1) / (this.#last - this.#first) : this.tokens / (this.#last - this.#sent);
  }

  async ask(path, body) {
    const { streaming, abort: abortable } = session.caller;
    this.#queued = streaming && abortable; // otherwise the only way to stop it is to hang up
    if (streaming) body = { ...body, stream: true, stream_options: { include_usage: true } };
    if (this.#queued) addEventListener("pagehide", this.#abort);
    await this.#settle(this.#queued ? this.#submit(body) : this.#await(path, body));
    removeEventListener("pagehide", this.#abort);
  }

  /** Makes an answer again from its JSON. One that had not ended is aborted and read anew, so it ends as its request did. */
  static restore(saved) {
    const answer = new Answer(saved.prompt);
    if (saved.over) return Object.assign(answer, saved);
    if (!saved.queued) return Object.assign(answer, saved, { over: true, error: BROKEN });
    if (!saved.accepted) {
      abandon(saved.id);
      return Object.assign(answer, { over: true, error: BROKEN });
    }
    answer.id = saved.id;
    answer.#queued = answer.#accepted = answer.#restored = true;
    answer.#settle(answer.#follow());
    answer.#abort(); // the abort that was sent before the reload may have been lost
    return answer;
  }

  toJSON() {
    return { ...this, queued: this.#queued, accepted: this.#accepted };
  }

  async #settle(reading) {
    try {
      await reading;
      if (!this.finish) this.error ||= BROKEN;
    } catch (error) {
      if (this.#stopping && !this.#queued) this.finish = "abort";
      else if (this.#connection.signal.aborted) this.error = UNCONFIRMED;
      else this.error = error.status === undefined ? BROKEN : error.message;
    }
    this.over = true;
    redraw();
  }

  /** Aborts the request, which lets the stream end with its usage. A second press hangs up at once. */
  stop() {
    const polite = this.#queued && !this.#stopping;
    this.#stopping = true;
    if (!polite) this.#connection.abort();
    else if (this.#accepted) this.#abort();
  }

  /** Sends the abort until it arrives. Only the stream says that the answer has stopped. */
  #abort = async () => {
    while (!this.over) {
      this.unstopped = await abort(this.id).then(() => "", ({ message }) => message);
      redraw();
      if (!this.unstopped) return;
      await pause();
    }
  };

  async #await(path, body) {
    const response = await send(path, { body, signal: this.#connection.signal });
    this.id = response.headers.get("X-Request-Id") ?? "";
    redraw();
    if (body.stream) await this.#read(response);
    else this.#take(parseExactly(await response.text()));
  }

  /** Submits and streams. The request outlives its connection, so a broken stream goes on at any gateway. */
  async #submit(body) {
    this.id = newId(); // chosen here, so that a page which is left before the reply can still abort the request
    try {
      ({ warning: this.remark = "" } = await call("v1/requests", { body: { ...body, request_id: this.id }, signal: this.#connection.signal }));
    } catch (error) {
      if (!error.status || error.status >= 500) abandon(this.id); // it may have been accepted, and nobody will read it
      this.id = "";
      throw error;
    }
    this.#accepted = true;
    if (this.#stopping) this.#abort();
    await this.#follow();
  }

  async #follow() {
    while (!(await this.#resume(this.#connection.signal))) {
      this.remark = RESUMING;
      redraw();
      await pause();
    }
  }

  /** Reads the stream from the last position. Returns whether it came to its end. */
  async #resume(signal) {
    redraw();
    try {
      const response = await send(requestPath(this.id, "events"), { headers: this.#position && { "Last-Event-ID": this.#position }, signal });
      if (this.remark === RESUMING) this.remark = "";
      redraw();
      if (await this.#read(response)) return true;
    } catch (error) {
      if (signal.aborted || (error.status >= 400 && error.status < 500)) throw error;
    }
    this.error = ""; // it was about the connection; a request's own error comes with the stream's end
    return false;
  }

  async #read(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let [rest, position] = ["", this.#position];
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines) {
        if (line === "data: [DONE]") return true;
        if (line.startsWith("id: ")) position = line.slice("id: ".length);
        else if (line.startsWith(": ")) this.remark = line === ": keep-alive" ? "" : line.slice(": ".length);
        else if (line.startsWith("data: ")) {
          this.#take(parseExactly(line.slice("data: ".length)));
          this.#position = position; // only now, since the connection may break between the two lines
        }
      }
      redraw();
    }
    return false;
  }

  #take({ choices: [choice] = [], usage, error }) {
    this.tokens = usage?.completion_tokens ?? this.tokens;
    this.error = choice?.error ?? error?.message ?? this.error;
    if (!choice) return;
    const message = choice.delta ?? choice.message ?? { content: choice.text };
    if (!this.#restored && (message.content || message.reasoning_content || choice.draft)) {
      this.#last = clock();
      this.#first ??= this.#last;
    }
    this.text += message.content ?? "";
    this.reasoning += message.reasoning_content ?? "";
    if (choice.draft) this.draft = (choice.draft.offset ? this.draft : "") + choice.draft.text;
    if ("progress" in choice) this.progress = JSON.stringify(choice.progress);
    if ("output" in choice) this.#takeOutput(choice.output);
    this.task = choice.task ?? this.task;
    this.votes = choice.votes ?? this.votes;
    this.finish = choice.finish_reason ?? this.finish;
    this.remark = "";
  }

  /** A task that streamed nothing has its output as its text too, and that is shown only once. */
  #takeOutput(output) {
    if (output === this.text && output) return;
    this.output = pretty(output);
    try {
      if (pretty(parseExactly(this.text)) === this.output) this.text = "";
    } catch {
      // The text is no JSON, so it is the task's own.
    }
  }
}
