// The report's table, scatter plot and pictures of curves. explorer.py says what the data hold.
// Users' text reaches the page only through textContent, and Plotly only through plain().
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const { colours: COLOURS, style: STYLE } = DATA;
const PAGE = 12; // rows of a table
const CROWDED = 1000; // points, beyond which error bars hide more than they show
const NEAR = 0.7; // of the data's range: how far beyond it an axis stretches for anything else
const MOST_BANDS = 5; // in one picture

const $ = (id) => document.getElementById(id);
const range = (start, stop) => Array.from({ length: stop - start }, (_, i) => start + i);
const distinct = (values) => [...new Set(values)];
const least = (values) => values.reduce((a, b) => (b < a ? b : a), Infinity);
const most = (values) => values.reduce((a, b) => (b > a ? b : a), -Infinity);
const clamp = (value, [low, high]) => Math.min(Math.max(value, low), high);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Numbers from base64 of deflated float64, whose bytes are laid out plane by plane. */
async function unpack(text) {
  const letters = atob(text);
  const packed = new Uint8Array(letters.length);
  for (let i = 0; i < packed.length; i++) packed[i] = letters.charCodeAt(i);
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const [bytes, size] = [new Uint8Array(planes.length), planes.length / 8];
  for (let plane = 0; plane < 8; plane++) {
    for (let i = 0; i < size; i++) bytes[8 * i + plane] = planes[plane * size + i];
  }
  return new Float64Array(bytes.buffer);
}

/** Puts its numbers in place of each {packed: text} within the object. */
async function unpackAll(object) {
  const open = async ([name, value]) => {
    if (typeof value?.packed === "string") object[name] = await unpack(value.packed);
    else await unpackAll(value);
  };
  await Promise.all(Object.entries(object).filter(([, v]) => v instanceof Object).map(open));
}

// Words and numbers.

const ENTITIES = { "&": "&amp;", "<": "&lt;", ">": "&gt;" };
const plain = (text) => text.replace(/[&<>]/g, (letter) => ENTITIES[letter]);
const abridged = (text) => (text.length > 28 ? `${text.slice(0, 13)}…${text.slice(-13)}` : text);
const decade = (value) => Math.floor(Math.log10(Math.abs(value)));

function number(value, digits = 3) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "" : value > 0 ? "∞" : "-∞";
  if (value === 0) return "0";
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 10 ** Math.max(digits, 6)) return value.toExponential(digits - 1);
  return size >= 10 ** digits - 0.5 ? value.toFixed(0) : value.toPrecision(digits);
}

/** As far as the second digit of a step, such as its error, even in a Julian date. */
function toStep(value, step, fewest) {
  const needed = decade(value) - decade(step) + 2;
  return number(value, Number.isFinite(needed) ? clamp(needed, [fewest, 12]) : 3);
}

function cell(column, row, withError = false) {
  const [value, error] = [column.values[row], column.errors?.[row]];
  if (column.text) return value;
  if (column.notes?.[row]) return column.notes[row];
  if (column.whole) return String(value);
  if (!withError || !(error >= 0)) return toStep(value, error, 3);
  return `${toStep(value, error, 2)} ± ${number(error, 2)}`;
}

// A table to search, sort and filter.

const collator = new Intl.Collator("en", { numeric: true });
const BEYOND = { ">": Infinity, "<": -Infinity }; // where "> top dose" and "< lowest dose" rank
const ranked = (column, row) => BEYOND[column.notes?.[row]?.[0]] ?? column.values[row];

/** The test for "<0.05", ">=3", "1..5" or "7", or null if the text is none of those. */
function condition(text) {
  const [, sign, first, last] = text.replace(/\s/g, "").match(/^([<>]?=?)(.*?)(?:\.\.(.+))?$/);
  const [a, b] = [Number(first || NaN), Number(last ?? first)];
  if (Number.isNaN(a) || Number.isNaN(b)) return null;
  const tests = { "<": (v) => v < a, "<=": (v) => v <= a, ">": (v) => v > a, ">=": (v) => v >= a };
  return tests[sign] ?? ((v) => v >= a && v <= b);
}

class Table {
  /** `decorate(tr, row)` may add to each row, and `changed()` hears of each new filter. */
  constructor(root, columns, noun, { decorate, changed } = {}) {
    Object.assign(this, { columns, noun, decorate, changed, tests: new Map(), page: 0 });
    this.order = this.rows = range(0, columns[0].values.length);
    this.heads = columns.map((column) => {
      const button = make("button", { textContent: column.name, title: "Sort" });
      button.onclick = () => this.sort(column, this.sorted === column ? -this.direction : 1);
      return make("th", { className: column.text ? "" : "number" }, button, this.field(column));
    });
    [this.body, this.place] = [make("tbody"), make("span")];
    this.turners = [["Previous", -1], ["Next", 1]].map(([textContent, step]) =>
      make("button", { textContent, onclick: () => this.show(this.page + step) }),
    );
    const head = make("tr", {}, ...(decorate ? [make("th")] : []), ...this.heads);
    const table = make("table", {}, make("thead", {}, head), this.body);
    root.append(make("div", { className: "scroll" }, table));
    root.append(make("div", { className: "tools" }, ...this.turners, this.place));
  }

