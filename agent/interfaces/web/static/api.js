// Calls to the server. The token goes in a header, from storage that only this port's pages can read.

const given = document.querySelector("meta[name=token]")?.getAttribute("content");
if (given) {
  localStorage.setItem("token", given);
  history.replaceState(null, "", `/${location.hash}`);
}

// A control that is redrawn between press and release would lose its click.
let released = Promise.resolve();
addEventListener("pointerdown", () => {
  released = new Promise((resolve) => {
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => setTimeout(resolve), { once: true });
    setTimeout(resolve, 1000); // A menu may take the release.
  });
});

export class Failure extends Error {
  /** @param {{kind: string, message: string, hint: string}} error */
  constructor({ kind, message, hint }) {
    super(`${message} ${hint}`);
    this.kind = kind;
  }
}

/** @param {string} name @param {object} args @param {AbortSignal} [signal] @param {string} [have] */
async function post(name, args, signal, have = "") {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, "X-Have": have };
  const reply = await fetch(`/api/${name}`, { method: "POST", headers, body: JSON.stringify(args), signal });
  if (reply.status === 400) throw new Failure((await reply.json()).error);
  if (reply.status === 401) throw new Failure({ kind: "token", message: await reply.text(), hint: "" });
  if (!reply.ok) throw new Failure({ kind: "server", message: `${reply.status}`, hint: await reply.text() });
  return reply;
}

/** @template {keyof Replies} N @param {N} name @param {object} [args] @param {AbortSignal} [signal]
 * @returns {Promise<Replies[N]>} */
export async function call(name, args = {}, signal = undefined) {
  return (await post(name, args, signal)).json();
}

/** @param {"table_csv" | "curves_csv"} name @param {object} args */
export async function download(name, args) {
  return (await post(name, args)).blob();
}

/**
 * Ask again and again while the page is visible, and `show` each reply that differs from the last.
 * `fail` gets the server's refusals. When the server is gone, the page's banner says so.
 * @template {keyof Replies} N
 * @param {N} name
 * @param {AbortSignal} signal
 * @param {{args?: () => object, ms: (tookMs: number) => number, show: (reply: Replies[N]) => unknown,
 *   fail: (error: Error) => void, offline?: boolean}} how
 * @returns {() => void} Asks at once, in place of any call under way.
 */
export function watch(name, signal, { args = () => ({}), ms, show, fail, offline }) {
  let [have, timer, current] = ["", 0, new AbortController()];

  async function ask() {
    clearTimeout(timer);
    current.abort();
    current = new AbortController();
    const own = AbortSignal.any([signal, current.signal]);
    const began = performance.now();
    try {
      const reply = await post(name, args(), own, have);
      if (reply.status !== 204) {
        const data = await reply.json();
        await released;
        if (own.aborted) return;
        have = reply.headers.get("X-Version") ?? "";
        await show(data);
      }
    } catch (error) {
      have = "";
      const isOffline = error instanceof TypeError && /fetch|network|load failed/i.test(error.message);
      if (!own.aborted && (offline || !isOffline)) fail(/** @type {Error} */ (error));
    }
    if (!own.aborted) timer = setTimeout(() => document.hidden || ask(), ms(performance.now() - began));
  }

  document.addEventListener("visibilitychange", () => document.hidden || ask(), { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  queueMicrotask(ask);
  return () => {
    have = "";
    ask();
  };
}
