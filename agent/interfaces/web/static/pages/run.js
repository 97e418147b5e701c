// One run: how far it has come, what it found, and all that is stored with it.

import { act, ask, askToRepeat } from "../actions.js";
import { link, option } from "../address.js";
import { watch } from "../api.js";
import { Curves } from "../curves.js";
import { fileView, noteView } from "../documents.js";
import { button, card, fill, h, notice, plainTable, tile } from "../dom.js";
import { logView } from "../log.js";
import { ago, badge, bytes, digits, duration, lang, length, said, short, t, word } from "../words.js";

const MAX_TILES = 4;

/** @param {Run} run */
function actions(run) {
  const sure = (/** @type {Order["action"]} */ action, /** @type {string} */ text, look = "") =>
    button(
      word(action),
      () =>
        ask({
          title: `${word(action)} ${run.experiment}`,
          text,
          submit: word(action),
          order: () => ({ action, run: run.id }),
        }),
      look,
    );
  const isOwnCode = !run.patched.length; // A rerun takes the user's files, which lack the patch.
  const forget = run.ended
    ? t("Its findings leave MEMORY.md. No file is deleted, and you can restore it.")
    : t("This gives up on a run whose host is gone. It may still be running there.");
  return [
    !run.ended && sure("cancel", t("This stops all its processes. Its log and files are kept."), "danger"),
    isOwnCode && button(word("rerun"), () => askToRepeat(run, "rerun")),
    isOwnCode && run.ended && run.started_at && button(word("resume"), () => askToRepeat(run, "resume")),
    run.has_results &&
      sure("verify", t("This runs its stored source again, up to 3 times, to see if the findings come back.")),
    run.retracted ? sure("restore", t("Its findings count again.")) : sure("forget", forget),
  ];
}

/** @param {Run} run */
function heading(run) {
  const facts = [
    h("code", { title: run.id }, short(run.id)),
    `${run.device.name} · ${run.host}`,
    ago(run.created_at),
    run.started_at && length(run),
    run.cost && `${t("cost")} ${run.cost}`,
    run.job_id && `Slurm ${run.job_id}`,
    run.study && h("a", { href: link(["study", run.study]) }, t("Part of a study")),
    run.resumed_from &&
      h("a", { href: link(["run", run.resumed_from]) }, t("Resumed from"), " ", short(run.resumed_from)),
  ];
  const states = [badge(run.state), run.retracted && badge("retracted"), run.verdict && badge(run.verdict)];
  return [
    h("header.title", null, h("h1", null, run.experiment), states, h("div.actions", null, actions(run))),
    h("p.facts", null, [...facts.map((fact) => fact && h("span", null, fact))]),
    (run.why || run.question) && h("p.lead", null, run.why ?? said(run, "question")),
  ];
}

/** @param {Latest} latest */
function progress({ step, steps, epoch, epochs, seconds_left, values }) {
  const [name, done, total] = step !== null && (steps || !epochs) ? ["step", step, steps] : ["epoch", epoch, epochs];
  const left = seconds_left !== null && t("about {time} left", { time: duration(Math.round(seconds_left)) });
  const bar = total && h("progress", { value: done, max: total });
  return [
    done !== null && tile(word(name), digits(done) + (total ? ` / ${digits(total)}` : ""), [bar, left]),
    Object.entries(values)
      .slice(0, MAX_TILES - 1)
      .map(([key, value]) => tile(key, digits(value), t("latest"))),
  ];
}

/** @param {Run} run */
function cautions(run) {
  const isSaid = run.advice.some((tip) => tip.evidence === run.reason);
  const advice = (/** @type {Run["advice"][0]} */ tip) => {
    const where = [tip.place, tip.gain].filter(Boolean).join(" · ");
    const text = [
      h("b", null, said(tip, "evidence")),
      h("br"),
      said(tip, "action"),
      where && [" ", h("code", null, where)],
    ];
    return notice(tip.evidence === run.reason ? "bad" : "info", h("span", null, text));
  };
  return [
    run.reason && !isSaid && notice(run.ended ? "bad" : "info", run.reason),
    run.patched.length > 0 &&
      notice("info", t("A patch changed these files, for this run only: {files}", { files: run.patched.join(", ") })),
    run.advice.map(advice),
    run.warnings.map((warning) => notice("warn", said(warning, "text"))),
    run.stale.length > 0 && notice("warn", t("Changed since this run: {files}", { files: run.stale.join(", ") })),
    run.has_results && run.conclusions.map((sentence) => h("p.lead", null, said(sentence, "text"))),
  ];
}

