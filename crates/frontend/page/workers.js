// The table of workers. Those in trouble come first.

import { byId, changeDetector, clipped, el, fill, inputById, say, segment } from "./dom.js";
import { count } from "./format.js";

/** @typedef {import("./api.js").Worker} Worker */

const SHOWN = 100;
const LOADS = /** @type {const} */ (["active_requests", "prefill_tokens", "active_blocks", "indexed_blocks"]);
const byName = new Intl.Collator("en", { numeric: true }).compare;
const filter = inputById("worker-filter");
const hasChanged = changeDetector();
/** @type {Worker[]} */
let fleet = [];
let limit = SHOWN;

filter.addEventListener("input", () => showWorkers(fleet));

/** @param {Worker[]} workers */
export function showWorkers(workers) {
  fleet = workers;
  if (!hasChanged([workers, filter.value, limit])) return;
  const states = ["healthy", "starting", "draining", "not_ready", "down"].flatMap((state) => {
    const those = workers.filter((worker) => worker.state === state).length;
    return those ? [`${count(those)} ${state}`] : [];
  });
  fill(byId("worker-counts"), states.join(" · "));

  const wanted = filter.value.trim().toLowerCase();
  const matching = workers.filter((worker) => words(worker).toLowerCase().includes(wanted));
  matching.sort((one, next) => trouble(next) - trouble(one) || byName(one.name, next.name));
  const most = LOADS.map((load) => Math.max(1, ...workers.map((worker) => worker[load])));
  fill(byId("worker-rows"), ...matching.slice(0, limit).flatMap((worker) => rows(worker, most)));

  if (matching.length > limit) {
    const more = el("button", "", `Show all ${count(matching.length)}`);
    more.addEventListener("click", () => {
      limit = Infinity;
      showWorkers(fleet);
    });
    say("worker-note", more);
  } else {
    const none = workers.length ? "No worker matches." : "No workers yet. Give --worker URL, or POST to /admin/workers.";
    say("worker-note", matching.length === 0 && none);
  }
}

/** @param {Worker} worker */
function words({ name, url, role, state, engine, models, problems }) {
  return [name, url, role, state, engine, ...models, ...problems.map((problem) => problem.code)].join(" ");
}

/** @param {Worker} worker */
function trouble(worker) {
  return 2 * Number(worker.state === "down") + Number(worker.problems.length > 0);
}

/** @param {Worker} worker @param {number[]} most The fleet's largest of each load. */
function rows(worker, most) {
  const isKnown = worker.engine !== null;
  const engine = [worker.engine, worker.role !== "aggregated" && worker.role, isKnown && `${worker.index} index`];
  const loads = LOADS.map((load, column) => {
    const meter = el("span", `meter hue-${load === "indexed_blocks" ? 0 : 1}`, segment(worker[load] / (most[column] ?? 1)));
    return el("td", column ? "number wide" : "number", count(worker[load]), meter);
  });
  const problems = worker.problems.map(({ code, message }) => {
    return el("tr", "problem", Object.assign(el("td", "", el("code", "", code), message), { colSpan: 7 }));
  });
  const cells = [
    el("td", "", clipped(worker.name, "name", [worker.name, worker.url, ...worker.models].join("\n"))),
    el("td", "", el("span", `state ${worker.state}`, worker.state)),
    el("td", "muted wide", engine.filter(Boolean).join(" · ")),
  ];
  return [el("tr", "worker", ...cells, ...loads), ...problems];
}
