//! An index fed from a real vLLM's events predicts what that vLLM reported.

use warmlane_core::{EngineKind, Namespace};

use crate::fixtures::{Worker, lines, list, payload, token_ids};

#[test]
fn the_live_capture_predicts_its_cached_tokens() {
    let mut worker = Worker::new(EngineKind::Vllm);
    let (mut right, mut wrong) = (0, Vec::new());
    for line in lines("live-vllm-0.33.0-kv-events.jsonl") {
        if let Some(reported) = line["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() {
            let prompt = token_ids(&line["prompt_token_ids"]);
            let namespace = Namespace::new(None, line["request"]["cache_salt"].as_str());
            // vLLM always computes the last token.
            let blocks = worker.tiers(&prompt[..prompt.len() - 1], 32, namespace)[0];
            match u64::from(blocks) * 32 == reported {
                true => right += 1,
                false => wrong.push(line["name"].clone()),
            }
        }
        for message in list(&line["messages"]) {
            worker.hear(&payload(message));
        }
    }
    // An idle vLLM holds its clear event back until after the next request.
    assert_eq!((right, wrong), (12, vec!["after_reset".into()]));
}
