// Loaded before the page is painted, so that a chosen theme never flashes the other one.
{
  const root = document.documentElement;
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const system = () => (systemIsDark.matches ? "dark" : "light");
  // Where storage is forbidden, the choice lasts until the next page.
  const stored = (action) => {
    try {
      return action(localStorage);
    } catch {
      return null;
    }
  };
  const apply = (theme) => {
    root.dataset.theme = theme ?? stored((s) => s.getItem("theme")) ?? system();
    dispatchEvent(new Event("themechange"));
  };

  apply();
  systemIsDark.addEventListener("change", () => apply());
  addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const theme = root.dataset.theme === "dark" ? "light" : "dark";
    stored((s) => (theme === system() ? s.removeItem("theme") : s.setItem("theme", theme)));
    apply(theme);
  });
}
