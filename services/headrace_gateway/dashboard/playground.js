// The second view: try a routed prompt or a chat, and see what became of it.

import { Answer } from "./answer.js";
import { call, poll, session, staysSignedIn, stored } from "./api.js";
import { h, href, redraw, route } from "./dom.js";
import { latency, modelName, plural, rate, sentence } from "./format.js";
import { notice, select, tag } from "./widgets.js";

const ROUTED = {
  name: "Routed prompt",
  about: "The gateway picks the task: a shortest path is solved exactly, multiple choice is put to a vote, and anything else is drafted and refined.",
  examples: [
    ["A shortest path", "Edges: A -> B: 1, B -> C: 2, A -> C: 9. What is the shortest path from A to C?"],
    ["Multiple choice", "Which of these is a fruit?\nA. stone\nB. apple\nC. river\nD. wheel"],
    ["An open question", "Write two lines about a water mill."],
  ],
  answers: [],
};
const CHAT = {
  name: "Chat",
  about: "Talk to the model. Each message carries the conversation so far, and the answer streams as it is generated.",
  examples: [
    ["Explain something", "How does a water mill work?"],
    ["Write something", "Tell a short story about a river."],
  ],
  answers: [],
};
const TOUCH = matchMedia("(hover: none)"); // where Enter has to make a new line
const ENDINGS = { abort: "stopped", length: "cut off at max tokens" };

let mode = CHAT;
let models = [];
const form = { prompt: "", model: "auto", maxTokens: "256", temperature: "" };

const refreshModels = poll(
  30,
  () => session.caller && route().view === "playground" && mode === CHAT,
  async () => (models = (await call("v1/models")).data.filter((it) => it.kind === "text").map((it) => it.id)),
);

const saved = stored("sessionStorage", "headrace.conversations");

/** Brings back what the tab had before a reload, and has it saved for the next. Call it once the caller is known. */
export function restoreConversations() {
  const [modes, { tenant, conversations = [] }] = [[CHAT, ROUTED], JSON.parse(saved.get() || "{}")];
  if (tenant === session.caller.tenant) conversations.forEach((answers, index) => (modes[index].answers = answers.map(Answer.restore)));
  if (ROUTED.answers.length && !CHAT.answers.length) mode = ROUTED;
  saved.set("");
  addEventListener("pagehide", () => {
    const kept = staysSignedIn() && modes.some((it) => it.answers.length);
    saved.set(kept && JSON.stringify({ tenant: session.caller.tenant, conversations: modes.map((it) => it.answers) }));
  });
}

const running = () => mode.answers.find((it) => !it.over);

function change(values) {
  Object.assign(form, values);
  redraw();
}

export function playground() {
  const choose = (it) => () => {
    mode = it;
    redraw();
    refreshModels();
  };
  const clear = () => {
    running()?.stop();
    mode.answers = [];
    document.getElementById("prompt").focus();
    redraw();
  };
  const modes = [CHAT, ROUTED].map((it) => h("button", { "aria-pressed": it === mode, onclick: choose(it) }, it.name));
  return h(
    "div.playground",
    h("div.line", h("div.segments", { role: "group", "aria-label": "Mode" }, modes), h("span.grow"), mode.answers.length > 0 && h("button.small", { onclick: clear }, "Clear")),
    // Reversed, the box stays scrolled to its end as text arrives, unless its reader has scrolled up.
    h("div.transcript", { key: mode.name }, mode.answers.length ? h("ol", mode.answers.map(exchange)) : welcome()),
    composer(),
  );
}

function welcome() {
  const example = ([name, prompt]) => h("button.example", { onclick: () => ask(prompt) }, h("span.strong", name), h("span.sub", prompt));
  return h("div.welcome", h("h2", mode.name), h("p.dim", mode.about), h("div.examples", mode.examples.map(example)));
}

