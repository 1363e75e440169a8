// Repeats a call while the tab is in sight. Calls never overlap, so a slow gateway is asked less often.

import { session } from "./api.js";
import { redraw } from "./dom.js";

const SECONDS_AFTER_FAILURE = 3;
const polls = [];

/** Runs `work` every so many `seconds`, as long as `wanted()`. Returns a function that runs it now. */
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

/** Call it when what is wanted may have changed. */
export function pollNow() {
  for (const it of polls) it.run();
}

/** Why what is shown is out of date, if it is. */
export const trouble = () => polls.find((it) => it.error && it.wanted())?.error;

document.addEventListener("visibilitychange", pollNow);
