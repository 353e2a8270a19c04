// Copies code, and closes a menu that is left.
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

  const closeMenu = (inside) => document.querySelectorAll(".menu[open]").forEach((menu) => (menu.open = menu.contains(inside)));
  document.addEventListener("click", ({ target }) => closeMenu(target));
  document.addEventListener("keydown", ({ key }) => key === "Escape" && closeMenu(null));
})();
