// Studies. Each has its runs' curves and its note; a kind in VIEWS also has a view of its own above them.

import { link } from "../address.js";
import { watch } from "../api.js";
import { Curves, colorAt, MAX_RUNS } from "../curves.js";
import { noteView } from "../documents.js";
import { card, fill, h, notice, plainTable } from "../dom.js";
import { ago, badge, badges, lang, said, t, word } from "../words.js";

/** Return where each value lies on a strip, in percent. @param {number[]} values @param {boolean} [log] */
function scale(values, log = false) {
  const shape = log ? Math.log : Number;
  const [low, high] = [shape(Math.min(...values)), shape(Math.max(...values))];
  return (/** @type {number} */ value) => (high > low ? 3 + (94 * (shape(value) - low)) / (high - low) : 50);
}

/** @param {string} look @param {number} from @param {number} [to] @param {string} [color] */
function mark(look, from, to = from, color = "") {
  return h(`span.${look}`, { style: `left:${from}%;width:${to - from}%;${color && `color:${color}`}` });
}

/** @param {Child[]} marks */
const strip = (...marks) => h("div.strip", { "aria-hidden": "true" }, marks);

/** @param {SweepView} view @param {Study} study */
function sweepView({ objective, ranked, unranked, effects, confirm }, study) {
  const values = ranked.map((point) => point.value);
  const isWide = Math.min(...values) > 0 && Math.max(...values) > 50 * Math.min(...values);
  const at = scale(values, isWide);
  const hasDevices = new Set(ranked.map((point) => point.device)).size > 1;
  const name = (/** @type {{label: string, run: string | null}} */ { label, run }) =>
    run ? h("a", { href: link(["run", run]) }, label) : label;
  const rows = [
    ...ranked.map((point, place) => [
      place + 1,
      [name(point), hasDevices && h("small", null, point.device)],
      h(place ? "span" : "b", null, point.shown),
      strip(mark("dot", at(point.value), undefined, colorAt(study.runs.indexOf(point.run)))),
    ]),
    ...unranked.map((point) => ["–", name(point), badge(point.state), ""]),
  ];
  const effect = (/** @type {SweepView["effects"][0]} */ { setting, span, levels }) => [
    h("h3", null, h("code", null, setting), h("small.muted", null, t("medians differ by {span}", { span }))),
    h(
      "div.levels",
      null,
      levels.map(({ label, values, median, shown }) => [
        h("span", null, label),
        strip([...values.map((value) => mark("dot.faint", at(value)))], mark("tick", at(median))),
        h("span", null, shown),
      ]),
    ),
  ];
  const goal =
    objective && `${objective.key} · ${objective.better === "higher" ? t("higher is better") : t("lower is better")}`;
  const aside = (/** @type {Child} */ text) => h("small.muted", null, text, isWide && ` · ${t("Log scale")}`);
  return h(
    "div.pair-of",
    null,
    card(
      [t("Ranking"), aside(goal)],
      plainTable(["#", t("Settings"), objective?.key ?? "", ""], rows),
      confirm && [
        h("p.muted", null, t("A close win may be chance. To test the best against the next:")),
        h("pre.command", null, confirm),
      ],
    ),
    effects.length > 0 &&
      card([t("Each setting's effect"), aside(t("a dot for each run, and a bar at the median"))], effects.map(effect)),
  );
}

