// Notes, files and patches.

import { call, watch } from "./api.js";
import { fill, h, notice } from "./dom.js";
import { bytes, t } from "./words.js";

/** The server has made this HTML from Markdown, with any HTML in the note escaped.
 * @param {string} html @param {AbortSignal} signal */
function rendered(html, signal) {
  const article = h("article.prose");
  article.innerHTML = html;
  for (const image of article.querySelectorAll("img")) {
    const path = image.dataset.path;
    if (path)
      call("file", { path }, signal).then(
        (file) => image.setAttribute("src", file.image ?? ""),
        () => {},
      );
  }
  return article;
}

/** A note that stays up to date, with a form for the user's own words.
 * @param {string} wanted A run's id, or a path. @param {AbortSignal} signal */
export function noteView(wanted, signal) {
  const [body, path, status] = [h("div"), h("code"), h("div")];
  const words = h("textarea", { rows: 3, required: true, maxlength: 20_000 });
  const draft = `draft ${wanted}`;
  words.value = sessionStorage.getItem(draft) ?? "";
  words.addEventListener("input", () => sessionStorage.setItem(draft, words.value));
  const go = h("button.primary", { type: "submit" }, t("Add to the note"));
  const foot = h("footer", null, h("small.muted", null, t("It goes at the end of"), " ", path), go);
  const form = h("form.own", { hidden: true }, h("label.field", null, t("Your own words"), words), status, foot);
  const refresh = watch("note", signal, {
    args: () => ({ wanted }),
    ms: () => 4000,
    show: (note) => {
      const own =
        note.own_html && h("section.own", null, h("h2", null, t("My notes")), rendered(note.own_html, signal));
      fill(body, rendered(note.html, signal), own);
      fill(path, note.shared_path ?? note.path);
      form.hidden = false;
    },
    fail: (error) => fill(body, notice("warn", error.message)),
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await call("add_to_note", { wanted, words: words.value });
      words.value = "";
      sessionStorage.removeItem(draft);
      fill(status);
      refresh();
    } catch (error) {
      fill(status, notice("bad", /** @type {Error} */ (error).message));
    }
    go.disabled = false;
  });
  return h("section.card.note", null, body, form);
}

/** @param {string} patch */
export function patchView(patch) {
  const looks = /** @type {Record<string, string>} */ ({ "+": "added", "-": "removed", "@": "hunk" });
  const isHeader = /^(diff --git |new file mode |(--- a|\+\+\+ b)\/|(---|\+\+\+) \/dev\/null)/;
  const shown = (/** @type {string} */ line) =>
    h("span", { class: isHeader.test(line) ? "hunk" : looks[line[0]] }, `${line}\n`);
  return h("pre.patch", { tabindex: 0 }, patch.trimEnd().split("\n").map(shown));
}

/** An image, or text. HTML stays text. @param {string} path @param {AbortSignal} signal */
export function fileView(path, signal) {
  const node = h("section.card.file", { "aria-busy": "true" });

  /** @param {Replies["file"]} file */
  function content({ image, text }) {
    if (image) return h("img", { src: image, alt: path });
    if (text === null) return h("p.empty", null, t("This file is not text or a small image."));
    if (/\.(diff|patch)$/.test(path)) return patchView(text);
    const count = text.trimEnd().split("\n").length;
    const numbers = Array.from({ length: count }, (_, at) => at + 1).join("\n");
    return h("div.numbered", { tabindex: 0 }, h("pre", { "aria-hidden": "true" }, numbers), h("pre", null, text));
  }

  call("file", { path }, signal)
    .then((file) => {
      const header = h("header", null, h("code", null, path), h("span.muted", null, bytes(file.bytes)));
      fill(node, header, content(file), file.truncated && file.text && notice("info", t("Only its start is shown.")));
    })
    .catch((error) => fill(node, notice("warn", error.message)))
    .finally(() => node.setAttribute("aria-busy", "false"));
  return node;
}
