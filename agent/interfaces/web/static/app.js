// The frame around every page, and which page an address means.

import { askToStart, watchServer } from "./actions.js";
import { address, link } from "./address.js";
import { button, fill, h, icon, iconButton } from "./dom.js";
import { comparePage } from "./pages/compare.js";
import { hostsPage } from "./pages/hosts.js";
import { notebookPage } from "./pages/notebook.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { studiesPage, studyPage } from "./pages/study.js";
import { lang, t } from "./words.js";

/** @typedef {"runs" | "studies" | "hosts" | "notebook"} Section */

/** Each page gets a signal for when it is left, and the rest of its path.
 * @type {Map<string, [Section, (signal: AbortSignal, ...path: string[]) => Child]>} */
const PAGES = new Map([
  ["runs", ["runs", runsPage]],
  ["run", ["runs", runPage]],
  ["compare", ["runs", comparePage]],
  ["studies", ["studies", studiesPage]],
  ["study", ["studies", studyPage]],
  ["hosts", ["hosts", hostsPage]],
  ["notebook", ["notebook", notebookPage]],
]);
const SECTIONS = { runs: t("Runs"), studies: t("Studies"), hosts: t("Hosts"), notebook: t("Notebook") };
const dark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? (dark.matches ? "dark" : "light");
  dispatchEvent(new Event("themechange"));
}

function switchTheme() {
  const wantsDark = document.documentElement.dataset.theme !== "dark";
  if (wantsDark === dark.matches) localStorage.removeItem("theme");
  else localStorage.setItem("theme", wantsDark ? "dark" : "light");
  applyTheme();
}

function switchLanguage() {
  localStorage.setItem("lang", lang === "zh" ? "en" : "zh");
  location.reload();
}

const [main, nav, workspace] = [h("main", { tabindex: -1 }), h("nav"), h("span.workspace")];
const [banner, tray] = [h("div.banner"), h("div.tray", { "aria-live": "polite" })];
let page = new AbortController();

/** @param {string} part */
function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

function show() {
  page.abort();
  page = new AbortController();
  const [name, ...rest] = address().path.split("/").slice(1).map(decoded);
  const [section, make] = PAGES.get(name || "runs") ?? ["runs", () => h("p.empty", null, t("There is no such page."))];
  const entries = /** @type {[Section, string][]} */ (Object.entries(SECTIONS));
  const entry = (/** @type {[Section, string]} */ [key, label]) =>
    h("a", { href: link([key]), "aria-current": key === section && "page" }, icon(key), label);
  fill(nav, entries.map(entry));
  document.title = `${SECTIONS[section]} · gpu-experiment`;
  const hadFocus = main.contains(document.activeElement);
  fill(main, make(page.signal, ...rest));
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

document.documentElement.lang = lang === "zh" ? "zh-CN" : "en";
applyTheme();
dark.addEventListener("change", applyTheme);
document.body.append(
  button(t("Skip to the content"), () => main.focus(), "skip"),
  h(
    "header.top",
    null,
    h("a.brand", { href: link(["runs"]) }, h("img", { src: "/static/icon.svg", alt: "gpu-experiment" }), workspace),
    nav,
    button(lang === "zh" ? "English" : "中文", switchLanguage, "quiet"),
    iconButton("theme", t("Switch between light and dark"), switchTheme),
    button([icon("plus"), t("New run")], () => askToStart(), "primary"),
  ),
  banner,
  main,
  tray,
);
addEventListener("hashchange", show);
addEventListener("keydown", (event) => {
  const field = main.querySelector("input[type=search]");
  const isTyping =
    event.target instanceof Element && event.target.closest("input:not([type=checkbox]), textarea, dialog");
  if (event.key !== "/" || isTyping || !(field instanceof HTMLElement)) return;
  event.preventDefault();
  field.focus();
});
show();
watchServer(tray, banner, (path) => {
  workspace.textContent = path.split("/").pop() ?? path;
  workspace.title = path;
});
