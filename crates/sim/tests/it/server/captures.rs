//! Replies on `/v1/messages` and `/v1/responses`, compared with those of real engines.
//!
//! The captures were made with SmolLM2-135M-Instruct and a context of 2,048 tokens. Another model
//! gives other words and counts, so what is compared is status, events, keys and fixed values.

use std::collections::{BTreeMap, HashMap};

use warmlane_core::EngineKind::{Sglang, Vllm};

use super::*;

const VLLM: &str = include_str!("../../fixtures/vllm-0.33.0-agent-apis.jsonl");
const SGLANG: &str = include_str!("../../fixtures/sglang-1.0.1-agent-apis.jsonl");

/// The keys whose values must be equal, and not merely present.
const FIXED: &str = "type role object model status phase code reason sequence_number index \
                     output_index content_index instructions max_output_tokens tool_choice store";
/// Settings that engines repeat with their own defaults filled in. Only their presence is compared.
const FILLED_IN: &str = "tools reasoning metadata text";

/// The path of each key in `value`, with its value if that is fixed.
fn shape(value: &Value, path: &str, paths: &mut BTreeMap<String, Value>) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        shape(item, &format!("{path}[{index}]"), paths);
    }
    for (key, member) in value.as_object().into_iter().flatten() {
        let is_among = |keys: &str| keys.split(' ').any(|one| one == key);
        let path = format!("{path}.{key}");
        if !is_among(FILLED_IN) {
            shape(member, &path, paths);
        }
        paths.insert(path, if is_among(FIXED) { member.clone() } else { Value::Null });
    }
}

/// The shape of a reply's body, or of its events with their names.
fn shape_of(reply: &Reply) -> BTreeMap<String, Value> {
    let names = reply.text.lines().filter_map(|line| line.strip_prefix("event: "));
    let mut paths = BTreeMap::from([("event names".to_owned(), names.collect())]);
    let value = if reply.text.starts_with('{') { reply.json() } else { reply.events().into() };
    shape(&value, "", &mut paths);
    // SGLang has this key only after a hit, which depends on the model. The next test covers it.
    paths.retain(|path, _| !path.ends_with("cache_read_input_tokens"));
    paths
}

fn response_id(reply: &Reply) -> Option<String> {
    let start = reply.text.find("\"id\":\"resp_")? + 6;
    reply.text[start..].split('"').next().map(str::to_owned)
}

#[tokio::test]
async fn replies_have_the_shapes_that_real_engines_gave() {
    for (engine, captures) in [(Vllm, VLLM), (Sglang, SGLANG)] {
        let server = start(engine, |config| {
            config.models = vec!["HuggingFaceTB/SmolLM2-135M-Instruct".to_owned()];
            config.max_model_len = 2048;
        })
        .await;
        let mut own_ids = HashMap::<String, String>::new();
        for line in captures.lines() {
            let line =
                own_ids.iter().fold(line.to_owned(), |line, (real, own)| line.replace(real, own));
            let capture: Value = serde_json::from_str(&line).unwrap();
            let name = format!("{engine}, {}", capture["name"]);
            let real = Reply {
                status: capture["status"].as_u64().unwrap() as u16,
                text: capture["reply"].as_str().unwrap().to_owned(),
                broken: false,
            };
            let path = capture["path"].as_str().unwrap();
            let response = open(&server, path, &[], &capture["request"]).await.unwrap();
            assert_eq!(
                response.headers()["content-type"],
                capture["content_type"].as_str().unwrap()
            );
            let own = Reply::read(response).await;
            assert_eq!(own.status, real.status, "{name}: {own:?}");
            assert!(!own.text.contains("[DONE]"));

            let (own_shape, real_shape) = (shape_of(&own), shape_of(&real));
            for key in own_shape.keys().chain(real_shape.keys()) {
                assert_eq!(own_shape.get(key), real_shape.get(key), "{name}: {key}");
            }
            own_ids.extend(response_id(&real).zip(response_id(&own)));
        }
        assert_eq!(own_ids["resp_w1_abc"], "resp_w1_abc", "`request_id` becomes the id");
    }
}

#[tokio::test]
async fn a_messages_counts_of_input_add_up_by_each_engines_rule() {
    let body = agent_request(MESSAGES, 3, json!({ "stream": true }));
    for engine in [Vllm, Sglang] {
        let server = start(engine, |_| {}).await;
        let counted = post(&server, "/v1/messages/count_tokens", &body).await.json();
        let prompt = counted["input_tokens"].as_u64().unwrap();
        let (blocks, rest) = (prompt - prompt % 16, prompt % 16);
        assert!(blocks > 0 && rest > 0);

        let uncached = json!({ "input_tokens": prompt, "output_tokens": 0 });
        let at_vllms_end = |read, written| {
            json!({
                "input_tokens": rest, "output_tokens": 3,
                "cache_read_input_tokens": read, "cache_creation_input_tokens": written,
            })
        };
        let cold_then_warm = if engine == Vllm {
            [[uncached.clone(), at_vllms_end(0, blocks)], [uncached, at_vllms_end(blocks, 0)]]
        } else {
            let warm = json!({ "input_tokens": rest, "output_tokens": 0, "cache_read_input_tokens": blocks });
            [uncached, warm].map(|start| [start, json!({ "output_tokens": 3 })])
        };
        for [start, end] in cold_then_warm {
            let events = post(&server, MESSAGES, &body).await.events();
            assert_eq!(events[0]["message"]["usage"], start);
            assert_eq!(events[events.len() - 2]["usage"], end);
        }
    }
}
