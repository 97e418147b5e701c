// Each host's GPUs, who holds them, its queue, and what it has cost.

import { askToStart } from "../actions.js";
import { link } from "../address.js";
import { call, watch } from "../api.js";
import { fill, h, notice, plainTable } from "../dom.js";
import { badge, bytes, duration, short, t, word } from "../words.js";

/** @param {string} label @param {number | null} used @param {number | null} total @param {string} text */
function meter(label, used, total, text) {
  const bar = h("progress", { value: used, max: total, "aria-label": label });
  return used !== null && total ? h("div.meter", null, h("span.muted", null, label), bar, text) : null;
}

/** @param {Gpu} gpu @param {Host} host */
function gpuView(gpu, host) {
  const mib = (/** @type {number | null} */ size) => bytes((size ?? 0) * 2 ** 20);
  const readings = [
    gpu.power_w !== null && `${Math.round(gpu.power_w)} W`,
    gpu.temperature_c !== null && `${gpu.temperature_c} °C`,
  ];
  const isOn = (/** @type {NonNullable<Host["seen"]>["runs"][0]} */ run) =>
    run.state === "running" && run.nodes.some((node) => node.gpus.some(({ index }) => index === gpu.index));
  const ours = host.seen?.runs
    .filter(isOn)
    .map((run) => h("a", { href: link(["run", run.id]) }, `${run.experiment} ${short(run.id)}`));
  const processes = gpu.processes.map((it) => `${it.name ?? "?"} (pid ${it.pid ?? "?"})`).join(", ");
  return h(
    "div.gpu",
    null,
    h(
      "h3",
      null,
      `GPU ${gpu.index} · ${gpu.name ?? ""}`,
      badge(gpu.state),
      h("small.muted", null, readings.filter(Boolean).join(" · ")),
    ),
    meter(t("Use"), gpu.utilization_pct, 100, `${gpu.utilization_pct}%`),
    meter(
      t("Memory"),
      gpu.memory_used_mib,
      gpu.memory_total_mib,
      `${mib(gpu.memory_used_mib)} / ${mib(gpu.memory_total_mib)}`,
    ),
    gpu.state !== "free" && h("p.facts", null, t("Held by"), ours?.length ? ours : processes || gpu.reason),
  );
}

/** @param {Host} host */
function hostView(host) {
  const { seen, name } = host;
  const problem = host.problem ?? seen?.error;
  const state = seen?.state ?? (problem ? "unusable" : "connecting");
  const stat = (/** @type {string} */ label, /** @type {Child} */ value) =>
    h("div", null, h("span.muted", null, label), h("b", null, value));
  /** @type {(label: string, onclick: () => void) => Child} */
  const own = (label, onclick) => h("button", { type: "button", "aria-label": `${label}: ${name}`, onclick }, label);
  const ours = new Set(host.queue.map((run) => run.job_id));
  const queue = [
    ...host.queue.map((run) => [
      h("a", { href: link(["run", run.id]) }, `${run.name} ${short(run.id)}`),
      badge(run.state),
      run.reason,
    ]),
    ...(seen?.cluster?.jobs ?? [])
      .filter((job) => !ours.has(job.id))
      .map((job) => [`${job.name} ${job.id}`, job.state, job.reason]),
  ];
  return h(
    "section.card.host",
    { "aria-label": name },
    h(
      "h2",
      null,
      name,
      badge(state),
      host.default && h("small.muted", null, t("default")),
      h(
        "div.actions",
        null,
        own(t("Run here"), () => askToStart(name)),
      ),
    ),
    h("p.facts", null, host.endpoint ?? (host.kind && word(host.kind))),
    problem &&
      notice(
        "warn",
        h("span", null, problem),
        own(t("Try again"), () => call("retry", { host: name })),
      ),
    h(
      "div.stats",
      null,
      stat(t("Runs"), host.runs),
      stat(t("Run time"), duration(host.seconds)),
      stat(t("Cost so far"), host.cost ?? "–"),
    ),
    seen?.gpus.map((gpu) => gpuView(gpu, host)),
    seen?.cluster?.gpu_types.map((it) =>
      meter(it.type, it.total - it.free, it.total, t("{free} of {total} free", { free: it.free, total: it.total })),
    ),
    seen && !problem && !seen.gpus.length && !seen.cluster && h("p.muted", null, t("Runs on this host use no GPU.")),
    h("h3", null, t("Queue")),
    queue.length ? plainTable([], queue) : h("p.muted", null, t("Nothing is running or waiting.")),
  );
}

/** @param {AbortSignal} signal */
export function hostsPage(signal) {
  const body = h("div.columns.wide");
  watch("hosts", signal, {
    ms: () => 1500,
    show: (hosts) => fill(body, hosts.map(hostView)),
    fail: (error) => fill(body, notice("bad", error.message)),
  });
  const more = h(
    "p.muted",
    null,
    t("To add one:"),
    " ",
    h("code.wraps", null, "gpu-experiment host add NAME 'ssh -p PORT USER@ADDRESS'"),
  );
  return [h("header.title", null, h("h1", null, t("Hosts"))), body, more];
}
