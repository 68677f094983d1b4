// Three live plots. The router keeps no history, so they begin when the page is opened.

import { byId, el, fill, svg } from "./dom.js";
import { clock, count, duration, percent } from "./format.js";
import { gain, hitRate, ttft } from "./metrics.js";

/** @typedef {import("./metrics.js").Sample} Sample */
/** @typedef {{at: number, total: Sample, recent: Sample}} Moment */
/** @typedef {{name: string, hint: string, of: (sample: Sample) => number}} Series */
/**
 * @typedef {object} Plot
 * @property {string} title
 * @property {"recent" | "total"} from Counters are plotted by their gain, and gauges as they are.
 * @property {(value: number) => string} format
 * @property {number} leastTop
 * @property {boolean} [isNested] Each series is at most the one before.
 * @property {Series[]} series
 */

const SMOOTHING_MS = 5000;
const LEAST_SPAN_MS = 15_000;
const MOST_SPAN_MS = 600_000;
const BOX = { height: 120, top: 10, bottom: 100, left: 46 };

/** @param {string} name @param {string} hint @returns {Series} */
const stage = (name, hint) => ({ name, hint, of: (sample) => hitRate(sample, name) });
/** @param {string} name @param {string} hint @param {string} metric @returns {Series} */
const gauge = (name, hint, metric) => ({ name, hint, of: (sample) => sample.get(metric) ?? 0 });
/** @param {number} p @returns {Series} */
const quantile = (p) => ({ name: `p${p}`, hint: "Of streamed requests", of: (it) => ttft(it, p / 100) });

/** @type {Plot[]} */
const PLOTS = [
  { title: "Time to first token", from: "recent", format: duration, leastTop: 10, series: [50, 90, 99].map(quantile) },
  {
    title: "Queue depth", from: "total", format: count, leastTop: 4,
    series: [
      gauge("waiting", "Requests in the router's queues", "queue_depth"),
      gauge("running", "Requests booked on workers", "worker_active_requests"),
    ],
  },
  {
    title: "Cache hits", from: "recent", format: percent, leastTop: 1, isNested: true,
    series: [
      stage("available", "Prompt tokens that the best-stocked candidate had cached"),
      stage("chosen", "Prompt tokens that the winner was thought to have cached"),
      stage("delivered", "Prompt tokens that the engines reported as cached"),
    ],
  },
];

/** @type {Moment[]} */
let history = [];
const painters = PLOTS.map(mount);

/** @param {Sample} total */
export function plot(total) {
  const at = Date.now();
  const ended = (/** @type {Sample | undefined} */ sample) => sample?.get("requests_total") ?? 0;
  const hasRestarted = ended(total) < ended(history.at(-1)?.total);
  history = hasRestarted ? [] : history.filter((moment) => at - moment.at < MOST_SPAN_MS);
  const base = history.findLast((moment) => at - moment.at >= SMOOTHING_MS) ?? history[0];
  history.push({ at, total, recent: gain(base?.total ?? total, total) });
  for (const paint of painters) paint();
}

/** Adds a plot's card to the page, and gives what paints it. @param {Plot} plot */
function mount(plot) {
  const [when, readings] = [el("span", "muted"), el("div", "readings")];
  const canvas = svg("svg", { class: plot.isNested ? "nested" : "", role: "img", "aria-label": plot.title });
  byId("plots").append(el("section", "card plot", el("div", "top", el("h2", "", plot.title), when), readings, canvas));
  /** @type {number | null} */
  let pointer = null;

  const paint = () => {
    const [first, last] = [history[0], history.at(-1)];
    if (!first || !last) return;
    const right = canvas.clientWidth - 2;
    const span = Math.max(LEAST_SPAN_MS, last.at - first.at);
    const x = (/** @type {Moment} */ moment) => right - ((last.at - moment.at) / span) * (right - BOX.left);
    const pointed = pointer === null ? undefined : (history.find((it) => x(it) >= Number(pointer)) ?? last);
    canvas.replaceChildren(...drawing(plot, x, right, span));
    if (pointed) canvas.append(svg("path", { class: "cursor", d: `M${x(pointed)},${BOX.top}V${BOX.bottom}` }));

    // An idle router shows its figures since its start, rather than dashes.
    const isIdle = !pointed && plot.series.every((series) => Number.isNaN(series.of(last[plot.from])));
    const sample = isIdle ? last.total : (pointed ?? last)[plot.from];
    when.textContent = pointed ? clock(pointed.at) : isIdle ? "since the start" : "now";
    fill(readings, ...plot.series.map((series, hue) => {
      const reading = el("div", "", el("b", "", plot.format(series.of(sample))), el("span", `key hue-${hue}`, series.name));
      return Object.assign(reading, { title: series.hint });
    }));
  };
  canvas.addEventListener("pointermove", (event) => {
    pointer = event.clientX - canvas.getBoundingClientRect().left;
    paint();
  });
  canvas.addEventListener("pointerleave", () => {
    pointer = null;
    paint();
  });
  addEventListener("resize", paint);
  return paint;
}

/** @param {Plot} plot @param {(moment: Moment) => number} x @param {number} right @param {number} span */
function drawing(plot, x, right, span) {
  const lines = plot.series.map((series) => history.map((it) => ({ x: x(it), value: series.of(it[plot.from]) })));
  const top = roundUp(Math.max(plot.leastTop, ...lines.flat().map((point) => point.value || 0)));
  const y = (/** @type {number} */ value) => BOX.bottom - (value / top) * (BOX.bottom - BOX.top);
  const axes = [0, top / 2, top].flatMap((value) => [
    svg("path", { class: "grid", d: `M${BOX.left},${y(value)}H${right}` }),
    svg("text", { x: BOX.left - 6, y: y(value) + 4, "text-anchor": "end" }, plot.format(value)),
  ]);
  const ago = span < 120_000 ? `${count(span / 1000)} s ago` : `${count(span / 60_000)} min ago`;
  axes.push(svg("text", { x: BOX.left, y: BOX.height - 4 }, ago));
  axes.push(svg("text", { x: right, y: BOX.height - 4, "text-anchor": "end" }, "now"));
  const shaded = plot.from === "total" ? 1 : 0;
  const paths = lines.flatMap((line, hue) => unbroken(line).flatMap((run) => {
    const d = `M${run.map((point) => `${point.x.toFixed(1)},${y(point.value).toFixed(1)}`).join("L")}h0`;
    const area = `${d}V${BOX.bottom}H${run[0]?.x}Z`;
    const shade = hue === shaded ? [svg("path", { class: `area hue-${hue}`, d: area })] : [];
    return [...shade, svg("path", { class: `line hue-${hue}`, d })];
  }));
  const middle = { x: (BOX.left + right) / 2, y: y(0.7 * top), "text-anchor": "middle" };
  return [...axes, ...(paths.length ? paths : [svg("text", middle, "Waiting for traffic")])];
}

/** The stretches of a line between the moments that had no value. @param {{x: number, value: number}[]} line */
function unbroken(line) {
  /** @type {(typeof line)[]} */
  const runs = [[]];
  for (const point of line) {
    if (Number.isFinite(point.value)) runs.at(-1)?.push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length > 0);
}

/** A round number whose half is round too. @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
