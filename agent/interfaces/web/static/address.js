// All that a view shows is in its address, after the #, so that it survives a reload.

export function address() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return { path, query: new URLSearchParams(query.join("?")) };
}

/** @param {string} name */
export const option = (name) => address().query.get(name) ?? "";

/** Change the address without leaving the view. An empty value removes its option.
 * @param {Record<string, string | number | false | null>} options */
export function setOptions(options) {
  const { path, query } = address();
  for (const [name, value] of Object.entries(options)) {
    if (value) query.set(name, String(value));
    else query.delete(name);
  }
  history.replaceState(null, "", `#${path || "/runs"}${query.size ? `?${query}` : ""}`);
}

/** @param {string[]} parts @param {Record<string, string>} [options] */
export function link(parts, options) {
  return `#/${parts.map(encodeURIComponent).join("/")}${options ? `?${new URLSearchParams(options)}` : ""}`;
}
