// Applies the chosen theme. It is no module, since those run after the first paint and the page would flash.
try {
  document.documentElement.dataset.theme = localStorage.getItem("headrace.theme") ?? "";
} catch {
  // Storage is blocked, so the system's theme it is.
}
