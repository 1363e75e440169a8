// The page's elements and address. Views describe it with `h`, and `patch` changes only what differs, so focus,
// selection and scroll survive a refresh. A string only ever becomes a text node or an attribute's value, never markup.

const SVG = new Set(["svg", "path", "line"]);
const drawn = new WeakMap(); // element -> its description

/** `h("a.quiet", { href }, "text")`. A `key` tells siblings apart, and children that are false or null are skipped. */
export function h(selector, ...rest) {
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  return new Description(selector, props, rest);
}

class Description {
  constructor(selector, { key = "", ...props }, children) {
    const [tag, ...classes] = selector.split(".");
    this.tag = tag;
    this.kind = `${selector} ${key}`;
    this.props = { ...props, class: [...classes, props.class].filter(Boolean).join(" ") || null };
    this.children = children;
  }
}

export function patch(parent, children) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    const kind = drawn.get(node)?.kind ?? "text";
    if (!spare.has(kind)) spare.set(kind, []);
    spare.get(kind).push(node);
  }
  const wanted = [children].flat(Infinity).filter((child) => child || child === 0);
  const nodes = wanted.map((child) =>
    child instanceof Description ? element(spare.get(child.kind)?.shift(), child) : text(spare.get("text")?.shift(), child),
  );
  for (const node of [...spare.values()].flat()) node.remove();

  // To move a node would drop the focus in it, so the others move around that one.
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function text(node, content) {
  const data = String(content);
  if (!node) return document.createTextNode(data);
  if (!data.startsWith(node.data)) node.data = data;
  else if (data !== node.data) node.appendData(data.slice(node.length)); // keeps a selection in a growing answer
  return node;
}

function element(node, description) {
  const { tag, props, children } = description;
  node ??= SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const before = drawn.get(node)?.props ?? {};
  drawn.set(node, description);
  patch(node, children); // first, since a select's value needs its options
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "value") node.value === value || (node.value = value);
    else if (value === before[name]) continue;
    else if (name.startsWith("--")) node.style.setProperty(name, value); // the policy forbids style attributes
    else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  return node;
}

let paint = () => {};
let due = false;

export function drawWith(painter) {
  paint = painter;
  paint();
}

/** Schedules a repaint; call it after any change of state. Calls that come together are drawn once. */
export function redraw() {
  if (due) return;
  due = true;
  queueMicrotask(() => {
    due = false;
    paint();
  });
}

/** Where the user is. It is kept after the #, so a timeline can be linked to and Back closes it. */
export function route() {
  const found = new URLSearchParams(location.hash.slice(1));
  return {
    view: found.get("view") === "playground" ? "playground" : "overview",
    request: found.get("batch") ? "" : (found.get("request") ?? ""),
    batch: found.get("batch") ?? "",
    tenant: found.get("tenant") ?? "",
  };
}

export function href({ view = route().view, request, batch, tenant } = {}) {
  return `#${new URLSearchParams(Object.entries({ view, request, batch, tenant }).filter(([, value]) => value))}`;
}

/** Returns a function that gives an object to keep state in, and a new one whenever the address has changed. */
export function keptForAddress() {
  let kept = { address: null };
  return () => (kept = kept.address === location.hash ? kept : { address: location.hash });
}
