// The drawer at the side of the page. It shows the request or the batch that the address names.

import { session, trouble } from "./api.js";
import { batchView } from "./batch.js";
import { h, href, patch, route } from "./dom.js";
import { sentence } from "./format.js";
import { timelineTitle, timelineView } from "./timeline.js";
import { iconButton, notice } from "./widgets.js";

const dialog = document.getElementById("drawer");

dialog.onclose = () => {
  if ((route().request || route().batch) && !session.locked) location.replace(href());
};
dialog.onmousedown = (event) => {
  if (event.target !== dialog) return;
  event.preventDefault(); // on the backdrop; the focus is to go back where it was
  dialog.close();
};

export function drawDrawer() {
  const { request, batch } = route();
  const content = [timelineView(), batchView()]; // each also forgets what it showed at another address
  if (!(request || batch) || !session.caller || session.locked) {
    if (dialog.open) dialog.close();
    return patch(dialog, []);
  }
  const title = h("div.grow", h("p.sub", batch ? "Batch" : timelineTitle()), h("h2.mono.prose", { id: "drawer-title" }, batch || request));
  patch(
    dialog,
    h(
      "div.sheet",
      h("header", title, iconButton("close", "Close", () => dialog.close())),
      trouble() && notice("warn", "This may be out of date.", sentence(trouble().message)),
      content,
    ),
  );
  if (!dialog.open) dialog.showModal();
}
