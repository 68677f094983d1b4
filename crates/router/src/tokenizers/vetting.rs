//! Checks the router's tokenizer against one worker's own, and hands the work over if it is wrong.
//!
//! Two things can show a difference: a test chat, whenever the worker comes up, and the diagnosis of
//! real traffic. Once the engines tokenize, the diagnosis has nothing left to see, so the problem is
//! kept on the list from here.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;
use warmlane_core::EngineKind;
use warmlane_engines::Endpoint;
use warmlane_fleet::{Cause, Code, Facts, Fault, Problem, Rank, Worker};
use warmlane_prompt::{EngineSettings, InlineSystem, Request, RequestKind, Tokenizer};

use super::consensus::{Consensus, Vote};
use super::models::ModelTokenizers;

/// How long the engines go on tokenizing after only traffic has shown a difference. That may have been
/// one client's odd requests, and trying again costs just the few requests that show it anew.
const TRAFFIC_VERDICT_LIFETIME: Duration = Duration::from_secs(600);
/// How soon an engine that gave no ids for the test chat is asked again.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Vetting {
    verdict: Option<Verdict>,
}

/// What was found for one enrolment of the worker.
struct Verdict {
    /// One of the enrolment's ranks, which stands for it.
    rank: Weak<Rank>,
    had_tokenizer: bool,
    /// Whether the engine's `/tokenize` can stand in for the router's tokenizer.
    engine_can_tokenize: bool,
    vote: Option<Vote>,
    expires: Option<Instant>,
}

impl Vetting {
    /// Brings the worker's tokenizer problems, and the choice of who tokenizes, up to date.
    pub(crate) async fn step(
        &mut self,
        tokenizers: &ModelTokenizers,
        worker: &Worker,
        endpoint: &Endpoint,
    ) {
        let (Some(facts), Some(rank)) = (worker.facts(), worker.ranks().pop()) else { return };
        let Some(model) = worker.model() else { return };
        let (Some(loaded), Some(consensus)) =
            (tokenizers.loaded(&model), tokenizers.consensus(&model, facts.engine))
        else {
            return;
        };
        if !worker.is_up() {
            // Whatever comes back may have another template. The vote stands until that is known.
            if let Some(verdict) = &mut self.verdict {
                verdict.expires = Some(Instant::now());
            }
            return;
        }
        let is_current = |verdict: &Verdict| {
            verdict.rank.ptr_eq(&Arc::downgrade(&rank))
                && verdict.had_tokenizer == loaded.is_ok()
                && verdict.expires.is_none_or(|time| Instant::now() < time)
        };
        if !self.verdict.as_ref().is_some_and(is_current) {
            let test = Test { worker, endpoint, facts: &facts, consensus: &consensus };
            self.verdict = Some(test.run(loaded.as_deref().map_err(String::as_str), &rank).await);
        }
        let Some(verdict) = &mut self.verdict else { return };
        if verdict.engine_can_tokenize && verdict.had_tokenizer && !verdict.differs() {
            verdict.follow_traffic(worker, &consensus);
        }
        let is_needed = !verdict.had_tokenizer || verdict.differs() && consensus.differs();
        worker.set_engine_tokenizes(verdict.engine_can_tokenize && is_needed);
    }
}

impl Verdict {
    fn differs(&self) -> bool {
        self.vote.as_ref().is_some_and(Vote::differs)
    }

    fn follow_traffic(&mut self, worker: &Worker, consensus: &Arc<Consensus>) {
        let mut problems = worker.review().into_iter();
        if let Some(problem) = problems.find(|one| one.code() == Code::TokenizerMismatch) {
            worker.raise(problem);
            self.vote = Some(consensus.vote_differs());
            self.expires = Some(Instant::now() + TRAFFIC_VERDICT_LIFETIME);
        }
    }
}

/// A request with one field, for both tokenizers.
struct Sample {
    kind: RequestKind,
    field: &'static str,
    value: Value,
}

/// The test chat, on one worker.
struct Test<'a> {
    worker: &'a Worker,
    endpoint: &'a Endpoint,
    facts: &'a Facts,
    consensus: &'a Arc<Consensus>,
}

