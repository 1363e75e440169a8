// The live charts of throughput and latency. Pointing at one shows that moment in all four.

import { h, redraw } from "./dom.js";
import { count, latency, rate, span } from "./format.js";
import { KEPT_SECONDS } from "./status.js";

const SHORTEST_SECONDS = 60;
const SIZE = 1000; // of the drawing, which is stretched to its box

const percentiles = (title, name, scope) => ({
  title,
  scope,
  format: latency,
  least: 0.01,
  unit: "median",
  main: (point) => point.percentiles?.[name].p50,
  tail: (point) => point.percentiles?.[name].p95,
});
const CHARTS = [
  { title: "Throughput", format: rate, scale: count, least: 10, unit: "tokens/s", main: (it) => it.per_second?.completion_tokens },
  // A batch's rows wait on purpose, and would drown out the figure that people feel.
  percentiles("Time to first token", "interactive_first_token_seconds", "without low priority"),
  percentiles("Gap between tokens", "token_gap_seconds"),
  percentiles("Queue wait", "queue_wait_seconds", "all priorities"),
];

let pointer = null; // the pointer's position across a chart, from 0 to 1

export function charts(points) {
  const end = points.at(-1)?.time ?? 0;
  const seconds = Math.min(Math.max(end - (points[0]?.time ?? 0), SHORTEST_SECONDS), KEPT_SECONDS);
  const across = (point) => 1 - (end - point.time) / seconds;
  const off = (point) => Math.abs(across(point) - (pointer ?? 1));
  const shown = points.reduce((best, it) => (off(it) < off(best) ? it : best), points[0]) ?? {};
  const pointed = pointer !== null && points.length > 0;

  return CHARTS.map(({ title, scope, format, scale = format, least, unit, main, tail }) => {
    const values = points.flatMap((it) => [main(it), tail?.(it)]).filter((it) => it != null);
    const top = ceiling(Math.max(least, ...values));
    const runs = (of) => runsOf(points, (it) => of(it) != null && [SIZE * across(it), SIZE * (1 - of(it) / top)]);
    const line = (of) => runs(of).map((run) => `M${run.join("L")}h0`).join("");
    const area = runs(main).map((run) => `M${run[0][0]},${SIZE}L${run.join("L")}V${SIZE}Z`).join("");
    const cursor = pointed && SIZE * across(shown);
    return h(
      "section.chart",
      { key: title, "aria-label": title },
      h("div.line", h("h2", title), scope && h("span.clip.sub.grow.scope", scope)),
      h(
        "p.readout",
        h("span.value", { class: main(shown) == null && "unknown" }, format(main(shown))),
        main(shown) != null && h("span.dim", unit),
        tail?.(shown) != null && h("span.tail", h("span.dim", "p95 "), format(tail(shown))),
      ),
      h(
        "div.plot",
        { "aria-hidden": true, onpointermove: point, onpointerleave: leave },
        h(
          "svg",
          { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" },
          [0, SIZE / 2, SIZE].map((y) => h("line.grid", { x1: 0, x2: SIZE, y1: y, y2: y })),
          h("path.area", { d: area }),
          tail && h("path.curve.tail", { d: line(tail) }),
          h("path.curve", { d: line(main) }),
          pointed && h("line.cursor", { x1: cursor, x2: cursor, y1: 0, y2: SIZE }),
        ),
        values.length ? h("span.top", scale(top)) : h("span.idle", points.length ? "Nothing to time yet" : "Measuring…"),
      ),
      h("p.axis", { "aria-hidden": true }, h("span", `${span(seconds)} ago`), h("span", pointed ? `at ${span(end - shown.time)} ago` : "now")),
    );
  });
}

/** Splits the points into unbroken runs, leaving out those for which `place` gives no coordinates. */
function runsOf(points, place) {
  const runs = [[]];
  for (const found of points.map(place)) {
    if (found) runs.at(-1).push(found.map((it) => it.toFixed(1)));
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

/** A round number a little above `value`. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1.5, 2, 3, 4, 6, 8, 10, 15].find((step) => step * power >= 1.1 * value);
}

function point(event) {
  const box = event.currentTarget.getBoundingClientRect();
  pointer = (event.clientX - box.left) / box.width;
  redraw();
}

function leave() {
  pointer = null;
  redraw();
}
