use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use warmlane_frontend::ApiConfig;

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);
const SECOND: Duration = Duration::from_secs(1);

/// A frontend without workers that knows of the model `m`, also as `friendly`.
fn cold(wait: Duration) -> Rig {
    let api = ApiConfig::default().with_alias("friendly", "m").unwrap();
    Rig::empty(|frontend| frontend.with_api(api.with_known_model("m").with_cold_start_wait(wait)))
}

async fn chat(rig: &Rig, model: &str, headers: &[(&str, &str)]) -> Reply {
    let body = HELLO.replace(r#""m""#, &json!(model).to_string());
    rig.public(request(CHAT, headers, body)).await
}

async fn add(rig: &Rig, name: &'static str, model: &str) {
    rig.add(name, &[model], |_| (StatusCode::OK, json!({}))).await;
}

/// The samples of the gauge of waiting requests.
async fn waiting(rig: &Rig) -> String {
    let text = rig.admin(request("GET /metrics", &[], "")).await.text;
    text.lines().filter_map(|line| line.strip_prefix("warmlane_cold_start_requests")).collect()
}

async fn get(rig: &Rig, path: &str) -> Reply {
    rig.public(request(&format!("GET {path}"), &[], "")).await
}

#[tokio::test]
async fn a_model_that_is_named_or_has_just_lost_its_workers_gets_503_and_any_other_404() {
    let rig = cold(Duration::ZERO);
    assert_eq!(get(&rig, "/ready").await.status, 503);
    add(&rig, "a", "stays").await;
    add(&rig, "b", "leaves").await;
    rig.fleet.remove("b");
    for model in ["m", "friendly", "leaves"] {
        assert_eq!(chat(&rig, model, &[]).await.error(), "503 no_worker", "{model}");
    }
    assert_eq!(chat(&rig, "never", &[]).await.error(), "404 model_not_found");
    let metrics = rig.admin(request("GET /metrics", &[], "")).await.text;
    let refusals = metrics.lines().filter(|line| line.starts_with("warmlane_model_rejections"));
    let refusals = Vec::from_iter(refusals.filter(|line| !line.ends_with(" 0")));
    for (model, count) in [("m", " 2"), ("leaves", " 1")] {
        let label = format!("model=\"{model}\"");
        let is_its = |line: &&str| line.contains(&label) && line.contains("no_worker");
        assert!(refusals.iter().any(|line| is_its(line) && line.ends_with(count)), "{refusals:?}");
    }
    assert!(!metrics.contains("never"), "{metrics}");

    let cards = get(&rig, "/v1/models").await.json();
    let ids = Vec::from_iter(cards["data"].as_array().unwrap().iter().map(|card| &card["id"]));
    assert_eq!(ids, ["friendly", "m", "stays"]);
    assert_eq!(get(&rig, "/v1/models/m").await.status, 200);
}

#[tokio::test]
async fn the_alias_for_unknown_names_does_not_answer_for_a_known_one() {
    let api = ApiConfig::default().with_known_model("cold").with_alias("*", "m").unwrap();
    let rig = Rig::new(|frontend| frontend.with_api(api)).await;
    assert_eq!(chat(&rig, "anything", &[]).await.status, 200);
    assert_eq!(chat(&rig, "cold", &[]).await.error(), "503 no_worker");
}

#[tokio::test]
async fn requests_wait_and_are_counted_until_a_worker_can_serve_them() {
    let rig = cold(HOUR);
    assert_eq!(get(&rig, "/ready").await.status, 200);
    for is_listed in [false, true] {
        let chats = join_all(["m", "friendly", ""].map(|model| chat(&rig, model, &[])));
        let start_worker = async {
            while waiting(&rig).await != r#"{model="m"} 3"# {
                sleep(Duration::from_millis(1)).await;
            }
            if is_listed {
                rig.fleet.worker("a").unwrap().set_ready(true);
            } else {
                add(&rig, "a", "m").await;
            }
        };
        let both = timeout(60 * SECOND, async { tokio::join!(chats, start_worker) });
        let (replies, ()) = both.await.unwrap();
        assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");
        assert_eq!(waiting(&rig).await, r#"{model="m"} 0"#);
        rig.fleet.worker("a").unwrap().set_ready(false);
    }
    rig.frontend.begin_closing();
    assert_eq!(get(&rig, "/ready").await.status, 503);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_at_its_bound_or_the_clients_and_a_query_or_an_unknown_name_has_none() {
    let (rig, began) = (cold(10 * SECOND), Instant::now());
    assert_eq!(rig.admin(request("POST /admin/route", &[], HELLO)).await.status, 503);
    assert_eq!(chat(&rig, "unknown", &[]).await.status, 503);
    assert_eq!(began.elapsed(), Duration::ZERO);
    let hasty = chat(&rig, "m", &[("x-warmlane-max-wait-ms", "2000")]).await;
    assert_eq!((&*hasty.error(), began.elapsed()), ("503 no_worker", 2 * SECOND));
    assert_eq!(chat(&rig, "m", &[]).await.error(), "503 no_worker");
    assert_eq!(began.elapsed(), 12 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_full_line_turns_requests_away_and_clients_that_leave_make_room() {
    let rig = cold(HOUR);
    let routes = rig.frontend.public_routes();
    {
        let send = |_| tower::ServiceExt::oneshot(routes.clone(), request(CHAT, &[], HELLO));
        let mut crowd = pin!(join_all((0..4096).map(send)));
        assert!(timeout(SECOND, &mut crowd).await.is_err());
        assert_eq!(waiting(&rig).await, r#"{model="m"} 4096"#);
        assert_eq!(chat(&rig, "m", &[]).await.error(), "429 queue_depth");
    }
    assert_eq!(waiting(&rig).await, r#"{model="m"} 0"#);
}
