// A run's log, which grows as the run prints.

import { call, watch } from "./api.js";
import { button, fill, h, notice } from "./dom.js";
import { t } from "./words.js";

const MAX_CHARS = 1_000_000;

/** @param {string} id @param {AbortSignal} signal */
export function logView(id, signal) {
  const [whole, open, status] = [h("span"), h("span"), h("div")];
  const earlier = button(t("Show earlier lines"), showEarlier, "quiet");
  const screen = h("pre.log", { tabindex: 0, "aria-label": t("Log"), "data-empty": t("No output.") }, whole, open);
  /** The pieces that are shown, oldest first. @type {{start: number, node: Text}[]} */
  let pieces = [];
  /** @type {number | null} */
  let after = null;
  let isEnded = false;
  earlier.hidden = true;

  /** @param {Replies["log"]} log */
  const piece = ({ start, lines }) => ({ start, node: new Text(lines.map((line) => `${line}\n`).join("")) });

  async function showEarlier() {
    const first = piece(await call("log", { id, before: pieces[0].start }, signal));
    const height = screen.scrollHeight;
    pieces.unshift(first);
    whole.prepend(first.node);
    screen.scrollTop += screen.scrollHeight - height;
    earlier.hidden = first.start === 0;
  }

  watch("log", signal, {
    args: () => ({ id, after }),
    ms: () => (isEnded ? 10_000 : 600),
    show: (log) => {
      const isAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 40;
      if (after !== null && log.start !== after) pieces = []; // More was printed than one reply holds.
      if (!pieces.length) fill(whole);
      if (log.lines.length || !pieces.length) {
        const next = piece(log);
        pieces.push(next);
        whole.append(next.node);
      }
      while (isAtEnd && pieces.length > 1 && log.end - pieces[0].start > MAX_CHARS) pieces.shift()?.node.remove();
      [after, isEnded, earlier.hidden] = [log.end, log.ended, pieces[0].start === 0];
      if (open.textContent !== log.open_line) open.textContent = log.open_line;
      screen.classList.toggle("blank", log.end === 0 && !log.open_line);
      fill(status);
      if (isAtEnd) screen.scrollTop = screen.scrollHeight;
    },
    fail: (error) => fill(status, notice("bad", error.message)),
  });
  return h("section.card.flush", null, status, earlier, screen);
}
