// Studies. Each has its runs' curves and its note; a kind in VIEWS also has a view of its own above them.

import { link, option, setOptions } from "../address.js";
import { watch } from "../api.js";
import { Curves, colorAt, MAX_RUNS } from "../curves.js";
import { noteView, patchView } from "../documents.js";
import { card, fill, h, notice, plainTable, tile } from "../dom.js";
import { ago, badge, badges, duration, lang, runCount, said, short, t, word } from "../words.js";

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

/** @param {string[]} runs */
const runLinks = (runs) => runs.map((id) => [h("a", { href: link(["run", id]) }, h("code", null, short(id))), " "]);

/** @param {{key: string, better: string | null}} goal */
const goalText = ({ key, better }) =>
  better ? `${key} · ${better === "higher" ? t("higher is better") : t("lower is better")}` : key;

/** @param {SweepView} view */
function sweepView({ objective, ranked, unranked, effects, confirm, has_best, seeds, ignores_seed, points_left }) {
  const values = ranked.flatMap((point) => point.values);
  const isWide = Math.min(...values) > 0 && Math.max(...values) > 50 * Math.min(...values);
  const at = scale(values, isWide);
  const hasDevices = new Set(ranked.map((point) => point.device)).size > 1;
  const name = (/** @type {SweepPoint} */ { label, runs }) =>
    runs.length === 1 && !seeds
      ? h("a", { href: link(["run", runs[0]]) }, label)
      : [label, h("small", null, runLinks(runs))];
  const dots = (/** @type {SweepView["ranked"][0]} */ { value, values }, /** @type {string} */ color) =>
    seeds
      ? [values.map((one) => mark("dot.faint", at(one), undefined, color)), mark("tick", at(value))]
      : mark("dot", at(value), undefined, color);
  const rows = [
    ...ranked.map((point, place) => [
      ranked.findIndex(({ value }) => value === point.value) + 1,
      [name(point), hasDevices && h("small", null, point.device)],
      h(has_best && point.value === ranked[0].value ? "b" : "span", null, point.shown),
      strip(dots(point, colorAt(place))),
    ]),
    ...unranked.map((point) => ["–", name(point), badge(point.state), ""]),
  ];
  const effect = (/** @type {SweepView["effects"][0]} */ { setting, span, levels }) => [
    h("h3", null, h("code", null, setting), span && h("small.muted", null, t("medians differ by {span}", { span }))),
    h(
      "div.levels",
      null,
      levels.map(({ label, values, median, shown, unranked }) => [
        h("span", null, label),
        strip([...values.map((value) => mark("dot.faint", at(value)))], median !== null && mark("tick", at(median))),
        h(
          "span",
          null,
          shown,
          unranked > 0 && h("small.muted", null, " ", t("{count} not ranked", { count: unranked })),
        ),
      ]),
    ),
  ];
  const aside = (/** @type {Child} */ text) => h("small.muted", null, text, isWide && ` · ${t("Log scale")}`);
  const means = seeds > 0 && ` · ${t("mean ± standard deviation over {count} seeds", { count: seeds })}`;
  return [
    points_left > 0 && notice("info", t("It has not finished. Points left: {count}.", { count: points_left })),
    ignores_seed && notice("warn", t("Every seed gave the same value, so the script seems to ignore its seed.")),
    hasDevices && notice("warn", t("The points ran on different devices, so the ranking compares those too.")),
    h(
      "div.pair-of",
      null,
      card(
        [t("Ranking"), objective && aside([goalText(objective), means])],
        plainTable(["#", t("Settings"), objective?.key ?? "", ""], rows),
        confirm && [
          h("p.muted", null, t("A close win may be chance. To test the best against the next:")),
          h("pre.command", null, confirm),
        ],
      ),
      effects.length > 0 &&
        card(
          [t("Each setting's effect"), aside(t("a dot for each point, and a bar at the median"))],
          effects.map(effect),
        ),
    ),
  ];
}

/** An interval around "no difference". @param {Judged} it @param {number} margin A ratio that counts as the same.
 * @param {number} [least] How far the scale reaches at least, as the logarithm of a ratio. */
function interval(it, margin, least = 0) {
  const isRatio = it.difference === null;
  const [middle, ...ends] = isRatio
    ? [it.ratio, it.low, it.high]
    : [it.difference, it.difference_low, it.difference_high];
  if (middle === null || (isRatio && middle <= 0)) return "";
  const shape = isRatio ? Math.log : Number;
  const [centre, low, high] = [middle, ...ends].map((end) => shape(end ?? middle));
  const same = isRatio ? Math.log(margin) : 0;
  const reach = Math.max(Math.abs(low), Math.abs(high), 2 * same, isRatio ? least : 0);
  const at = scale([-reach, reach]);
  const color = { better: "var(--good)", worse: "var(--bad)", changed: "var(--warn)" }[it.verdict] ?? "var(--muted)";
  return strip(
    mark("band", at(-same), at(same)),
    mark("zero", 50),
    mark("span", at(low), at(high), color),
    mark("dot", at(centre), undefined, color),
  );
}

