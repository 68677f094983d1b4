//! A study as one self-contained page.

use std::fmt::Write;

use warmlane_sim::SLO_TARGET;

use super::chart::{self, Axis, Series, escape, series_class};
use super::study::{Finding, Study};
use super::table;

pub(super) fn page(study: &Study) -> String {
    let legend: String = study
        .findings
        .iter()
        .enumerate()
        .map(|(index, finding)| format!("<li>{}{}</li>", swatch(index), escape(&finding.policy)))
        .collect();
    let legend = format!(r#"<ul class="legend">{legend}</ul>"#);
    let cards = [
        card(
            "Time to first token",
            "The share of requests answered within a time. Further left is better.",
            &(ttft(study) + &legend),
        ),
        card(
            "SLO attainment against load",
            "The share of requests within the SLO. Further right is better.",
            &attainment(study).map_or_else(
                || {
                    "<p>All requests of this trace come at once, so its load cannot vary.</p>"
                        .to_owned()
                },
                |chart| chart + &legend,
            ),
        ),
        card(
            "Hit rate",
            "The share of prompt tokens found cached.",
            &bars(study, "Hit rate", |finding| {
                let rate = finding.outcome.summary().hit_rate;
                (rate, table::percent(rate))
            }),
        ),
        card(
            "Highest rate within the SLO",
            "Requests a second.",
            &bars(study, "Highest rate", |finding| {
                (study.highest_rate(finding).unwrap_or(0.0), table::highest_rate(study, finding))
            }),
        ),
    ];
    let replay = &study.replay;
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Warmlane replay of {name}</title>
<style>{style}</style>
<main>
<header><h1>Routing policies compared</h1><p>{setting}</p></header>
<section class="wide">{table}<p>{slo} {notes}</p></section>
{cards}
<footer>Warmlane {version}, with speed-up {speedup}, blocks of {block_size} tokens,
events {delay} late and seed {seed}. The engines are a model: compare the policies with each other,
not with your own hardware's figures.</footer>
</main>
</html>
"#,
        name = escape(&study.name),
        style = include_str!("report.css"),
        setting = escape(&table::setting(study)),
        table = figures(study),
        slo = table::SLO,
        notes = escape(&table::notes(study).join(" ")),
        cards = cards.join("\n"),
        version = env!("CARGO_PKG_VERSION"),
        speedup = replay.speedup,
        block_size = replay.block_size,
        delay = humantime::format_duration(replay.event_delay),
        seed = replay.seed,
    )
}

fn card(title: &str, hint: &str, content: &str) -> String {
    format!("<section><h2>{title}</h2><p>{hint}</p>{content}</section>")
}

fn swatch(index: usize) -> String {
    format!(r#"<i class="{}"></i>"#, series_class(index))
}

fn figures(study: &Study) -> String {
    let mut html = String::from(r#"<div class="scroll"><table>"#);
    for (number, row) in table::rows(study).iter().enumerate() {
        html += "<tr>";
        for (column, cell) in row.iter().map(|cell| escape(cell)).enumerate() {
            let _ = match (number, column) {
                (0, _) => write!(html, r#"<th scope="col">{cell}</th>"#),
                (_, 0) => write!(html, r#"<th scope="row">{}{cell}</th>"#, swatch(number - 1)),
                _ => write!(html, "<td>{cell}</td>"),
            };
        }
        html += "</tr>";
    }
    html + "</table></div>"
}

fn series(study: &Study, points: impl Fn(&Finding) -> Vec<(f64, f64)>) -> Vec<Series<'_>> {
    study.findings.iter().map(|finding| (finding.policy.as_str(), points(finding))).collect()
}

fn ttft(study: &Study) -> String {
    let series = series(study, |finding| {
        // Requests that were rejected never get their first token.
        let summary = finding.outcome.summary();
        let served = 1.0 - summary.rejected as f64 / summary.requests as f64;
        let shares = (1..400).map(|step| f64::from(step) / 400.0);
        shares.map(|share| (finding.outcome.ttft_ms_at(share), share * served)).collect()
    });
    let times = || series.iter().flat_map(|(_, points)| points).map(|(ms, _)| *ms);
    let (low, high) = (times().fold(f64::MAX, f64::min), times().fold(0.0, f64::max));
    let axis = Axis::of_time("time to first token", low, high);
    chart::lines("Distribution of the time to first token", &axis, &series, None)
}

fn attainment(study: &Study) -> Option<String> {
    let (rate, (low, high)) = (study.rate?, study.span);
    let series = series(study, |finding| {
        let shown = finding.curve.iter().filter(|(at, _)| (low..=high * 1.001).contains(at));
        shown.map(|(speedup, attainment)| (speedup * rate, *attainment)).collect()
    });
    let axis = Axis::linear("requests a second", low * rate, high * rate);
    Some(chart::lines("SLO attainment against load", &axis, &series, Some(SLO_TARGET)))
}

fn bars(study: &Study, label: &str, value: impl Fn(&Finding) -> (f64, String)) -> String {
    let rows = study.findings.iter().map(|finding| {
        let (value, shown) = value(finding);
        (finding.policy.as_str(), value, shown)
    });
    chart::bars(label, &rows.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use warmlane_sim::{Replay, Trace};

    use super::*;
    use crate::replay::study::Depth;

    /// Forty cold prompts, `gap_ms` apart.
    fn study(gap_ms: u32, kv_tokens: u64) -> Study {
        let line = |id| {
            let lengths = r#""input_length": 4096, "output_length": 2"#;
            format!("{{\"timestamp\": {}, {lengths}, \"hash_ids\": [{id}]}}\n", id * gap_ms)
        };
        let text: String = (0..40).map(line).collect();
        let mut replay = Replay::new(2, kv_tokens);
        replay.block_size = warmlane_core::BlockSize::new(4096).unwrap();
        let trace = Trace::read(text.as_bytes(), replay.block_size).unwrap();
        let name = "<script>&\".jsonl".to_owned();
        Study::run(name, &trace, replay, &["linear", "round-robin"], Depth::Curves)
    }

    #[test]
    fn the_page_keeps_names_as_text_and_draws_what_there_is() {
        for (study, lines, rate) in [
            (study(100, 100_000), 4, "/s</td>"),
            (study(100, 100), 4, "<td>none</td>"),
            (study(0, 100_000), 2, "come at once"),
        ] {
            let page = page(&study);
            assert!(page.contains("&lt;script&gt;&amp;&quot;.jsonl") && !page.contains("<script"));
            assert_eq!(page.matches("<polyline").count(), lines);
            assert!(page.contains(rate) && !page.contains("NaN") && !page.contains("inf,"));
        }
    }

    #[test]
    fn json_has_each_policys_figures_and_highest_rate() {
        let json: Value =
            serde_json::from_str(&table::json(&study(100, 100_000)).unwrap()).unwrap();
        let result = &json["results"][1];
        assert_eq!((&result["policy"], &result["requests"]), (&"round-robin".into(), &40.into()));
        // A cold prefill takes 129 ms. Past 2 / 0.129 a second, one always holds up a second token.
        assert_eq!(result["ttft_ms"]["p50"].as_f64().map(f64::round), Some(129.0));
        assert!((14.5..15.5).contains(&result["highest_rate"].as_f64().unwrap()), "{result}");
    }
}
