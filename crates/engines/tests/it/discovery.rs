use serde_json::json;
use warmlane_core::EngineKind;
use warmlane_engines::{DiscoveryError, Engines};
use warmlane_fleet::{Facts, WorkerSpec};

use crate::support::{LLAMACPP, VLLM, body_of, ok, serve};

const METRICS: &str = include_str!("../fixtures/live-vllm-0.33.0-metrics.txt");

async fn discover(
    replies: Vec<(&'static str, String)>,
    keys: &str,
) -> Result<Facts, DiscoveryError> {
    let (url, heads) = serve(replies).await;
    let spec: WorkerSpec = format!("{url}{keys}").parse().unwrap();
    let facts = Engines::default().add("w".into(), spec.address.clone()).discover(&spec).await;
    assert!(heads.lock().iter().all(|head| head.contains("x-warmlane-probe: 1")));
    facts
}

fn vllm() -> Vec<(&'static str, String)> {
    vec![
        ("/v1/models", ok(&body_of(VLLM, "models"))),
        ("/metrics", ok(METRICS)),
        ("/kv_event_sources", ok(&body_of(VLLM, "kv_event_sources"))),
    ]
}

/// Each rank's event and replay port on the worker's own host.
fn ports(facts: &Facts) -> Vec<String> {
    let sockets = facts.ranks.iter().filter_map(|rank| rank.events.as_ref());
    let both =
        sockets.map(|one| format!("{} {}", one.endpoint, one.replay.as_deref().unwrap_or("-")));
    both.map(|text| text.replace("tcp://127.0.0.1:", "")).collect()
}

#[tokio::test]
async fn vllm_tells_everything() {
    let facts = discover(vllm(), "").await.unwrap();
    assert_eq!((facts.engine, facts.block_size.unwrap().get()), (EngineKind::Vllm, 32));
    assert_eq!((facts.kv_tokens, facts.prefix_caching), (Some(4320 - 32), Some(true)));
    assert_eq!(
        facts.base_model().unwrap().source.as_deref(),
        Some("HuggingFaceTB/SmolLM2-135M-Instruct")
    );
    assert_eq!(ports(&facts), ["18101 18102"]);
}

#[tokio::test]
async fn what_the_operator_says_beats_what_the_engine_says() {
    let facts =
        discover(vllm(), ",events=tcp://*:7000,ranks=2,block-size=8,kv-tokens=99").await.unwrap();
    assert_eq!((facts.block_size.unwrap().get(), facts.kv_tokens), (8, Some(99)));
    assert_eq!(
        ports(&facts),
        ["7000 -", "7001 -"],
        "the engine's replay belongs to another socket"
    );
}

#[tokio::test]
async fn an_older_vllm_shows_its_ranks_in_its_metrics() {
    let metrics = "vllm:num_requests_running{engine=\"0\"} 0\nvllm:num_requests_running{engine=\"1\"} 0\n\
        vllm:cache_config_info{block_size=\"16\",enable_prefix_caching=\"False\",num_gpu_blocks=\"200\"} 1";
    let replies = vec![("/v1/models", ok(&body_of(VLLM, "models"))), ("/metrics", ok(metrics))];
    let facts = discover(replies, ",events=127.0.0.1:5557,replay=127.0.0.1:5657").await.unwrap();
    assert_eq!((facts.kv_tokens, facts.prefix_caching), (Some(99 * 16), Some(false)));
    assert_eq!(ports(&facts), ["5557 5657", "5558 5658"]);
}

#[tokio::test]
async fn sglang_describes_its_sockets_or_shows_its_flag() {
    let models = ok(r#"{"data": [{"id": "m", "owned_by": "sglang", "root": "m"}]}"#);
    let described = json!({"endpoint_port_base": 6000, "block_size": 64, "dp_size": 2});
    let flag = json!({"publisher": "zmq", "replay_endpoint": "tcp://0.0.0.0:6100"}).to_string();
    for (path, info, expected) in [
        ("/server_info", json!({"kv_events": described, "page_size": 1}), vec!["6000 -", "6001 -"]),
        ("/get_server_info", json!({"kv_events_config": flag, "page_size": 64}), vec!["5557 6100"]),
    ] {
        let replies = vec![("/v1/models", models.clone()), (path, ok(&info.to_string()))];
        let facts = discover(replies, "").await.unwrap();
        assert_eq!((facts.engine, facts.block_size.unwrap().get()), (EngineKind::Sglang, 64));
        assert_eq!(ports(&facts), expected);
    }
}

#[tokio::test]
async fn llamacpp_has_slots_and_no_events() {
    let replies = ["models", "props"].map(|name| ok(&body_of(LLAMACPP, name)));
    let facts =
        discover(["/v1/models", "/props"].into_iter().zip(replies).collect(), "").await.unwrap();
    assert_eq!(
        (facts.engine, facts.kv_tokens, ports(&facts).len()),
        (EngineKind::LlamaCpp, Some(2048), 0)
    );
}

#[tokio::test]
async fn something_that_is_no_engine_is_refused_with_the_cause() {
    let locked = "401 Unauthorized\r\ncontent-length: 0\r\n\r\n".to_owned();
    for (reply, cause) in [(ok("<html>"), "lists no model"), (locked, "--worker-api-key")] {
        let error = discover(vec![("/v1/models", reply)], "").await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_route_that_is_briefly_unavailable_is_not_taken_for_an_absent_one() {
    let mut replies = vllm();
    replies[2].1 = "503 Service Unavailable\r\ncontent-length: 0\r\n\r\n".to_owned();
    let error = discover(replies, "").await.unwrap_err();
    assert!(error.to_string().contains("/kv_event_sources answered 503"), "{error}");
}
