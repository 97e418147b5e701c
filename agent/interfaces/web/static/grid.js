// The table of runs. DataTables shows, pages and takes the sorting; the server chooses the rows and the columns.

import { link, option, setOptions } from "./address.js";
import { watch } from "./api.js";
import { colorAt } from "./curves.js";
import { fill, h, keepingFocus } from "./dom.js";
import { ago, badge, badges, lang, length, runCount, short, t, word } from "./words.js";

const PAGE_ROWS = 50;

/** @param {Record<string, string>} cells */
const pairs = (cells) => Object.entries(cells).map(([name, text]) => h("span.pair", null, h("i", null, name), text));

/** @param {Row} row */
function nameCell(row) {
  const href = link(row.study ? ["study", row.study] : ["run", row.id]);
  const name = row.state === "damaged" ? row.name : h("a", { href }, row.name);
  const tag = row.study
    ? h("span.count", null, word(row.kind ?? "study"), " · ", runCount(row.count))
    : h("code", null, short(row.id));
  const remark = row.why ?? (row.state === "succeeded" ? null : row.reason);
  return [
    name,
    tag,
    row.is_patched && h("span.count", null, t("patched")),
    remark && h("small", { title: remark }, remark),
  ];
}

/** @param {Row} row */
function stateCell(row) {
  if (row.study && Object.keys(row.states).length > 1) return badges(row.states);
  const done = row.progress === null ? "" : ` ${Math.round(100 * row.progress)}%`;
  const state = row.shown_state ?? row.state;
  return badge(state, word(state) + done);
}

export class Grid {
  /** @type {Replies["table"] | null} */
  shown = null;
  /** @type {Library} */
  table = null;
  layout = "";
  node = h("div.card.grid", { "aria-busy": "true" });

  /** @param {AbortSignal} signal
   * @param {{selected: () => string[], select: (runs: string[], on: boolean) => void,
   *   shown: (reply: Replies["table"]) => void, fail: (error: Error) => void}} owner */
  constructor(signal, owner) {
    this.owner = owner;
    const library = import(String("/lib/datatables.js"));
    this.refresh = watch("table", signal, {
      args: () => ({ query: this.query(), have: this.shown?.rows.map((row) => row.version) ?? [] }),
      ms: () => 1500,
      show: async (reply) => {
        const held = new Map(this.shown?.rows.map((row) => [row.version, row]));
        const before = JSON.stringify(this.shown);
        this.shown = { ...reply, rows: reply.rows.map((row) => held.get(row.version) ?? row) };
        if (reply.total && !reply.rows.length) return this.change({ page: null });
        owner.shown(this.shown);
        const DataTable = (await library).jQuery.fn.dataTable;
        if (!signal.aborted && (!this.table || before !== JSON.stringify(this.shown))) this.draw(DataTable, this.shown);
      },
      fail: owner.fail,
    });
    signal.addEventListener("abort", () => this.table?.destroy(true));
  }

  query() {
    const { where, q, sort, columns, flat, page } = Object.fromEntries(
      ["where", "q", "sort", "columns", "flat", "page"].map((name) => [name, option(name)]),
    );
    return {
      where,
      search: q,
      sort: sort || null,
      columns: columns ? columns.split("\n") : null,
      fold: !flat,
      lenient: true,
      offset: PAGE_ROWS * Math.max(Math.floor(Number(page)) - 1 || 0, 0),
      limit: PAGE_ROWS,
      lang,
    };
  }

  /** @param {Parameters<typeof setOptions>[0]} options */
  change(options) {
    setOptions({ page: null, ...options });
    this.refresh();
  }

  /** @param {Replies["table"]} shown @returns {{key?: string, title: Child, look: string, cell: (row: Row) => Child}[]} */
  columnsOf({ columns, rows }) {
    const box = (/** @type {string} */ label, /** @type {() => string[]} */ runs, /** @type {string} */ id) => {
      const onchange = () => this.owner.select(runs(), input.checked);
      const input = h("input", { type: "checkbox", "aria-label": label, "data-id": id, onchange });
      return h("label", null, input);
    };
    const own = columns.map(({ key, label, kind }) => ({
      key,
      title: kind === "fact" ? word(label) : label,
      look: kind,
      cell: (/** @type {Row} */ row) => row.cells[key] ?? h("span.none", null, "–"),
    }));
    const others = (/** @type {"other_settings" | "other_figures"} */ name, /** @type {string} */ title) =>
      rows.some((row) => Object.keys(row[name]).length)
        ? [{ title, look: "others", cell: (/** @type {Row} */ row) => pairs(row[name]) }]
        : [];
    return [
      {
        title: box(t("Select all on this page"), () => this.runsOf("*"), "*"),
        look: "pick",
        cell: (row) =>
          row.runs.length > 0 && box(`${t("Select")} ${row.name} ${short(row.id)}`, () => row.runs, row.id),
      },
      { key: "name", title: t("name"), look: "name", cell: nameCell },
      { key: "state", title: t("state"), look: "state", cell: stateCell },
      ...own.filter(({ look }) => look !== "fact"),
      ...others("other_settings", t("other settings")),
      ...others("other_figures", t("other findings")),
      { key: "age", title: t("age"), look: "fact", cell: (row) => ago(row.created_at) },
      { key: "duration", title: t("duration"), look: "fact", cell: length },
      ...own.filter(({ look }) => look === "fact"),
    ];
  }

