//! One request: each decision's table and reason, what failed, and where the time went.

use std::collections::BTreeMap;
use std::time::SystemTime;

use humantime::format_rfc3339_millis;
use warmlane_core::Scorecard;
use warmlane_observe::logs::{
    Candidate, Finish, Incident, Lead, LoggedDecision, Selection, Step, Timeline, Verdict,
};

use super::text::{counted, figure, table, time, width};
use super::{Detail, HOW_TO_DEBUG};

const SHOWN_CANDIDATES: usize = 16;
const LINE_WIDTH: usize = 100;
/// A shorter wait is only the time that it takes to pass through an empty queue.
const NOTABLE_WAIT_MS: f64 = 1.0;

pub(super) fn describe(id: &str, timeline: &Timeline, detail: Detail) -> Vec<String> {
    let mut lines = vec![format!("Request {id}")];
    if timeline.omitted > 0 {
        let omitted = counted(timeline.omitted, "earlier step");
        lines.push(format!("This id was used many times; left out: {omitted}."));
    }
    let mut history = History::default();
    for step in &timeline.steps {
        lines.push(String::new());
        let at = step.at().map(|at| format!("{}  ", format_rfc3339_millis(at))).unwrap_or_default();
        match step {
            Step::Decision(decision) => {
                lines.push(at + &history.begin_attempt(decision));
                lines.extend(decision.selection.iter().filter_map(circumstances));
                lines.extend(tables(decision, detail));
                lines.extend(reasons(decision).iter().map(|line| format!("  {line}")));
            }
            Step::Incident(incident) => lines.push(at + &history.record_incident(incident)),
            Step::Finish(finish) => {
                lines.push(at + &ending(finish));
                lines.extend(std::mem::take(&mut history).time_spent(finish));
            }
            _ => {}
        }
    }
    if !history.attempts.is_empty() {
        let open = "There is no finished row: the request still ran, or its router was killed.";
        lines.extend([String::new(), open.to_owned()]);
    }
    lines
}

/// What a request has been through so far.
#[derive(Default)]
struct History<'a> {
    attempts: BTreeMap<&'a str, u32>,
    attempt_began: Option<SystemTime>,
    queued_ms: f64,
    failed_ms: f64,
    /// The decision for the worker that computed the prompt.
    prefill: Option<&'a Selection>,
}

impl<'a> History<'a> {
    /// The heading of a decision.
    fn begin_attempt(&mut self, decision: &'a LoggedDecision) -> String {
        let (pool, selection) = (&*decision.worker_type, decision.selection.as_ref());
        let policy = selection.and_then(|selection| selection.policy.as_ref());
        let policy = policy.map(|policy| format!(", policy {policy}")).unwrap_or_default();
        if selection.is_some_and(|selection| selection.query) {
            return format!("{pool} pool, a query that booked nothing{policy}");
        }
        self.attempt_began = decision.at;
        self.queued_ms += selection.and_then(|selection| selection.queued_ms).unwrap_or(0.0);
        if pool != "decode" || !self.attempts.contains_key("prefill") {
            self.prefill = selection;
        }
        let attempt = self.attempts.entry(pool).or_default();
        *attempt += 1;
        format!("{pool} pool, attempt {attempt}{policy}")
    }

    fn record_incident(&mut self, incident: &Incident) -> String {
        let mut line = incident.message.clone();
        line.extend(incident.worker.iter().map(|worker| format!(" on {worker}")));
        if incident.is_failed_attempt()
            && let Some((at, began)) = incident.at.zip(self.attempt_began.take())
        {
            let lost = 1e3 * at.duration_since(began).unwrap_or_default().as_secs_f64();
            self.failed_ms += lost;
            line += &format!(" after {}", time(lost));
        }
        line.extend(incident.why.iter().map(|why| format!(": {why}")));
        line
    }

    /// Where the time went.
    fn time_spent(self, finish: &Finish) -> Vec<String> {
        let Some(total) = finish.ttft_ms.or(finish.duration_ms) else { return Vec::new() };
        if self.attempts.is_empty() {
            return vec!["  The log has no decision for it.".to_owned()];
        }
        let rest = (total - self.queued_ms - self.failed_ms).max(0.0);
        let mut parts = [
            (self.queued_ms, "in the router's queue"),
            (self.failed_ms, "on failed attempts"),
            (rest, "on routing and in the engine"),
        ];
        parts.sort_by(|one, next| next.0.total_cmp(&one.0));
        let notable = parts.iter().enumerate().filter(|(n, it)| *n == 0 || it.0 >= NOTABLE_WAIT_MS);
        let parts = Vec::from_iter(notable.map(|(_, (ms, on))| format!("{} {on}", time(*ms))));
        let until = if finish.ttft_ms.is_some() { "the first token" } else { "the end" };
        let mut lines = vec![format!("  Until {until}: {}.", parts.join(", "))];

        let prompt = self.prefill.and_then(|prefill| prefill.prompt_tokens);
        if let Some((prompt, delivered)) = prompt.zip(finish.delivered_tokens) {
            let computed = prompt.saturating_sub(delivered);
            lines.push(format!(
                "  The engine found {delivered} of {prompt} prompt tokens cached, and computed {computed}."
            ));
            let expected = self.prefill.and_then(|prefill| prefill.chosen_tokens).unwrap_or(0);
            // Engines compute the end of a prompt again even when all of it is cached.
            if delivered < expected - expected / 10 {
                lines.push(format!("  The router had expected {expected} to be cached."));
            }
        }
        lines
    }
}

