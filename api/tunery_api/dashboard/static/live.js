// Keeps a live region out of the reader's way, and says so whenever it is not up to date.
(() => {
  const FOCUSABLE = "a[href], button, select, summary, [tabindex]";
  const SCROLLING = ".scroll, pre";
  const PATIENCE_MS = 5000;
  const describe = (element) => element.id || element.getAttribute("href") || element.getAttribute("aria-label") || element.textContent;
  const sign = (id, shown) => (document.getElementById(id).hidden = !shown);
  const region = () => document.getElementById("live");
  let shown = null;
  let pressed = false;
  let restore = null;
  let overdue = null;

  function isHeld() {
    const selecting = !getSelection().isCollapsed && region()?.contains(getSelection().anchorNode);
    return Boolean(selecting || document.querySelector("#live input:focus") || hasOpenList());
  }

  function hasOpenList() {
    return CSS.supports("selector(:open)") ? document.querySelector("#live select:open") : document.querySelector("#live select:focus");
  }

  document.addEventListener("pointerdown", () => (pressed = true));
  for (const name of ["pointerup", "pointercancel", "contextmenu"]) document.addEventListener(name, () => (pressed = false));
  for (const name of ["selectionchange", "focusout"]) document.addEventListener(name, () => isHeld() || sign("paused", false));

  document.addEventListener("htmx:beforeRequest", (event) => {
    if (event.detail.elt.id === "live" && document.hidden) return event.preventDefault();
    overdue ??= setTimeout(() => sign("offline", true), PATIENCE_MS);
    // On the request itself, since its element may be gone by the time that it ends.
    const { xhr } = event.detail;
    xhr.addEventListener("loadend", () => (overdue = clearTimeout(overdue) ?? null));
    // What it showed is deleted, or no longer the reader's to see, and the page that comes says which.
    xhr.addEventListener("load", () => ([403, 404].includes(xhr.status) ? location.reload() : sign("offline", xhr.status >= 400)));
    for (const name of ["error", "timeout"]) xhr.addEventListener(name, () => sign("offline", true));
  });

  document.addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (detail.target.id !== "live" || !detail.shouldSwap) return;
    if (detail.requestConfig.elt.id === "live") {
      const isNews = detail.serverResponse !== shown;
      sign("paused", isHeld());
      detail.shouldSwap = isNews && !pressed && !isHeld() && detail.target.isConnected;
      if (!detail.shouldSwap) return;
    }
    // A control's reply goes to the region as it is now: an update may have come between.
    const old = (detail.target = region());
    shown = detail.serverResponse;
    const focused = old.contains(document.activeElement) && describe(document.activeElement);
    const scrolled = [...old.querySelectorAll(SCROLLING)].map((each) => [describe(each), each.scrollLeft, each.scrollTop]);
    const opened = [...old.querySelectorAll("details[open]")].map((each) => each.id);
    restore = () => {
      for (const each of region().querySelectorAll(SCROLLING)) {
        const [, left, top] = scrolled.find(([name]) => name === describe(each)) ?? [];
        each.scrollTo(left ?? 0, top ?? 0);
      }
      for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
      [...region().querySelectorAll(FOCUSABLE)].find((each) => focused && describe(each) === focused)?.focus({ preventScroll: true });
    };
  });

  document.addEventListener("htmx:afterSwap", () => {
    restore?.();
    restore = null;
  });
})();
