//! When cache routing does not work, `problems`, one warning and `doctor` all say why.

use std::sync::Arc;

use warmlane_core::{BlockSize, EngineKind};
use warmlane_prompt::Tokenizer;
use warmlane_sim::SimServer;

use crate::support::*;

/// Serves 20 requests through `engine`, given to the router with `keys`, and checks the verdicts.
async fn assert_diagnosed(engine: &SimServer, keys: &str, code: &str, remedy: &str) -> Router {
    let worker = format!("--worker={},name=a{keys}", engine.url());
    // Each rank must get new prompts, however fast it seems.
    let router = Router::ready(&[&worker, "--policy=round-robin"]).await;
    for request in 0..20 {
        router.send(chat(&[says("user", request % 10, 150)])).await.worker();
    }
    until_eq!(router.problems().await, [code]);
    let warnings = || Vec::from_iter(router.log().into_iter().filter(|row| row["code"] == code));
    until_eq!(warnings().len(), 1);
    let warning = &warnings()[0];
    assert_eq!((&warning["level"], &warning["worker"]), (&"WARN".into(), &"a".into()));
    assert!(warning["message"].as_str().unwrap().contains(remedy), "{warning}");

    let (passed, said) = run(program(&["doctor", &worker])).await;
    assert!(!passed && said.contains(code) && said.contains(remedy), "{said}");
    router
}

#[tokio::test]
async fn a_sound_fleet_passes_the_doctor_which_marks_its_requests() {
    let sglang =
        engine_with(|config| (config.engine, config.ranks) = (EngineKind::Sglang, 2)).await;
    let engines = [engine().await, sglang, engine_with(|c| c.engine = EngineKind::LlamaCpp).await];
    let workers = engines.each_ref().map(|engine| engine.url()).join(",");
    let (passed, said) = run(program(&["doctor", "--worker", &workers])).await;
    assert!(passed && said.matches("ok  ").count() == 3, "{said}");
    assert_eq!(requests_of(&engines), [0; 3]);
    assert!(engines[0].probes().iter().any(|probe| probe.path == "/v1/chat/completions"));
}

#[tokio::test]
async fn a_worker_that_is_not_there() {
    let engine = engine().await;
    engine.kill().await;
    let (passed, said) = run(program(&["doctor", "--worker", &engine.url()])).await;
    assert!(!passed && said.contains("unreachable: cannot connect"), "{said}");
}

#[tokio::test]
async fn another_template() {
    for kind in [EngineKind::Vllm, EngineKind::Sglang] {
        let template = "{% for m in messages %}{{ m.content }}{% endfor %}".to_owned();
        let tokenizer = Some(Arc::new(Tokenizer::builtin().with_template(template)));
        let engine =
            engine_with(|config| (config.engine, config.tokenizer) = (kind, tokenizer)).await;
        assert_diagnosed(&engine, "", "tokenizer_mismatch", "--chat-template").await;
    }
}

#[tokio::test]
async fn a_tokenizer_that_cannot_be_found() {
    let engine = engine_with(|config| {
        (config.models, config.model_root) = (vec!["other".into(), MODEL.into()], "/gone".into());
    });
    assert_diagnosed(&engine.await, "", "no_tokenizer", "--tokenizer").await;
}

#[tokio::test]
async fn a_dead_event_port_and_routing_goes_on_by_memory() {
    // Bound but not listening: refused, and no other test can take it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let keys = format!(",events=tcp://{}", socket.local_addr().unwrap());
    let engine = engine().await;
    let router = assert_diagnosed(&engine, &keys, "events_unreachable", "events=").await;
    until_eq!(router.column("index").await, ["approximate"]);
    router.send(prompt(1, 8)).await.worker();
    assert_eq!(router.overlaps(prompt(1, 8)).await, [8.0]);
}

#[tokio::test]
async fn another_engines_event_port() {
    let (engine, idle) = (engine().await, engine().await);
    let keys = format!(",events={}", idle.events_endpoint(0).unwrap());
    assert_diagnosed(&engine, &keys, "events_silent", "own event port").await;
}

#[tokio::test]
async fn a_wrong_topic() {
    let engine = engine_with(|config| config.topic = "kv".into()).await;
    assert_diagnosed(&engine, ",topic=cache", "wrong_topic", "topic=").await;
}

#[tokio::test]
async fn a_wrong_block_size_is_named_and_the_true_one_adopted() {
    let engine = engine_with(|config| config.block_size = BlockSize::new(64).unwrap()).await;
    engine.set_faults(|faults| faults.advertised_block_size = Some(16));
    let router = assert_diagnosed(&engine, "", "block_size_mismatch", "block-size=64").await;
    router.send(prompt(1, 8)).await.worker();
    until_eq!(router.overlaps(prompt(1, 8)).await, [2.0]);
}

#[tokio::test]
async fn a_silent_rank() {
    let engine = engine_with(|config| config.ranks = 2).await;
    engine.set_faults(|faults| faults.silent_ranks = vec![1]);
    assert_diagnosed(&engine, "", "silent_rank", "rank 1").await;
}

#[tokio::test]
async fn prefix_caching_off_whether_or_not_the_engine_admits_it() {
    for (kind, remedy) in
        [(EngineKind::Vllm, "--enable-prefix-caching"), (EngineKind::Generic, "prompt cache")]
    {
        let engine =
            engine_with(|config| (config.engine, config.prefix_caching) = (kind, false)).await;
        assert_diagnosed(&engine, "", "prefix_caching_off", remedy).await;
    }
}

#[tokio::test]
async fn events_switched_off() {
    let engine = engine_with(|config| config.events = false).await;
    assert_diagnosed(&engine, "", "events_off", "--kv-events-config").await;
}
