// Copies code, and works the menu of projects.
(() => {
  document.addEventListener("click", async ({ target }) => {
    if (!target.matches("[data-copy]")) return;
    const code = target.parentElement.querySelector("code");
    // A page that is served over plain HTTP has no clipboard.
    const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
    if (!copied) getSelection().selectAllChildren(code);
    target.textContent = copied ? "Copied" : "Selected: now copy";
    setTimeout(() => (target.textContent = "Copy"), 2000);
  });

  // A search or a tab changes the address, and leaves the header as it came.
  document.addEventListener("submit", ({ target }) => {
    if (target.matches(".menu form")) target.action = `/project?${new URLSearchParams({ next: location.pathname + location.search })}`;
  });

  const closeMenu = (inside) => document.querySelectorAll(".menu[open]").forEach((menu) => (menu.open = menu.contains(inside)));
  document.addEventListener("click", ({ target }) => closeMenu(target));
  document.addEventListener("keydown", ({ key }) => key === "Escape" && closeMenu(null));
})();