/** A kernel's source, with each line's share of its stalls or wasted bytes. @param {Run["sources"][0]} source */
function kernelView({ title, lines }) {
  const rows = lines.map(({ number, text, share }, at) =>
    h(
      "span",
      { class: at > 0 && number > lines[at - 1].number + 1 && "after-gap", style: `--share:${100 * share}%` },
      h("b", null, share >= 0.0005 && `${(100 * share).toFixed(1)}%`),
      h("i", null, number),
      text,
    ),
  );
  return card(title, h("pre.annotated", { tabindex: 0 }, rows));
}

/** @param {Run} run */
function findings(run) {
  const spread = (/** @type {Run["findings"][0]} */ { spread, n, doubt }) =>
    [spread, n && t("{count} samples", { count: n }), doubt && word(doubt)].filter(Boolean).join(" · ") || "–";
  const rows = run.findings.map((it) => [
    [h("code", null, it.key), h("small", null, said(it, "title") || it.label)],
    [h("b", null, it.value), it.best && h("small", null, `${t("best")} ${it.best}`)],
    spread(it),
    [word(it.basis), h("small", null, it.origin)],
  ]);
  const verified = (/** @type {Run["verifications"][0]} */ done) => {
    const rows = done.findings.map((it) => [
      h("code", null, it.key),
      ...it.shown,
      badge(it.verdict),
      said(it, "reason"),
    ]);
    return card(
      [t("Verification"), badge(done.verdict), h("small.muted", null, done.device.name, " · ", ago(done.at))],
      plainTable([t("Finding"), t("Stored"), word("rerun"), t("Verdict"), ""], rows),
      done.differences.map((it) => h("p.muted", null, said(it, "text"))),
    );
  };
  const checks = [
    ...run.checks.map((it) => [it.name, badge(it.status), `${said(it, "evidence")} ${said(it, "action")}`]),
    ...run.gates.map((it) => [it.name, badge(it.passed ? "PASS" : "FAIL"), it.detail]),
    ...run.skipped.map((it) => [it.name, badge("SKIP"), said(it, "reason")]),
  ];
  return [
    rows.length > 0 &&
      card(
        run.has_results ? t("Findings") : t("Recorded values, which do not count as findings"),
        plainTable([t("Finding"), t("Value"), t("Quartiles"), t("Basis")], rows),
      ),
    run.verifications.map(verified),
    checks.length > 0 && card(t("Checks"), plainTable([], checks)),
  ];
}

/** @param {Run} run */
function settings(run) {
  const listed = (/** @type {string} */ title, /** @type {Record<string, unknown>} */ values) => {
    const known = Object.entries(values).filter(([, value]) => value !== null);
    const rows = known.map(([name, value]) => [h("code", null, name), String(value)]);
    return card(title, rows.length ? plainTable([], rows) : h("p.muted", null, t("None on record.")));
  };
  const machine = { device: run.device.name, ...run.environment, git_commit: run.git_commit };
  return [
    card(t("To repeat it"), h("pre.command", null, run.repeat)),
    h(
      "div.columns",
      null,
      listed(t("Settings"), run.settings),
      listed(t("Machine"), machine),
      listed(t("Packages"), run.packages),
    ),
  ];
}

/** A list of files beside the chosen one. @param {Run} run @param {"source" | "files"} area @param {AbortSignal} signal */
function browser(run, area, signal) {
  const files = run[area].map((file) => ({ ...file, path: `${area}/${file.name}` }));
  for (const path of area === "source" ? run.diffs : []) {
    files.push({ name: path === "patch.diff" ? t("The patch") : t("Uncommitted changes"), bytes: 0, path });
  }
  const first = files.find(({ name }) =>
    area === "source" ? name === run.script : /\.(png|jpe?g|svg|gif|webp)$/i.test(name),
  );
  const chosen = files.find(({ path }) => path === option("file")) ?? first ?? files[0];
  const entry = (/** @type {(typeof files)[0]} */ file) => {
    const href = link(["run", run.id, area], { file: file.path });
    return h(
      "a",
      { href, "aria-current": file === chosen && "true" },
      file.name,
      h("small", null, file.bytes > 0 && bytes(file.bytes)),
    );
  };
  const left = run.left_on_host.map((it) => `${it.path} (${it.reason})`).join(", ");
  return [
    area === "files" && !run.ended && button(t("Fetch the files so far"), () => act({ action: "fetch", run: run.id })),
    area === "files" && left && notice("warn", t("Still on the host: {files}", { files: left })),
    chosen
      ? h(
          "div.split",
          null,
          h("nav.card.list", null, files.map(entry)),
          fileView(`notebook/runs/${run.id}/${chosen.path}`, signal),
        )
      : h("p.empty", null, t("No files.")),
  ];
}

