// The kinds of work that a request can ask for, and the words that suit each.

// `input` is what the request has several of, and `job` what its timeline follows. `busy` names the time on a worker,
// for work that has no first token to divide it.
const TEXT = { input: "prompt", job: "prompt" };
const KINDS = new Map([
  ["chat", { ...TEXT, title: "Chat" }],
  ["response", { ...TEXT, title: "Response" }],
  ["message", { ...TEXT, title: "Message" }],
  ["completion", { ...TEXT, title: "Completion" }],
  ["task", { title: "Custom task", input: "input", job: "run", busy: "Running" }],
  ["embedding", { title: "Embedding", input: "text", job: "job", busy: "Embedding", pooled: true }],
  ["rerank", { title: "Reranking", input: "document", job: "job", busy: "Ranking", pooled: true }],
  ["transcription", { title: "Transcription", input: "recording", job: "job", busy: "Transcribing" }],
  ["speech", { title: "Speech", input: "text", job: "job", busy: "Speaking" }],
]);

/** The words for a kind. A request that an earlier release accepted has none, and gets general ones. */
export const wordsFor = (kind) => KINDS.get(kind) ?? { ...TEXT, title: "Request" };