fn circumstances(selection: &Selection) -> Option<String> {
    let mut line = format!("  A prompt of {}", counted(selection.prompt_tokens?, "token"));
    if let Some((chosen, available)) = selection.chosen_tokens.zip(selection.available_tokens) {
        line += &format!(", with {chosen} cached on the winner and at most {available} anywhere");
    }
    line.extend(selection.queued_ms.map(|queued| format!(". Queued for {}", time(queued))));
    Some(line + ".")
}

fn ending(finish: &Finish) -> String {
    let mut line = finish.outcome.clone();
    line.extend(finish.worker.iter().map(|worker| format!(" on {worker}")));
    line.extend(finish.duration_ms.map(|duration| format!(" after {}", time(duration))));
    line.extend(finish.ttft_ms.map(|ttft| format!(", first token after {}", time(ttft))));
    line
}

/// A column for each candidate, the winner first, in as many tables as the line's width needs.
fn tables(decision: &LoggedDecision, detail: Detail) -> Vec<String> {
    let (winner, warmer) = (decision.winner(), decision.warmer_loser());
    let is =
        |one: &Candidate, other: Option<&Candidate>| other.is_some_and(|o| std::ptr::eq(one, o));
    let losers = decision.candidates.iter().filter(|one| !is(one, winner));
    let shown = winner.into_iter().chain(losers).enumerate();
    let all = detail == Detail::All;
    let shown = shown.filter(|(place, one)| all || *place < SHOWN_CANDIDATES || is(one, warmer));
    let shown: Vec<&Candidate> = shown.map(|(_, one)| one).collect();
    let Some(first) = shown.first() else { return Vec::new() };

    let is_cost = |term: &&str| term.starts_with(Scorecard::COST_PREFIX);
    let (costs, inputs): (Vec<&str>, Vec<&str>) = first.terms().map(|it| it.0).partition(is_cost);
    let mut labels = vec![String::new()];
    labels.extend(inputs.iter().map(|term| format!("  {term}")));
    labels.extend(costs.iter().map(|term| format!("+ {term}")));
    labels.push("= logit".to_owned());
    let columns = shown.iter().map(|one| {
        let mark = if is(one, winner) { "* " } else { "" };
        let values = inputs.iter().chain(&costs).map(|term| one.term(term).unwrap_or(f64::NAN));
        let heading = format!("{mark}{}", name(decision, &one.worker, one.dp_rank));
        Vec::from_iter([heading].into_iter().chain(values.chain([one.logit]).map(figure)))
    });
    let columns: Vec<Vec<String>> = columns.collect();

    let room = |cells: &[String]| 3 + cells.iter().map(|cell| width(cell)).max().unwrap_or(0);
    let widest = columns.iter().map(|column| room(column)).max().unwrap_or(1);
    let mut lines = vec![String::new()];
    for columns in columns.chunks((LINE_WIDTH.saturating_sub(room(&labels)) / widest).max(2)) {
        let row = |n: usize| [&labels].into_iter().chain(columns).map(|c| c[n].clone()).collect();
        lines.extend(table(&Vec::from_iter((0..labels.len()).map(row))));
        lines.push(String::new());
    }
    if let hidden @ 1.. = decision.candidates.len() - shown.len() {
        lines.push(format!("  --all shows {}.", counted(hidden as u64, "further candidate")));
    }
    lines
}

fn reasons(decision: &LoggedDecision) -> Vec<String> {
    let Some(selection) = &decision.selection else {
        return vec!["Its selected row is missing, so the winner is unknown.".to_owned()];
    };
    let winner = name(decision, &selection.worker, selection.dp_rank);
    let called = |one: &Candidate| name(decision, &one.worker, one.dp_rank);
    let verdict = decision.verdict();
    let mut warmer = decision.warmer_loser();
    let mut lines = vec![match verdict {
        Verdict::Cheapest(lead) => {
            let was_warmer = warmer.take_if(|warmer| std::ptr::eq(*warmer, lead.over));
            let but = was_warmer.map_or("", |_| "had more cached, but ");
            format!("{winner} won. The runner-up, {}, {but}{}", called(lead.over), cost_more(lead))
        }
        Verdict::Tie(level) => {
            format!("A tie: {level} candidates had the lowest logit, and {winner} won by chance.")
        }
        Verdict::Drawn(cheapest) => format!(
            "A draw: {} had the lowest logit, but the policy has a temperature and drew {winner}.",
            called(cheapest)
        ),
        Verdict::Unopposed => format!("{winner} was the only candidate."),
        Verdict::Unlogged => {
            format!("{winner} won. The log has no candidate rows to say why: DEBUG was off.")
        }
        _ => format!("{winner} won. Some candidate rows are missing, so the reason is unknown."),
    }];
    if verdict == Verdict::Unlogged {
        lines.push(HOW_TO_DEBUG.to_owned());
    }
    if let Some((winner, warmer)) = decision.winner().zip(warmer)
        && warmer.logit > winner.logit
    {
        let lead = cost_more(winner.lead_over(warmer));
        lines.push(format!("{} had more cached, but {lead}", called(warmer)));
    }
    lines
}

