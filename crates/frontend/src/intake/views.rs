//! A request's prompt, as each kind of worker in its pools will see it.
//!
//! There are three ways to a view, and the first that works is taken: the router's own tokenizer, an
//! engine's `/tokenize`, and the prompt's text.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use warmlane_core::{EngineKind, Fidelity, Layout, Namespace, Prompt, View};
use warmlane_engines::{Api, Call, Endpoint};
use warmlane_fleet::{Route, State};
use warmlane_observe::Gauges;
use warmlane_prompt::{
    Effort, PromptError, Request, RequestKind, TextPrefix, Unfinished, tokenize_body,
};

use super::context::Context;
use crate::frontend::{Frontend, TokenizerState};

/// The length assumed for a request whose text the router cannot find, such as a recording's.
const MAX_ASSUMED_TOKENS: u32 = 8192;

/// The views that the router could make by itself, and what is left to ask of engines.
pub(super) struct Views {
    /// One view for each layout. Those that an engine is to be asked for stand in by their text.
    views: Vec<View>,
    /// The body for `/tokenize`, for each kind of engine that is to be asked.
    to_ask: Vec<(EngineKind, Bytes)>,
    namespace: Namespace,
    context: Context,
    /// Why the model's tokenizer failed on this prompt, if it did.
    failure: Option<PromptError>,
    unfinished: Unfinished,
}

impl Views {
    pub(super) fn prompt(&self) -> Prompt {
        self.views.iter().map(|view| self.context.fit(view.clone())).collect()
    }

    /// Whether the views are unfinished, as the tokenizer was allowed too little.
    pub(super) fn need_more_effort(&self) -> bool {
        matches!(self.failure, Some(PromptError::NeedsMoreEffort))
    }

    /// What a try with more effort can go on from.
    pub(super) fn into_unfinished(self) -> Unfinished {
        self.unfinished
    }

    /// A prompt of which only the length is known.
    pub(super) fn of_length(route: &Route, context: Context, tokens: u32) -> Self {
        let view = |layout| View::new(layout, tokens, [], Fidelity::Text);
        let views = route.pools().layouts().into_iter().map(view).collect();
        Self { views, ..Self::empty(Namespace::BASE, context, Unfinished::default()) }
    }

    fn empty(namespace: Namespace, context: Context, unfinished: Unfinished) -> Self {
        Self {
            views: Vec::new(),
            to_ask: Vec::new(),
            namespace,
            context,
            failure: None,
            unfinished,
        }
    }
}

/// How often engines have been asked for ids, by how that went.
#[derive(Default)]
pub(crate) struct TokenizeCounts {
    answered: AtomicU64,
    failed: AtomicU64,
    skipped: AtomicU64,
}

impl TokenizeCounts {
    pub(crate) fn add_to(&self, gauges: &mut Gauges) {
        let help =
            "Prompts for an engine to tokenize. Those not answered were routed by their text.";
        let Self { answered, failed, skipped } = self;
        for (outcome, count) in [("answered", answered), ("failed", failed), ("skipped", skipped)] {
            let count = count.load(Ordering::Relaxed) as f64;
            gauges.add("warmlane_engine_tokenize_total", help, &[("outcome", outcome)], count);
        }
    }
}