  /** The control that filters on a column. */
  field(column) {
    const { values, choices, text } = column;
    const placeholder = text ? "contains" : "<, >, a..b";
    const field = choices
      ? make("select", {}, new Option("all", ""), ...choices.map((c) => new Option(c)))
      : make("input", { placeholder, size: 1 });
    field.ariaLabel = `Filter on ${column.name}`;
    field.oninput = field.onchange = () => {
      const wanted = field.value.trim().toLowerCase();
      if (wanted === (field.applied ?? "")) return;
      field.applied = wanted;
      const holds = condition(wanted);
      let test = holds && ((row) => holds(ranked(column, row)));
      if (text) test = (row) => values[row].toLowerCase().includes(wanted);
      if (choices) test = (row) => values[row] === wanted;
      field.ariaInvalid = String(Boolean(wanted) && !test);
      this.filter(column, wanted && test);
    };
    return field;
  }

  filter(name, test) {
    if (test) this.tests.set(name, test);
    else this.tests.delete(name);
    this.refresh();
    this.changed?.(name);
  }

  /** The rows that pass every filter but the one of this name. */
  passing(except) {
    const tests = [...this.tests].filter(([name]) => name !== except);
    return this.order.filter((row) => tests.every(([, test]) => test(row)));
  }

  /** Rows with no value come last in either direction. */
  sort(column, direction) {
    Object.assign(this, { sorted: column, direction });
    const keys = range(0, this.order.length).map((row) => ranked(column, row));
    const numeric = column.text && keys.every((key) => !Number.isNaN(Number(key)));
    const missing = (key) => key === "" || Number.isNaN(key);
    const compare = (a, b) =>
      column.text ? (numeric && a - b) || collator.compare(a, b) : (a > b) - (a < b);
    this.order.sort(
      (a, b) => missing(keys[a]) - missing(keys[b]) || direction * compare(keys[a], keys[b]),
    );
    const word = direction > 0 ? "ascending" : "descending";
    this.heads.forEach((head, i) => (head.ariaSort = this.columns[i] === column ? word : null));
    this.refresh();
  }

  refresh() {
    this.rows = this.passing();
    this.show(0);
  }

  /** Turns to the page that has a row, if any does. */
  reveal(row) {
    const place = this.rows.indexOf(row);
    this.show(place < 0 ? this.page : Math.floor(place / PAGE));
  }

  show(page = this.page) {
    const [first, total] = [(this.page = page) * PAGE, this.rows.length];
    const lines = this.rows.slice(first, first + PAGE).map((row) => {
      const line = make("tr");
      for (const column of this.columns) {
        const textContent = cell(column, row);
        const className = column.text ? "" : "number";
        line.append(make("td", { textContent, className, title: cell(column, row, true) }));
        const colour = column.choices && COLOURS.kinds[textContent];
        if (colour) line.lastChild.prepend(dot(colour));
      }
      this.decorate?.(line, row);
      return line;
    });
    this.body.replaceChildren(...lines);
    const span = total ? `${first + 1} to ${first + lines.length} of ` : "";
    const all = this.order.length;
    const whole = total < all ? `, out of ${all.toLocaleString("en")}` : "";
    this.place.textContent = span + count(total, this.noun) + whole;
    [this.turners[0].disabled, this.turners[1].disabled] = [!page, first + PAGE >= total];
  }
}

const dot = (colour) => make("span", { className: "dot", style: `background:${colour}` });

// What all plots share.

function plot(element, traces, layout, tools = []) {
  const small = element.classList.contains("small");
  const shared = {
    font: { family: "system-ui, sans-serif", size: small ? 11 : 12, color: COLOURS.data },
    margin: { l: 45, r: 12, t: small ? 8 : 28, b: 36 },
    hovermode: "closest",
    separators: ".", // and none for thousands, as in a date
    showlegend: false,
  };
  // The buttons are named one by one, as Plotly's own set has one that uploads the data.
  const config = {
    modeBarButtons: [[...tools, "zoom2d", "pan2d", "resetScale2d", "toImage"]],
    toImageButtonOptions: { format: "svg", filename: "plot" },
    ...{ displaylogo: false, showTips: false, doubleClick: "reset" },
    ...{ responsive: true, staticPlot: small },
  };
  return Plotly.react(element, traces, { ...shared, ...layout }, config);
}

