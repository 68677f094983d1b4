use std::time::Duration;

use http::HeaderMap;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use warmlane_core::Target;
use warmlane_engines::{Api, Call, Engines};
use warmlane_fleet::{Signal, WorkerSpec};
use warmlane_host::Backend;

use crate::support::{VLLM, body_of, ok, serve};

fn call() -> Call {
    Call::new(Api::Completions, HeaderMap::new(), "{}".into()).unwrap()
}

#[tokio::test]
async fn one_node_of_a_larger_vllm_is_sent_its_own_rank_numbers() {
    let sources = ok(r#"{"4": {}, "5": {}}"#);
    let replies =
        vec![("/v1/models", ok(&body_of(VLLM, "models"))), ("/kv_event_sources", sources)];
    let ((url, heads), engines) = (serve(replies).await, Engines::default());
    let spec = WorkerSpec::new(&url).unwrap();
    engines.add("w".into(), spec.address.clone()).discover(&spec).await.unwrap();
    let _not_found = engines.trial(&call(), &Target::new("w", 5)).await;
    assert!(heads.lock().last().unwrap().contains("x-data-parallel-rank: 1\r\n"));
}

#[tokio::test]
async fn a_worker_that_refuses_the_key_fails_its_probes() {
    let locked = "401 Unauthorized\r\ncontent-length: 0\r\n\r\n".to_owned();
    let (url, _) = serve(vec![("/health", ok("")), ("/v1/models", locked)]).await;
    let spec = WorkerSpec::new(&url).unwrap();
    let endpoint = Engines::default().add("w".into(), spec.address.clone());
    assert_eq!(endpoint.probe().await, Signal::ProbePassed);
    endpoint.discover(&spec).await.unwrap_err();
    assert!(matches!(endpoint.probe().await, Signal::ProbeFailed(why) if why.contains("401")));
}

#[tokio::test]
async fn requests_on_a_worker_that_has_hung_fail_after_twenty_seconds_of_failed_probes() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let engines = Engines::default();
    let endpoint =
        engines.add("w".into(), listener.local_addr().unwrap().to_string().parse().unwrap());
    let request = tokio::spawn(async move { engines.trial(&call(), &Target::new("w", 0)).await });
    let (mut socket, _) = listener.accept().await.unwrap();
    socket.read_u8().await.unwrap();

    tokio::time::pause();
    let began = tokio::time::Instant::now();
    while !request.is_finished() {
        assert_ne!(endpoint.probe().await, Signal::ProbePassed);
        assert!(began.elapsed() < Duration::from_secs(60));
    }
    assert!(began.elapsed() >= Duration::from_secs(20));
    assert!(request.await.unwrap().unwrap_err().why.contains("stopped answering"));
}

#[tokio::test]
async fn an_engine_that_does_not_tokenize_in_time_is_left_alone() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string().parse().unwrap();
    let endpoint = Engines::default().add("w".into(), address);
    let ask = |_| endpoint.tokenize("{}".into());
    let all = futures_util::future::join_all((0..20).map(ask));
    tokio::time::pause();
    let began = tokio::time::Instant::now();
    assert!(all.await.iter().all(Result::is_err));
    assert!(began.elapsed() <= Duration::from_millis(3001) && !endpoint.can_tokenize());
    tokio::time::sleep(Duration::from_secs(10)).await;
    assert!(endpoint.can_tokenize());
}

#[tokio::test]
async fn a_prefill_workers_reply_is_read_for_its_ticket_even_when_the_budget_is_spent() {
    let reply = format!(r#"{{"kv_transfer_params": {{"blocks": "{}"}}}}"#, "1".repeat(1 << 20));
    let ((url, _), engines) =
        (serve(vec![("/v1/completions", ok(&reply))]).await, Engines::default());
    engines.add("w".into(), url.parse().unwrap());
    let call = call().with_reply_budget(|_| None::<()>);
    assert!(engines.prefill(&call, &Target::new("w", 0), None).await.unwrap().ticket.is_some());
}
