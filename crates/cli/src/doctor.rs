//! `warmlane doctor`: runs the router's own diagnosis on prompts of its own, without serving.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tracing::level_filters::LevelFilter;
use warmlane_core::{EngineKind, Namespace, PoolRole};
use warmlane_engines::{Api, Call};
use warmlane_fleet::{Code, Evidence, Facts, Monitor, Problem, Rank, Report, State, Worker};
use warmlane_host::FailureKind;
use warmlane_prompt::{Request, RequestKind, TextPrefix, Tokenize};

use crate::config::{Settings, Sources};
use crate::logging;
use crate::router::{Router, Shared, fleet_for};

/// How long a worker and its tokenizer may take to be there, and a test prompt to be answered.
const PATIENCE: Duration = Duration::from_secs(120);
/// Longer than events may trail a reply before the diagnosis calls them missing.
const EVENT_WAIT: Duration = Duration::from_millis(600);

pub(crate) fn run(sources: &Sources) -> anyhow::Result<ExitCode> {
    let loaded = sources.load()?;
    loaded.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    ensure!(
        loaded.settings.workers().next().is_some(),
        "there is nothing to test; give --worker URL"
    );
    logging::to_stderr(loaded.settings.log_format, LevelFilter::ERROR)?;
    let findings = crate::block_on(loaded.settings.threads, examine_all(&loaded.settings))?;

    let mut text: String = findings.iter().map(Finding::describe).collect();
    let faulty = findings.iter().filter(|finding| finding.is_faulty()).count();
    let _ = match faulty {
        0 => writeln!(text, "Cache routing works on every worker that was tested."),
        _ => writeln!(text, "{faulty} of {} workers need attention.", findings.len()),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(if faulty == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

struct Finding {
    report: Report,
    /// Why the test prompts could not be served.
    failure: Option<String>,
    notes: Vec<&'static str>,
}

async fn examine_all(settings: &Settings) -> anyhow::Result<Vec<Finding>> {
    let router = Router::start_on(fleet_for(settings).without_patience(), settings)?;
    for spec in settings.workers().filter(|spec| spec.every_address) {
        let found = tokio::net::lookup_host((spec.address.host(), spec.address.port())).await;
        found.map(drop).with_context(|| format!("cannot resolve {}", spec.address.host()))?;
        sleep(EVENT_WAIT).await;
    }
    let workers = router.shared.fleet.workers();
    Ok(join_all(workers.iter().map(|worker| examine(&router.shared, worker))).await)
}

async fn examine(shared: &Shared, worker: &Worker) -> Finding {
    let (mut failure, mut notes) = (None, Vec::new());
    if let Some(facts) = arrival(shared, worker).await {
        if facts.engine == EngineKind::Sglang && worker.spec().role != PoolRole::Aggregated {
            notes.push(
                "no test prompt was sent: SGLang's prefill and decode workers work only in pairs",
            );
        } else {
            let ranks = worker.ranks();
            let trials = join_all(ranks.iter().map(|rank| try_prompts(shared, &facts, rank))).await;
            failure =
                trials.iter().find_map(|trial| trial.as_ref().err()).map(|e| format!("{e:#}"));
            if trials.iter().any(|trial| matches!(trial, Ok(None))) {
                notes.push(
                    "its replies give no cached tokens, so its hits cannot be checked; vLLM gives \
                     them with --enable-prompt-tokens-details, SGLang with --enable-cache-report",
                );
            }
        }
        sleep(EVENT_WAIT).await;
    }
    Finding { report: worker.report(), failure, notes }
}

/// Waits until the worker is in use and its tokenizer has loaded or failed to.
async fn arrival(shared: &Shared, worker: &Worker) -> Option<Arc<Facts>> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        let facts = worker.facts().filter(|_| worker.is_up());
        let model = facts.as_ref().and_then(|facts| facts.base_model());
        if model.is_some_and(|model| shared.tokenizers.loaded(&model.id).is_some()) {
            return facts;
        }
        if worker.review().iter().any(|problem| problem.code() == Code::Unreachable) {
            return None;
        }
        sleep(Duration::from_millis(20)).await;
    }
    None
}

/// Sends one new prompt, which may correct the block size, and then another twice. Gives the
/// cached tokens that the last reply reported.
async fn try_prompts(shared: &Shared, facts: &Facts, rank: &Rank) -> anyhow::Result<Option<u32>> {
    try_prompt(shared, facts, rank, &new_text(facts, rank), false).await?;
    sleep(EVENT_WAIT).await;
    let text = new_text(facts, rank);
    try_prompt(shared, facts, rank, &text, false).await?;
    sleep(EVENT_WAIT).await;
    try_prompt(shared, facts, rank, &text, true).await
}

/// A text that no cache has seen, of a few blocks, where the model's context allows.
fn new_text(facts: &Facts, rank: &Rank) -> String {
    let context = facts.base_model().and_then(|model| model.max_model_len).unwrap_or(u64::MAX);
    let words = (3 * u64::from(rank.layout().block_size().get())).max(160).min(context / 3);
    format!("{:x}{}", fastrand::u64(..), " the".repeat(words as usize))
}

async fn try_prompt(
    shared: &Shared,
    facts: &Facts,
    rank: &Rank,
    text: &str,
    is_repeat: bool,
) -> anyhow::Result<Option<u32>> {
    let model = &facts.base_model().context("it lists no model")?.id;
    let send = async |api, body: serde_json::Value| {
        let call = Call::new(api, http::HeaderMap::new(), body.to_string().into())?;
        let usage = timeout(PATIENCE, shared.engines.trial(&call, rank.target())).await?;
        anyhow::Ok((call, usage))
    };
    let chat =
        json!({"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": text}]});
    let (mut kind, (mut call, mut usage)) = (RequestKind::Chat, send(Api::Chat, chat).await?);
    if usage.as_ref().is_err_and(|failure| failure.kind == FailureKind::Invalid) {
        // A base model has no chat template.
        let completion = json!({"model": model, "max_tokens": 1, "prompt": text});
        (kind, (call, usage)) =
            (RequestKind::Completion, send(Api::Completions, completion).await?);
    }
    let usage = usage.map_err(|failure| {
        let said = failure.answer.and_then(|answer| answer.message).unwrap_or_default();
        anyhow::anyhow!("{} {}", failure.why, said.escape_debug())
    })?;

    let fields: Vec<(&str, &str)> = call.body().fields().collect();
    let (request, layout) = (Request::new(kind, &fields), rank.layout());
    let tokenizer = shared.tokenizers.loaded(model).and_then(Result::ok);
    let tokenized = tokenizer.map(|tokenizer| tokenizer.view(&request, layout, Namespace::BASE));
    let untokenized =
        tokenized.as_ref().and_then(|view| view.as_ref().err()).map(ToString::to_string);
    let estimate = || TextPrefix::estimate(&request, layout, Namespace::BASE);
    let views = [tokenized.and_then(Result::ok).unwrap_or_else(estimate)];
    let mut evidence = Evidence::new(&views, usage);
    evidence.untokenized = untokenized.as_deref();
    if is_repeat {
        (evidence.expected_tokens, evidence.confirmed_tokens) =
            (views[0].tokens(), views[0].tokens());
    }
    shared.fleet.served(rank.target(), evidence);
    Ok(usage.cached_tokens)
}

