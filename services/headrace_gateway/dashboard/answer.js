// One answer in the playground: it is asked for, streamed, timed and perhaps stopped.

import { abort, send, session } from "./api.js";
import { redraw } from "./dom.js";

const clock = () => performance.now() / 1000;

export class Answer {
  id = "";
  task = "";
  text = "";
  reasoning = "";
  remark = ""; // why the gateway is silent
  error = "";
  votes = null;
  finish = null;
  tokens = null;
  over = false;
  #sent = clock();
  #first = null;
  #last = null;
  #stopping = false;
  #connection = new AbortController();

  constructor(prompt) {
    this.prompt = prompt;
  }

  get firstTokenSeconds() {
    return this.#first && this.#first - this.#sent;
  }

  /** From the first token on. Text that came in one piece is timed from the start. */
  get tokensPerSecond() {
    if (!this.tokens || !this.#last) return null;
    const streamed = this.#last - this.#first > 0.02;
    return streamed ? (this.tokens - 1) / (this.#last - this.#first) : this.tokens / (this.#last - this.#sent);
  }

  async ask(path, body) {
    const stream = session.caller.streaming;
    try {
      if (stream) body = { ...body, stream, stream_options: { include_usage: true } };
      const response = await send(path, { body, signal: this.#connection.signal });
      this.id = response.headers.get("X-Request-Id") ?? "";
      redraw();
      if (stream) await this.#read(response);
      else this.#take(await response.json());
      if (!this.finish) this.error ||= "The connection broke before the answer ended.";
    } catch (error) {
      if (this.#stopping) this.finish = "abort";
      else this.error = error.status === undefined ? "The connection broke before the answer ended." : error.message;
    }
    this.over = true;
    redraw();
  }

  /** An abort lets the stream end with its usage. To hang up aborts too, since the request has no name. */
  stop() {
    const hangUp = () => this.#connection.abort();
    const polite = this.id && session.caller.abort && !this.#stopping;
    this.#stopping = true;
    if (polite) abort(this.id).catch(hangUp);
    else hangUp();
  }

  async #read(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines) {
        if (line.startsWith("data: {")) this.#take(JSON.parse(line.slice("data: ".length)));
        else if (line.startsWith(": ")) this.remark = line === ": keep-alive" ? "" : line.slice(": ".length);
      }
      redraw();
    }
  }

  #take({ choices: [choice] = [], usage, error }) {
    this.tokens = usage?.completion_tokens ?? this.tokens;
    this.error = choice?.error ?? error?.message ?? this.error;
    if (!choice) return;
    const message = choice.delta ?? choice.message ?? { content: choice.text };
    if (message.content || message.reasoning_content) {
      this.#last = clock();
      this.#first ??= this.#last;
    }
    this.text += message.content ?? "";
    this.reasoning += message.reasoning_content ?? "";
    this.task = choice.task ?? this.task;
    this.votes = choice.votes ?? this.votes;
    this.finish = choice.finish_reason ?? this.finish;
    this.remark = "";
  }
}
