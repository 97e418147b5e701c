// The forms that start, repeat and stop runs, and the tray that shows what the server is doing for them.

import { link } from "./address.js";
import { call, watch } from "./api.js";
import { button, fill, h, iconButton, notice } from "./dom.js";
import { said, short, t, word } from "./words.js";

/** What to do when a job has news, by its id. @type {Map<number, (job: Job) => void>} */
const waiting = new Map();
const seen = new Set(JSON.parse(sessionStorage.getItem("seen") ?? "[]"));
let refreshTray = () => {};

/** @param {Job} job */
function resultOf(job) {
  if (job.action === "verify" || !job.started) return job.about ? link(["run", job.about]) : null;
  return link([job.is_study ? "study" : "run", job.started]);
}

/** @param {Job} job */
function dismiss(job) {
  seen.add(job.id);
  sessionStorage.setItem("seen", JSON.stringify([...seen]));
  refreshTray();
}

/** @param {Job} job */
function toast(job) {
  const href = resultOf(job);
  const text = job.error ? `${job.error.message} ${job.error.hint}` : job.state === "running" && job.detail;
  return h(
    "div.toast",
    { "data-state": job.state },
    h("b", null, word(job.action), " ", short(job.about), " · ", word(job.state)),
    href && h("a", { href }, t("Open")),
    iconButton("close", t("Dismiss"), () => dismiss(job)),
    text && h("small", null, text),
  );
}

/** Follow the jobs, the hosts that do not answer, and the server itself.
 * @param {Element} tray @param {Element} banner @param {(workspace: string) => void} named */
export function watchServer(tray, banner, named) {
  let isBusy = false;
  refreshTray = watch("overview", new AbortController().signal, {
    ms: () => (isBusy ? 400 : 2000),
    show: ({ workspace, jobs, unreachable }) => {
      named(workspace);
      isBusy = jobs.some((job) => job.state === "running");
      const untold = jobs.filter((job) => !seen.has(job.id) && !waiting.has(job.id));
      for (const job of jobs) waiting.get(job.id)?.(job);
      for (const job of untold) if (job.state === "done") setTimeout(() => dismiss(job), 6000);
      fill(tray, untold.map(toast));
      const problems = Object.entries(unreachable).map(([host, why]) => {
        const title = t("{host} cannot be reached, so its runs may be out of date.", { host });
        const again = button(t("Try again"), () => call("retry", { host }));
        return notice("warn", h("span", null, h("b", null, title), " ", why), again);
      });
      fill(banner, problems);
    },
    offline: true,
    fail: () =>
      fill(banner, notice("bad", t("The server has stopped. Start `gpu-experiment ui`, and open its address."))),
  });
}

/** Start a job that the tray reports on. @param {Order} order */
export async function act(order) {
  await call("act", { order });
  refreshTray();
}

/**
 * Ask before an action. The form stays open until the action has begun, so that an error loses nothing that was typed.
 * @param {{title: string, text?: string, fields?: Child, submit: string, order: (form: FormData) => Order}} form
 */
export function ask({ title, text, fields, submit, order }) {
  const status = h("div", { "aria-live": "polite" });
  const go = h("button.primary", { type: "submit" }, submit);
  const foot = h(
    "footer",
    null,
    button(t("Close"), () => dialog.close()),
    go,
  );
  const form = h("form", null, h("h2", null, title), text && h("p.muted", null, text), fields, status, foot);
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title }, form);
  let jobId = 0;

  /** @param {string} message */
  function fail(message) {
    go.disabled = false;
    fill(status, notice("bad", message));
  }

  /** @param {Job} job */
  function follow(job) {
    if (job.error) {
      waiting.delete(job.id);
      dismiss(job);
      return fail(`${job.error.message} ${job.error.hint}`);
    }
    fill(status, notice("info", job.detail || t("Working…")));
    if (job.state !== "done" && !job.is_study) return;
    if (job.state === "done") dismiss(job); // The page shows its result.
    dialog.close();
    location.hash = (job.action !== "verify" && job.started && resultOf(job)) || location.hash;
    dispatchEvent(new Event("acted"));
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      const job = await call("act", { order: order(new FormData(form)) });
      jobId = job.id;
      if (dialog.open) waiting.set(job.id, follow);
      refreshTray();
    } catch (error) {
      fail(/** @type {Error} */ (error).message);
    }
  });
  dialog.addEventListener("close", () => {
    dialog.remove();
    waiting.delete(jobId);
    refreshTray();
  });
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {string} label @param {string} name @param {Record<string, unknown>} [attributes] */
function field(label, name, attributes) {
  return h("label.field", null, label, h("input", { name, spellcheck: "false", autocomplete: "off", ...attributes }));
}

