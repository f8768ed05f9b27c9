// Runs before the page is painted, so that a chosen theme never flashes the other.
"use strict";
{
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  const show = () => document.getElementById("theme")?.setAttribute("aria-pressed", isDark());
  // A browser that blocks storage throws. The choice then lasts for one page.
  const stored = (use) => {
    try {
      return use(localStorage);
    } catch {
      return null;
    }
  };

  root.dataset.theme = stored((storage) => storage.getItem("borough-theme")) ?? "";
  system.addEventListener("change", show);
  document.addEventListener("DOMContentLoaded", () => {
    show();
    document.getElementById("theme")?.addEventListener("click", () => {
      root.dataset.theme = isDark() ? "light" : "dark";
      stored((storage) => storage.setItem("borough-theme", root.dataset.theme));
      show();
    });
  });
}
