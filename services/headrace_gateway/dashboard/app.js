// The page: its header, signing in, and the view that the address and the key call for.

import { call, forgetKey, poll, pollNow, session, stored, trouble, useKey } from "./api.js";
import { drawWith, h, href, patch, redraw, route } from "./dom.js";
import { drawDrawer } from "./drawer.js";
import { sentence } from "./format.js";
import { overview, warnings } from "./overview.js";
import { playground, restoreConversations } from "./playground.js";
import { clipped, iconButton, loading, notice } from "./widgets.js";

const VIEWS = { overview, playground };

function header(caller, problem) {
  const link = (view) => h("a", { href: href({ view }), "aria-current": view === route().view ? "page" : null }, sentence(view));
  const [tone, connection] = !problem ? ["good", "Live"] : problem.status ? ["warn", "Out of date"] : ["bad", "Offline"];
  return h(
    "header.top",
    h("h1", h("img", { src: "dashboard/icon.svg", alt: "", width: 24, height: 24 }), "Headrace"),
    caller && h("nav", { "aria-label": "Views" }, Object.keys(VIEWS).map(link)),
    h(
      "div.line.tools",
      (caller || problem) && h("span.state", { class: tone, role: "status" }, connection),
      caller?.keys && clipped(caller.tenant + (caller.operator ? " · operator" : ""), "dim who"),
      caller?.keys && h("button.small", { onclick: signOut }, "Sign out"),
      iconButton("theme", "Switch between light and dark", switchTheme),
    ),
  );
}

/** Switches between light and dark. Arriving at the system's theme clears the choice, so the page follows it again. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const { dataset } = document.documentElement;
  const next = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = next === system ? "" : next;
  stored("localStorage", "headrace.theme").set(dataset.theme);
}

function outage({ status, message }, caller) {
  const stale = caller ? "What is shown is the last that was known. " : "";
  if (!status) return notice("warn", "The gateway does not answer.", `${stale}Trying again…`);
  return notice("warn", `${sentence(message).replace(/\.$/, "")}.`, `${stale}Trying again…`);
}

// Finds out who is looking. Until the gateway has said, no other call is made.
poll(
  1,
  () => !session.caller,
  async () => {
    session.caller = await call("v1/caller");
    session.callerKey = session.key;
    session.refused = false;
    restoreConversations();
    pollNow();
  },
);

function signOut() {
  forgetKey();
  location.reload(); // leaves none of this tenant's data in the page
}

function signIn() {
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

drawWith(() => {
  const caller = !session.locked && session.caller;
  const problem = !session.locked && trouble();
  const { view } = route();
  const content = session.locked ? signIn() : caller ? VIEWS[view]() : !problem && loading();
  const notices = h("div.notices", { role: "status" }, problem ? outage(problem, caller) : caller && warnings());
  const asked = document.getElementById("key");
  patch(document.getElementById("app"), [header(caller, problem), h("main", { class: problem && "stale" }, notices, content)]);
  drawDrawer();
  if (!asked) document.getElementById("key")?.focus();
});

addEventListener("hashchange", () => {
  redraw();
  pollNow();
});
pollNow();
