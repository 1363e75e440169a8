// Dead letters: the prompts that kept killing their workers.

import { h } from "./dom.js";
import { count } from "./format.js";
import { age, clipped, empty, loading, panel, timelineLink } from "./widgets.js";

export function letters(status) {
  if (!status) return panel("Dead letters", null, loading());
  const { dead_letters: latest, dead_letter_count: all } = status;
  if (!latest.length) return panel("Dead letters", null, empty("None", "A prompt that keeps killing workers ends up here."));
  const aside = all > latest.length ? `latest ${latest.length} of ${count(all)}` : count(all);
  return panel("Dead letters", aside, h("ul.items.rows", latest.map(letter)));
}

const letter = ({ time, tenant, id, index, task, reason }) =>
  h(
    "li",
    { key: [time, tenant, id, index].join(" ") },
    h("div.line", timelineLink(id, tenant), clipped(`${tenant} · ${task} · prompt ${index}`, "sub grow"), age(time)),
    h("p.sub.prose", reason),
  );
