// MEMORY.md, the notes, and search.

import { link, option, setOptions } from "../address.js";
import { call, watch } from "../api.js";
import { fileView, noteView } from "../documents.js";
import { fill, h, notice, searchField } from "../dom.js";
import { ago, t } from "../words.js";

/** @param {AbortSignal} signal */
export function notebookPage(signal) {
  const [list, page, hits] = [h("nav.card.list", { "aria-label": t("Notes") }), h("div"), h("div.stack")];

  /** @param {Replies["search"]["hits"][0]} hit */
  function hitView({ title, text, path, caution, run_id, part_of }) {
    const target = part_of && !part_of.startsWith("patch:") ? ["study", part_of] : ["run", run_id ?? ""];
    const href = run_id ? link(target) : link(["notebook"], { path });
    return h(
      "a.card.hit",
      { href },
      h("b", null, title),
      h("span", null, text),
      h("small.muted", null, caution ?? path),
    );
  }

  /** @param {string} text */
  async function search(text) {
    setOptions({ q: text });
    [page.hidden, hits.hidden] = [Boolean(text.trim()), !text.trim()];
    if (hits.hidden) return;
    const found = await call("search", { text }, signal).then(
      (reply) => (reply.hits.length ? reply.hits.map(hitView) : h("p.empty", null, t("Nothing matches."))),
      (error) => notice("warn", error.message),
    );
    if (option("q") === text) fill(hits, found);
  }

  watch("notes", signal, {
    ms: () => 5000,
    show: (notes) => {
      const chosen = option("path") || notes[0]?.path;
      const entry = (/** @type {(typeof notes)[0]} */ { path, title, modified_at }) => {
        const about = h("small", null, path.replace(/^notebook\/(experiments\/)?/, ""), " · ", ago(1000 * modified_at));
        return h(
          "a.two-lines",
          { href: link(["notebook"], { path }), "aria-current": path === chosen && "true" },
          title,
          about,
        );
      };
      fill(list, notes.map(entry));
      list.hidden = !notes.length;
      if (!chosen) fill(page, h("p.empty", null, t("Each run writes a note, and its findings go in MEMORY.md.")));
      else if (!page.querySelector(".card")) fill(page, (chosen.endsWith(".md") ? noteView : fileView)(chosen, signal));
    },
    fail: (error) => fill(page, notice("bad", error.message)),
  });
  search(option("q"));
  return [
    h("header.title", null, h("h1", null, t("Notebook"))),
    h("div.toolbar", null, searchField(t("Search notes and findings"), option("q"), search)),
    h("div.split", null, list, h("div", null, hits, page)),
  ];
}