  /** @param {string} id A row's, or * for all. */
  runsOf(id) {
    return this.shown?.rows.flatMap((row) => (id === "*" || row.id === id ? row.runs : [])) ?? [];
  }

  /** @param {Library} DataTable @param {Replies["table"]} shown */
  draw(DataTable, shown) {
    const columns = this.columnsOf(shown);
    const layout = JSON.stringify([columns.map(({ key, look }) => [key, look]), this.query().offset]);
    const scrolled = this.node.querySelector(".dt-layout-table");
    const [left, top] = [scrolled?.scrollLeft ?? 0, scrolled?.scrollTop ?? 0];
    keepingFocus(this.node, () => {
      if (layout === this.layout) this.table.draw(false);
      else this.build(DataTable, columns, shown);
    });
    this.node.querySelector(".dt-layout-table")?.scrollTo(left, layout === this.layout ? top : 0);
    this.layout = layout;
    this.node.setAttribute("aria-busy", "false");
  }

  /** @param {Library} DataTable @param {ReturnType<Grid["columnsOf"]>} columns @param {Replies["table"]} first */
  build(DataTable, columns, first) {
    this.table?.destroy(true);
    // DataTables would take a `title` for HTML, so the header is made here.
    const header = columns.map(({ title }) => h("th", { scope: "col" }, title));
    const element = h("table", { "aria-label": t("Runs") }, h("thead", null, h("tr", null, header)));
    fill(this.node, element);
    const [key, descends] = first.order ?? [];
    const sorted = columns.findIndex((column) => key && column.key === key);
    const isBestHighest = (/** @type {string | undefined} */ name) =>
      first.columns.some((column) => column.key === name && column.better === "higher");
    /** @type {string | undefined} */
    let order;
    this.table = new DataTable(element, {
      serverSide: true,
      autoWidth: false,
      orderMulti: false,
      pageLength: PAGE_ROWS,
      displayStart: this.query().offset,
      order: sorted < 0 ? [] : [[sorted, descends ? "desc" : "asc"]],
      layout: { topStart: null, topEnd: null, bottomStart: "info", bottomEnd: { paging: { firstLast: false } } },
      language: {
        info: t("_START_–_END_ of _TOTAL_"),
        infoEmpty: "",
        emptyTable: t("Nothing matches."),
        aria: { orderable: ` ${t("Sort")}`, orderableReverse: ` ${t("Sort")}`, orderableRemove: ` ${t("Sort")}` },
      },
      columns: columns.map(({ key, look, cell }) => ({
        data: null,
        type: "string",
        className: look,
        orderable: Boolean(key),
        orderSequence: isBestHighest(key) ? ["desc", "asc", ""] : ["asc", "desc", ""],
        render: (/** @type {Row} */ row, /** @type {string} */ use) =>
          use === "display" ? h("div", null, cell(row)) : "",
      })),
      createdRow: (/** @type {Element} */ tr, /** @type {Row} */ row) => tr.setAttribute("data-state", row.state),
      drawCallback: () => this.showSelection(),
      ajax: (/** @type {Library} */ asked, /** @type {Library} */ reply) => {
        const [by] = asked.order;
        const wanted = by?.dir ? `${columns[by.column].key}:${by.dir}` : "";
        const page = asked.start / PAGE_ROWS + 1;
        if (order !== undefined && wanted !== order) this.change({ sort: wanted });
        else if (asked.start !== this.query().offset) this.change({ page: page > 1 && page });
        order = wanted;
        const { rows, total } = this.shown ?? first;
        reply({ draw: asked.draw, data: rows, recordsTotal: total, recordsFiltered: total });
      },
    });
  }

  /** A selected run's box has the colour of its curves. */
  showSelection() {
    const selected = this.owner.selected();
    for (const box of this.node.querySelectorAll("input")) {
      const runs = this.runsOf(box.dataset.id ?? "");
      const count = runs.filter((id) => selected.includes(id)).length;
      box.checked = count > 0 && count === runs.length;
      box.indeterminate = count > 0 && !box.checked;
      box.style.accentColor = count && runs.length === 1 ? colorAt(selected.indexOf(runs[0])) : "";
    }
  }
}