function axis(title, more = {}) {
  const lines = { showgrid: false, zeroline: false, showline: true, ticks: "outside", ticklen: 3 };
  const numbers = { exponentformat: "power", minexponent: 4 };
  const name = { title: { text: plain(title), standoff: 6 }, automargin: true };
  return { ...name, ...lines, ...numbers, ...more };
}

/** A logarithmic axis between two exponents. If `zero` is a place, a zero dose stands there. */
function logAxis(title, [low, high], zero) {
  const steps = high - low > 2.5 ? [1] : high - low > 0.8 ? [1, 2, 5] : range(1, 10);
  const every = Math.ceil((high - low) / 7);
  const powers = range(Math.floor(low), Math.floor(high) + 1).filter((p) => p % every === 0);
  const ticks = powers.flatMap((power) =>
    steps.map((step) => ({
      value: Number(`${step}e${power}`),
      text: low < -4 || high > 6 ? `${step > 1 ? `${step}×` : ""}10<sup>${power}</sup>` : null,
    })),
  );
  const shown = ticks.filter(({ value }) => Math.log10(value) >= low);
  if (zero) shown.unshift({ value: zero, text: "0" });
  const tickvals = shown.map((tick) => tick.value);
  const ticktext = shown.map((tick) => (tick.text ?? String(tick.value)).replace("-", "−"));
  const labels = zero || high - low > 0.4 ? { tickvals, ticktext } : {};
  return axis(title, { type: "log", range: [low, high], ...labels });
}

function rule(y, yref = "y") {
  const line = { color: COLOURS.faint, width: 1, dash: "dot" };
  return { type: "line", xref: "paper", x0: 0, x1: 1, yref, y0: y, y1: y, line, layer: "below" };
}

/** A range for all essential values, and for the others as far as they are near. */
function spanOf(essential, optional = []) {
  essential = essential.filter(Number.isFinite);
  if (!essential.length) return [-1, 1];
  const [low, high] = [least(essential), most(essential)];
  const span = high - low || Math.abs(high) / 10 || 1;
  const near = optional.filter((v) => v > low - NEAR * span && v < high + NEAR * span);
  return [Math.min(low, least(near)) - span / 14, Math.max(high, most(near)) + span / 14];
}

function quantile(values, share) {
  const sorted = Float64Array.from(values.filter(Number.isFinite)).sort();
  return sorted[Math.round(share * (sorted.length - 1))];
}

// Pictures of curves.

const keyColumns = DATA.columns.filter((column) => column.key);
const doseColumns = DATA.columns.filter((column) => column.marked);
doseColumns.sort((a, b) => (b.name === "ic50") - (a.name === "ic50"));
const named = (name) => DATA.columns.find((column) => !column.key && column.name === name);
const labelOf = (row, keys = keyColumns) => keys.map((key) => key.values[row]).join(" ");
const isOk = (row) => named("status").values[row] === "converged";
const isFolded = (row) => DATA.curves.period[row] > 0;

/** A curve's points or line, as objects. */
function entries(table, row) {
  const names = Object.keys(table.columns);
  return range(table.offsets[row], table.offsets[row + 1]).map((i) =>
    Object.fromEntries(names.map((name) => [name, table.columns[name][i]])),
  );
}

/** Each series of these curves, under the keys and labels that tell it from the others. */
function seriesOf(rows) {
  const differing = keyColumns.filter((key) => distinct(rows.map((r) => key.values[r])).length > 1);
  const series = rows.flatMap((row) => {
    const [points, line] = [entries(DATA.points, row), entries(DATA.lines, row)];
    return distinct(points.map((point) => point.label)).map((code) => ({
      row,
      name: [labelOf(row, differing), DATA.labels[code]].filter(Boolean).join(" "),
      points: points.filter((point) => point.label === code),
      line: line.filter((point) => point.label === code),
    }));
  });
  const usual = (one) => COLOURS.labels.get(one.name);
  const known = distinct(series.map(usual).filter(Boolean)).length === series.length;
  const spread = (i) => `hsl(${(215 + 137.5 * i) % 360}, 65%, ${i % 2 ? 52 : 36}%)`;
  series.forEach((one, i) => {
    const next = series.length > COLOURS.series.length ? spread(i) : COLOURS.series[i];
    one.colour = one.name ? (known ? usual(one) : next) : null;
  });
  return series;
}

