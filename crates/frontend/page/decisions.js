// The list of recent decisions, and which request is picked from it.

import { getDecisions } from "./api.js";
import { byId, changeDetector, clipped, el, fill, inputById, say } from "./dom.js";
import { clock, duration, percent } from "./format.js";

/** @typedef {import("./api.js").Decision} Decision */
/** @typedef {import("./api.js").Ending} Ending */

const LIMIT = 100;
const [body, search] = [byId("decision-rows"), inputById("search")];
const hasChanged = changeDetector();
/** @type {import("./api.js").Story} */
let listed = { decisions: [], endings: [] };
/** @type {string | null} */
let listedFor = null;
/** What is explained until a request is picked. */
let firstFound = "";

/** The request in the URL's fragment, or else the newest that the list began with. */
export function pickedId() {
  const fragment = location.hash.slice(1);
  try {
    return decodeURIComponent(fragment) || firstFound;
  } catch {
    return fragment;
  }
}

export async function refreshDecisions() {
  const wanted = search.value.trim();
  // Rows hold still under the pointer and the keyboard.
  const isInUse = body.matches(":hover") || body.querySelector(":focus-visible");
  if (wanted === listedFor && isInUse && matchMedia("(hover: hover)").matches) return;
  const found = await getDecisions(wanted, LIMIT);
  if (wanted !== search.value.trim()) return;
  const newest = found.decisions.at(-1)?.request_id;
  if (wanted !== listedFor || !firstFound) firstFound = newest ?? firstFound;
  [listed, listedFor] = [found, wanted];
  if (hasChanged(listed)) {
    const endings = new Map(listed.endings.map((ending) => [ending.request_id, ending]));
    fill(body, ...listed.decisions.map((one) => row(one, endings.get(one.request_id))).reverse());
  }
  markPicked();
  const none = wanted ? "No recent request id contains that." : "No request has been routed yet.";
  say("decision-note", newest === undefined && none);
}

export function markPicked() {
  const id = pickedId();
  for (const row of body.querySelectorAll("tr")) row.classList.toggle("picked", row.dataset.id === id);
}

/** @param {Decision} decision @param {Ending | undefined} ending */
function row(decision, ending) {
  const link = el("a", "", clipped(decision.request_id, "id"));
  link.href = `#${encodeURIComponent(decision.request_id)}`;
  const pool = decision.worker_type === "aggregated" ? "" : ` (${decision.worker_type})`;
  const tr = el(
    "tr",
    "",
    el("td", "muted wide", clock(decision.unix_ms)),
    el("td", "", link),
    el("td", "", clipped(decision.winner.worker + pool)),
    el("td", "number", percent(decision.chosen_tokens / decision.prompt_tokens)),
    el("td", "number", result(decision, ending)),
  );
  tr.dataset.id = decision.request_id;
  tr.addEventListener("click", () => location.assign(link.href));
  return tr;
}

/** @param {Decision} decision @param {Ending | undefined} ending */
function result(decision, ending) {
  if (decision.query || !ending) return el("span", "muted", decision.query ? "query" : "running");
  if (ending.outcome === "completed") return duration(ending.ttft_ms);
  return el("span", `state ${ending.outcome}`, ending.outcome);
}
