// How the router is, as a word in the header and, unless all is well, a sentence below it.

import { byId, say, write } from "./dom.js";
import { clock } from "./format.js";
import { errorName } from "./outcomes.js";

/** @import { Status, Tally, Worker } from "./types.js" */
/** @typedef {{word: string, tone: "good" | "warn" | "bad" | "", sentence?: string}} Condition */

/** Errors count as the present for this long after the last one. */
const RECENT_MS = 10_000;
/** @type {Status | null} */
let lastAnswer = null;
let lastRefresh = 0;
/** @type {Condition | null} */
let silence = null;
/** @type {Condition | null} */
let staleness = null;
/** @type {string[]} */
let unserved = [];

/** @param {Status} status */
export function noteAnswer(status) {
  [lastAnswer, silence] = [status, null];
  show();
}

/** Finds the models whose every worker is out of use. @param {Worker[]} workers */
export function noteWorkers(workers) {
  const served = new Set(workers.flatMap((worker) => (worker.state === "healthy" ? worker.models : [])));
  unserved = [...new Set(workers.flatMap((worker) => worker.models))].filter((model) => !served.has(model));
}

/** @param {unknown} error `null` while an answer is only late. */
export function noteSilence(error) {
  const isLate = error === null || (error instanceof DOMException && error.name === "TimeoutError");
  const [word, what] = isLate
    ? ["not answering", "The router is not answering. It may be frozen or overloaded."]
    : lastAnswer?.closing
      ? ["shut down", "The router has shut down."]
      : ["unreachable", `The router is unreachable (${messageOf(error)}).`];
  silence = { word, tone: "bad", sentence: `${what} Trying again.${ageOfFigures()}` };
  show();
}

/** Notes how a refresh of the page's figures went. @param {unknown} error `null` if it went well. */
export function noteRefresh(error) {
  if (error === null) lastRefresh = Date.now();
  const sentence = `The page could not be refreshed (${messageOf(error)}).${ageOfFigures()}`;
  staleness = error === null ? null : { word: "out of date", tone: "bad", sentence };
  show();
}

export function showLocked() {
  [lastAnswer, silence, staleness] = [null, { word: "locked", tone: "" }, null];
  show();
}

/** @param {unknown} error */
const messageOf = (error) => (error instanceof Error ? error.message : `${error}`);
const ageOfFigures = () => (lastRefresh ? ` The figures below are from ${clock(lastRefresh)}.` : "");

function show() {
  const condition = silence ?? staleness ?? (lastAnswer && conditionOf(lastAnswer));
  if (!condition) return;
  const { word, tone, sentence = "" } = condition;
  write(byId("status"), word);
  byId("status").className = `state ${tone}`;
  say("trouble", sentence);
  byId("trouble").className = `banner ${tone}`;
  byId("main").classList.toggle("stale", Boolean(silence ?? staleness));
  document.title = tone === "good" ? "Warmlane" : `Warmlane: ${word}`;
}

/** @param {Status} status @returns {Condition} */
function conditionOf({ closing, not_ready, requests }) {
  if (closing) {
    const sentence = "The router is shutting down. It ends once its open requests have.";
    return { word: "shutting down", tone: "warn", sentence };
  }
  if (not_ready) return { word: "not ready", tone: "bad", sentence: `The router cannot serve: ${not_ready}.` };

  const recent = requests.ended.filter((tally) => tally.last_ms_ago < RECENT_MS);
  const hasServed = recent.some(({ outcome }) => outcome === "completed" || outcome === "unseen");
  // Clients' own mistakes are worth a warning only while nothing else gets through.
  const isServing = requests.running > 0 || hasServed;
  const isOwnMistake = (/** @type {Tally} */ { outcome, status }) =>
    outcome === "invalid" || (outcome === "rejected" && status !== null && status < 500 && status !== 429);
  const errors = recent.filter((tally) => tally.cause !== null && !(isServing && isOwnMistake(tally)));
  const lately = `in the last ${RECENT_MS / 1000} seconds`;
  if (errors.length > 0) {
    const word = errors.some((tally) => tally.outcome === "failed") ? "requests are failing" : "rejecting requests";
    const sentence = `Errors ${lately}: ${errors.map(errorName).join(", ")}.`;
    return { word, tone: errors.every(isOwnMistake) ? "warn" : "bad", sentence };
  }
  if (unserved.length > 0) {
    return { word: "a model has no worker", tone: "bad", sentence: `No healthy worker serves ${unserved.join(", ")}.` };
  }
  // This is how overload looks when clients give up before the queue does.
  if (!hasServed && recent.some(({ outcome }) => outcome === "cancelled")) {
    const sentence = `No request was completed ${lately}, and some clients left before their replies ended.`;
    return { word: "clients are leaving", tone: "warn", sentence };
  }
  return { word: "live", tone: "good" };
}