impl Finding {
    /// An engine without events is routed as well by text as by tokens.
    fn is_harmless(&self, problem: &Problem) -> bool {
        let ranks = self.report.facts.iter().flat_map(|facts| &facts.ranks);
        problem.code() == Code::NoTokenizer && ranks.into_iter().all(|rank| rank.events.is_none())
    }

    fn is_faulty(&self) -> bool {
        self.report.state != State::Healthy
            || self.failure.is_some()
            || self.report.problems.iter().any(|problem| !self.is_harmless(problem))
    }

    fn describe(&self) -> String {
        let report = &self.report;
        let verdict = if self.is_faulty() { "FAIL" } else { "ok  " };
        let mut lines = vec![format!("{verdict}  {}  {}", report.name, report.url)];
        if let Some((facts, size)) = report.facts.as_ref().zip(report.block_size) {
            let model = facts.base_model().map_or("", |model| &model.id).escape_debug();
            let index = if report.exact { "exact, from events" } else { "approximate" };
            let (engine, ranks) = (facts.engine, facts.ranks.len());
            lines.push(format!(
                "{engine}, {model}; ranks: {ranks}; block size: {size}; index: {index}"
            ));
        }
        lines.extend(self.failure.iter().map(|why| format!("a test prompt failed: {why}")));
        lines.extend(report.problems.iter().map(|problem| {
            let note = if self.is_harmless(problem) { "note: " } else { "" };
            format!("{note}{}: {}.", problem.code().as_str(), problem.message())
        }));
        lines.extend(self.notes.iter().map(|note| format!("note: {note}.")));
        lines.join("\n      ") + "\n\n"
    }
}
