// What differs between two runs, beside their curves.

import { ask } from "../actions.js";
import { link } from "../address.js";
import { watch } from "../api.js";
import { Curves, colorAt } from "../curves.js";
import { patchView } from "../documents.js";
import { button, card, fill, h, notice, plainTable } from "../dom.js";
import { ago, badge, digits, said, short, t, word } from "../words.js";

const OPEN_FILES = 5;

/** @param {Diff["a"]} run @param {number} place */
function side(run, place) {
  const mark = h("span.side", { style: `background:${colorAt(place)}` }, "AB"[place]);
  const name = h("a", { href: link(["run", run.id]) }, run.experiment);
  const facts = h("small.muted", null, run.device.name, " · ", ago(run.created_at));
  return h(
    "div.card.contender",
    null,
    mark,
    h("div", null, name, " ", h("code", null, short(run.id)), facts),
    badge(run.state),
  );
}

/** @param {Diff} diff */
function differences(diff) {
  const value = (/** @type {unknown} */ it) => (it === null ? "–" : h("code.wraps", null, String(it)));
  const changes = (/** @type {string} */ title, /** @type {Change[]} */ list) => {
    const rows = list.map(({ what, a, b }) => [what, value(a), value(b)]);
    return list.length > 0 && card(title, plainTable(["", "A", "B"], rows));
  };
  const file = (/** @type {Diff["files"][0]} */ it, /** @type {number} */ place) =>
    h(
      "details.card.flush",
      { open: place < OPEN_FILES },
      h("summary", null, h("code", null, it.path), h("span.muted", null, `${word(it.kind)} · ${word(it.status)}`)),
      it.patch
        ? patchView(it.patch.split("\n").slice(2).join("\n"))
        : h("p.empty", null, t("It is binary, large or private.")),
      it.truncated && notice("info", t("Only its start is shown.")),
    );
  const parts = [
    ...diff.files.map(file),
    changes(t("Settings"), diff.settings),
    changes(t("Started with"), diff.arguments),
    changes(t("Packages"), diff.packages),
    changes(t("Machine"), diff.machine),
  ].filter(Boolean);
  const ratio = (/** @type {number | null} */ it) => (it === null ? "–" : `${digits(it)}x`);
  const rows = diff.findings.map((it) => [h("code", null, it.key), ...it.shown, ratio(it.ratio), word(it.basis)]);
  return [
    diff.warnings.map((warning) => notice("warn", said(warning, "text"))),
    parts.length
      ? parts
      : notice("info", t("No difference was found in code, configuration, arguments, packages or device.")),
    rows.length > 0 &&
      card(
        t("Findings"),
        plainTable([t("Finding"), "A", "B", "B / A", t("Basis")], rows),
        h("p.muted", null, t("One run of each may differ by chance.")),
      ),
  ];
}

/** @param {Diff} diff */
function askIfReal({ a, b, packages }) {
  ask({
    title: t("Is the difference real?"),
    text: t("Both run again in turns, 6 or 18 times each, with their stored source and options, on their own hosts."),
    fields: [
      h("p", null, t("That takes about {low} to {high} minutes of host time.", minutes(a, b))),
      packages.length > 0 && notice("warn", t("Packages are as their requirements resolve today, not as they were.")),
    ],
    submit: t("Run the comparison"),
    order: () => ({ action: "confirm", run: a.id, other: b.id }),
  });
}

/** @param {Diff["a"]} a @param {Diff["a"]} b */
function minutes(a, b) {
  const pair = ((a.wall_s ?? 0) + (b.wall_s ?? 0)) / 60;
  return { low: Number((6 * pair).toPrecision(2)), high: Number((18 * pair).toPrecision(2)) };
}

/** @param {AbortSignal} signal @param {string} a @param {string} b */
export function comparePage(signal, a = "", b = "") {
  const [actions, sides, left, right] = [h("div.actions"), h("div.pair-of"), h("div.stack"), h("div.stack")];
  let isDone = false;
  watch("diff", signal, {
    args: () => ({ a, b }),
    ms: () => (isDone ? 60_000 : 3000),
    show: (diff) => {
      const runs = [diff.a, diff.b];
      isDone = runs.every(({ state }) => state !== "queued" && state !== "running");
      const real = button(t("Is the difference real?"), () => askIfReal(diff), "primary");
      real.disabled = !runs.every((run) => run.has_results) || diff.a.id === diff.b.id;
      fill(actions, h("a.button", { href: link(["compare", b, a]) }, t("Swap")), real);
      fill(sides, runs.map(side));
      fill(left, differences(diff));
      const empty = t("These runs have no series.");
      if (!right.hasChildNodes()) fill(right, new Curves(signal, [diff.a.id, diff.b.id], { empty }).node);
    },
    fail: (error) => fill(left, notice("bad", error.message)),
  });
  return [h("header.title", null, h("h1", null, t("Compare")), actions), sides, h("div.pair-of", null, left, right)];
}
