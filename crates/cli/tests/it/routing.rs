//! Requests go where their prefix is, and each decision can be seen.

use serde_json::{Value, json};
use warmlane_core::EngineKind;

use crate::support::*;

#[tokio::test]
async fn a_follow_up_returns_to_its_worker_and_the_prediction_is_what_the_engine_reports() {
    let engines = engines(3).await;
    let router = Router::over(&engines, &[LINEAR]).await;
    for seed in 0..6 {
        let mut messages = vec![says("user", seed, 100)];
        let first = router.send(chat(&messages)).await;
        until_eq!(router.overlaps(chat(&messages)).await.iter().any(|&blocks| blocks >= 6.0), true);
        router.settles().await;
        messages.extend([says("assistant", 0, 5), says("user", 0, 20)]);
        let id = format!("second-{seed}");
        let second = router.send(chat(&messages).id(&id)).await;

        assert_eq!(second.worker(), first.worker());
        assert!(second.cached_tokens() >= 96);
        let decision = &router.get(&format!("/admin/decisions/{id}")).await["decisions"][0];
        assert_eq!(decision["chosen_tokens"], second.cached_tokens());
        assert_eq!(decision["prompt_tokens"], second.json()["usage"]["prompt_tokens"]);
    }
    let stage = async |name| {
        router.metric(&format!("warmlane_cached_tokens_total{{stage=\"{name}\"}}")).await
    };
    let delivered: u64 = engines.iter().map(|engine| engine.stats().cached_tokens).sum();
    until_eq!([stage("chosen").await, stage("delivered").await], [delivered as f64; 2]);
    until_eq!(router.column("problems").await, vec![json!([]); 3]);
    router.settles().await;
}

#[tokio::test]
async fn rows_name_their_request_and_pool_and_a_query_books_nothing() {
    let engines = engines(2).await;
    let workers = [0, 1].map(|n| format!("--worker={},name=w{n}", engines[n].url()));
    let mut command = Router::command(&[&workers[0], &workers[1], LINEAR]);
    command.env("RUST_LOG", "debug");
    let router = Router::start(command).await;
    until_eq!(router.column("state").await, ["healthy"; 2]);

    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let served = router.send(prompt(1, 10).id("r\"1").header("traceparent", trace)).await;
    let query = router.decide(prompt(2, 10)).await;
    until_eq!(router.rows("selected").len(), 2);

    assert_eq!((&query["request_id"], &query["worker_type"]), (&json!("-"), &json!("aggregated")));
    assert_eq!(requests_of(&engines).iter().sum::<u64>(), 1);
    let ids =
        |message| Vec::from_iter(router.rows(message).iter().map(|row| row["request_id"].clone()));
    assert_eq!(ids("candidate"), ["r\"1", "r\"1", "-", "-"]);
    assert_eq!(ids("selected"), ["r\"1", "-"]);
    assert_eq!(router.rows("selected")[0]["worker"], served.worker());
    let row = &router.rows("candidate")[0];
    let expected = json!({
        "level": "DEBUG", "span": "request", "worker_type": "aggregated",
        "trace_id": "0af7651916cd43dd8448eb211c80319c",
        "overlap_blocks": 0.0, "raw_prefill_blocks": 10.0625, "overlap_credit_blocks": 0.0,
        "overlap_credit_decay": 1.0, "prefill_load_scale": 1.0, "adjusted_prefill_blocks": 10.0625,
        "decode_blocks": 11.0, "logit": 21.0625,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&row[key], value, "{key}");
    }
    assert!(row.as_object().unwrap().values().all(|value| !value.is_object()), "{row}");
    let received = engines.iter().find_map(|engine| engine.received().pop()).unwrap();
    assert_eq!(received.headers["traceparent"], trace);
    router.settles().await;
}

#[tokio::test]
async fn engines_of_different_kinds_formats_and_block_sizes_share_a_pool() {
    let old_vllm = engine_with(|config| config.array_events = true).await;
    let sglang = |page, eagle| {
        engine_with(move |config| {
            (config.engine, config.eagle) = (EngineKind::Sglang, eagle);
            config.block_size = warmlane_core::BlockSize::new(page).unwrap();
        })
    };
    let engines = [old_vllm, engine().await, sglang(1, false).await, sglang(16, true).await];
    let router = Router::over(&engines, &[LINEAR]).await;
    for worker in ["a", "b", "c", "d"] {
        router.send(prompt(1, 8).pin(worker)).await.worker();
    }
    let whole_blocks =
        async || Vec::from_iter(router.overlaps(prompt(1, 8)).await.into_iter().map(f64::floor));
    until_eq!(whole_blocks().await, [8.0; 4]);
    until_eq!(router.column("index").await, ["events"; 4]);
}