impl Frontend {
    /// Does all the work on `call`'s prompt that needs no engine. It grows with the prompt.
    pub(super) fn local_views(
        &self,
        call: &Call,
        kind: RequestKind,
        route: &Route,
        effort: Effort,
        unfinished: Unfinished,
    ) -> Views {
        let body = call.body();
        let (adapter, salt) = (body.read::<String>("lora_path"), call.cache_salt());
        let namespace = Namespace::new(route.adapter().or(adapter.as_deref()), salt.as_deref());
        let mut fields: Vec<(&str, &str)> = body.fields().collect();
        let context = self.context_of(route, kind);
        let mut views = Views::empty(namespace, context, unfinished);
        let (model, real_name) =
            (route.model(), serde_json::Value::from(&*route.card().id).to_string());
        fields.push(("model", &real_name));
        let tokenizer = self.tokenizers.of(model);
        for layout in route.pools().layouts() {
            let engine = layout.engine();
            let mut request = Request::new(kind, &fields).with_context_length(context.tokens);
            let settings = self.tokenizers.engine_settings(model, engine);
            if let Some(settings) = &settings {
                request = request.with_settings(settings);
            }
            if let TokenizerState::Ready(tokenizer) = &tokenizer
                && kind != RequestKind::Other
                && !self.tokenizers.differs_from(model, engine)
            {
                let unfinished = &mut views.unfinished;
                match tokenizer.view_within(&request, layout, namespace, effort, unfinished) {
                    Ok(view) => {
                        views.views.push(view);
                        continue;
                    }
                    Err(error) => views.failure = Some(error),
                }
            }
            let may_get_more = !effort.allows_new_bytes(usize::MAX);
            // The other ways read the whole request.
            if views.need_more_effort() && may_get_more || !effort.covers(&request) {
                views.failure = Some(PromptError::NeedsMoreEffort);
                break;
            }
            if kind == RequestKind::Other {
                views.views.push(estimate_other(call, &request, layout, namespace));
                continue;
            }
            let estimate = TextPrefix::estimate(&request, layout, namespace);
            let is_too_long = context.is_far_exceeded_by(&estimate);
            views.views.push(estimate);
            if is_too_long {
                // Nobody need tokenize such a prompt, so a failure to do so is no problem.
                views.failure = None;
                continue;
            }
            // Only these engines publish events. For the others, text serves as well as tokens.
            if matches!(engine, EngineKind::Vllm | EngineKind::Sglang)
                && self.engines.is_some()
                && views.to_ask.iter().all(|(asked, _)| *asked != engine)
                && let Ok(body) = tokenize_body(&request, engine)
            {
                views.to_ask.push((engine, body.into()));
            }
        }
        views
    }

    /// Asks engines for the views that the router could not make. Gives the prompt, and why some of
    /// it is still matched by text although the model has a tokenizer.
    pub(super) async fn finish_views(
        &self,
        views: Views,
        route: &Route,
    ) -> (Prompt, Option<String>) {
        let Views { mut views, to_ask, namespace, context, mut failure, .. } = views;
        for (engine, body) in to_ask {
            let Some(ids) = Box::pin(self.ask_for_ids(route, engine, body)).await else { continue };
            for view in views.iter_mut().filter(|view| view.layout().engine() == engine) {
                *view = View::of_tokens(view.layout(), &ids, namespace);
            }
        }
        if views.iter().all(|view| view.fidelity() != Fidelity::Text) {
            failure = None;
        }
        (
            views.into_iter().map(|view| context.fit(view)).collect(),
            failure.map(|error| error.to_string()),
        )
    }

    async fn ask_for_ids(
        &self,
        route: &Route,
        engine: EngineKind,
        body: Bytes,
    ) -> Option<Vec<u32>> {
        let counts = &self.tokenize_counts;
        let Some(endpoint) = self.tokenizing_worker(route, engine) else {
            counts.skipped.fetch_add(1, Ordering::Relaxed);
            return None;
        };
        let ids = endpoint.tokenize(body).await;
        let count = if ids.is_ok() { &counts.answered } else { &counts.failed };
        count.fetch_add(1, Ordering::Relaxed);
        ids.inspect_err(|fault| tracing::debug!("the prompt is routed by its text: {fault}")).ok()
    }

    /// A worker to ask, at random, so that the work is spread. Where the router's tokenizer differs
    /// from most workers', it is one of those.
    fn tokenizing_worker(&self, route: &Route, engine: EngineKind) -> Option<Arc<Endpoint>> {
        let (engines, differs) =
            (self.engines.as_ref()?, self.tokenizers.differs_from(route.model(), engine));
        self.workers_in_random_order(route).find_map(|worker| {
            let facts = worker.facts()?;
            let publishes = facts.ranks.iter().any(|rank| rank.events.is_some());
            let suits =
                facts.engine == engine && publishes && (worker.engine_tokenizes() || !differs);
            let endpoint = engines.get(worker.name())?;
            (suits && worker.state() == State::Healthy && endpoint.can_tokenize())
                .then_some(endpoint)
        })
    }
}

/// The view of a request that no chat template applies to.
fn estimate_other(
    call: &Call,
    request: &Request<'_>,
    layout: Layout,
    namespace: Namespace,
) -> View {
    let view = TextPrefix::estimate(request, layout, namespace);
    if view.tokens() > 0 || call.api() != Api::Other {
        return view;
    }
    // Such a route has fields of its own, and is still load, at about four bytes a token.
    let tokens = u32::try_from(call.body_len() / 4).unwrap_or(u32::MAX).min(MAX_ASSUMED_TOKENS);
    View::new(layout, tokens, [], Fidelity::Text)
}
