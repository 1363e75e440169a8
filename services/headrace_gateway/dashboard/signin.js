// Finds out who is looking, and asks for a key where the gateway wants one.

import { call, forgetKey, session, useKey } from "./api.js";
import { h, redraw } from "./dom.js";
import { poll, pollNow } from "./poll.js";

poll(
  1,
  () => !session.caller,
  async () => {
    session.caller = await call("v1/caller");
    session.refused = false;
    pollNow();
  },
);

export function signOut() {
  forgetKey();
  location.reload(); // leaves none of this tenant's data in the page
}

export function signIn() {
  const { refused } = session;
  const input = { id: "key", type: "password", required: true, autocomplete: "off", "aria-invalid": refused, "aria-describedby": "key-note" };
  return h(
    "form.panel.signin",
    { onsubmit },
    h("h2", "This gateway needs a key"),
    h("p.dim", "An operator’s key shows the whole deployment. A tenant’s shows its own requests and batches, and the playground."),
    h("label.strong", { for: "key" }, "API key"),
    h("input", input),
    refused
      ? h("p.sub.problem", { id: "key-note", role: "alert" }, "The gateway did not accept that key.")
      : h("p.sub", { id: "key-note" }, "It is kept in this tab only, until you close it."),
    h("button.primary", "Sign in"),
  );
}

function onsubmit(event) {
  event.preventDefault();
  const key = event.target.elements.key.value.trim();
  if (/^[!-~]+$/.test(key)) {
    useKey(key);
    if (session.caller) return location.reload(); // as in signOut, since the key may be another tenant's
    session.locked = false;
    pollNow();
  } else {
    session.refused = true; // it could not even go in a header
  }
  redraw();
}
