//! The responses that a server keeps. Real engines never prune theirs; this store has bounds.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;

const MAX_RESPONSES: usize = 4096;
const MAX_BYTES: usize = 64 << 20;

pub(super) struct StoredResponse {
    id: String,
    /// The JSON text of each input item, including those of the responses before this one.
    pub(super) input: Vec<String>,
    /// The object that a client retrieves.
    pub(super) object: Mutex<Value>,
    /// Tells a background run to stop.
    pub(super) cancelled: Notify,
    bytes: usize,
}

impl StoredResponse {
    /// Applies `change` to the object, unless the response has ended. Returns whether it did.
    pub(super) fn update_if_running(&self, change: impl FnOnce(&mut Value)) -> bool {
        let mut object = self.object.lock();
        let is_running = object["status"] == "queued" || object["status"] == "in_progress";
        if is_running {
            change(&mut object);
        }
        is_running
    }
}

#[derive(Default)]
pub(super) struct ResponseStore(Mutex<Latest>);

#[derive(Default)]
struct Latest {
    responses: VecDeque<Arc<StoredResponse>>,
    bytes: usize,
}

impl ResponseStore {
    /// Keeps a response, whatever its size, and forgets the oldest ones to stay within the bounds.
    /// `output_bytes` is the size of any output that is still to be added to `object`.
    pub(super) fn insert(
        &self,
        input: Vec<String>,
        object: Value,
        output_bytes: usize,
    ) -> Arc<StoredResponse> {
        let input_bytes: usize = input.iter().map(String::len).sum();
        let response = Arc::new(StoredResponse {
            id: object["id"].as_str().unwrap_or_default().to_owned(),
            bytes: input_bytes + object.to_string().len() + output_bytes,
            input,
            object: Mutex::new(object),
            cancelled: Notify::new(),
        });
        let mut latest = self.0.lock();
        latest.bytes += response.bytes;
        while (latest.responses.len() >= MAX_RESPONSES || latest.bytes > MAX_BYTES)
            && let Some(oldest) = latest.responses.pop_front()
        {
            latest.bytes -= oldest.bytes;
        }
        latest.responses.push_back(Arc::clone(&response));
        response
    }

    /// The newest response with this id.
    pub(super) fn get(&self, id: &str) -> Option<Arc<StoredResponse>> {
        self.0.lock().responses.iter().rfind(|response| response.id == id).cloned()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_oldest_responses_go_when_a_bound_is_passed() {
        let store = ResponseStore::default();
        for number in 0..=MAX_RESPONSES {
            store.insert(Vec::new(), json!({ "id": number.to_string() }), 0);
        }
        assert!(store.get("0").is_none() && store.get("1").is_some());

        store.insert(Vec::new(), json!({ "id": "large" }), MAX_BYTES);
        assert!(store.get(&MAX_RESPONSES.to_string()).is_none() && store.get("large").is_some());
    }
}