/** The x axis, and where it puts each x. A zero dose stands beyond a break in a log axis. */
function xAxisOf(rows, points) {
  const [title, xs] = [DATA.curves.x_name[rows[0]], points.map((point) => point.x)];
  if (isFolded(rows[0])) return { layout: axis(title, { range: [-0.02, 1.02] }), place: (x) => x };
  if (!rows.some((row) => DATA.curves.log[row]) || least(xs) < 0) {
    const whole = most(xs) < 1e7 && most(xs) > 1 ? { exponentformat: "none" } : {}; // as for dates
    return { layout: axis(title, { range: spanOf(xs), ...whole }), place: (x) => x };
  }
  const lowest = least(xs.filter((x) => x > 0));
  const [low, high] = [Math.log10(lowest), Math.log10(most(xs))];
  if (least(xs) > 0) return { layout: logAxis(title, spanOf([low, high])), place: (x) => x };
  const gap = Math.max((high - low) / 6, 0.2);
  const place = (x) => (x < lowest ? 10 ** (low - gap * (1 - x / lowest)) : x);
  const span = spanOf([low - gap, high]);
  const layout = { ...logAxis(title, [low - gap / 4, span[1]], place(0)), range: span };
  const slashes = { text: "//", x: low - gap / 2, y: 0, yref: "paper", yanchor: "middle" };
  return { layout, place, notes: [{ ...slashes, showarrow: false, bgcolor: "white" }] };
}

/** Room for the measurements, and for any limits that exclude one of them. */
function yRangeOf(points, lines) {
  const used = points.filter((point) => !point.clipped);
  const measured = used.filter((point) => !point.side);
  const widest = 3 * quantile(measured.map((point) => point.sigma), 0.5);
  const bar = (point) => (points.length <= CROWDED && Math.min(point.sigma, widest)) || 0;
  const essential = measured.flatMap((point) => [point.y - bar(point), point.y + bar(point)]);
  for (const side of [1, -1]) {
    const limits = used.filter((point) => point.side === side).map((point) => side * point.y);
    const loosest = measured.length ? most(measured.map((p) => side * p.y)) : quantile(limits, 0.5);
    essential.push(...limits.filter((y) => y <= loosest).map((y) => side * y));
  }
  return spanOf(essential, [...points, ...lines].flatMap((p) => [p.y, p.low, p.high]));
}

/** Measurements as dots, limits as arrows and clipped points as crosses, or at the edge if far. */
function pointTraces(one, name, span, view) {
  const colour = one.colour ?? COLOURS.data;
  const [main, inside] = [name === "y", (point) => clamp(point[name], span) === point[name]];
  const shaft = main ? (span[1] - span[0]) / 16 : 0;
  const pointing = (sign) => (sign > 0 !== STYLE.invert_y ? "triangle-up" : "triangle-down");
  const trace = (test, marker, more = () => ({})) => {
    const points = one.points.filter((point) => !Number.isNaN(point[name]) && test(point));
    if (!points.length) return [];
    return {
      ...{ mode: "markers", yaxis: main ? "y" : "y2", legendgroup: view.group, showlegend: false },
      x: points.map((point) => view.place(point.x)),
      y: points.map((point) => clamp(point[name], span)),
      hovertext: points.map((point) => view.describe(one, point)),
      hoverinfo: "text",
      cliponaxis: points.every(inside),
      marker: { color: colour, size: view.size + 1.5, ...marker },
      ...more(points),
    };
  };
  const stroke = { color: one.colour ?? COLOURS.faint, thickness: 0.8, width: 0 };
  const bars = (points, column) => ({
    ...stroke,
    array: points.map((point) => point[column]),
    visible: main && view.bars && column in points[0],
  });
  const arrows = (side) => (points) => ({
    y: points.map((point) => point[name] - side * shaft),
    error_y: {
      ...{ ...stroke, color: colour, width: 3, symmetric: false, visible: main },
      array: points.map(() => (side > 0) * shaft),
      arrayminus: points.map(() => (side < 0) * shaft),
    },
  });
  const flagged = { color: one.colour ?? COLOURS.clipped, size: view.size + 3 };
  const dots = (point) => !point.side && !point.clipped;
  return [
    trace((p) => dots(p) && inside(p), { size: view.size }, (points) => ({
      error_y: bars(points, "sigma"),
      error_x: bars(points, "x_sigma"),
    })),
    trace((p) => dots(p) && !inside(p), { symbol: "circle-open" }),
    trace((p) => p.clipped && inside(p), { ...flagged, symbol: "x-thin-open" }),
    trace((p) => p.clipped && !inside(p), { ...flagged, symbol: "diamond" }),
    ...[1, -1].flatMap((side) => [
      trace((p) => p.side === side && inside(p), { symbol: pointing(-side) }, arrows(side)),
      trace((p) => p.side === side && !inside(p), { symbol: pointing(-side), opacity: 0.4 }),
    ]),
  ].flat();
}