/** Each tab makes what lasts, and returns how to show the run whenever it changes.
 * @type {Record<string, (id: string, signal: AbortSignal, body: Element) => (run: Run) => void>} */
const TABS = {
  overview(id, signal, body) {
    const [top, trouble, tiles, bottom] = [h("div.stack"), h("div"), h("div.tiles"), h("div.stack")];
    fill(body, top, trouble, tiles, new Curves(signal, [id]).node, bottom);
    /** @type {AbortController | null} */
    let live = null;
    return (run) => {
      fill(top, cautions(run), run.sources.map(kernelView));
      if (run.ended) {
        live?.abort();
        live = null;
        fill(trouble);
        const best = (/** @type {Run["findings"][0]} */ it) => (it.best ? `${t("best")} ${it.best}` : it.spread);
        const shown = run.has_results ? run.findings.slice(0, MAX_TILES) : [];
        fill(tiles, [...shown.map((it) => tile(it.key, it.value, [word(it.basis), best(it) && ` · ${best(it)}`]))]);
        fill(bottom, findings(run), run.state !== "succeeded" && logView(id, signal));
      } else if (!live) {
        live = new AbortController();
        const until = AbortSignal.any([signal, live.signal]);
        const args = () => ({ id });
        const show = (/** @type {Replies["news"]} */ { latest, problem }) => {
          fill(tiles, latest && progress(latest));
          fill(trouble, problem && notice("warn", problem));
        };
        watch("news", until, { args, ms: () => 700, show, fail() {} });
        fill(bottom, logView(id, until));
      }
    };
  },
  log(id, signal, body) {
    fill(body, h("div.tall", null, logView(id, signal)));
    return () => {};
  },
  hardware(id, signal, body) {
    fill(
      body,
      new Curves(signal, [id], { telemetry: true, empty: t("No readings. They are taken once a second.") }).node,
    );
    return () => {};
  },
  settings: (_id, _signal, body) => (run) => fill(body, settings(run)),
  source: (_id, signal, body) => (run) => fill(body, browser(run, "source", signal)),
  files: (_id, signal, body) => (run) => fill(body, browser(run, "files", signal)),
  note: (id, signal, body) => (run) => {
    if (!run.note) fill(body, h("p.empty", null, t("The note is written when the run ends.")));
    else if (!body.querySelector(".note")) fill(body, noteView(id, signal));
  },
};

/** @param {AbortSignal} signal @param {string} id @param {string} [tab] */
export function runPage(signal, id = "last", tab = "overview") {
  const [head, problem, body] = [h("div.head"), h("div"), h("div.stack")];
  const names = { overview: t("Overview"), log: t("Log"), hardware: t("Hardware"), settings: t("Settings") };
  const tabs = Object.entries({ ...names, source: t("Source"), files: t("Files"), note: t("Note") }).map(
    ([key, label]) => h("a", { href: link(["run", id, key]), "aria-current": key === tab && "page" }, label),
  );
  /** @type {((run: Run) => void) | undefined} */
  let update;
  let isDone = false;
  const refresh = watch("run", signal, {
    args: () => ({ id, lang }),
    ms: () => (isDone ? 2500 : 1000),
    show: (run) => {
      [id, isDone, document.title] = [run.id, run.is_published, `${run.experiment} · gpu-experiment`];
      fill(head, heading(run));
      fill(problem);
      update ??= TABS[Object.hasOwn(TABS, tab) ? tab : "overview"](id, signal, body);
      update(run);
    },
    fail: (error) => fill(problem, notice("bad", error.message)),
  });
  addEventListener("acted", refresh, { signal });
  return [head, problem, h("nav.tabs", { "aria-label": t("About the run") }, tabs), body];
}