function exchange(answer) {
  const { id, task, text, reasoning, draft, over, error, votes, tokens, finish } = answer;
  const figures = [
    answer.firstTokenSeconds && `${mode === CHAT || draft ? "first token" : "answered in"} ${latency(answer.firstTokenSeconds)}`,
    answer.tokensPerSecond && `${rate(answer.tokensPerSecond)} tokens/s`,
    tokens && plural(tokens, "token"),
    votes && `votes ${Object.entries(votes).map(([label, number]) => `${label} ${number}`).join(", ")}`,
    ENDINGS[finish],
  ];
  const begun = text || reasoning || draft;
  const waiting = mode === ROUTED ? "Working" : "Waiting for the first token";
  return h(
    "li",
    h("p.asked.prose", answer.prompt),
    h(
      "div.answer",
      { "aria-live": "polite", "aria-busy": !over },
      reasoning && h("p.reasoning.prose", reasoning),
      draft && !text && h("p.draft.reasoning.prose", { class: !over && "growing" }, tag("draft"), " ", draft),
      text && h("p.text.prose", { class: !over && "growing" }, text),
      !over && (answer.remark ? notice("warn", "It is waiting.", `${sentence(answer.remark)}.`) : !begun && h("p.dim.growing", waiting)),
      !over && answer.unstopped && notice("bad", "It has not stopped yet.", `${sentence(answer.unstopped)} Trying again…`),
      over && error && notice("bad", begun ? "It broke off." : "No answer.", sentence(error)),
    ),
    h(
      "p.about",
      task && tag(task, "busy"),
      figures.filter(Boolean).map((it) => h("span", it)),
      id && h("a", { href: href({ request: id, tenant: session.caller.tenant }) }, "Timeline"),
    ),
  );
}

function composer() {
  const bound = (name) => ({ value: form[name], oninput: (event) => change({ [name]: event.target.value }) });
  const field = (label, name, limits) => h("label", label, h("input", { type: "number", placeholder: "auto", ...limits, ...bound(name) }));
  const onsubmit = (event) => {
    event.preventDefault();
    if (running() || !form.prompt.trim()) return;
    ask(form.prompt);
    change({ prompt: "" });
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || TOUCH.matches) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  const stop = (event) => {
    event.preventDefault();
    if (event.detail <= 1) running().stop(); // the second half of a double click was meant for Send
  };
  const choices = [["auto", "Default model"], ...models.map((it) => [it, modelName(it)])];
  return h(
    "form.composer.panel",
    { onsubmit },
    h("textarea", { id: "prompt", rows: 3, "aria-label": "Prompt", placeholder: `Write a prompt${TOUCH.matches ? "" : ". Shift+Enter starts a new line."}`, onkeydown, ...bound("prompt") }),
    h(
      "div.line.wraps",
      field("Max tokens", "maxTokens", { min: 1 }),
      field("Temperature", "temperature", { min: 0, max: 2, step: "any" }),
      mode === CHAT && models.length > 1 && select("Model", form.model, choices, (model) => change({ model })),
      h("button.send", running() ? { type: "button", onclick: stop } : { class: "primary" }, running() ? "Stop" : "Send"),
    ),
  );
}

function ask(prompt) {
  const number = (text) => (text === "" ? undefined : Number(text));
  const settings = { max_tokens: number(form.maxTokens), temperature: number(form.temperature) };
  const answer = new Answer(prompt);
  const offerAgain = () => answer.error && !answer.id && !form.prompt && change({ prompt }); // it was refused
  if (mode === CHAT) {
    const turns = mode.answers.filter((it) => it.text).flatMap((it) => [["user", it.prompt], ["assistant", it.text]]);
    const messages = [...turns, ["user", prompt]].map(([role, content]) => ({ role, content }));
    answer.ask("v1/chat/completions", { model: form.model, messages, ...settings }).then(offerAgain);
  } else {
    answer.ask("v1/completions", { prompt, stream_draft: true, ...settings }).then(offerAgain);
  }
  mode.answers.push(answer);
  document.getElementById("prompt").focus();
  document.querySelector(".transcript").scrollTop = 0; // its end, since it is reversed
  redraw();
}