/** The fit and its band. One that is not ok is amber or, where colours name curves, dashed. */
function lineTraces(one, [bottom, top], view) {
  const color = one.colour ?? (isOk(one.row) ? COLOURS.fit : COLOURS.doubtful);
  const dash = one.colour && !isOk(one.row) ? "dash" : "solid";
  const room = [bottom - 20 * (top - bottom), top + 20 * (top - bottom)]; // for an unbounded band
  const path = (line, name) => line.map((point) => clamp(point[name], room));
  const shared = { mode: "lines", hoverinfo: "skip", legendgroup: view.group };
  const line = one.line.length ? one.line : [{ x: NaN, y: NaN }];
  const fit = { x: line.map((point) => view.place(point.x)), y: path(line, "y") };
  const name = plain(abridged(one.name));
  const traces = [{ ...shared, ...fit, name, line: { color, dash, width: 1.8 } }];
  const banded = line.filter((point) => point.low <= point.high);
  if (!view.bands || !banded.length) return traces;
  const x = banded.map((point) => view.place(point.x));
  const outline = {
    x: [...x, ...x.toReversed()],
    y: [...path(banded, "low"), ...path(banded, "high").reverse()],
  };
  const shade = { fill: "toself", fillcolor: color, opacity: 0.17, line: { width: 0 } };
  return [{ ...shared, ...outline, ...shade, showlegend: false }, ...traces];
}

/** The IC50 and its like, as lines from the fit down to the axis, where they lie among the doses. */
function markTraces(one, span, view) {
  return doseColumns.slice(0, view.alone ? 3 : 1).flatMap((column, i) => {
    if (!column.notes && !isOk(one.row)) return []; // a flat curve's EC50 means nothing
    const dose = column.values[one.row];
    const next = one.line.findIndex((point) => point.x >= dose);
    if (next < 1 || !(dose >= least(one.points.map((p) => p.x).filter((x) => x > 0)))) return [];
    const [a, b] = [one.line[next - 1], one.line[next]];
    const y = a.y + ((b.y - a.y) * (dose - a.x)) / (b.x - a.x);
    const color = one.colour ?? [COLOURS.clipped, COLOURS.faint][Math.min(i, 1)];
    const text = plain(`${column.name.replace(/^[ie]c/, (s) => s.toUpperCase())} ${number(dose)}`);
    const x = view.place(dose);
    const clear = b.y < a.y ? ["top right", "bottom left"] : ["top left", "bottom right"];
    return {
      ...{ x: [x, x], y: [span[Number(STYLE.invert_y)], clamp(y, span)], text: ["", text] },
      mode: view.alone ? "lines+markers+text" : "lines+markers",
      textposition: clear[i % 2],
      ...{ textfont: { color, shadow: "auto" }, line: { color, width: 1, dash: "dot" } },
      marker: { color: "white", size: [0, 8], opacity: 1, line: { color, width: 1.6 } },
      ...{ hoverinfo: "text", legendgroup: view.group, showlegend: false },
    };
  });
}

