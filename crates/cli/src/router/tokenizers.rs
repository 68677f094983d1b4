//! Loads each model's tokenizer, and checks it against each worker's own.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::RwLock;
use serde_json::json;
use tokio::sync::watch;
use warmlane_engines::{Endpoint, fetch};
use warmlane_fleet::{Code, Fleet, ModelCard, Problem, Rank, Worker};
use warmlane_frontend::{TokenizerState, Tokenizers};
use warmlane_prompt::{Download, Hub, Request, RequestKind, Tokenizer, locate};

use super::Task;
use crate::config::{ForModel, Prompts};

/// The wait before another try at a tokenizer that failed to load. It doubles up to the second.
const RETRY: (Duration, Duration) = (Duration::from_secs(15), Duration::from_secs(900));

/// `None` while the first try is under way.
type Loaded = Option<Result<Arc<Tokenizer>, String>>;

pub(crate) struct ModelTokenizers {
    settings: Prompts,
    by_model: RwLock<HashMap<String, (watch::Receiver<Loaded>, Task)>>,
}

impl ModelTokenizers {
    pub(super) fn new(settings: Prompts) -> Self {
        Self { settings, by_model: RwLock::default() }
    }

    /// Starts loading the tokenizers of the fleet's new models, and frees those of departed ones.
    pub(super) fn keep_those_of(&self, fleet: &Fleet) {
        let mut by_model = self.by_model.write();
        let mut routes = fleet.routes();
        routes.retain(|route| route.card().id == route.model());
        by_model.retain(|model, _| routes.iter().any(|route| route.model() == model));
        for card in routes.iter().map(|route| route.card()) {
            by_model.entry(card.id.clone()).or_insert_with(|| {
                let (sender, receiver) = watch::channel(None);
                (receiver, Task::spawn(keep_trying(card.clone(), self.settings.clone(), sender)))
            });
        }
    }

    pub(crate) fn loaded(&self, model: &str) -> Loaded {
        self.by_model.read().get(model)?.0.borrow().clone()
    }

    /// Lists what is wrong with `worker`'s tokenizer among its problems. `vetted` remembers which
    /// enrolment was compared with the engine, so that each is compared once.
    pub(super) async fn vet(
        &self,
        worker: &Worker,
        endpoint: &Endpoint,
        vetted: &mut Option<Weak<Rank>>,
    ) {
        let (Some(facts), Some(rank)) = (worker.facts(), worker.ranks().pop()) else { return };
        let Some(model) = facts.base_model() else { return };
        let tokenizer = match self.loaded(&model.id) {
            None => return,
            Some(Err(why)) => return worker.raise(no_tokenizer(&why)),
            Some(Ok(tokenizer)) => tokenizer,
        };
        worker.withdraw(Code::NoTokenizer);
        let enrolment = Arc::downgrade(&rank);
        if !worker.is_up() {
            *vetted = None;
        } else if vetted.replace(enrolment.clone()).is_none_or(|last| !last.ptr_eq(&enrolment)) {
            match disagreement(&tokenizer, endpoint, &model.id, facts.engine).await {
                Some(problem) => worker.raise(problem),
                None => worker.withdraw(Code::TokenizerMismatch),
            }
        }
    }
}

impl Tokenizers for ModelTokenizers {
    fn of(&self, model: &str) -> TokenizerState {
        match self.loaded(model) {
            None => TokenizerState::Loading,
            Some(Ok(tokenizer)) => TokenizerState::Ready(tokenizer),
            Some(Err(_)) => TokenizerState::Missing,
        }
    }
}

async fn keep_trying(card: ModelCard, settings: Prompts, outcome: watch::Sender<Loaded>) {
    let mut wait = RETRY.0;
    loop {
        let loaded = load(&card, &settings).await.map(Arc::new);
        let is_done = loaded.is_ok();
        outcome.send_replace(Some(loaded));
        if is_done {
            return;
        }
        tokio::time::sleep(wait).await;
        wait = (wait * 2).min(RETRY.1);
    }
}

/// The configured tokenizer; or else the one that the engine loaded, or that its name leads to.
async fn load(card: &ModelCard, settings: &Prompts) -> Result<Tokenizer, String> {
    let given = ForModel::pick(&settings.tokenizer, &card.id);
    let first = given.or(card.source.as_deref()).unwrap_or(&card.id);
    let mut tokenizer = match load_named(first, &card.id).await {
        Err(why) if given.is_none() && first != card.id && card.id.contains('/') => {
            load_named(&card.id, &card.id).await.map_err(|_| why)?
        }
        loaded => loaded?,
    };
    if let Some(template) = ForModel::pick(&settings.chat_template, &card.id) {
        tokenizer = tokenizer.with_template(template.to_owned());
    }
    if let Some(bytes) = settings.tokenizer_cache {
        tokenizer = tokenizer.with_cache_bytes(bytes);
    }
    Ok(tokenizer)
}

async fn load_named(name: &str, model: &str) -> Result<Tokenizer, String> {
    let source = locate(name, &Hub::from_env(), &OwnClient).await.map_err(|e| e.to_string())?;
    let from = source.to_string();
    let loaded = tokio::task::spawn_blocking(move || source.load()).await;
    let tokenizer =
        loaded.map_err(|error| error.to_string())?.map_err(|error| error.to_string())?;
    tracing::info!(model, from, "tokenizer loaded");
    Ok(tokenizer)
}

fn no_tokenizer(why: &str) -> Problem {
    let message = format!(
        "the model's tokenizer did not load ({why}), so text prompts are routed by their text \
         prefix. Give --tokenizer the model's folder or hub id"
    );
    Problem::new(Code::NoTokenizer, message)
}

/// Has the engine and the router tokenize one chat, where the engine has a route for that.
async fn disagreement(
    tokenizer: &Tokenizer,
    endpoint: &Endpoint,
    model: &str,
    engine: warmlane_core::EngineKind,
) -> Option<Problem> {
    let messages = json!([
        {"role": "user", "content": "Do we count alike? Zählen wir gleich? 数え方は同じ? 12345"},
        {"role": "assistant", "content": "Let us see."},
        {"role": "user", "content": "def f(x):\n    return x  # indeed"},
    ]);
    let theirs = endpoint.tokenize_chat(model, &messages).await?;
    let fields = [("messages", &*messages.to_string())];
    let found = match tokenizer.token_ids(&Request::new(RequestKind::Chat, &fields), engine) {
        Ok(ours) if ours == theirs => return None,
        Ok(ours) => {
            let alike = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
            let (ours, theirs) = (ours.len(), theirs.len());
            format!("makes {ours} tokens and the engine {theirs}, and only the first {alike} agree")
        }
        Err(error) => format!("fails ({error}), and the engine does not"),
    };
    let message = format!(
        "on a test chat, the router's tokenizer {found}. Give --tokenizer the model that this \
         worker runs, and --chat-template the template that it was started with"
    );
    Some(Problem::new(Code::TokenizerMismatch, message))
}

struct OwnClient;

#[async_trait]
impl Download for OwnClient {
    async fn get(
        &self,
        url: &str,
        bearer: Option<&str>,
        max_bytes: usize,
    ) -> Result<Option<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        Ok(fetch(url, bearer, max_bytes).await?.map(Vec::from))
    }
}
