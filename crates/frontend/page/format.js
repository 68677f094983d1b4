// Figures as text. What is not a number is a dash.

const DASH = "–";
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const three = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const four = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

/** @param {number} value */
export const count = (value) => (Number.isFinite(value) ? whole.format(value) : DASH);

/** @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} share */
export const percent = (share) => (Number.isFinite(share) ? `${count(100 * share)}%` : DASH);

/** A cost, which may be in blocks or in seconds. @param {number} value */
export const figure = (value) => (Math.abs(value) < 1000 ? four.format(value) : count(value));

/** @param {number | null} ms */
export function duration(ms) {
  if (ms === null || !Number.isFinite(ms)) return DASH;
  return ms < 999.5 ? `${three.format(ms)} ms` : `${three.format(ms / 1000)} s`;
}

/** @param {number} unixMs */
export const clock = (unixMs) => new Date(unixMs).toLocaleTimeString("en-GB");
