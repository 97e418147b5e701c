// The charts of some runs, with their controls and legend. It holds the points, and asks only for new ones.

import { address, link, option, setOptions } from "./address.js";
import { download, watch } from "./api.js";
import { Chart, loadCharts } from "./chart.js";
import { button, fill, h, notice, save, searchField, toggle } from "./dom.js";
import { short, t, word } from "./words.js";

export const MAX_RUNS = 100;
const [FIRST_CHARTS, MAX_CHARTS, LIVE_MS, ENDED_MS] = [6, 48, 600, 5000];
const PALETTE = "#2f7ed8 #e8702a #16a085 #c2409a #8467d7 #c99a06 #e04b4b #1aa7c4 #6f9e2d #8a7f76".split(" ");

/** @param {number} place */
export const colorAt = (place) => PALETTE[place] ?? `hsl(${Math.round(place * 137.5) % 360}, 55%, 52%)`;

/** Return a line with the points that have come since. @param {Line | undefined} held @param {Line} line @returns {Line} */
function extended(held, line) {
  if (!held || !line.continues) return line;
  /** @type {<T>(old: T[], more: T[]) => T[]} */
  const joined = (old, more) => old.slice(0, -1).concat(more);
  const smooth = held.smooth && line.smooth && joined(held.smooth, line.smooth);
  return { ...line, x: joined(held.x, line.x), y: joined(held.y, line.y), smooth };
}

export class Curves {
  /** @type {Map<string, {chart: Chart, lines: Line[]}>} */
  charts = new Map();
  /** @type {Replies["curves"]["sources"]} */
  sources = [];
  /** Whether the points that are held were made with other options, so that none can be kept. */
  isStale = true;
  isLive = true;
  /** The `name` of the legend's entry under the mouse. @type {string | null} */
  pointedAt = null;
  /** Runs that share a colour and an entry in the legend, such as a comparison's side. @type {Group[] | null} */
  groups = null;

  /** @param {AbortSignal} signal @param {string[]} runs @param {{telemetry?: boolean, empty?: string}} [options] */
  constructor(signal, runs, { telemetry = false, empty = "" } = {}) {
    this.runs = runs.slice(0, MAX_RUNS);
    this.telemetry = telemetry;
    this.empty = empty;
    this.legend = h("div.legend");
    this.grid = h("div.charts");
    this.foot = h("div.foot");
    this.controls = this.makeControls();
    this.node = h("section.curves", { "aria-label": t("Curves") }, this.controls, this.legend, this.grid, this.foot);
    this.refresh = watch("curves", signal, {
      args: () => ({ request: this.request() }),
      ms: () => (this.isLive ? LIVE_MS : ENDED_MS),
      show: (reply) => this.show(reply),
      fail: (error) => fill(this.foot, notice("bad", error.message)),
    });
    loadCharts();
    addEventListener("themechange", () => this.draw(), { signal });
    signal.addEventListener("abort", () => {
      for (const { chart } of this.charts.values()) chart.remove();
    });
  }

  /** @param {string[]} runs @param {Group[] | null} [groups] */
  setRuns(runs, groups = null) {
    [this.runs, this.groups, this.sources] = [runs.slice(0, MAX_RUNS), groups, []];
    this.refresh();
  }

  /** @param {Parameters<typeof setOptions>[0]} options */
  change(options) {
    setOptions(options);
    this.isStale = true;
    this.refresh();
  }

  makeControls() {
    const smoothing = h("input", { type: "range", min: 0, max: 100, step: 5, value: option("smooth") || 0 });
    smoothing.addEventListener("change", () => this.change({ smooth: Number(smoothing.value) }));
    const zooms = () => [...address().query.keys()].filter((name) => name.startsWith("zoom."));
    const axis = (/** @type {string} */ value, /** @type {string} */ label) => {
      const onchange = () => this.change({ x: value, ...Object.fromEntries(zooms().map((name) => [name, null])) });
      return h(
        "label",
        null,
        h("input", { type: "radio", name: "x", checked: option("x") === value, onchange }),
        label,
      );
    };
    const axes = [axis("", t("Step")), axis("time", t("Time"))];
    return h(
      "div.toolbar",
      { hidden: true },
      searchField(t("Find a chart"), option("match"), (match) => this.change({ match })),
      h("label.toggle", null, t("Smoothing"), smoothing),
      toggle(t("Log scale"), Boolean(option("log")), (on) => {
        setOptions({ log: on && 1 });
        this.draw();
      }),
      !this.telemetry && h("div.segments", { role: "radiogroup", "aria-label": t("Axis") }, axes),
    );
  }

  /** @param {string} key */
  zoomOf(key) {
    const zoom = option(`zoom.${key}`).split(",").map(Number);
    return zoom.length >= 2 && zoom.every(Number.isFinite) && zoom[0] < zoom[1] ? zoom : null;
  }

  request() {
    const points = this.runs.length > 20 ? 400 : 1200; // Two for each pixel or two of a chart's width.
    const keys = [...address().query.keys()].filter((name) => name.startsWith("zoom.")).map((name) => name.slice(5));
    // A line that has grown long is thinned afresh.
    const held = (/** @type {Line[]} */ lines) =>
      Object.fromEntries(lines.filter((it) => it.x.length < 2 * points).map((it) => [it.id, [it.revision, it.last]]));
    return {
      runs: this.runs,
      telemetry: this.telemetry,
      match: option("match"),
      charts: Math.min(Number(option("charts")) || FIRST_CHARTS, MAX_CHARTS),
      points,
      x: option("x") === "time" ? "time" : "step",
      smoothing: Math.min(Number(option("smooth")) / 100, 1) || 0,
      zoom: Object.fromEntries(keys.map((key) => [key, this.zoomOf(key)?.slice(0, 2)])),
      have: Object.fromEntries(this.isStale ? [] : [...this.charts].map(([key, { lines }]) => [key, held(lines)])),
    };
  }

