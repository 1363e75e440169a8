// The custom tasks that workers have published.

import { call, poll, session } from "./api.js";
import { h, href } from "./dom.js";
import { plural } from "./format.js";
import { deployment } from "./status.js";
import { clipped, panel, tag } from "./widgets.js";

const DEEPEST_EXAMPLE = 6; // a schema may refer to itself
const BLANKS = new Map([["string", ""], ["boolean", false], ["null", null]]);

export let customTasks = [];

poll(
  5,
  () => session.caller,
  async () => (customTasks = (await call("v1/tasks")).data),
);

export const taskNamed = (name) => customTasks.find((it) => it.name === name);

/** The panel of tasks, where there are any. `choose` gets the name of one that is to be tried in the playground. */
export function tasks(choose) {
  const item = ({ name, version, description }) =>
    h(
      "li",
      { key: name },
      h(
        "div.line",
        clipped(name, "strong"),
        h("span.sub", `version ${version}`),
        h("span.grow"),
        workersOf(name, version),
        h("a.clip.try", { href: href({ view: "playground" }), "aria-label": `Try ${name}`, onclick: () => choose(name) }, "Try it"),
      ),
      description && clipped(description.split("\n")[0], "sub", description),
    );
  return customTasks.length > 0 && panel("Custom tasks", plural(customTasks.length, "task"), h("ul.items.rows", customTasks.map(item)));
}

function workersOf(name, version) {
  const workers = deployment.status?.workers.filter((it) => it.tasks[name] === version && !it.silent).length;
  return workers === 0 ? tag("no worker", "warn") : workers && h("span.sub", plural(workers, "worker"));
}

/** A value with the shape of a JSON Schema, for the user to fill in. Of an object it has the required properties. */
export function exampleOf(schema, root = schema, depth = 0) {
  if (!schema || depth > DEEPEST_EXAMPLE) return null;
  const given = [schema.examples?.[0], schema.default, schema.const, schema.enum?.[0]].find((it) => it !== undefined);
  if (given !== undefined) return given;
  const inner = (it) => exampleOf(it, root, depth + 1);
  if (schema.$ref) return inner(root.$defs?.[schema.$ref.split("/").at(-1)]);
  if (schema.anyOf ?? schema.oneOf) return inner((schema.anyOf ?? schema.oneOf)[0]);
  if (schema.type === "array") return (schema.prefixItems ?? (schema.items ? [schema.items] : [])).map(inner);
  if (["integer", "number"].includes(schema.type)) return schema.minimum ?? 0;
  if (BLANKS.has(schema.type)) return BLANKS.get(schema.type);
  return Object.fromEntries((schema.required ?? []).map((name) => [name, inner(schema.properties?.[name])]));
}
