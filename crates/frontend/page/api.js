// The admin API. Its paths are relative, so the page also works behind a proxy's prefix.

/**
 * @typedef {object} Worker
 * @property {string} name
 * @property {string} url
 * @property {string} role
 * @property {string} state
 * @property {string | null} engine
 * @property {string[]} models
 * @property {string} index
 * @property {number} active_requests
 * @property {number} active_blocks
 * @property {number} prefill_tokens
 * @property {number} indexed_blocks
 * @property {{code: string, message: string}[]} problems
 */
/** @typedef {{worker: string, dp_rank: number}} Target */
/** @typedef {Target & Record<string, unknown>} Candidate Its other keys are terms and `logit`. */
/**
 * @typedef {object} Decision
 * @property {string} request_id
 * @property {string} worker_type
 * @property {number} decision_id
 * @property {number} unix_ms
 * @property {boolean} query
 * @property {string} policy
 * @property {number} prompt_tokens
 * @property {number} available_tokens
 * @property {number} chosen_tokens
 * @property {number} queued_ms
 * @property {Target} winner
 * @property {Candidate[]} [candidates]
 */
/**
 * @typedef {object} Ending
 * @property {string} request_id
 * @property {string} outcome
 * @property {number | null} ttft_ms
 * @property {number} duration_ms
 * @property {number | null} delivered_tokens
 */
/** @typedef {{decisions: Decision[], endings: Ending[]}} Story Both are oldest first. */

const TOKEN_KEY = "warmlane-admin-token";
const PATIENCE_MS = 15_000;

export class Refused extends Error {
  /** @param {number} status */
  constructor(status) {
    super(`it answered ${status}`);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** @param {string} token */
export function keepToken(token) {
  // A header's value is bytes, one to a character.
  sessionStorage.setItem(TOKEN_KEY, String.fromCharCode(...new TextEncoder().encode(token)));
}

export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);

/** @param {string} path */
async function get(path) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const reply = await fetch(path, {
    headers: token === null ? {} : { authorization: `Bearer ${token}` },
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (!reply.ok) throw new Refused(reply.status);
  return reply;
}

export const getMetrics = async () => (await get("metrics")).text();

/** @returns {Promise<Worker[]>} */
export const getWorkers = async () => (await (await get("admin/workers")).json()).workers;

/** @param {string} search @param {number} limit @returns {Promise<Story>} */
export async function getDecisions(search, limit) {
  return (await get(`admin/decisions?${new URLSearchParams({ limit: `${limit}`, search })}`)).json();
}

/** @param {string} id @returns {Promise<Story>} */
export async function getStory(id) {
  // A browser takes these two for steps in the path, however they are encoded.
  if (id === "." || id === "..") {
    const { decisions, endings } = await getDecisions(id, 4096);
    const isIt = (/** @type {Decision | Ending} */ one) => one.request_id === id;
    return { decisions: decisions.filter(isIt), endings: endings.filter(isIt) };
  }
  try {
    return await (await get(`admin/decisions/${encodeURIComponent(id)}`)).json();
  } catch (error) {
    if (error instanceof Refused && error.status === 404) return { decisions: [], endings: [] };
    throw error;
  }
}
