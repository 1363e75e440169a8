// The second view: try a chat, a routed prompt or a custom task, and see what became of it.

import { Answer } from "./answer.js";
import { call, poll, session, staysSignedIn, stored } from "./api.js";
import { h, href, redraw, route } from "./dom.js";
import { latency, modelName, parseExactly, plural, pretty, rate, sentence } from "./format.js";
import { customTasks, exampleOf, taskNamed } from "./tasks.js";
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
const TASK = { name: "Task", answers: [] };
const MODES = [CHAT, ROUTED, TASK];
const TOUCH = matchMedia("(hover: none)"); // where Enter has to make a new line
const ENDINGS = { abort: "stopped", length: "cut off at max tokens" };

let mode = CHAT;
let models = [];
const form = { prompt: "", task: "", input: "", mistake: "", model: "auto", maxTokens: "256", temperature: "" };

const refreshModels = poll(
  30,
  () => session.caller && route().view === "playground" && mode === CHAT,
  async () => (models = (await call("v1/models")).data.filter((it) => it.kind === "text").map((it) => it.id)),
);

const saved = stored("sessionStorage", "headrace.conversations");

/** Brings back what the tab had before a reload, and has it saved for the next. Call it once the caller is known. */
export function restoreConversations() {
  const { tenant, conversations = [], task = "", input = "" } = JSON.parse(saved.get() || "{}");
  if (tenant === session.caller.tenant) {
    conversations.forEach((answers, index) => (MODES[index].answers = answers.map(Answer.restore)));
    Object.assign(form, { task, input });
  }
  mode = MODES.find((it) => it.answers.length) ?? CHAT;
  saved.set("");
  addEventListener("pagehide", () => {
    const kept = staysSignedIn() && MODES.some((it) => it.answers.length);
    saved.set(kept && JSON.stringify({ tenant: session.caller.tenant, conversations: MODES.map((it) => it.answers), task: form.task, input: form.input }));
  });
}

const running = () => mode.answers.find((it) => !it.over);

function change(values) {
  Object.assign(form, values);
  redraw();
}

/** Switches to a custom task, with an input of its shape to fill in. */
export function chooseTask(task) {
  mode = TASK;
  if (task !== form.task) change({ task, input: pretty(exampleOf(taskNamed(task).input_schema)), mistake: "" });
}

export function playground() {
  const choose = (it) => () => {
    mode = it;
    if (it === TASK) chooseTask(form.task || customTasks[0].name);
    redraw();
    refreshModels();
  };
  const clear = () => {
    running()?.stop();
    mode.answers = [];
    document.getElementById("prompt").focus();
    redraw();
  };
  const modes = MODES.filter((it) => it !== TASK || customTasks.length).map((it) => h("button", { "aria-pressed": it === mode, onclick: choose(it) }, it.name));
  return h(
    "div.playground",
    h("div.line", h("div.segments", { role: "group", "aria-label": "Mode" }, modes), h("span.grow"), mode.answers.length > 0 && h("button.small", { onclick: clear }, "Clear")),
    // Reversed, the box stays scrolled to its end as text arrives, unless its reader has scrolled up.
    h("div.transcript", { key: mode.name }, mode.answers.length ? h("ol", mode.answers.map(exchange)) : mode === TASK ? aboutTask() : welcome()),
    composer(),
  );
}

function welcome() {
  const example = ([name, prompt]) => h("button.example", { onclick: () => ask(prompt) }, h("span.strong", name), h("span.sub", prompt));
  return h("div.welcome", h("h2", mode.name), h("p.dim", mode.about), h("div.examples", mode.examples.map(example)));
}

function aboutTask() {
  const task = taskNamed(form.task);
  const schema = (title, it) => h("details", h("summary", title), h("pre.json", pretty(it)));
  return h(
    "div.welcome",
    h("h2.prose", form.task),
    h("p.dim.prose", task?.description || "Give it an input as JSON. Its steps really run."),
    task && h("div.schemas", schema("Schema of the input", task.input_schema), schema("Schema of the output", task.output_schema)),
  );
}

