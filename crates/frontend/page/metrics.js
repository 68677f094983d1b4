// The few figures of /metrics that the page shows.

/** @typedef {Map<string, number>} Sample A series' value by its name and labels. */

const SERIES =
  /^warmlane_((?:time_to_first_token_seconds_bucket|cached_tokens_total|(?:reported_)?prompt_tokens_total|requests_total|retries_total|queue_depth|worker_active_requests)(?:\{.*\})?) (\S+)$/gm;
const BUCKET = /^time_to_first_token_seconds_bucket\{le="(.+)"\}$/;
const SUMMED = /^(queue_depth|worker_active_requests|requests_total)/;

/** Gauges are summed over their pools and workers. @param {string} text @returns {Sample} */
export function parse(text) {
  const sample = new Map();
  for (const [, series = "", value] of text.matchAll(SERIES)) {
    const name = SUMMED.exec(series)?.[1] ?? series;
    sample.set(name, (sample.get(name) ?? 0) + Number(value));
  }
  return sample;
}

/** What counters gained between two samples. @param {Sample} before @param {Sample} now */
export function gain(before, now) {
  return new Map([...now].map(([name, value]) => [name, value - (before.get(name) ?? 0)]));
}

/** In milliseconds, interpolated as Prometheus does. @param {Sample} counts @param {number} share */
export function ttft(counts, share) {
  const buckets = [...counts].flatMap(([name, count]) => {
    const edge = BUCKET.exec(name)?.[1];
    return edge ? [{ edge: 1000 * Number(edge), count }] : [];
  });
  const rank = share * (buckets.at(-1)?.count ?? 0);
  let below = { edge: 0, count: 0 };
  for (const bucket of rank > 0 ? buckets : []) {
    if (bucket.count >= rank) {
      const part = (rank - below.count) / (bucket.count - below.count);
      return below.edge + (Number.isNaN(bucket.edge) ? 0 : part * (bucket.edge - below.edge));
    }
    below = bucket;
  }
  return NaN;
}

/** @param {Sample} counts @param {string} stage */
export function hitRate(counts, stage) {
  const base = stage === "delivered" ? "reported_prompt_tokens_total" : "prompt_tokens_total";
  return (counts.get(`cached_tokens_total{stage="${stage}"}`) ?? NaN) / (counts.get(base) ?? NaN);
}
