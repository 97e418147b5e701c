// The table of runs, and the curves of those that are selected.

import { askToStart } from "../actions.js";
import { link, option, setOptions } from "../address.js";
import { call, download } from "../api.js";
import { Curves, MAX_RUNS } from "../curves.js";
import { button, fill, h, notice, save, searchField, toggle } from "../dom.js";
import { Grid } from "../grid.js";
import { runCount, t, word } from "../words.js";

const MAX_OFFERED = 200;
const ALWAYS_SHOWN = ["id", "name", "state", "age", "duration"];

function welcome() {
  const step = (/** @type {string} */ title, /** @type {string} */ command) =>
    h("li", null, h("b", null, title), h("pre", null, command));
  return h(
    "section.card.welcome",
    null,
    h("h2", null, t("No runs yet")),
    h(
      "p.muted",
      null,
      t("Your script needs no logging code. What it prints and saves becomes curves here as it runs."),
    ),
    h(
      "ol",
      null,
      step(t("Try a ready-made experiment on this machine"), "gpu-experiment run gpu_benchmark"),
      step(t("Add a GPU host"), "gpu-experiment host add a16 'ssh -p PORT USER@ADDRESS'"),
      step(t("Run your own script there"), "gpu-experiment run train.py --host a16 -- --lr 3e-4"),
    ),
    button(t("Start a run from here"), () => askToStart(), "primary"),
  );
}

/** @param {Grid} grid */
async function chooseColumns(grid) {
  const known = (await call("columns")).filter(({ key }) => !ALWAYS_SHOWN.includes(key));
  const chosen = new Set(grid.shown?.columns.map(({ key }) => key));
  const list = h("div.choices");
  const box = (/** @type {Column} */ { key, label, kind }) =>
    toggle(kind === "fact" ? word(label) : label, chosen.has(key), (on) => {
      if (on) chosen.add(key);
      else chosen.delete(key);
      grid.change({ columns: [...chosen].join("\n") || "name", page: option("page") });
    });
  const offer = (/** @type {string} */ text) => {
    const group = (/** @type {string[]} */ [kind, title]) => {
      const own = known.filter((it) => it.kind === kind && it.label.toLowerCase().includes(text.toLowerCase()));
      return h("fieldset", null, h("legend", null, title), own.slice(0, MAX_OFFERED).map(box));
    };
    fill(list, Object.entries({ setting: t("Settings"), figure: t("Findings"), fact: t("About the run") }).map(group));
  };
  offer("");
  const automatic = () => {
    grid.change({ columns: null });
    dialog.close();
  };
  const foot = h(
    "footer",
    null,
    button(t("Choose for me"), automatic),
    button(t("Close"), () => dialog.close(), "primary"),
  );
  const form = h("div.form", null, h("h2", null, t("Columns")), searchField(t("Find a column"), "", offer), list, foot);
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": t("Columns"), onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {AbortSignal} signal */
export function runsPage(signal) {
  const [count, problem, bar, charts, empty] = [h("span.muted"), h("div"), h("div.selection"), h("div"), h("div")];
  const selected = () => option("runs").split(",").filter(Boolean);
  /** @type {{curves: Curves, stop: AbortController} | null} */
  let overlay = null;

  /** @param {string[]} runs */
  function select(runs) {
    setOptions({ runs: String(runs.slice(0, MAX_RUNS)) });
    grid.showSelection();
    grid.node.classList.toggle("short", runs.length > 0);
    const pair = [...runs].sort(); // Ids begin with their time, so A is the earlier run.
    fill(
      bar,
      runs.length > 0 && [
        h("b", null, t("{count} selected", { count: selected().length })),
        runs.length > MAX_RUNS && h("span.muted", null, t("At most {count} are overlaid.", { count: MAX_RUNS })),
        runs.length === 2 && h("a.button.primary", { href: link(["compare", ...pair]) }, t("Compare")),
        button(t("Clear"), () => select([]), "quiet"),
      ],
    );
    if (overlay && runs.length) return overlay.curves.setRuns(runs);
    overlay?.stop.abort();
    const stop = new AbortController();
    const options = { empty: t("These runs have no series.") };
    overlay = runs.length ? { curves: new Curves(AbortSignal.any([signal, stop.signal]), runs, options), stop } : null;
    fill(charts, overlay?.curves.node);
  }

  const grid = new Grid(signal, {
    selected,
    select: (runs, on) =>
      select(on ? [...new Set([...selected(), ...runs])] : selected().filter((id) => !runs.includes(id))),
    shown: ({ stored, matching }) => {
      fill(problem);
      fill(count, stored > 0 && (matching < stored ? `${matching} / ` : "") + runCount(stored));
      if (!stored !== empty.hasChildNodes()) fill(empty, !stored && welcome());
      toolbar.hidden = grid.node.hidden = !stored;
    },
    fail: (error) => fill(problem, notice("warn", error.message)),
  });
  const filter = searchField(
    t("Filter"),
    option("where"),
    (where) => grid.change({ where }),
    t("Filter, such as val_loss<0.5"),
  );
  filter.classList.add("filter");
  const toolbar = h(
    "div.toolbar",
    null,
    searchField(t("Search runs"), option("q"), (q) => grid.change({ q })),
    filter,
    toggle(t("Fold studies"), !option("flat"), (on) => grid.change({ flat: !on && 1 })),
    button(t("Columns"), () => chooseColumns(grid)),
    button("CSV", async () =>
      save(await download("table_csv", { query: { ...grid.query(), offset: 0, limit: null } }), "runs.csv"),
    ),
  );
  select(selected());
  return [h("header.title", null, h("h1", null, t("Runs")), count, bar), toolbar, problem, empty, grid.node, charts];
}