function exchange(answer) {
  const { id, task, text, reasoning, draft, progress, output, over, error, votes, tokens, finish } = answer;
  const figures = [
    mode !== TASK && answer.firstTokenSeconds && `${mode === CHAT || draft ? "first token" : "answered in"} ${latency(answer.firstTokenSeconds)}`,
    mode !== TASK && answer.tokensPerSecond && `${rate(answer.tokensPerSecond)} tokens/s`,
    tokens && plural(tokens, "token"),
    votes && `votes ${Object.entries(votes).map(([label, number]) => `${label} ${number}`).join(", ")}`,
    ENDINGS[finish],
  ];
  const begun = text || reasoning || draft || progress;
  const waiting = mode === CHAT ? "Waiting for the first token" : "Working";
  return h(
    "li",
    h("p.asked.prose", { class: mode === TASK && "mono" }, answer.prompt),
    h(
      "div.answer",
      { "aria-live": "polite", "aria-busy": !over },
      reasoning && h("p.reasoning.prose", reasoning),
      draft && !text && h("p.draft.reasoning.prose", { class: !over && "growing" }, tag("draft"), " ", draft),
      progress && finish !== "stop" && h("p.reasoning.prose", { class: !over && !text && "growing" }, tag("progress"), " ", progress),
      text && h("p.text.prose", { class: !over && "growing" }, text),
      output && h("pre.json", { "aria-label": "Output" }, output),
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
    if (running()) return;
    if (mode === TASK) return runTask();
    if (!form.prompt.trim()) return;
    ask(form.prompt);
    change({ prompt: "" });
  };
  const onkeydown = (event) => {
    const sends = mode === TASK ? event.ctrlKey || event.metaKey : !event.shiftKey && !TOUCH.matches;
    if (event.key !== "Enter" || event.isComposing || !sends) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  };
  // One button both sends and stops, and may have changed between the halves of a double click. So only the first counts.
  const onclick = (event) => {
    const again = event.detail > 1;
    if (again || running()) event.preventDefault();
    if (!again) running()?.stop();
  };
  const choices = [["auto", "Default model"], ...models.map((it) => [it, modelName(it)])];
  const box =
    mode === TASK
      ? { class: "mono", "aria-label": "Input as JSON", placeholder: "The input, as JSON", spellcheck: "false", autocapitalize: "off", ...bound("input") }
      : { "aria-label": "Prompt", placeholder: `Write a prompt${TOUCH.matches ? "" : ". Shift+Enter starts a new line."}`, ...bound("prompt") };
  return h(
    "form.composer.panel",
    { onsubmit },
    h("textarea", { id: "prompt", rows: 3, onkeydown, ...box }),
    mode === TASK && form.mistake && h("p.sub.prose.problem", { role: "alert" }, form.mistake),
    h(
      "div.line.wraps",
      field("Max tokens", "maxTokens", { min: 1 }),
      field("Temperature", "temperature", { min: 0, max: 2, step: "any" }),
      mode === CHAT && models.length > 1 && select("Model", form.model, choices, (model) => change({ model })),
      mode === TASK && select("Task", form.task, customTasks.map((it) => [it.name, it.name]), chooseTask),
      h("button.send", running() ? { type: "button", onclick } : { class: "primary", onclick }, running() ? "Stop" : mode === TASK ? "Run" : "Send"),
    ),
  );
}

function runTask() {
  try {
    parseExactly(form.input);
  } catch (error) {
    return change({ mistake: `The input is not JSON. A text needs quotes around it. ${error.message}` });
  }
  change({ mistake: "" });
  ask(form.input);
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
  } else if (mode === TASK) {
    answer.task = form.task;
    answer.ask("v1/completions", { task: form.task, input: parseExactly(prompt), ...settings });
  } else {
    answer.ask("v1/completions", { prompt, stream_draft: true, ...settings }).then(offerAgain);
  }
  mode.answers.push(answer);
  document.getElementById("prompt").focus();
  document.querySelector(".transcript").scrollTop = 0; // its end, since it is reversed
  redraw();
}