/** Draws curves in one picture, over their residuals, and gives the number that it left out. */
function drawCurves(element, wanted) {
  const drawn = wanted.filter((row) => DATA.points.offsets[row + 1] > DATA.points.offsets[row]);
  const rows = drawn.filter((row) => isFolded(row) === drawn.some(isFolded));
  if (!rows.length) {
    const note = { text: "No points to draw", showarrow: false, font: { color: COLOURS.faint } };
    const none = { visible: false, range: [-1, 1] };
    plot(element, [], { xaxis: none, yaxis: none, annotations: [{ ...note, x: 0, y: 0 }] });
    return wanted.length;
  }
  const small = element.classList.contains("small");
  const series = seriesOf(rows);
  const points = series.flatMap((one) => one.points);
  const x = xAxisOf(rows, points);
  const span = $("common").checked ? DATA.common : yRangeOf(points, series.flatMap((s) => s.line));
  const telling = points.filter((point) => !point.clipped && !(point.side * point.residual > 0));
  const floor = "sigma" in points[0] ? 1 : (span[1] - span[0]) / 1e4;
  const reach = 1.2 * most([floor, ...telling.map((p) => Math.abs(p.residual)).filter(isFinite)]);
  const width = most(points.map((p) => p.x)) - least(points.map((p) => p.x));

  const describe = (one, point) => {
    const error = point.sigma > 0 && !point.side ? ` ± ${number(point.sigma, 2)}` : "";
    const y = { 1: "< ", "-1": "> ", 0: "" }[point.side] + toStep(point.y, span[1] - span[0], 4);
    const place = `${toStep(point.x, width / 100, 4)}, ${y}${error}`;
    return [plain(one.name), plain(place), point.clipped && "clipped"].filter(Boolean).join("<br>");
  };
  const view = {
    ...{ place: x.place, describe: small ? () => "" : describe, alone: series.length === 1 },
    ...{ bars: points.length <= CROWDED, bands: series.length <= MOST_BANDS },
    size: points.length > CROWDED ? 2.5 : small || points.length > 200 ? 4 : 6,
  };
  const layers = [
    (one, own) => lineTraces(one, span, own),
    (one, own) => pointTraces(one, "y", span, own),
    (one, own) => markTraces(one, span, own),
    (one, own) => (STYLE.residuals ? pointTraces(one, "residual", [-reach, reach], own) : []),
  ];
  const traces = layers.flatMap((layer) =>
    series.flatMap((one, i) => layer(one, { ...view, group: `series ${i}` })),
  );
  const upright = (ends) => (STYLE.invert_y ? ends.toReversed() : ends);
  const layout = {
    xaxis: { ...x.layout, anchor: STYLE.residuals ? "y2" : "y" },
    yaxis: axis(DATA.y_name, { range: upright(span), domain: [STYLE.residuals ? 0.26 : 0, 1] }),
    shapes: DATA.normalized ? [rule(0), rule(1)] : [],
    annotations: x.notes ?? [],
    showlegend: series.some((one) => one.name),
    legend: { tracegroupgap: 0, font: { size: 11 } },
  };
  if (STYLE.residuals) {
    const power = 10 ** decade(0.85 * reach);
    const tick = Math.floor((0.85 * reach) / power) * power;
    const tickvals = [-tick, 0, tick];
    const below = { range: upright([-reach, reach]), domain: [0, 0.2], tickvals };
    layout.yaxis2 = axis(small ? "" : DATA.residual_name, below);
    layout.shapes.push(rule(0, "y2"));
  }
  plot(element, traces, layout);
  return wanted.length - rows.length;
}

// The curve that is open, with its group, over any that are ticked.

const ticked = new Set();
let table, opened;

/** The curves to show with one: its group in a global fit, or those that share one of its keys. */
function companions(row) {
  const values = { group: DATA.curves.group, ...keyColumns.map((key) => key.values) };
  const same = values[$("with").value];
  return same ? table.order.filter((other) => same[other] === same[row]) : [];
}

function openCurve(row) {
  opened = row;
  const wanted = distinct([...ticked, row, ...companions(row)]);
  const rows = wanted.slice(0, DATA.most_overlaid + ticked.size).sort((a, b) => a - b);
  const omitted = drawCurves($("curve"), rows);
  const common = keyColumns.filter((key) => rows.every((r) => key.values[r] === key.values[row]));
  const part = rows.length < wanted.length ? `${rows.length} of ` : "";
  const together = !ticked.size && $("with").value === "group" ? " fitted together" : "";
  const several = part + count(wanted.length, "curve") + together;
  const title = [labelOf(row, common), rows.length > 1 && several];
  $("title").textContent = title.filter(Boolean).join(": ");

  const shown = DATA.columns.filter((column) => !column.key && !column.hidden && cell(column, row));
  const facts = shown.map((column) =>
    make("span", {}, make("i", { textContent: column.name }), " ", cell(column, row, true)),
  );
  const stride = DATA.curves.stride[row];
  const remarks = [
    !isOk(row) && DATA.meanings[named("status").values[row]],
    stride > 1 && `One point in ${stride} is drawn.`,
    rows.length > 1 && omitted && `Left out, with no points or no period: ${omitted}.`,
  ];
  const name = rows.length > 1 ? [make("b", { textContent: labelOf(row) })] : [];
  $("facts").replaceChildren(...name, ...facts, remarks.filter(Boolean).join(" "));
  $("clear").disabled = !ticked.size;
  table.reveal(row);
  if (scatter) Plotly.relayout($("scatter"), { annotations: frames() });
}

function tick(row) {
  if (!ticked.delete(row) && ticked.size < DATA.most_overlaid) ticked.add(row);
  openCurve([...ticked].at(-1) ?? row);
}

function decorate(line, row) {
  const box = make("input", { type: "checkbox", checked: ticked.has(row), ariaLabel: "Overlay" });
  box.disabled = !box.checked && ticked.size >= DATA.most_overlaid;
  line.prepend(make("td", {}, box));
  line.classList.toggle("open", row === opened);
  line.onclick = (event) => (event.target === box ? tick(row) : openCurve(row));
}

function step(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by || event.target.tagName === "SELECT") return;
  event.preventDefault();
  const row = table.rows[table.rows.indexOf(opened) + by];
  if (row !== undefined) openCurve(row);
}

// The scatter plot: by default a volcano, if hits were called.