fn cost_more(lead: Lead<'_>) -> String {
    let term = lead.term.map(|(term, gap)| format!(": {term} decided it (+{})", figure(gap)));
    format!("cost {} more{}.", figure(lead.margin), term.unwrap_or_default())
}

/// Ranks are named only in a pool that has them.
fn name(decision: &LoggedDecision, worker: &str, rank: u64) -> String {
    let has_ranks = rank > 0 || decision.candidates.iter().any(|one| one.dp_rank > 0);
    if has_ranks { format!("{worker} rank {rank}") } else { worker.to_owned() }
}

#[cfg(test)]
mod tests {
    use warmlane_observe::logs::RequestSearch;

    use super::*;

    fn told(rows: &[&str]) -> String {
        let row = |row| format!(r#"{{"request_id":"r","worker_type":"aggregated",{row}}}"#);
        let mut search = RequestSearch::new("r");
        search.read(Vec::from_iter(rows.iter().map(row)).join("\n").as_bytes()).unwrap();
        let lines = describe("r", &search.finish(), Detail::Top);
        lines.iter().map(|line| format!("{}\n", line.trim_end())).collect()
    }

    #[test]
    fn a_slow_request_is_accounted_for() {
        let text = told(&[
            r#""timestamp":"2026-01-01T00:00:00Z","message":"selected","decision_id":1,"worker":"c","candidates":3,"queued_ms":100"#,
            r#""timestamp":"2026-01-01T00:00:02Z","level":"WARN","message":"attempt failed","worker":"c","why":"it answered 500""#,
            r#""timestamp":"2026-01-01T00:00:03Z","message":"candidate","decision_id":2,"worker":"b","overlap_blocks":9,"cost_prefill":1,"cost_decode":40,"logit":41"#,
            r#""timestamp":"2026-01-01T00:00:03Z","message":"candidate","decision_id":2,"worker":"a","overlap_blocks":4,"cost_prefill":6,"cost_decode":2.5,"logit":8.5"#,
            r#""timestamp":"2026-01-01T00:00:03Z","message":"selected","decision_id":2,"worker":"a","policy":"p","candidates":2,"prompt_tokens":160,"available_tokens":144,"chosen_tokens":64,"queued_ms":1000"#,
            r#""timestamp":"2026-01-01T00:00:04Z","message":"finished","outcome":"completed","worker":"a","ttft_ms":3150,"duration_ms":4100,"delivered_tokens":16"#,
        ]);
        let expected = "\
Request r

2026-01-01T00:00:00.000Z  aggregated pool, attempt 1
  c won. The log has no candidate rows to say why: DEBUG was off.
  To log them, start the router with RUST_LOG=info,warmlane::decision=debug.

2026-01-01T00:00:02.000Z  attempt failed on c after 2.00 s: it answered 500

2026-01-01T00:00:03.000Z  aggregated pool, attempt 2, policy p
  A prompt of 160 tokens, with 64 cached on the winner and at most 144 anywhere. Queued for 1.00 s.

                     * a    b
    overlap_blocks     4    9
  + cost_prefill       6    1
  + cost_decode      2.5   40
  = logit            8.5   41

  a won. The runner-up, b, had more cached, but cost 32.5 more: cost_decode decided it (+37.5).

2026-01-01T00:00:04.000Z  completed on a after 4.10 s, first token after 3.15 s
  Until the first token: 2.00 s on failed attempts, 1.10 s in the router's queue, 50.0 ms on routing and in the engine.
  The engine found 16 of 160 prompt tokens cached, and computed 144.
  The router had expected 64 to be cached.
";
        assert_eq!(text, expected, "{text}");
    }

    #[test]
    fn ties_and_draws_are_called_so() {
        let won = r#""message":"selected","worker":"b""#;
        let candidate =
            |worker, cost| format!(r#""message":"candidate","worker":"{worker}","logit":{cost}"#);
        assert!(
            told(&[&candidate("a", 1), &candidate("b", 1), won]).contains("A tie: 2 candidates")
        );
        assert!(told(&[&candidate("a", 1), &candidate("b", 2), won]).contains("A draw: a had"));
    }
}