  /** @param {string} key */
  makeChart(key) {
    const zoomed = (/** @type {number[] | null} */ zoom) => this.change({ [`zoom.${key}`]: zoom?.join(",") ?? null });
    const csv = async () => {
      const request = { runs: this.runs, telemetry: this.telemetry, match: key };
      save(await download("curves_csv", { request }), `${key}.csv`);
    };
    return new Chart(key, this.telemetry ? word(key) : key, zoomed, csv);
  }

  /** @param {Replies["curves"]} reply */
  async show(reply) {
    const before = this.charts;
    const [hadSources, changed] = [JSON.stringify(this.sources), new Set()];
    [this.charts, this.sources, this.isLive, this.isStale] = [new Map(), reply.sources, reply.live, false];
    for (const { key, lines } of reply.charts) {
      const held = new Map(before.get(key)?.lines.map((line) => [line.id, line]));
      const chart = before.get(key)?.chart ?? this.makeChart(key);
      const isSame = (/** @type {Line} */ it) =>
        it.continues && it.y.length === 1 && it.y[0] === held.get(it.id)?.y.at(-1);
      if (held.size !== lines.length || !lines.every(isSame)) changed.add(key);
      this.charts.set(key, { chart, lines: lines.map((line) => extended(held.get(line.id), line)) });
    }
    for (const [key, { chart }] of before) if (!this.charts.has(key)) chart.remove();
    if (String([...before.keys()]) !== String([...this.charts.keys()])) {
      fill(this.grid, [...[...this.charts.values()].map(({ chart }) => chart.node)]);
    }
    const hasOtherSources = hadSources !== JSON.stringify(this.sources);
    if (hasOtherSources) this.showLegend();
    this.controls.hidden = !reply.total;
    this.legend.hidden = !reply.total || (this.sources.length < 2 && !this.telemetry);
    this.showFoot(reply);
    await this.draw(hasOtherSources ? null : changed);
  }

  /** @param {Replies["curves"]} reply */
  showFoot({ charts, matching, total, unread }) {
    const left = matching - charts.length;
    const more = () => this.change({ charts: charts.length + 2 * FIRST_CHARTS });
    fill(
      this.foot,
      unread.length > 0 && notice("warn", t("Could not be read: {runs}", { runs: unread.map(short).join(", ") })),
      !total && this.empty && h("p.empty", null, this.empty),
      total > 0 && !matching && h("p.empty", null, t("Nothing matches.")),
      left > 0 && charts.length < MAX_CHARTS && button(t("Show more charts ({count})", { count: left }), more),
    );
  }

  /** The address has the names of the entries that the user has switched. */
  switched() {
    return option("hide").split(",").filter(Boolean);
  }

  /** Return what the legend lists. */
  entries() {
    const labels = new Map(this.sources.map(({ id, label }) => [id, label]));
    const ids = this.telemetry ? [...labels.keys()] : this.runs;
    /** @type {Group[]} */
    const groups = this.groups ?? ids.map((id) => ({ label: labels.get(id) ?? "", runs: [id] }));
    return groups.flatMap(({ label, runs, hidden = false }, place) => {
      if (!runs.some((id) => labels.has(id))) return [];
      const name = this.telemetry ? label : short(runs[0]);
      return [{ name, label, runs, color: colorAt(place), isShown: this.switched().includes(name) === hidden }];
    });
  }

  showLegend() {
    const pointAt = (/** @type {string | null} */ name) => () => {
      this.pointedAt = name;
      this.draw();
    };
    const entry = (/** @type {ReturnType<Curves["entries"]>[0]} */ { name, label, runs, color, isShown }) => {
      const onclick = () => {
        const others = this.switched().filter((it) => it !== name);
        setOptions({ hide: String(this.switched().includes(name) ? others : [...others, name]) });
        this.pointedAt = null;
        this.showLegend();
        this.draw();
      };
      const swatch = h("span.swatch", { style: `background:${color}` });
      const pressed = String(isShown);
      const isOneRun = !this.telemetry && runs.length === 1;
      return h(
        "span.entry",
        { onmouseenter: pointAt(isShown ? name : null), onmouseleave: pointAt(null) },
        h("button", { type: "button", "aria-pressed": pressed, title: t("Show or hide"), onclick }, swatch, label),
        isOneRun && h("a", { href: link(["run", runs[0]]), "aria-label": `${t("Open")} ${label}` }, "↗"),
      );
    };
    fill(this.legend, this.entries().map(entry));
  }

  /** @param {Set<string> | null} [only] */
  async draw(only = null) {
    const shown = this.entries().filter((entry) => entry.isShown);
    const entries = new Map(shown.flatMap((entry) => entry.runs.map((id) => [id, entry])));
    const drawn = (/** @type {Line} */ line) => {
      const entry = entries.get(line.id);
      if (!entry) return [];
      const label = entry.runs.length > 1 ? `${entry.label} ${short(line.id)}` : entry.label;
      return [{ ...line, label, color: entry.color, faded: this.pointedAt !== null && this.pointedAt !== entry.name }];
    };
    const wanted = [...this.charts].filter(([key]) => !only || only.has(key));
    const log = Boolean(option("log"));
    await Promise.all(wanted.map(([key, it]) => it.chart.draw(it.lines.flatMap(drawn), this.zoomOf(key), log)));
  }
}