const plotted = DATA.columns.filter((column) => !column.text);
let scatter;

/** Where nearly all values lie: those of the fits that are ok, if they are `onlyOk` and many. */
function usualRange(values, onlyOk) {
  const ok = values.filter((value, row) => isOk(row) && Number.isFinite(value));
  const sound = onlyOk && ok.length > PAGE ? ok : values;
  return [quantile(sound, 0.01), quantile(sound, 0.99)];
}

function wantsLog(column) {
  const [low, high] = usualRange([...column.values], true);
  return column.log || (!column.hidden && low > 0 && high > 20 * low);
}

/** A column's positions on an axis. Values far from the rest stand at its edge, in reach. */
function scatterAxis(name) {
  const [column, log] = [plotted[$(name).value], $(`log-${name}`).checked];
  const all = range(0, column.values.length);
  const scaled = all.map((row) => (log ? Math.log10 : Number)(ranked(column, row)));
  const [low, high] = usualRange(scaled, column.name !== "effect");
  const near = (value) => Math.abs(value - (low + high) / 2) <= 1.5 * (high - low);
  const kept = (column.hidden || low === high ? scaled : scaled.filter(near)).filter(isFinite);
  const span = spanOf(kept);
  const edges = span.map((end, i) => end + (span[1 - i] - end) / 50);
  return {
    ...{ column, scaled: scaled.map((value) => clamp(value, edges)) },
    values: scaled.map((value) => (log ? 10 ** clamp(value, edges) : clamp(value, edges))),
    beyond: (row) => clamp(scaled[row], edges) !== scaled[row],
    layout: log ? logAxis(column.name, span) : axis(column.name, { type: "linear", range: span }),
  };
}

function drawScatter() {
  const [x, y] = [scatterAxis("x"), scatterAxis("y")];
  const kinds = named("call") ?? named("status");
  const rows = table.passing("box").filter((row) => !Number.isNaN(x.values[row] + y.values[row]));
  const order = Object.keys(COLOURS.kinds).filter((kind) => kinds.choices.includes(kind));
  const traces = order.map((name) => {
    const own = rows.filter((row) => kinds.values[row] === name);
    const symbol = own.map((row) => (x.beyond(row) || y.beyond(row) ? "diamond-open" : "circle"));
    return {
      ...{ name, mode: "markers", customdata: own, hoverinfo: "text" },
      ...{ x: own.map((row) => x.values[row]), y: own.map((row) => y.values[row]) },
      hovertext: own.map((row) => plain(labelOf(row))),
      marker: { color: COLOURS.kinds[name], size: rows.length > 500 ? 5 : 8, opacity: 0.7, symbol },
    };
  });
  scatter = { x, y };
  const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemsizing: "constant" };
  const layout = { xaxis: x.layout, yaxis: y.layout, showlegend: true, legend, dragmode: "select" };
  return plot($("scatter"), traces, { ...layout, annotations: frames() }, ["select2d"]);
}

/** A frame around each curve that is open or ticked. */
function frames() {
  const frame = { text: " ", width: 9, height: 9, bordercolor: COLOURS.data, borderwidth: 1.5 };
  return distinct([...ticked, opened])
    .map((row) => ({ x: scatter.x.scaled[row], y: scatter.y.scaled[row] }))
    .filter((place) => Number.isFinite(place.x + place.y))
    .map((place) => ({ ...place, ...frame, bgcolor: "rgba(255,255,255,0.4)", showarrow: false }));
}

/** A box on the scatter plot lasts until the plot is drawn afresh. */
function redrawScatter() {
  if (table.tests.delete("box")) table.refresh();
  drawScatter();
}

async function startScatter() {
  for (const name of ["x", "y"]) {
    $(name).append(...plotted.map((column, i) => new Option(column.name, i)));
    $(name).value = plotted.indexOf(named(DATA.axes[name]));
    const scale = () => ($(`log-${name}`).checked = wantsLog(plotted[$(name).value]));
    scale();
    $(name).onchange = () => (scale(), redrawScatter());
    $(`log-${name}`).onchange = redrawScatter;
  }
  await drawScatter();
  $("scatter").on("plotly_click", ({ points, event }) =>
    (event.shiftKey ? tick : openCurve)(points[0].customdata),
  );
  $("scatter").on("plotly_selected", (box) => {
    if (!box?.range) return;
    const rows = new Set(box.points.map((point) => point.customdata));
    table.filter("box", (row) => rows.has(row));
  });
  $("scatter").on("plotly_deselect", () => table.filter("box", null));
}

// The page.

