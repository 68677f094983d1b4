// Polls the router, and says when it cannot.

import { Refused, forgetToken, getMetrics, getWorkers, hasToken, keepToken } from "./api.js";
import { markPicked, refreshDecisions } from "./decisions.js";
import { byId, el, fill, inputById, say } from "./dom.js";
import { clock, count, counted } from "./format.js";
import { parse } from "./metrics.js";
import { plot } from "./plots.js";
import { refreshStory } from "./story.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const MOST_POLL_MS = 5000;
const [main, login, token] = [byId("main"), byId("login"), inputById("token")];
let lastHeard = 0;
let nextPoll = 0;

async function poll() {
  const began = performance.now();
  try {
    const [workers, metrics] = await Promise.all([getWorkers(), getMetrics()]);
    main.hidden = false;
    showWorkers(workers);
    const sample = parse(metrics);
    plot(sample);
    const [ended, retries] = [sample.get("requests_total") ?? 0, sample.get("retries_total") ?? 0];
    const totals = [counted(workers.length, "worker"), counted(ended, "request"), `${count(retries)} retried`];
    fill(byId("totals"), el("span", "", totals.join(" · ")));
    await refreshWhy();
    lastHeard = Date.now();
    setStatus("live");
  } catch (error) {
    fail(error);
  }
  // A large fleet is asked less often, so that watching it costs the router little.
  const pause = Math.min(MOST_POLL_MS, Math.max(POLL_MS, 4 * (performance.now() - began)));
  clearTimeout(nextPoll);
  if (login.hidden) nextPoll = setTimeout(poll, pause);
}

async function refreshWhy() {
  await refreshDecisions();
  await refreshStory();
}

/** @param {unknown} error */
function fail(error) {
  if (error instanceof Refused && error.status === 401) return askForToken();
  const why = error instanceof Error ? error.message : `${error}`;
  const since = lastHeard ? ` The figures below are from ${clock(lastHeard)}.` : "";
  setStatus("unreachable", `The router is unreachable (${why}). Trying again.${since}`);
}

/** @param {string} status */
function setStatus(status, trouble = "") {
  if (byId("status").textContent === status) return;
  Object.assign(byId("status"), { className: `state ${status}`, textContent: status });
  main.classList.toggle("stale", status !== "live");
  say("trouble", trouble);
}

function askForToken() {
  if (!login.hidden) return;
  byId("refused").hidden = !hasToken();
  forgetToken();
  setStatus("locked");
  [main.hidden, login.hidden] = [true, false];
  token.focus();
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(token.value.trim());
  token.value = "";
  login.hidden = true;
  poll();
});
inputById("search").addEventListener("input", () => refreshWhy().catch(fail));
addEventListener("hashchange", () => {
  markPicked();
  refreshStory().then(() => byId("story").scrollIntoView({ block: "nearest" }), fail);
});
poll();
