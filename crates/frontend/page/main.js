// Polls the router, and asks for its token.

import { Refused, forgetToken, getMetrics, getStatus, getWorkers, hasToken, keepToken } from "./api.js";
import { showCounts } from "./counts.js";
import { byId, inputById } from "./dom.js";
import { addGap, addSample } from "./history.js";
import { sampleOf } from "./metrics.js";
import { learnNames } from "./names.js";
import { paintPlots } from "./plots.js";
import { markPicked, onFilterChange, pickSearched, refreshRequests } from "./requests.js";
import { noteAnswer, noteRefresh, noteSilence, noteWorkers, showLocked } from "./status.js";
import { refreshStory, setOutOfTouch } from "./story.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const MOST_POLL_MS = 5000;
/** Together with the pause between polls, this shows a frozen router within three seconds. */
const SILENCE_MS = 1500;
const [main, login, token] = [byId("main"), byId("login"), inputById("token")];
/** @type {number | null} */
let routerStarted = null;

/** Asks only how the router is. That is cheap in any fleet, so its pace never drops. */
async function listen() {
  const watchdog = setInterval(() => loseTouch(null), SILENCE_MS);
  try {
    const status = await getStatus();
    // With only a metrics token, the router answers this question while it refuses others.
    if (!login.hidden) return;
    noteAnswer(status);
    showCounts(status);
    // A router that has restarted has forgotten its open requests, and that cannot wait for a refresh.
    if (status.started_unix_ms !== routerStarted && routerStarted !== null) await refreshRequestsAndStory();
    routerStarted = status.started_unix_ms;
    setOutOfTouch(false);
  } catch (error) {
    if (needsToken(error)) askForToken();
    else loseTouch(error);
  } finally {
    clearInterval(watchdog);
  }
}

/** @param {unknown} error `null` while an answer is only late. */
function loseTouch(error) {
  noteSilence(error);
  setOutOfTouch(true);
  addGap();
  paintPlots();
}

async function refreshAll() {
  const [workers, metrics, status] = await Promise.all([getWorkers(), getMetrics(), getStatus()]);
  main.hidden = !login.hidden;
  learnNames(workers.map((worker) => worker.name));
  showWorkers(workers);
  noteWorkers(workers);
  addSample(sampleOf(metrics, status), status.started_unix_ms);
  paintPlots();
  await refreshRequestsAndStory();
  noteRefresh(null);
}

async function refreshRequestsAndStory() {
  await refreshRequests();
  await refreshStory();
}

/** @param {unknown} error */
const needsToken = (error) => error instanceof Refused && error.status === 401;

/** @param {unknown} error */
const fail = (error) => (needsToken(error) ? askForToken() : noteRefresh(error));

/** Runs `step` for ever, except while the token is missing. @param {() => Promise<void>} step @param {number} mostPauseMs */
async function repeat(step, mostPauseMs) {
  let tookBefore = 0;
  for (;;) {
    if (!login.hidden) await new Promise((resume) => login.addEventListener("submit", resume, { once: true }));
    const began = performance.now();
    await step().catch(fail);
    // A large fleet is asked less often, so that watching it costs the router little. One slow step,
    // as when the router was frozen, says nothing of its size.
    const took = performance.now() - began;
    const pause = Math.min(mostPauseMs, Math.max(POLL_MS, 4 * Math.min(took, tookBefore)));
    tookBefore = took;
    if (login.hidden) await new Promise((resume) => setTimeout(resume, pause));
  }
}

function askForToken() {
  if (!login.hidden) return;
  byId("refused").hidden = !hasToken();
  forgetToken();
  showLocked();
  [main.hidden, login.hidden] = [true, false];
  token.focus();
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  keepToken(token.value.trim());
  token.value = "";
  login.hidden = true;
});
byId("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  pickSearched().catch(fail);
});
onFilterChange(() => refreshRequestsAndStory().catch(fail));
addEventListener("hashchange", () => {
  markPicked();
  refreshStory().then(() => byId("story-heading").scrollIntoView({ block: "nearest" }), fail);
});
repeat(listen, POLL_MS);
repeat(refreshAll, MOST_POLL_MS);