impl Test<'_> {
    async fn run(&self, tokenizer: Result<&Tokenizer, &str>, rank: &Arc<Rank>) -> Verdict {
        // The chat has what tokenizers differ on: other scripts, digits, and spaces before a digit.
        let messages = json!([
            {"role": "user", "content": "Do we count alike? Zählen wir gleich? 数え方は同じ? 12345"},
            {"role": "assistant", "content": "Let us see."},
            {"role": "user", "content": "def f(x):\n    return x  1  # indeed"},
        ]);
        let has_route = matches!(self.facts.engine, EngineKind::Vllm | EngineKind::Sglang);
        let mut sample = Sample { kind: RequestKind::Chat, field: "messages", value: messages };
        let mut theirs = self.ask(&sample.value).await;
        if has_route && theirs.is_none() && self.is_refused(&sample).await {
            // A model without a chat template still serves completions.
            let value = sample.value.to_string().into();
            sample = Sample { kind: RequestKind::Completion, field: "prompt", value };
            theirs = self.tokenize(&sample).await.ok();
        }
        // Without events, the engine's tokens would match nothing that text does not.
        let engine_can_tokenize = has_route && theirs.is_some() && rank.socket().is_some();
        let settings =
            self.facts.prompt_settings.as_deref().map(EngineSettings::from_sglang_server_info);
        let mut settings = settings.unwrap_or_default();

        let difference = match (tokenizer, &theirs) {
            (Ok(ours), Some(theirs)) => self.difference(ours, &settings, &sample, theirs),
            _ => None,
        };
        // Where the router's own template is right, it tells this too.
        let is_right = tokenizer.is_ok() && difference.is_none();
        if self.facts.engine == EngineKind::Vllm && engine_can_tokenize && !is_right {
            settings = settings.with_inline_system(self.inline_system().await);
        }
        *self.consensus.settings.write() = Some(Arc::new(settings));

        match tokenizer {
            Ok(_) => self.worker.withdraw(Code::NoTokenizer),
            Err(why) => {
                let meanwhile = if engine_can_tokenize {
                    "tokenized by the engines"
                } else {
                    "routed by their text prefix"
                };
                let message = format!(
                    "the model's tokenizer did not load ({why}), so text prompts are {meanwhile}. Give \
                     --tokenizer the model's folder or hub id"
                );
                self.worker.raise(Problem::new(Code::NoTokenizer, message));
            }
        }
        let mut vote = None;
        if engine_can_tokenize && tokenizer.is_ok() {
            vote = Some(match difference {
                Some(_) => self.consensus.vote_differs(),
                None => self.consensus.vote_agrees(),
            });
        }
        match difference {
            Some(problem) => self.worker.raise(problem),
            None => self.worker.withdraw(Code::TokenizerMismatch),
        }
        Verdict {
            rank: Arc::downgrade(rank),
            had_tokenizer: tokenizer.is_ok(),
            engine_can_tokenize,
            vote,
            expires: (has_route && theirs.is_none()).then(|| Instant::now() + RETRY_INTERVAL),
        }
    }

    async fn ask(&self, messages: &Value) -> Option<Vec<u32>> {
        self.endpoint.tokenize_chat(&self.facts.base_model()?.id, messages).await
    }

    async fn tokenize(&self, sample: &Sample) -> Result<Vec<u32>, Fault> {
        let model = self.facts.base_model().map(|card| &card.id);
        let body = json!({"model": model, sample.field: sample.value});
        self.endpoint.tokenize(body.to_string().into()).await
    }

    /// Whether the engine objects to `sample` itself, as opposed to failing for the moment.
    async fn is_refused(&self, sample: &Sample) -> bool {
        self.tokenize(sample).await.is_err_and(|fault| fault.cause() == Cause::ClientError)
    }

    /// vLLM leaves a later system message in place unless its template raises on one.
    async fn inline_system(&self) -> InlineSystem {
        let turns =
            ["system", "user", "system", "user"].map(|role| json!({"role": role, "content": "a"}));
        match self.ask(&json!(turns)).await {
            Some(_) => InlineSystem::InPlace,
            None => InlineSystem::Merged,
        }
    }

    fn difference(
        &self,
        ours: &Tokenizer,
        settings: &EngineSettings,
        sample: &Sample,
        theirs: &[u32],
    ) -> Option<Problem> {
        let fields = [(sample.field, &*sample.value.to_string())];
        let request = Request::new(sample.kind, &fields).with_settings(settings);
        let found = match ours.token_ids(&request, self.facts.engine) {
            Ok(ours) if ours == theirs => return None,
            Ok(ours) => {
                let alike = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
                let (ours, theirs) = (ours.len(), theirs.len());
                format!(
                    "makes {ours} tokens and the engine {theirs}, and only the first {alike} agree"
                )
            }
            Err(error) => format!("fails ({error}), and the engine does not"),
        };
        let what = if sample.kind == RequestKind::Chat { "chat" } else { "prompt" };
        let message = format!(
            "on a test {what}, the router's tokenizer {found}. Give --tokenizer the model that this \
             worker runs, and --chat-template the template that it was started with"
        );
        Some(Problem::new(Code::TokenizerMismatch, message))
    }
}
