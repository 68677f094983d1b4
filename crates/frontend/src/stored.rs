//! Finds the rank that holds a stored response.
//!
//! An id that a router chose names its rank. For any other, such as one that the client or the engine
//! chose, the workers are asked. Neither way keeps a table, so both hold across replicas and restarts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::timeout;
use warmlane_core::{PoolRole, Target};
use warmlane_engines::{Call, ResponseId};
use warmlane_fleet::{Route, Worker};

use crate::frontend::Frontend;

/// How long an engine may take to say whether it has a response, and how long that is.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest search through the workers, its wait for a turn included.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);
const WORKERS_ASKED_AT_ONCE: usize = 8;
/// The most searches at once, since one made-up id costs a request to every worker.
pub(crate) const MAX_SEARCHES: usize = 16;

pub(crate) struct Stored {
    pub(crate) home: Target,
    /// The response's prompt and output together, or 0 if its engine did not say.
    pub(crate) tokens: u32,
}

impl Frontend {
    /// The response that `call` continues, if it continues one and some worker has that.
    pub(crate) async fn find_previous(
        &self,
        call: &Call,
        route: &Route,
        pinned: Option<&Worker>,
    ) -> Option<Stored> {
        let id = ResponseId::parse(&call.body().read::<String>("previous_response_id")?)?;
        let routes = self.fleet.routes_of(&route.card().id);
        let mut workers = self.fleet.workers();
        // Another model's worker cannot serve the follow-up. One that is still starting may.
        workers.retain(|worker| {
            worker.model().is_none_or(|model| routes.iter().any(|one| *one.model() == *model))
        });
        if let Some(pinned) = pinned {
            workers.retain(|worker| worker.name() == pinned.name());
        }
        if let Some(home) = id.home(workers.iter().map(|worker| &**worker.name())) {
            let tokens = self.stored_tokens(home.worker(), &id).await.unwrap_or(0);
            return Some(Stored { home, tokens });
        }
        self.search(&id, workers).await
    }

    /// The rank that holds the response `id`, if any does.
    pub(crate) async fn find_home(&self, id: &ResponseId) -> Option<Target> {
        let workers = self.fleet.workers();
        match id.home(workers.iter().map(|worker| &**worker.name())) {
            Some(home) => Some(home),
            None => Some(self.search(id, workers).await?.home),
        }
    }

    async fn search(&self, id: &ResponseId, mut workers: Vec<Arc<Worker>>) -> Option<Stored> {
        workers.retain(|worker| worker.is_up() && worker.spec().role != PoolRole::Prefill);
        let ask = async |worker: Arc<Worker>| {
            let tokens = self.stored_tokens(worker.name(), id).await?;
            Some(Stored { home: worker.ranks().first()?.target().clone(), tokens })
        };
        let questions: Vec<_> = workers.into_iter().map(ask).collect();
        let search = async {
            let _turn = self.searches.acquire().await;
            let mut answers = stream::iter(questions).buffer_unordered(WORKERS_ASKED_AT_ONCE);
            while let Some(answer) = answers.next().await {
                if answer.is_some() {
                    return answer;
                }
            }
            None
        };
        timeout(SEARCH_TIMEOUT, search).await.ok()?
    }

    async fn stored_tokens(&self, worker: &str, id: &ResponseId) -> Option<u32> {
        let endpoint = self.engines.as_ref()?.get(worker)?;
        timeout(ANSWER_TIMEOUT, endpoint.stored_tokens(id)).await.ok()?.ok()?
    }
}