/** The gain, and what the search has used of its budgets. @param {OptimizationView} view */
function optimizationTiles({ state, goal, gain, baseline, trials, budget, elapsed_s, cost, tokens }) {
  const none = state === "running" ? t("not confirmed yet") : t("none confirmed");
  const kept = t("{count} kept", { count: trials.filter((it) => it.verdict === "kept").length });
  const tried = trials.filter((it) => it.verdict !== "open").length;
  const of = (/** @type {Child} */ limit) => limit !== null && ` / ${limit}`;
  const bar = state === "running" && budget.trials !== null && h("progress", { value: tried, max: budget.trials });
  const confirmed = (/** @type {Judged} */ { shown: [a, b, , ends], n }) => [
    h("div", null, `${a} → ${b}`),
    t("{interval}, from {count} new pairs", { interval: ends, count: n }),
  ];
  return h(
    "div.tiles",
    null,
    tile(t("Gain"), gain?.shown[2] ?? none, [h("div", null, goalText(goal)), gain && confirmed(gain)]),
    tile(
      t("Baseline"),
      baseline?.shown ?? "–",
      baseline && t("noise {share}%", { share: Number(baseline.noise_pct.toPrecision(2)) }),
    ),
    tile(t("Ideas tried"), [tried, of(budget.trials)], [bar, kept, " · ", t("model-written")]),
    tile(t("Time"), [duration(elapsed_s), of(budget.hours && duration(3600 * budget.hours))]),
    (cost !== null || tokens > 0) &&
      tile(
        t("Cost"),
        [cost ?? "–", of(budget.cost)],
        tokens > 0 && t("and {count} tokens, not priced", { count: tokens }),
      ),
  );
}

/** @param {OptimizationView} view */
function optimizationView(view) {
  const { state, trials, warnings, patch, apply, stopped_by } = view;
  const ratios = trials.flatMap(({ measured }) => (measured ? [measured.ratio, measured.low, measured.high] : []));
  const reach = Math.max(0.05, ...ratios.map((ratio) => Math.abs(Math.log(ratio || 1))));
  const opened = () => option("open").split(",").filter(Boolean);

  /** @param {OptimizationView["trials"][0]} trial */
  function idea(trial) {
    const { number, measured, runs, cost } = trial;
    const ontoggle = () => {
      const others = opened().filter((it) => it !== String(number));
      if (node.isConnected) setOptions({ open: String(node.open ? [...others, number] : others) });
    };
    const words = h(
      "span",
      null,
      h("b", null, trial.idea || trial.files.join(", ") || "–"),
      h("small.muted", null, said(trial, "reason")),
    );
    const verdict = trial.verdict === "kept" ? "better" : measured?.verdict === "worse" ? "worse" : "unclear";
    const node = h(
      "details.idea",
      { open: opened().includes(String(number)), ontoggle },
      h(
        "summary",
        null,
        h("span.muted", null, number),
        words,
        h("span", null, badge(trial.verdict)),
        h("span", null, measured?.shown[2]),
        measured && interval({ ...measured, verdict }, 1, reach),
      ),
      trial.diff && patchView(trial.diff),
      h("p.facts", null, runCount(runs.length), runLinks(runs), cost && h("span", null, `${t("cost")} ${cost}`)),
    );
    return node;
  }

  const group = (/** @type {string} */ title, /** @type {string[]} */ verdicts, /** @type {Child} */ aside) => {
    const own = trials.filter((it) => verdicts.includes(it.verdict));
    return own.length > 0 && card([title, h("small.muted", null, aside)], h("div", null, own.map(idea)));
  };
  const endings = {
    hours: t("The search ended because its hours were used up."),
    cost: t("The search ended because its cost was used up."),
    proposer: t("The search ended because the proposer kept failing."),
  };
  const ending = Object.entries(endings).find(([limit]) => limit === stopped_by);
  return [
    state === "running" && notice("info", t("It has not finished. No gain is confirmed until the last comparison.")),
    state === "cancelled" && notice("info", t("It was given up, since a new search replaced it.")),
    ending && notice("info", ending[1]),
    warnings.map((warning) => notice("warn", said(warning, "text"))),
    optimizationTiles(view),
    patch &&
      card(
        [t("Your files are unchanged"), h("a", { href: link(["notebook"], { path: patch }) }, t("Read the patch"))],
        h("pre.command", null, apply),
      ),
    group(t("Being tried"), ["open"], null),
    group(
      t("Kept changes"),
      ["kept"],
      t("Each is against the best before it. These figures chose it, so they may flatter it."),
    ),
    group(t("Dead ends"), ["dropped", "rejected", "failed"], null),
  ];
}

/** @param {ComparisonView} view */
function comparisonView({ kind, state, n, sides, findings, warnings, terms }) {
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
    interval(it, 1 + terms.margin_pct / 100),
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
 * @type {Record<string, (view: Library) => Child>} */
const VIEWS = { sweeps: sweepView, comparisons: comparisonView, optimizations: optimizationView };

/** @param {AbortSignal} signal @param {string} id */
export function studyPage(signal, id = "") {
  const [head, view, charts, note] = [h("div.head"), h("div.stack"), h("div"), h("div")];
  /** @type {Curves | undefined} */
  let curves;
  watch("study", signal, {
    args: () => ({ id, lang }),
    ms: (tookMs) => Math.max(2000, 10 * tookMs), // A sweep of 1,000 runs is read in about a second.
    show: (study) => {
      const groups =
        study.view?.groups.map((group) => ({
          ...group,
          label: study.kind === "optimizations" ? word(group.label) : group.label,
        })) ?? null;
      const overlaid = groups?.flatMap((group) => group.runs) ?? study.runs;
      const runs = overlaid.slice(0, MAX_RUNS);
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
          h("div.actions", null, study.runs.length > 0 && table),
        ),
        h("p.facts", null, h("span", null, word(study.kind)), h("code", null, id), ago(study.created_at), original),
      );
      fill(
        view,
        study.error && notice("warn", study.error),
        study.view && VIEWS[study.kind]?.(study.view),
        overlaid.length > MAX_RUNS && notice("info", t("At most {count} are overlaid.", { count: MAX_RUNS })),
      );
      if (runs.length && !curves) {
        curves = new Curves(signal, runs);
        fill(charts, curves.node);
      }
      if (JSON.stringify([curves?.runs, curves?.groups]) !== JSON.stringify([runs, groups]))
        curves?.setRuns(runs, groups);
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
