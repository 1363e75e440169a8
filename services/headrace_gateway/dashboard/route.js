// Where the user is. It is kept after the #, so a timeline can be linked to and Back closes it.

export function route() {
  const found = new URLSearchParams(location.hash.slice(1));
  return {
    view: found.get("view") === "playground" ? "playground" : "overview",
    request: found.get("request") ?? "",
    tenant: found.get("tenant") ?? "",
  };
}

export function href({ view = route().view, request, tenant } = {}) {
  return `#${new URLSearchParams(Object.entries({ view, request, tenant }).filter(([, value]) => value))}`;
}
