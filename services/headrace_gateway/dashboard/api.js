// Calls to the gateway, the key that they carry, and polling. URLs are relative, so a proxy may serve the page anywhere.

import { redraw } from "./dom.js";

const TIMEOUT_MS = 10_000;
const SECONDS_AFTER_FAILURE = 3;
const savedKey = stored("sessionStorage", "headrace.key");

export const session = {
  key: savedKey.get(),
  caller: null, // what /v1/caller said
  callerKey: "", // the key that it said it of
  locked: false, // the gateway wants a key, or another one
  refused: false, // it has turned one down
};

let skew = 0;

/** Unix seconds by the gateway's clock, which made the times that are shown. */
export const now = () => Date.now() / 1000 + skew;

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status; // 0 where nothing answered
  }
}

export function useKey(key) {
  session.key = key;
  savedKey.set(key);
}

/** Drops the saved key. This page keeps its copy, to abort what it leaves running. */
export const forgetKey = () => savedKey.set("");

/** Whether this tab's next page will be the same caller's, so that what it was shown may be kept for it. */
export const staysSignedIn = () => !session.caller.keys || savedKey.get() === session.callerKey;

/** Calls the gateway, and returns the response or throws an ApiError. With a `body` it is a POST. */
export async function send(path, { query = {}, headers, body, keepalive, signal = AbortSignal.timeout(TIMEOUT_MS) } = {}) {
  const key = session.key;
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  const response = await fetch(search ? `${path}?${search}` : path, {
    method: body ? "POST" : "GET",
    headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }), ...(body && { "Content-Type": "application/json" }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    keepalive,
    signal,
  }).catch(() => {
    throw new ApiError("The gateway does not answer.", 0);
  });

  const ahead = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  skew = Math.abs(ahead) > 3 ? ahead : 0; // the header has only whole seconds
  if (response.ok) return response;

  if (response.status === 401 && key === session.key) {
    session.refused ||= Boolean(key);
    session.locked = true;
    useKey("");
    redraw();
  }
  const reply = await response.json().catch(() => null); // a proxy's page is not ours
  throw new ApiError(reply?.error?.message ?? `The gateway answered ${response.status}.`, response.status);
}

export const call = async (path, options) => (await send(path, options)).json();

export const requestPath = (id, action) => `v1/requests/${encodeURIComponent(id)}/${action}`;

/** Aborts a request or cancels a batch. The call is sent even as the tab closes. */
export const abort = (id, tenant) => call(requestPath(id, "abort"), { query: { tenant }, body: {}, keepalive: true });

const polls = [];

/** Runs `work` every so many `seconds`, while `wanted()` and the tab is visible. Returns a function that runs it now.
 * Runs never overlap, so a slow gateway is asked less often. */
export function poll(seconds, wanted, work) {
  const state = { wanted, error: null, run };
  let timer, busy, again;

  async function run() {
    clearTimeout(timer);
    again = busy;
    if (busy || document.hidden || session.locked || !wanted()) return;
    busy = true;
    try {
      await work();
      state.error = null;
    } catch (error) {
      state.error = error.status === 401 ? null : error;
    }
    busy = false;
    timer = setTimeout(run, again ? 0 : 1000 * (state.error ? SECONDS_AFTER_FAILURE : seconds));
    redraw();
  }

  polls.push(state);
  return run;
}

/** Runs every poll now. Call it when what is wanted may have changed. */
export function pollNow() {
  for (const it of polls) it.run();
}

/** Why what is shown is out of date, if it is. */
export const trouble = () => polls.find((it) => it.error && it.wanted())?.error;

document.addEventListener("visibilitychange", pollNow);

/** A value in the browser's storage. Where storage is blocked, it is simply not remembered. */
export function stored(storage, name) {
  return {
    get() {
      try {
        return window[storage].getItem(name) ?? "";
      } catch {
        return "";
      }
    },
    set(value) {
      try {
        if (value) window[storage].setItem(name, value);
        else window[storage].removeItem(name);
      } catch {
        // As above.
      }
    },
  };
}
