//! Holds the requests for a known model while it has no worker, so that an autoscaler can start one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use warmlane_observe::{Gauges, Observation, Subject, Wait};

use super::Arrival;
use super::model::model_of;
use crate::error::{ApiError, quoted};
use crate::frontend::Frontend;
use crate::hints::Hints;

/// The most requests that may wait for one name. Only known names have a line.
const MAX_WAITING: usize = 4096;
/// How often the first in a line looks for a worker. An engine takes many seconds to start.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The requests that wait for a worker, by the name of their model.
#[derive(Default)]
pub(crate) struct ColdStarts {
    lines: Mutex<BTreeMap<String, Line>>,
    /// The requests so far for each name that the operator has given.
    requests: Mutex<BTreeMap<String, u64>>,
}

#[derive(Default)]
struct Line {
    waiting: usize,
    /// The first in line holds this, and the others get it in the order in which they came.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// One request's place in a line, which it leaves however it ends.
struct Place<'a> {
    lines: &'a ColdStarts,
    model: &'a str,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl ColdStarts {
    fn join<'a>(&'a self, model: &'a str) -> Option<Place<'a>> {
        let mut lines = self.lines.lock();
        let line = lines.entry(model.to_owned()).or_default();
        if line.waiting >= MAX_WAITING {
            return None;
        }
        line.waiting += 1;
        Some(Place { lines: self, model, turn: line.turn.clone() })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.lines.lines.lock();
        let Some(line) = lines.get_mut(self.model) else { return };
        line.waiting -= 1;
        if line.waiting == 0 {
            lines.remove(self.model);
        }
    }
}

impl Frontend {
    /// Waits until the request's model has a worker, if it is a known one without any and the
    /// operator allows a wait. Gives the time that this took.
    pub(super) async fn wait_for_worker(
        &self,
        subject: &mut Subject,
        arrival: &Arrival,
    ) -> Result<Duration, ApiError> {
        let hints = arrival.hints.as_ref();
        let longest = hints.and_then(Hints::max_wait).unwrap_or(Duration::MAX);
        let longest = longest.min(self.api.cold_start_wait);
        if longest.is_zero() || !arrival.may_wait || hints.and_then(Hints::pin).is_some() {
            return Ok(Duration::ZERO);
        }
        let name = model_of(&arrival.call)?;
        let Some(model) = self.model_without_worker(name.as_deref(), &arrival.caller) else {
            return Ok(Duration::ZERO);
        };
        subject.model = Some(model.as_str().into());
        let Some(place) = self.cold_starts.join(&model) else {
            let message = format!("too many requests wait for a worker of {}", quoted(&model));
            return Err(ApiError::rejection(StatusCode::TOO_MANY_REQUESTS, "queue_depth", message));
        };
        self.observer.observe_request(subject, Observation::Waiting(Wait::ColdStart));
        let began = Instant::now();
        let has_worker = async {
            let _first_in_line = place.turn.lock().await;
            while self.lacks_worker(&model) {
                sleep(POLL_INTERVAL).await;
            }
        };
        if timeout(longest, has_worker).await.is_err() {
            let message = format!("no worker of {} came within {longest:?}", quoted(&model));
            return Err(ApiError::rejection(StatusCode::SERVICE_UNAVAILABLE, "no_worker", message));
        }
        Ok(began.elapsed())
    }

    /// Counts a request for the model called `name`. A gauge of load can miss sparse requests, and an
    /// autoscaler would then take the last worker of a model that is in use.
    pub(super) fn count_use(&self, name: &str) {
        if self.api.known_models.iter().any(|known| known == name) {
            *self.cold_starts.requests.lock().entry(name.to_owned()).or_default() += 1;
        }
    }

    /// Whether requests are welcome even while there is no worker. Were the router not ready then,
    /// no request would reach it to start one.
    pub(crate) fn scales_from_zero(&self) -> bool {
        !self.api.cold_start_wait.is_zero() && !self.api.known_models.is_empty()
    }

    pub(crate) fn add_cold_start_gauges(&self, gauges: &mut Gauges) {
        for model in &self.api.known_models {
            let count = self.cold_starts.requests.lock().get(model).copied().unwrap_or(0);
            let (name, help) =
                ("warmlane_known_model_requests_total", "Requests for a known model.");
            gauges.add(name, help, &[("model", model)], count as f64);
        }
        let lines = self.cold_starts.lines.lock();
        // A model that the operator has named always has a series, so that a query finds 0.
        let mut waiting = BTreeMap::from_iter(self.api.known_models.iter().map(|name| (name, 0)));
        waiting.extend(lines.iter().map(|(name, line)| (name, line.waiting)));
        for (model, count) in waiting {
            let help = "Requests that wait for their model to have a worker.";
            gauges.add("warmlane_cold_start_requests", help, &[("model", model)], count as f64);
        }
    }
}
