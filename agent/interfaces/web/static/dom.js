// Builds elements. Text only ever becomes text nodes, so nothing that a script wrote can become markup.

/**
 * Make an element from a tag with classes, such as "p.muted". Attributes that start with "on" are listeners.
 * @template {string} T
 * @param {T} tag
 * @param {Record<string, unknown> | null} [attributes]
 * @param {Child[]} children
 * @returns {ElementOf<T>}
 */
export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(key.slice(2), /** @type {EventListener} */ (value));
    else if (value != null && value !== false) element.setAttribute(key, value === true ? "" : String(value));
  }
  element.append(...nodes(children));
  return /** @type {ElementOf<T>} */ (element);
}

/** @param {Child[]} children @returns {(Node | string)[]} */
function nodes(children) {
  return children.flatMap((child) => {
    if (Array.isArray(child)) return nodes(child);
    return child == null || child === false ? [] : [child instanceof Node ? child : String(child)];
  });
}

/** Redraw a part of the page, and give the keyboard's focus back to the same control.
 * @param {Element} parent @param {() => void} redraw */
export function keepingFocus(parent, redraw) {
  const name = (/** @type {Element} */ it) =>
    it.getAttribute("aria-label") ?? it.getAttribute("href") ?? it.textContent;
  const active = document.activeElement;
  const had = active && parent.contains(active) ? active : null;
  redraw();
  if (had && !had.isConnected) {
    const again = [...parent.querySelectorAll(had.tagName)].find((it) => name(it) === name(had));
    if (again instanceof HTMLElement) again.focus({ preventScroll: true });
  }
}

/** Tables and patches stay scrolled to where they were. @param {Element} parent @param {Child[]} children */
export function fill(parent, ...children) {
  const boxes = () => [...parent.querySelectorAll(".scrolls, details[open] .patch")];
  const places = boxes().map((box) => ({ left: box.scrollLeft, top: box.scrollTop }));
  keepingFocus(parent, () => parent.replaceChildren(...nodes(children)));
  for (const [at, box] of boxes().slice(0, places.length).entries()) box.scrollTo(places[at]);
}

const ICONS = {
  runs: "M4 6h16M4 12h16M4 18h16M9 6v12",
  studies: "M9 3h6M10 3v6l-5 9.500A1.700 1.700 0 0 0 6.500 21h11a1.700 1.700 0 0 0 1.500-2.500L14 9V3M7.500 15h9",
  hosts: "M6 6h12v12H6zM10 10h4v4h-4zM9 3v3M15 3v3M9 18v3M15 18v3M3 9h3M3 15h3M18 9h3M18 15h3",
  notebook: "M6 3h13v18H6zM4 8h4M4 12h4M4 16h4M11 8h5",
  theme: "M12 3a9 9 0 1 0 9 9 7 7 0 0 1-9-9z",
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  reset: "M4 9V4h5M20 9V4h-5M4 15v5h5M20 15v5h-5",
  close: "M6 6l12 12M18 6L6 18",
};

/** @param {keyof typeof ICONS} name */
export function icon(name) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.appendChild(document.createElementNS(svg.namespaceURI, "path")).setAttribute("d", ICONS[name]);
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  return svg;
}

/** @param {Child} label @param {() => unknown} onclick @param {string} [look] */
export function button(label, onclick, look) {
  return h("button", { type: "button", class: look, onclick }, label);
}

/** @param {keyof typeof ICONS} name @param {string} label @param {() => unknown} onclick */
export function iconButton(name, label, onclick) {
  return h("button.quiet.square", { type: "button", "aria-label": label, title: label, onclick }, icon(name));
}

/** A text field that reports what was typed after a pause, or on Enter.
 * @param {string} label @param {string} value @param {(text: string) => void} changed @param {string} [example] */
export function searchField(label, value, changed, example = label) {
  const field = h("input", { type: "search", value, "aria-label": label, placeholder: example, spellcheck: "false" });
  let timer = 0;
  const report = (/** @type {number} */ ms) => {
    clearTimeout(timer);
    timer = setTimeout(() => field.isConnected && changed(field.value), ms);
  };
  field.addEventListener("input", () => report(300));
  field.addEventListener("keydown", (event) => event.key === "Enter" && report(0));
  return field;
}

/** @param {string} label @param {boolean} checked @param {(on: boolean) => void} changed */
export function toggle(label, checked, changed) {
  const box = h("input", { type: "checkbox", checked, onchange: () => changed(box.checked) });
  return h("label.toggle", null, box, label);
}

/** @param {Child} title @param {Child[]} content */
export function card(title, ...content) {
  return h("section.card", null, title ? h("h2", null, title) : null, content);
}

/** @param {string} label @param {Child} value @param {Child} [remark] */
export function tile(label, value, remark) {
  return h("div.card.tile", null, h("span.muted", null, label), h("b", null, value), h("small.muted", null, remark));
}

/** A small table that needs no sorting or paging. @param {string[]} header @param {Child[][]} rows */
export function plainTable(header, rows) {
  const cells = (/** @type {string} */ tag, /** @type {Child[]} */ row) => row.map((cell) => h(tag, null, cell));
  const body = rows.map((row) => h("tr", null, cells("td", row)));
  const head = header.length > 0 && h("thead", null, h("tr", null, cells("th", header)));
  return h("div.scrolls", { tabindex: 0 }, h("table.plain", null, head, h("tbody", null, body)));
}

/** @param {"warn" | "bad" | "info"} tone @param {Child[]} content */
export function notice(tone, ...content) {
  return h(`div.notice.${tone}`, { role: tone === "bad" ? "alert" : "status" }, content);
}

/** @param {Blob} blob @param {string} name */
export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
