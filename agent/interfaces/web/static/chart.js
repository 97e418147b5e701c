// One chart. BokehJS draws it and takes the drag that zooms; this adds the readout, the keys and the export.

import { button, fill, h, iconButton, notice, save } from "./dom.js";
import { digits, t, word } from "./words.js";

const MAX_IN_READOUT = 8;

/** @type {Promise<unknown> | undefined} */
let loading;

export function loadCharts() {
  const load = (/** @type {string} */ src) =>
    new Promise((onload, onerror) => {
      const script = h("script", { src, onload, onerror });
      script.async = false; // Fetched together, and run in order.
      document.head.append(script);
    });
  loading ??= Promise.all([load("/lib/bokeh.js"), load("/lib/bokeh-api.js")]);
  return loading;
}

/** @param {string} name */
const style = (name) => getComputedStyle(document.body).getPropertyValue(name);

/** Return the place of the value nearest to `x` in an ascending list. @param {number[]} xs @param {number} x */
function nearest(xs, x) {
  let [low, high] = [0, xs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (xs[middle] < x) low = middle;
    else high = middle;
  }
  return x - xs[low] <= xs[high] - x ? low : high;
}

/** Return a range with a margin around the values. @param {number[][]} lists @param {number} margin @param {boolean} log */
function extent(lists, margin, log = false) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of lists) {
    for (const value of list) {
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  if (low > high) return [1, 10];
  if (log) [low, high] = [Math.log(low), Math.log(high)];
  const pad = (high - low) * margin || (high > low ? 0 : Math.abs(high) * 0.05 || 1);
  return [low - pad, high + pad].map((end) => (log ? Math.exp(end) : end));
}

export class Chart {
  /** @type {Drawn[]} */
  lines = [];
  /** @type {number[] | null} The range of x, and perhaps that of y. */
  zoom = null;
  /** @type {Library} */
  plot = null;
  /** @type {Library} */
  view = null;
  look = "";
  /** The ranges as last set here, by which a change from the user's drag is told. @type {number[]} */
  fitted = [];
  cursor = 0.5;

  /** @param {string} key @param {string} title @param {(zoom: number[] | null) => void} zoomed @param {() => void} csv */
  constructor(key, title, zoomed, csv) {
    this.key = key;
    this.title = title;
    this.zoomed = zoomed;
    this.canvas = h("div.canvas");
    this.rule = h("div.rule", { hidden: true });
    this.readout = h("div.readout", { hidden: true, "aria-live": "polite" });
    this.caption = h("div.caption");
    this.heading = h("h3", null, title);
    const help = t(
      "Drag to zoom, and double-click to see all. Keys: ← → read values, + − zoom, Shift ← → move, 0 resets.",
    );
    this.area = h(
      "div.area",
      {
        tabindex: 0,
        role: "application",
        "aria-label": `${title}. ${help}`,
        onpointermove: (/** @type {PointerEvent} */ event) => this.point(event),
        onpointerdown: (/** @type {PointerEvent} */ event) => this.point(event),
        onpointerleave: (/** @type {PointerEvent} */ event) => event.pointerType === "mouse" && this.hide(),
        onblur: () => this.hide(),
        ondblclick: () => zoomed(null),
        onkeydown: (/** @type {KeyboardEvent} */ event) => this.press(event),
      },
      this.canvas,
      this.rule,
      this.readout,
    );
    const tools = h(
      "div.tools",
      { title: help },
      iconButton("plus", t("Zoom in"), () => this.scale(0.5)),
      iconButton("minus", t("Zoom out"), () => this.scale(2)),
      iconButton("reset", t("Show all"), () => zoomed(null)),
      button("PNG", () => this.exportImage(), "quiet"),
      button("CSV", csv, "quiet"),
    );
    const header = h("header", null, this.heading, tools);
    this.node = h("figure.card.chart", { "data-key": key, "aria-busy": "true" }, header, this.area, this.caption);
  }

  /** @param {Drawn[]} lines @param {number[] | null} zoom @param {boolean} log */
  async draw(lines, zoom, log) {
    [this.lines, this.zoom] = [lines, zoom];
    await loadCharts();
    const look = `${log} ${style("--line")}`; // Bokeh cannot change a scale, and its canvas does not follow the theme.
    const isNew = look !== this.look;
    if (isNew) this.build(log);
    this.look = look;
    this.update(log);
    if (isNew) {
      const plot = this.plot;
      const view = await Bokeh.Plotting.show(plot, this.canvas);
      if (plot !== this.plot) return view.remove();
      this.view = view;
      await view.ready;
    }
    this.node.setAttribute("aria-busy", "false");
  }

  /** @param {boolean} log */
  build(log) {
    this.remove();
    // On a touch screen a drag scrolls the page, and the buttons zoom.
    const drag = matchMedia("(pointer: coarse)").matches ? [] : [new Bokeh.BoxZoomTool({ dimensions: "auto" })];
    const plot = Bokeh.Plotting.figure({
      sizing_mode: "stretch_both",
      toolbar_location: null,
      tools: drag,
      x_range: new Bokeh.Range1d({ start: 0, end: 1 }),
      y_range: new Bokeh.Range1d({ start: 1, end: 10 }),
      y_axis_type: log ? "log" : "linear",
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_left: 44,
      min_border_right: 16,
    });
    for (const axis of [...plot.xaxes, ...plot.yaxes]) {
      const text = { major_label_text_color: style("--muted"), major_label_text_font: style("font-family") };
      axis.setv({ axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, ...text });
      axis.ticker.desired_num_ticks = 5;
    }
    if (log) plot.yaxes[0].formatter.min_exponent = 4;
    plot.xaxes[0].formatter.use_scientific = false;
    for (const grid of plot.center) grid.grid_line_color = style("--grid");
    const field = (/** @type {string} */ name) => ({ field: name });
    const source = new Bokeh.ColumnDataSource({ data: { xs: [], ys: [], color: [], alpha: [], width: [] } });
    const dots = new Bokeh.ColumnDataSource({ data: { x: [], y: [], color: [] } });
    const stroke = { line_color: field("color"), line_alpha: field("alpha"), line_width: field("width") };
    plot.multi_line(field("xs"), field("ys"), { source, ...stroke, line_join: "bevel" });
    plot.scatter(field("x"), field("y"), { source: dots, size: 5, fill_color: field("color"), line_color: null });
    for (const range of [plot.x_range, plot.y_range]) range.change.connect(() => setTimeout(() => this.dragged()));
    this.plot = plot;
    this.source = source;
    this.dots = dots;
  }

  /** @param {boolean} log */
  update(log) {
    const { lines, zoom, plot } = this;
    const usable = (/** @type {(number | null)[]} */ ys) => ys.map((y) => (y === null || (log && y <= 0) ? NaN : y));
    const raw = lines.map((line) => ({ line, ys: usable(line.y), alpha: line.smooth ? 0.22 : 1, width: 1 }));
    const smooth = lines.flatMap((line) =>
      line.smooth ? [{ line, ys: usable(line.smooth), alpha: 1, width: 2 }] : [],
    );
    const strokes = [...raw, ...smooth];
    const ends = smooth.length ? smooth : raw;
    this.source.data = {
      xs: strokes.map(({ line }) => line.x),
      ys: strokes.map(({ ys }) => ys),
      color: strokes.map(({ line }) => line.color),
      alpha: strokes.map(({ line, alpha }) => alpha * (line.faded ? 0.12 : 1)),
      width: strokes.map(({ line, width }) => (line.x.length < 200 && !line.smooth ? 2 : width)),
    };
    this.dots.data = {
      x: ends.map(({ line }) => line.x.at(-1)),
      y: ends.map(({ ys }) => ys.at(-1)),
      color: ends.map(({ line }) => line.color),
    };
    const allX = lines.map((line) => line.x);
    const allY = raw.map(({ ys }) => ys);
    const [start, end] = zoom ?? extent(allX, 0.01);
    const [low, high] = zoom?.length === 4 && !(log && zoom[2] <= 0) ? zoom.slice(2) : extent(allY, 0.05, log);
    this.fitted = [start, end, low, high];
    plot.x_range.setv({ start, end });
    plot.y_range.setv({ start: low, end: high });
    this.describe(log);
  }

  /** @param {boolean} log */
  describe(log) {
    const { lines } = this;
    const each = (/** @type {"axis" | "unit"} */ name) => [...new Set(lines.map((line) => line[name]))];
    const units = each("unit").filter(Boolean);
    fill(this.heading, this.title, units.length > 0 && h("span.muted", null, ` ${units.join(", ")}`));
    const broken = lines.filter((line) => line.y.includes(null));
    const firstGap = (/** @type {Drawn} */ line) => `${line.label} (${digits(line.x[line.y.indexOf(null)])})`;
    const warnings = [
      broken.length > 0 && t("NaN or missing: {runs}", { runs: broken.slice(0, 3).map(firstGap).join(", ") }),
      (units.length > 1 || each("axis").length > 1) && t("These runs have different units or axes."),
      log && lines.some((line) => line.y.some((y) => y !== null && y <= 0)) && t("Values of 0 or less are left out."),
      lines.some((line) => line.estimated) && t("Estimated: the points have no times, so they are spread evenly."),
    ];
    const axes = each("axis").map((axis) => (axis ? word(axis) : t("count")));
    fill(
      this.caption,
      axes.join(", "),
      warnings.map((text) => text && notice("warn", text)),
    );
  }

  dragged() {
    if (!this.plot) return;
    const { x_range: x, y_range: y } = this.plot;
    const now = [x.start, x.end, y.start, y.end];
    const moved = (/** @type {number} */ at) =>
      Math.abs(now[at] - this.fitted[at]) > 1e-3 * Math.abs(now[at | 1] - now[at & 2]);
    if (![0, 1, 2, 3].some(moved)) return;
    const zoom = moved(2) || moved(3) ? now : now.slice(0, 2);
    this.fitted = now;
    this.zoomed(zoom);
  }

  /** Zoom about the cursor, and move by a share of the width. @param {number} factor @param {number} [shift] */
  scale(factor, shift = 0) {
    const [start, end] = this.fitted;
    const centre = start + (end - start) * this.cursor;
    this.zoomed([start, end].map((edge) => centre + (edge - centre) * factor + (end - start) * shift));
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const side = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (side && event.shiftKey) this.scale(1, side / 4);
    else if (side) this.read(this.cursor + side / 50);
    else if (event.key === "Home" || event.key === "End") this.read(event.key === "End" ? 1 : 0);
    else if (event.key === "+" || event.key === "=") this.scale(0.5);
    else if (event.key === "-") this.scale(2);
    else if (event.key === "0") this.zoomed(null);
    else return;
    event.preventDefault();
  }

  /** @param {PointerEvent} event */
  point(event) {
    if (!this.view) return;
    const [box, { frame }] = [this.canvas.getBoundingClientRect(), this.view];
    const share = (event.clientX - box.left - frame.bbox.left) / frame.bbox.width;
    this.read(share, frame.y_scale.invert(event.clientY - box.top));
  }

  /** Show the values at a share of the width. Of many lines, show those nearest to `y`.
   * @param {number} share @param {number} [y] */
  read(share, y = 0) {
    if (!this.view || !this.lines.length) return;
    this.cursor = Math.min(Math.max(share, 0), 1);
    const x = this.fitted[0] + (this.fitted[1] - this.fitted[0]) * this.cursor;
    const points = this.lines.map((line) => {
      const at = nearest(line.x, x);
      return { line, at, height: (line.smooth ?? line.y)[at] ?? Number.MAX_VALUE };
    });
    const shown = points.sort((a, b) => Math.abs(a.height - y) - Math.abs(b.height - y)).slice(0, MAX_IN_READOUT);
    const rows = shown
      .sort((a, b) => b.height - a.height)
      .flatMap(({ line, at }) => [
        h("span.swatch", { style: `background:${line.color}` }),
        h("span.name", null, line.label),
        h("b", null, digits(line.y[at])),
        h("span.muted", null, line.smooth && `≈ ${digits(line.smooth[at])} `, `@ ${digits(line.x[at])}`),
      ]);
    fill(this.readout, rows);
    const { left, width, top, height } = this.view.frame.bbox;
    const place = left + width * this.cursor;
    this.rule.hidden = this.readout.hidden = false;
    this.rule.style.cssText = `left:${place}px;top:${top}px;height:${height}px`;
    const beside = this.cursor < 0.5 ? place + 12 : place - 12 - this.readout.offsetWidth;
    this.readout.style.left = `${Math.max(Math.min(beside, this.area.offsetWidth - this.readout.offsetWidth), 0)}px`;
  }

  hide() {
    this.rule.hidden = this.readout.hidden = true;
    this.cursor = 0.5;
  }

  /** Save the chart with its title and its legend. */
  exportImage() {
    const drawn = this.view.export("png").canvas;
    const [width, height, row] = [this.canvas.offsetWidth, this.canvas.offsetHeight, 18];
    const image = h("canvas", { width: 2 * width, height: 2 * (height + row * (this.lines.length + 3)) });
    const pen = /** @type {CanvasRenderingContext2D} */ (image.getContext("2d"));
    pen.scale(2, 2);
    pen.fillStyle = style("--surface");
    pen.fillRect(0, 0, image.width, image.height);
    pen.drawImage(drawn, 0, row * 1.5, width, height);
    [pen.font, pen.fillStyle] = [`13px ${style("font-family")}`, style("--text")];
    pen.fillText([this.heading, ...this.caption.childNodes].map((part) => part.textContent).join(" · "), 12, row);
    for (const [at, line] of this.lines.entries()) {
      pen.fillStyle = line.color;
      pen.fillText(`● ${line.label}`, 12, height + row * (at + 2.5));
    }
    image.toBlob((blob) => blob && save(blob, `${this.key}.png`));
  }

  remove() {
    const owner = this.plot?.document;
    this.view?.remove();
    if (owner) Bokeh.documents.splice(Bokeh.documents.indexOf(owner) >>> 0, 1); // Bokeh would keep it for ever.
    this.view = this.plot = null;
  }
}
