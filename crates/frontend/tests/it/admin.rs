use crate::support::*;

#[tokio::test]
async fn a_drain_stops_new_requests_until_it_is_undone() {
    let rig = Rig::new(|frontend| frontend).await;
    let post = async |path: &str| rig.admin(request(&format!("POST {path}"), &[], "")).await;
    assert_eq!(post("/admin/workers/a/drain").await.json()["state"], "draining");
    assert_eq!(rig.public(request(CHAT, &[], HELLO)).await.error(), "503 no_worker");
    assert_eq!(rig.public(request("GET /ready", &[], "")).await.error(), "503 not_ready");
    assert_eq!(post("/admin/workers/a/undrain").await.json()["state"], "healthy");
    assert_eq!(rig.public(request(CHAT, &[], HELLO)).await.status, 200);
    assert_eq!(post("/admin/workers/b/undrain").await.error(), "404 unknown_worker");
}

#[tokio::test]
async fn a_request_is_found_by_its_id_and_a_query_books_nothing() {
    let rig = Rig::new(|frontend| frontend).await;
    let decision = rig.admin(request("POST /admin/route", &[], HELLO)).await.json();
    assert_eq!(decision["winner"]["worker"], "a");
    assert!(rig.take_received().is_empty());

    rig.public(request(CHAT, &[("x-request-id", "one/two")], HELLO)).await;
    let story = rig.admin(request("GET /admin/decisions/one/two", &[], "")).await.json();
    assert_eq!(story["endings"][0]["outcome"], "completed");
    let metrics = rig.admin(request("GET /metrics", &[], "")).await.text;
    assert!(metrics.contains("warmlane_worker_active_requests{worker=\"a\"} 0"), "{metrics}");
}

#[tokio::test]
async fn the_holds_of_a_pools_lock_are_a_histogram() {
    let rig = Rig::new(|frontend| frontend).await;
    let metrics = rig.admin(request("GET /metrics", &[], "")).await.text;
    assert!(metrics.contains("\n# TYPE warmlane_pool_lock_hold_seconds histogram\n"), "{metrics}");
    let value = |suffix: &str, labels_end: &str| {
        let start = format!("warmlane_pool_lock_hold_seconds_{suffix}{{model=\"");
        let mut lines = metrics.lines().filter(|line| line.starts_with(&start));
        let (_, value) = lines.find_map(|line| line.split_once(labels_end)).expect(&metrics);
        value.parse::<u64>().unwrap()
    };
    let count = value("count", "\"} ");
    assert!(count > 0);
    assert_eq!(value("bucket", ",le=\"+Inf\"} "), count);
    assert!(value("bucket", ",le=\"0.00001\"} ") <= count);
}