/** @param {ComparisonView} view */
function comparisonView({ kind, state, n, sides, findings, warnings, terms }) {
  const margin = 1 + terms.margin_pct / 100;

  /** Each finding has its own scale, centred on "no difference". @param {ComparisonView["findings"][0]} it */
  function interval(it) {
    const isRatio = it.difference === null;
    const [middle, ...ends] = isRatio
      ? [it.ratio, it.low, it.high]
      : [it.difference, it.difference_low, it.difference_high];
    if (middle === null || (isRatio && middle <= 0)) return "";
    const shape = isRatio ? Math.log : Number;
    const [centre, low, high] = [middle, ...ends].map((end) => shape(end ?? middle));
    const same = isRatio ? Math.log(margin) : 0;
    const reach = Math.max(Math.abs(low), Math.abs(high), 2 * same);
    const at = scale([-reach, reach]);
    const color = { better: "var(--good)", worse: "var(--bad)", changed: "var(--warn)" }[it.verdict] ?? "var(--muted)";
    return strip(
      mark("band", at(-same), at(same)),
      mark("zero", 50),
      mark("span", at(low), at(high), color),
      mark("dot", at(centre), undefined, color),
    );
  }

  const side = (/** @type {ComparisonView["sides"][0]} */ { label, device }, /** @type {number} */ place) =>
    h(
      "div.card.contender",
      null,
      h("span.side", { style: `background:${colorAt(place)}` }, "AB"[place]),
      h("div", null, h("b", null, label), h("small.muted", null, device.name)),
    );
  const rows = findings.map((it) => [
    h("code", null, it.key),
    [badge(it.verdict), h("small", null, said(it, "reason"))],
    ...it.shown,
    interval(it),
  ]);
  const summary = t("{count} runs of each. Within {margin}% counts as the same.", {
    count: n,
    margin: terms.margin_pct,
  });
  return [
    h("div.pair-of", null, sides.map(side)),
    state === "running" && notice("info", t("It has not finished. The verdict comes after 6 or 18 runs of each.")),
    warnings.map((warning) => notice("warn", said(warning, "text"))),
    rows.length > 0 &&
      card(
        [t("Verdict"), kind !== "stored" && h("small.muted", null, summary)],
        plainTable([t("Finding"), t("B is"), "A", "B", t("B against A"), t("Interval"), ""], rows),
      ),
  ];
}

/** By the name of the kind's folder under notebook/. Each gets what `VIEWS` in views/studies.py gives.
 * @type {Record<string, (view: Library, study: Study) => Child>} */
const VIEWS = { sweeps: sweepView, comparisons: comparisonView };

/** @param {AbortSignal} signal @param {string} id */
export function studyPage(signal, id = "") {
  const [head, view, charts, note] = [h("div.head"), h("div.stack"), h("div"), h("div")];
  /** @type {Curves | undefined} */
  let curves;
  watch("study", signal, {
    args: () => ({ id, lang }),
    ms: () => 2000,
    show: (study) => {
      const runs = study.runs.slice(0, MAX_RUNS);
      const table = h(
        "a.button",
        { href: link(["runs"], { where: `part_of="${id}"`, flat: "1" }) },
        t("Show its runs"),
      );
      const original =
        study.kind === "verify" && h("a", { href: link(["run", id.replace("verify:", "")]) }, t("The original run"));
      fill(
        head,
        h(
          "header.title",
          null,
          h("h1", null, study.name),
          badges(study.states),
          h("div.actions", null, runs.length > 0 && table),
        ),
        h("p.facts", null, h("span", null, word(study.kind)), h("code", null, id), ago(study.created_at), original),
      );
      fill(
        view,
        study.error && notice("warn", study.error),
        study.view && VIEWS[study.kind]?.(study.view, study),
        study.runs.length > MAX_RUNS && notice("info", t("At most {count} are overlaid.", { count: MAX_RUNS })),
      );
      if (runs.length && !curves) {
        curves = new Curves(signal, runs);
        fill(charts, curves.node);
      } else if (String(curves?.runs) !== String(runs)) curves?.setRuns(runs);
      if (curves && study.view?.sides) curves.sides = study.view.sides.map((side) => side.runs);
      if (study.note && !note.hasChildNodes()) fill(note, noteView(study.note, signal));
    },
    fail: (error) => fill(view, notice("bad", error.message)),
  });
  return [head, view, charts, note];
}

/** @param {AbortSignal} signal */
export function studiesPage(signal) {
  const body = h("div");
  const row = (/** @type {Replies["studies"][0]} */ it) => [
    [h("a", { href: link(["study", it.id]) }, h("b", null, it.name)), h("small", null, it.id)],
    word(it.kind),
    badges(it.states),
    ago(it.created_at),
  ];
  const examples = "gpu-experiment sweep train.py --set lr=1e-3,3e-4\ngpu-experiment compare old.py new.py";
  watch("studies", signal, {
    ms: () => 3000,
    show: (studies) =>
      fill(
        body,
        studies.length
          ? card(null, plainTable([t("name"), t("kind"), t("Runs"), t("age")], studies.map(row)))
          : card(
              t("No studies yet"),
              h("p.muted", null, t("A study answers one question with many runs.")),
              h("pre.command", null, examples),
            ),
      ),
    fail: (error) => fill(body, notice("bad", error.message)),
  });
  return [h("header.title", null, h("h1", null, t("Studies"))), body];
}
