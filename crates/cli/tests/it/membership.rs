//! Workers come and go, and so does the router, without cutting a stream.

use rustix::process::Signal;
use serde_json::json;
use warmlane_sim::Stall;

use crate::support::*;

#[tokio::test]
async fn a_worker_that_is_down_at_the_start_joins_when_it_comes_up() {
    let mut engine = engine().await;
    engine.kill().await;
    let router =
        Router::start(Router::command(&["--worker", &format!("{}/v1/", engine.url())])).await;
    until_eq!(router.problems().await, ["unreachable"]);
    assert_eq!(router.column("state").await, ["starting"]);
    assert_eq!(router.send(prompt(1, 1)).await.error(), (503, "no_worker".into()));

    engine.restart().await.unwrap();
    until_eq!(router.send(prompt(1, 1)).await.status, 200);
    until_eq!(router.problems().await, [""; 0]);
}

#[tokio::test]
async fn a_drained_or_removed_worker_finishes_its_streams_and_gets_no_more() {
    let engines = engines(2).await;
    let router = Router::over(&engines[..1], &[]).await;
    let add = |body| router.ask(Post::json("/admin/workers", body));
    assert_eq!(
        add(json!({"url": engines[1].url(), "name": "b", "block_size": 16})).await.status,
        201
    );
    assert_eq!(
        add(json!({"url": engines[1].url(), "name": "b"})).await.error(),
        (409, "worker_exists".into())
    );
    let misspelt = add(json!({"url": engines[1].url(), "nmae": "c"})).await;
    assert!(
        misspelt.status == 400 && misspelt.text.contains(r#"did you mean \"name\""#),
        "{misspelt:?}"
    );
    until_eq!(router.column("state").await, ["healthy"; 2]);

    engines[0].set_faults(|faults| faults.stall = Some(Stall::AfterTokens(1)));
    let stream = router.open(prompt(1, 8).streamed(5).pin("a")).await;
    let drained = router.ask(Post::bare("POST", "/admin/workers/a/drain")).await.json();
    assert_eq!((&drained["state"], &drained["active_requests"]), (&json!("draining"), &json!(1)));
    assert_eq!(router.send(prompt(1, 8)).await.worker(), "b");

    assert_eq!(router.ask(Post::bare("DELETE", "/admin/workers/a")).await.status, 200);
    assert_eq!(router.ask(Post::bare("DELETE", "/admin/workers/a")).await.status, 404);
    assert_eq!(router.column("name").await, ["b"]);
    engines[0].set_faults(|faults| faults.stall = None);
    assert!(stream.finish().await.text.ends_with("data: [DONE]\n\n"));
}

#[tokio::test]
async fn each_address_of_a_dns_name_becomes_a_worker() {
    let engine = engine().await;
    let port = engine.config().listen.port();
    let router = Router::ready(&[&format!("--worker=dns+http://localhost:{port}")]).await;
    assert_eq!(router.send(prompt(1, 1)).await.worker(), format!("127.0.0.1:{port}"));
    let remove = async |host| {
        router.ask(Post::bare("DELETE", &format!("/admin/workers/{host}:{port}"))).await
    };
    assert_eq!(remove("127.0.0.1").await.status, 409);
    assert_eq!(remove("localhost").await.status, 200);
    until_eq!(router.column("name").await.len(), 0);
}

#[tokio::test]
async fn sigterm_lets_streams_finish_and_takes_no_new_ones() {
    let engine = engine().await;
    let mut router = Router::over([&engine], &[]).await;
    engine.set_faults(|faults| faults.stall = Some(Stall::AfterTokens(1)));
    let stream = router.open(prompt(1, 1).streamed(5)).await;
    router.signal(Signal::TERM);
    until_eq!(tokio::net::TcpStream::connect(&router.public).await.is_err(), true);
    assert_eq!(router.column("active_requests").await, [1]);

    engine.set_faults(|faults| faults.stall = None);
    assert_eq!(stream.finish().await.events().len(), 5);
    until_eq!(router.exit_status().map(|status| status.success()), Some(true));
}

#[tokio::test]
async fn during_the_shutdown_delay_it_serves_but_is_not_ready_and_a_second_signal_ends_it() {
    let engine = engine().await;
    let mut router = Router::over([&engine], &["--shutdown-delay=10m"]).await;
    router.signal(Signal::TERM);
    until_eq!(router.send(Post::bare("GET", "/ready")).await.status, 503);
    router.send(prompt(1, 1)).await.worker();
    router.signal(Signal::INT);
    until_eq!(router.exit_status().is_some(), true);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_thousand_workers_coming_and_going_leave_nothing_behind() {
    let (engine, passing) =
        (engine().await, engine_with(|c| c.loras = vec!["adapter".into()]).await);
    let router = Router::over([&engine], &[]).await;
    let series = async || router.ask(Post::bare("GET", "/metrics")).await.text.lines().count();
    let (descriptors, series_before) = (router.descriptors(), series().await);
    for round in 0..20 {
        let names = Vec::from_iter((0..50).map(|number| format!("w{round}-{number}")));
        for name in &names {
            router
                .ask(Post::json("/admin/workers", json!({"url": passing.url(), "name": name})))
                .await;
        }
        until_eq!(
            router.column("state").await.iter().filter(|state| *state == "healthy").count(),
            51
        );
        for name in &names {
            router.ask(Post::bare("DELETE", &format!("/admin/workers/{name}"))).await;
        }
    }
    until_eq!(router.descriptors() <= descriptors + 4, true);
    until_eq!(passing.stats().subscribers, 0);
    until_eq!(series().await, series_before);
    assert_eq!(router.send(prompt(1, 1).with("model", "adapter")).await.status, 404);
}
