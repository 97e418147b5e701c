// The page's two languages, and how it writes times, sizes and states.

import { h } from "./dom.js";
import { ZH } from "./zh.js";

export const lang = (localStorage.getItem("lang") ?? navigator.language).startsWith("zh") ? "zh" : "en";

/** @param {keyof typeof ZH} text @param {Record<string, string | number>} [values] */
export function t(text, values = {}) {
  return (lang === "zh" ? ZH[text] : text).replace(/\{(\w+)\}/g, (_, name) => values[name].toLocaleString(lang));
}

/** The server's names that are not shown as they are. @type {Record<string, keyof typeof ZH>} */
const NAMES = {
  start: "Start",
  rerun: "Rerun",
  resume: "Resume",
  cancel: "Cancel run",
  verify: "Verify",
  forget: "Forget",
  restore: "Restore",
  fetch: "Fetch",
  confirm: "Comparison",
  sweeps: "Sweep",
  comparisons: "Comparison",
  optimizations: "Optimisation",
  stopped: "stopped early",
  open: "being tried",
  utilization_pct: "GPU use",
  memory_used_mib: "GPU memory",
  power_w: "Power",
  temperature_c: "Temperature",
  clock_mhz: "GPU clock",
  cpu_cores: "CPU cores in use",
  memory_mib: "Main memory",
};

/** Translate a word from the server, such as a state. The list may grow, so an unknown one stays. @param {string} name */
export function word(name) {
  const text = Object.hasOwn(NAMES, name) ? NAMES[name] : name.replaceAll("_", " ");
  return Object.hasOwn(ZH, text) ? t(/** @type {keyof typeof ZH} */ (text)) : text;
}

/** Choose between a stored text and its `_zh` neighbour. @param {object} record @param {string} field */
export function said(record, field) {
  const texts = /** @type {Record<string, string | null>} */ (record);
  return (lang === "zh" && texts[`${field}_zh`]) || texts[field] || "";
}

/** @param {number | null} value */
export function digits(value) {
  if (value === null || !Number.isFinite(value)) return "NaN";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return value.toExponential(3).replace(/\.?0+e/, "e");
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(4)));
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 59.5) return `${Number(Math.max(seconds, 0).toPrecision(2))} s`;
  const whole = Math.round(seconds);
  const two = (/** @type {number} */ count) => String(Math.floor(count) % 60).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two(whole / 60)}:${two(whole)}`;
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${Number((count / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const relative = new Intl.RelativeTimeFormat(lang, { style: "narrow" });
const absolute = new Intl.DateTimeFormat(lang, { dateStyle: "medium", timeStyle: "medium" });

/** @param {HTMLTimeElement} element */
function tick(element) {
  const seconds = Math.max((Date.now() - Date.parse(element.dateTime)) / 1000, 0);
  /** @type {[number, Intl.RelativeTimeFormatUnit]} */
  const [size, unit] = seconds >= 86400 ? [86400, "day"] : seconds >= 3600 ? [3600, "hour"] : [60, "minute"];
  const past = seconds < 60 ? t("just now") : relative.format(-Math.floor(seconds / size), unit);
  const text = element.className === "since" ? duration(Math.round(seconds)) : past;
  if (element.textContent !== text) element.textContent = text;
  return element;
}

setInterval(() => document.querySelectorAll("time").forEach(tick), 1000);

/** How long ago it was, kept up to date. @param {string | number} moment */
export function ago(moment) {
  const date = new Date(moment);
  return tick(h("time", { datetime: date.toISOString(), title: absolute.format(date) }));
}

/** How long a run took, or has been running. @param {{state: string, started_at: string | null, wall_s: number | null}} run */
export function length({ state, started_at, wall_s }) {
  return state === "running" && started_at ? tick(h("time.since", { datetime: started_at })) : duration(wall_s);
}

/** @param {string} state @param {string} [text] */
export function badge(state, text = word(state)) {
  return h("span.badge", { "data-state": state }, text);
}

/** @param {Record<string, number>} states */
export function badges(states) {
  return Object.entries(states).map(([state, count]) => badge(state, `${count} ${word(state)}`));
}

/** @param {number} count */
export const runCount = (count) => (count === 1 ? t("1 run") : t("{count} runs", { count }));

/** @param {string} id */
export const short = (id) => id.slice(-8);