/** @param {Replies["choices"]["hosts"]} hosts @param {string} [chosen] */
function hostField(hosts, chosen) {
  const isChosen = (/** @type {(typeof hosts)[0]} */ host) => (chosen ? host.name === chosen : host.default);
  const options = hosts.map((host) => h("option", { selected: isChosen(host) }, host.name));
  return h("label.field", null, t("Host"), h("select", { name: "host" }, options));
}

/** Return the fields that differ from how the form began. Parameters are named `set.NAME`.
 * @param {FormData} form @param {Record<string, string | null>} [before] */
function changes(form, before = {}) {
  const changed = [...form].filter(([name, value]) => value !== (before[name] ?? ""));
  const isParameter = (/** @type {[string, unknown]} */ [name]) => name.startsWith("set.");
  const parameters = Object.fromEntries(changed.filter(isParameter).map(([name, value]) => [name.slice(4), value]));
  return { ...Object.fromEntries(changed.filter((entry) => !isParameter(entry))), parameters };
}

/** @param {string} [host] */
export async function askToStart(host) {
  const { hosts, experiments } = await call("choices");
  const usable = experiments.filter((it) => !it.error);
  const group = (/** @type {string} */ label) => {
    const own = usable.filter((it) => it.group === label).map((it) => h("option", null, it.name));
    return h("optgroup", { label }, own);
  };
  const groups = [...new Set(usable.map((it) => it.group))].map(group);
  const choice = h("select", { name: "experiment" }, h("option", { value: "" }, t("A script of my own")), groups);
  const own = h("div.fields");
  const typed = (/** @type {unknown} */ value) => (Array.isArray(value) ? `[${value}]` : String(value));
  const showFields = () => {
    const chosen = usable.find((it) => it.name === choice.value);
    const parameters = Object.entries(chosen?.parameters ?? {});
    const sizes = [["", t("By device")], ...["quick", "full"].map((size) => [size, word(size)])];
    const options = sizes.map(([value, label]) => h("option", { value }, label));
    fill(
      own,
      chosen
        ? h("p.wide.muted", null, said(chosen, "question"))
        : field(t("Script, from the workspace"), "experiment", { required: true, placeholder: "train.py" }),
      chosen?.topics
        ? h("label.field", null, t("Size"), h("select", { name: "size" }, options))
        : field(t("Arguments"), "arguments", { placeholder: "--lr 3e-4" }),
      parameters.map(([name, it]) => field(name, `set.${name}`, { placeholder: typed(it.default) })),
    );
  };
  choice.addEventListener("change", showFields);
  showFields();
  const what = h("label.field", null, t("What to run"), choice);
  const about = h("div.fields", null, field(t("Name (optional)"), "name"), field(t("Purpose (optional)"), "why"));
  ask({
    title: t("New run"),
    fields: [h("div.fields", null, what, hostField(hosts, host)), own, about],
    submit: t("Start"),
    order: (form) => ({ action: "start", ...changes(form) }),
  });
}

/** @param {Run} run @param {"rerun" | "resume"} action */
export async function askToRepeat(run, action) {
  const { hosts } = await call("choices");
  const parameters = Object.entries(run.parameters).map(([name, value]) => [`set.${name}`, value]);
  const before = { ...Object.fromEntries(parameters), arguments: run.arguments, command: run.command, name: run.name };
  const line = run.command
    ? field(t("Command"), "command", { value: run.command })
    : !run.uses_kit && field(t("Arguments"), "arguments", { value: run.arguments });
  const rest = [
    parameters.map(([name, value]) => field(name.slice(4), name, { value })),
    hostField(hosts, run.host),
    field(t("Name (optional)"), "name", { value: run.name, required: Boolean(run.name) }),
    field(t("Purpose (optional)"), "why", { value: action === "resume" && run.why }),
  ];
  const text = {
    rerun: t("This runs the script as it is now, from its start, with this run's other options."),
    resume: t("This runs the script as it is now, in a folder that has the files which this run wrote."),
  };
  ask({
    title: `${word(action)} ${run.experiment}`,
    text: text[action],
    fields: [line, h("div.fields", null, rest)],
    submit: word(action),
    order: (form) => ({ action, run: run.id, ...changes(form, { ...before, why: run.why }) }),
  });
}
