// The newest requests, each a link to its timeline.

import { call, poll, requestPath, session } from "./api.js";
import { h, href, redraw, route } from "./dom.js";
import { plural } from "./format.js";
import { age, clipped, empty, loading, panel, select, state, table, timelineLink } from "./widgets.js";
import { wordsFor } from "./work.js";

const UNFINISHED = ["queued", "running"];
const STATUSES = [...UNFINISHED, "completed", "failed", "aborted", "expired"];
const PAGE = 10;
const MOST = 1000;
const BATCH_ID = /^batch_[0-9a-f]{26}$/;
const HOLD_MS = 15_000;

let query = { status: "", tenant: "*", limit: PAGE };
let listed = null; // { query, rows, more }
let held = false;
let touched = 0;

const refresh = poll(
  2,
  () => session.caller && route().view === "overview",
  async () => {
    const asked = query;
    const page = await call("v1/requests", { query: { ...asked, tenant: session.caller.operator && asked.tenant } });
    const rows = page.data.map((it) => ({ ...it, key: `${it.tenant} ${it.id}` }));
    const newer = (old) => rows.find((it) => it.key === old.key) ?? old;
    const chosen = listed?.query === asked ? listed.rows.filter(isChosen) : [];
    held = listed?.query === asked && Date.now() - touched < HOLD_MS && (chosen.length > 0 || isUnderPointer());
    if (held) listed.rows = listed.rows.map(newer);
    else listed = { query: asked, rows: [...new Set([...rows, ...chosen.map(newer)])], more: page.has_more };
    const kept = listed.rows.filter((it) => !rows.includes(it) && UNFINISHED.includes(it.status));
    await Promise.all([...new Set([...kept.filter((it) => chosen.includes(it)), ...kept])].slice(0, PAGE).map(updateStatus));
  },
);

/** Asks after a row that is still shown, though the filter or newer requests have taken it off the gateway's page. */
async function updateStatus(row) {
  const unlessDeleted = (error) => (error.status === 404 ? { status: "deleted" } : Promise.reject(error));
  ({ status: row.status } = await call(requestPath(row.id, "timeline"), { query: { tenant: row.tenant } }).catch(unlessDeleted));
}

// On a busy gateway a row would slide away before it could be clicked or copied. So the list holds still while it is
// in use. Once its user has gone quiet it moves on, and keeps only the row that has the focus or the selection.
for (const kind of ["pointermove", "pointerdown", "keydown"]) addEventListener(kind, () => (touched = Date.now()));

const isUnderPointer = () => matchMedia("(hover: hover)").matches && Boolean(document.querySelector("#requests tbody:hover"));

function isChosen(row, index) {
  const [line, selection] = [document.querySelectorAll("#requests tbody tr")[index], getSelection()];
  const selected = !selection.isCollapsed && line?.contains(selection.anchorNode);
  return selected || line?.querySelector(":focus-visible") || row.id === route().request;
}

function ask(change) {
  query = { ...query, limit: PAGE, ...change };
  redraw();
  refresh();
}

export function requests() {
  const { operator, tenants } = session.caller;
  const several = operator && tenants.length > 1;
  const options = (any, names) => [any, ...names.map((it) => [it, it])];
  const controls = [
    held && h("span", { title: "New requests are held back while you use the list" }, "Paused"),
    several && select("Tenant", query.tenant, options(["*", "All tenants"], tenants), (tenant) => ask({ tenant })),
    select("Status", query.status, options(["", "Any status"], STATUSES), (status) => ask({ status })),
  ];
  const columns = [
    ["Request", (it) => [timelineLink(it.id, it.tenant), clipped(work(it), "sub")], "main"],
    several && ["Tenant", (it) => clipped(it.tenant), "tenant"],
    ["Status", (it) => state(it.status), "status"],
    ["Age", (it) => age(it.created), "number short"],
  ];
  const more = () => ask({ limit: Math.min(query.limit * 3, MOST) });
  return panel(
    "Requests",
    controls,
    h("div.compact", { id: "requests" }, !listed ? loading() : listed.rows.length ? table(columns, listed.rows) : none()),
    h(
      "form.foot",
      { onsubmit: find },
      h("input", { name: "request", placeholder: "Open a request or a batch by its id", "aria-label": "Request or batch id", autocomplete: "off", spellcheck: "false" }),
      listed?.more && query.limit < MOST && h("button.small", { type: "button", onclick: more }, "Show more"),
    ),
  );
}

/** Says what a request asks for, such as "Embedding · 64 texts". */
function work({ kind, task, inputs, prompts }) {
  const [{ title, input, pooled }, number] = [wordsFor(kind), inputs ?? prompts];
  return [task ? `Task ${task}` : title, (pooled || number > 1) && plural(number, input)].filter(Boolean).join(" · ");
}

function none() {
  if (listed.query.status) return empty(`No ${listed.query.status} requests`);
  return empty("No requests yet", "Send one from the ", h("a", { href: href({ view: "playground" }) }, "playground"), ".");
}

function find(event) {
  event.preventDefault();
  const request = event.target.elements.request.value.trim();
  if (BATCH_ID.test(request)) location.hash = href({ batch: request });
  else if (request) location.hash = href({ request });
}
