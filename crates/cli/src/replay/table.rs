//! A study's figures as a table, in text or JSON.

use serde::Serialize;
use warmlane_sim::{SLO_TARGET, Summary};

use super::study::{Finding, Study};

pub(super) const SLO: &str = "The SLO is a first token within 1 s plus three times the prompt's \
                              cold prefill, and a mean gap between tokens within 100 ms.";

pub(super) fn json(study: &Study) -> serde_json::Result<String> {
    #[derive(Serialize)]
    struct Entry<'a> {
        policy: &'a str,
        #[serde(flatten)]
        summary: Summary,
        #[serde(skip_serializing_if = "Option::is_none")]
        highest_rate: Option<Option<f64>>,
    }
    let results = study.findings.iter().map(|finding| Entry {
        policy: &finding.policy,
        summary: finding.outcome.summary(),
        highest_rate: study.searched.then(|| study.highest_rate(finding)),
    });
    serde_json::to_string_pretty(&serde_json::json!({ "results": results.collect::<Vec<_>>() }))
}

pub(super) fn text(study: &Study) -> String {
    let rows = rows(study);
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let mut lines = vec![setting(study), String::new()];
    lines.extend(rows.iter().map(|row| {
        let cells = row.iter().enumerate().map(|(column, cell)| match column {
            0 => format!("{cell:<0$}", width(column)),
            _ => format!("  {cell:>0$}", width(column)),
        });
        cells.collect::<String>()
    }));
    lines.extend([String::new(), SLO.to_owned()]);
    lines.extend(notes(study));
    lines.join("\n")
}

/// The heading, then a row for each policy.
pub(super) fn rows(study: &Study) -> Vec<Vec<String>> {
    let cells = |finding: &Finding| {
        let summary = finding.outcome.summary();
        let time =
            |ms| if summary.rejected < summary.requests { duration(ms) } else { "-".to_owned() };
        let mut cells = vec![
            ("policy", finding.policy.clone()),
            ("hit rate", percent(summary.hit_rate)),
            ("in SLO", percent(summary.slo_attainment)),
            ("TTFT mean", time(summary.ttft_ms.mean)),
            ("p50", time(summary.ttft_ms.p50)),
            ("p90", time(summary.ttft_ms.p90)),
            ("p99", time(summary.ttft_ms.p99)),
            ("ITL mean", time(summary.itl_ms.mean)),
            ("E2E mean", time(summary.e2e_ms.mean)),
            ("rejected", count(summary.rejected as u64)),
        ];
        if study.searched {
            cells.push(("highest rate", highest_rate(study, finding)));
        }
        cells
    };
    let all: Vec<_> = study.findings.iter().map(cells).collect();
    let heading = all.iter().take(1).flatten().map(|(name, _)| (*name).to_owned()).collect();
    let values = all.into_iter().map(|row| row.into_iter().map(|(_, value)| value).collect());
    std::iter::once(heading).chain(values).collect()
}

pub(super) fn highest_rate(study: &Study, finding: &Finding) -> String {
    match study.highest_rate(finding) {
        Some(rate) => format!("{}/s", figure(rate)),
        None if !study.searched => "-".to_owned(),
        None if finding.outcome.summary().slo_attainment >= SLO_TARGET => "any".to_owned(),
        None => "none".to_owned(),
    }
}

/// Names the traffic and the fleet that it was replayed on.
pub(super) fn setting(study: &Study) -> String {
    let replay = &study.replay;
    let requests = study.findings.first().map_or(0, |finding| finding.outcome.summary().requests);
    let pace = match study.rate {
        Some(rate) => format!("at {} a second", figure(rate * replay.speedup)),
        None => "all at once".to_owned(),
    };
    let fleet = match (replay.prefill_workers.len(), replay.workers.len()) {
        (0, 1) => "1 worker".to_owned(),
        (0, workers) => format!("{workers} workers"),
        (prefill, decode) => format!("{prefill} prefill and {decode} decode workers"),
    };
    format!(
        "Simulated: {} requests of {}, {pace}, on {fleet} of {} KV tokens.",
        count(requests as u64),
        study.name,
        count(replay.kv_tokens),
    )
}

/// The caveats that go under the table.
pub(super) fn notes(study: &Study) -> Vec<String> {
    let any = |holds: fn(&Finding) -> bool| study.findings.iter().any(holds);
    let mut notes = Vec::new();
    if study.searched {
        let target = SLO_TARGET * 100.0;
        notes.push(format!("The highest rate is the one at which {target}% of requests meet it."));
    }
    if study.searched && any(|finding| finding.limit.is_none()) {
        notes.push(
            "It is \"any\" if the trace is too short to overload the fleet, and \"none\" if the \
             SLO is missed however slowly the trace is played."
                .to_owned(),
        );
    }
    if any(|finding| finding.outcome.summary().rejected > 0) {
        notes.push(
            "Rejected requests were larger than a worker's KV, or passed a bound of the queue. \
             They miss the SLO and are left out of the times."
                .to_owned(),
        );
    }
    notes
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

fn duration(ms: f64) -> String {
    if ms < 999.5 { format!("{} ms", figure(ms)) } else { format!("{} s", figure(ms / 1e3)) }
}

/// With three significant digits, or as a whole number.
fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { 2.0 - value.log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}