async function startExplorer() {
  let pending;
  const changed = (name) => {
    if (name === "box") return;
    clearTimeout(pending); // the table follows each key, and the slower plot follows a pause
    pending = setTimeout(redrawScatter, 250);
  };
  const listed = DATA.columns.filter((column) => !column.unlisted);
  table = new Table($("table"), listed, "curve", { decorate, changed });
  const labels = table.order.map((row) => labelOf(row).toLowerCase());
  $("search").oninput = () => {
    const words = $("search").value.toLowerCase().split(/\s+/);
    table.filter("search", (row) => words.every((word) => labels[row].includes(word)));
  };
  $("search").onkeydown = (event) => {
    if (event.key === "Enter" && table.rows.length) openCurve(table.rows[0]);
  };
  $("overlay").onclick = () => {
    ticked.clear();
    table.rows.slice(0, DATA.most_overlaid).forEach((row) => ticked.add(row));
    openCurve(table.rows[0] ?? opened);
  };
  $("clear").onclick = () => (ticked.clear(), openCurve(opened));
  $("common").checked = DATA.normalized;
  $("common").onchange = () => (openCurve(opened), drawn.forEach(drawCard));
  const repeats = (values) => distinct(values).length < values.length;
  if (repeats(DATA.curves.group)) $("with").add(new Option("with its group", "group", true, true));
  keyColumns.forEach((key, i) => {
    if (repeats(key.values)) $("with").add(new Option(`with the same ${key.name}`, i));
  });
  $("with").hidden = $("with").length === 1;
  $("with").onchange = () => openCurve(opened);
  $("explorer").onkeydown = step;
  if (named("call")) table.sort(named("p_flat"), 1);
  openCurve(named("call") ? table.rows[0] : DATA.first);
  table.show(0);
  await startScatter();
}

function startPlates() {
  const { columns } = DATA.plates;
  const [keys, z] = [columns.filter((column) => column.key), columns.at(-1)];
  new Table($("plates"), columns, "plate").sort(z, 1);
  const values = [...z.values];
  const span = spanOf([0, 1], values);
  const colour = (value) => COLOURS[value >= 0.5 ? "fit" : value >= 0 ? "doubtful" : "clipped"];
  const trace = {
    ...{ mode: "markers", hoverinfo: "text", cliponaxis: false },
    ...{ x: values.map((_, i) => i + 1), y: values.map((value) => clamp(value, span)) },
    hovertext: values.map((value, row) => plain(`${labelOf(row, keys)}: ${number(value)}`)),
    marker: { color: values.map(colour), size: values.length > 200 ? 4 : 8 },
  };
  const xaxis = axis("plate, in the order of the data", { tickformat: "d" });
  if (values.length < 10) xaxis.dtick = 1;
  const layout = { xaxis, yaxis: axis(z.name, { range: span }), shapes: [rule(0), rule(0.5)] };
  plot($("z-prime"), [trace], layout);
}

const drawn = new Set(); // the cards, each of which waits until it comes into view

function drawCard(element) {
  drawn.add(element);
  if (element.dataset.row) return drawCurves(element, [Number(element.dataset.row)]);
  const { edges, counts, median, log } = DATA.histograms[element.dataset.histogram];
  const ends = [edges[0], edges.at(-1)];
  const bars = { x: [edges[0], ...edges], y: [0, ...counts, 0], fill: "tozeroy" };
  const middle = { x: [median, median], y: [0, 1.05 * most(counts)] };
  const traces = [
    { ...bars, mode: "lines", fillcolor: COLOURS.fit, line: { shape: "hv", width: 0 } },
    { ...middle, mode: "lines", line: { color: COLOURS.data, width: 1, dash: "dash" } },
  ];
  const xaxis = log ? logAxis("", spanOf(ends.map(Math.log10))) : axis("", { range: spanOf(ends) });
  const yaxis = axis("", { range: middle.y, ...(most(counts) < 5 && { dtick: 1 }) });
  return plot(element, traces, { xaxis, yaxis, margin: { l: 36, r: 12, t: 8, b: 24 } });
}

function startCards() {
  const cards = [...document.querySelectorAll(".small")];
  const draw = (card) => drawn.has(card) || drawCard(card);
  const watcher = new IntersectionObserver((seen) =>
    seen.forEach((entry) => entry.isIntersecting && draw(entry.target)),
  );
  cards.forEach((card) => watcher.observe(card));
  addEventListener("beforeprint", () => cards.forEach(draw));
  for (const card of cards.filter((card) => card.dataset.row)) {
    card.onclick = () => (openCurve(Number(card.dataset.row)), $("explorer").scrollIntoView());
  }
}

unpackAll(DATA).then(async () => {
  COLOURS.labels = new Map(COLOURS.labels);
  await startExplorer();
  if (DATA.plates) startPlates();
  startCards();
  document.body.ariaBusy = "false";
});
