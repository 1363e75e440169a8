// The page: its header, and the view that the address and the key call for.

import { session } from "./api.js";
import { drawWith, h, patch, redraw } from "./dom.js";
import { sentence } from "./format.js";
import { overview, warnings } from "./overview.js";
import { playground } from "./playground.js";
import { pollNow, trouble } from "./poll.js";
import { href, route } from "./route.js";
import { signIn, signOut } from "./signin.js";
import { stored } from "./stored.js";
import { drawTimeline } from "./timeline.js";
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

/** To switch back to the system's theme is to follow the system again. */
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

drawWith(() => {
  const caller = !session.locked && session.caller;
  const problem = !session.locked && trouble();
  const { view } = route();
  const content = session.locked ? signIn() : caller ? VIEWS[view]() : !problem && loading();
  const notices = h("div.notices", { role: "status" }, problem ? outage(problem, caller) : caller && warnings());
  const asked = document.getElementById("key");
  patch(document.getElementById("app"), [header(caller, problem), h("main", { class: problem && "stale" }, notices, content)]);
  drawTimeline();
  if (!asked) document.getElementById("key")?.focus();
});

addEventListener("hashchange", () => {
  redraw();
  pollNow();
});
pollNow();