#[tokio::test]
async fn adapters_and_salts_have_caches_of_their_own() {
    let with_adapters = || engine_with(|config| config.loras = vec!["x".into(), "y".into()]);
    let engines = [with_adapters().await, with_adapters().await, engine().await];
    let router = Router::over(&engines, &[LINEAR]).await;
    let (x, y) = (prompt(1, 8).with("model", "x"), prompt(1, 8).with("model", "y"));
    let salted = |salt| prompt(1, 8).with("cache_salt", salt);
    for (request, worker) in
        [(x.clone(), "a"), (y.clone(), "b"), (prompt(1, 8), "c"), (salted("s1"), "b")]
    {
        router.send(request.pin(worker)).await.worker();
    }
    // The third worker lacks the adapters, and so is no candidate for them.
    until_eq!(router.overlaps(x.clone()).await, [8.0, 0.0]);
    until_eq!(router.overlaps(y.clone()).await, [0.0, 8.0]);
    until_eq!(router.overlaps(prompt(1, 8)).await, [0.0, 0.0, 8.0]);
    until_eq!(router.overlaps(salted("s1")).await, [0.0, 8.0, 0.0]);
    assert_eq!(router.overlaps(salted("s2")).await, [0.0; 3]);
    assert_eq!(last_body(&engines[1])["cache_salt"], "s1");
    assert!(!json!(router.log()).to_string().contains("s1"));
}

#[tokio::test]
async fn a_request_goes_to_the_rank_that_holds_its_prefix() {
    for kind in [EngineKind::Vllm, EngineKind::Sglang] {
        let engine = engine_with(|config| (config.engine, config.ranks) = (kind, 4)).await;
        let router = Router::over([&engine], &[LINEAR]).await;
        let address = engine.config().listen.to_string();
        prompt(1, 8).header("x-data-parallel-rank", "2").send(address).await;
        until_eq!(router.overlaps(prompt(1, 8)).await, [0.0, 0.0, 8.0, 0.0]);

        let reply = router.send(prompt(1, 8).header("x-data-parallel-rank", "0")).await;
        assert_eq!(reply.cached_tokens(), 128);
        assert_eq!(engine.received().pop().unwrap().headers["x-data-parallel-rank"], "2");
    }
}

#[tokio::test]
async fn each_model_has_its_own_workers() {
    let serving = |names: &'static [&str]| {
        engine_with(|c| c.models = names.iter().map(|&n| n.into()).collect())
    };
    let engines = [serving(&["org/one", "alias"]).await, serving(&["two"]).await];
    let router = Router::over(&engines, &[]).await;
    for (model, worker) in [("org/one", "a"), ("alias", "a"), ("two", "b")] {
        assert_eq!(router.send(prompt(1, 2).with("model", model)).await.worker(), worker);
    }
    let listed = router.send(Post::bare("GET", "/v1/models")).await.json();
    let ids: Vec<&Value> =
        listed["data"].as_array().unwrap().iter().map(|card| &card["id"]).collect();
    assert_eq!(ids, ["alias", "org/one", "two"]);
    assert_eq!(router.send(Post::bare("GET", "/v1/models/org/one")).await.json()["id"], "org/one");
    let unnamed = router.send(prompt(1, 2).with("model", Value::Null)).await;
    assert_eq!(unnamed.error(), (400, "invalid_model".into()));
}

#[tokio::test]
async fn conversations_stay_put_on_engines_without_events_or_a_tokenizer() {
    let llama = || {
        engine_with(|config| {
            config.engine = EngineKind::LlamaCpp;
            (config.models, config.model_root) = (vec!["local".into()], "local".into());
        })
    };
    let engines = [llama().await, llama().await, llama().await];
    let router = Router::over(&engines, &[]).await;
    for seed in 0..6 {
        let mut messages = vec![says("system", 0, 20), says("user", seed, 150)];
        let first = router.send(chat(&messages).with("model", "local")).await;
        router.settles().await;
        messages.extend([says("assistant", 0, 5), says("user", 0, 20)]);
        let second = router.send(chat(&messages).with("model", "local")).await;
        assert_eq!(second.worker(), first.worker());
    }
    until_eq!(router.problems().await, ["no_tokenizer"]);
    assert_eq!(router.column("index").await, ["approximate"; 3]);
}

#[tokio::test]
async fn hints_pin_a_request_unless_the_operator_says_to_ignore_them() {
    let engines = engines(2).await;
    let router = Router::over(&engines, &["--policy=round-robin"]).await;
    for _ in 0..3 {
        assert_eq!(router.send(prompt(1, 1).pin("b")).await.worker(), "b");
    }
    assert_eq!(router.send(prompt(1, 1).pin("z")).await.error(), (400, "unknown_worker".into()));
    let urgent = prompt(1, 1).header("x-warmlane-priority", "very");
    assert_eq!(router.send(urgent.clone()).await.error(), (400, "invalid_hint".into()));

    let deaf = Router::over(&engines, &["--policy=round-robin", "--ignore-hints"]).await;
    let (first, second) =
        (deaf.send(urgent.clone().pin("b")).await, deaf.send(urgent.pin("b")).await);
    assert_ne!(first.worker(), second.worker());
}
