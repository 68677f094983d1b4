use warmlane_engines::Api;
use warmlane_frontend::{Access, ApiConfig};

use crate::support::*;

async fn locked() -> Rig {
    let api = ApiConfig::default().with_forwarded("/extra").unwrap();
    let (rig, mut access) = (Rig::new(|frontend| frontend.with_api(api)).await, Access::default());
    access.api_keys = vec!["first".into(), "second".into()];
    access.admin_token = Some("token".into());
    rig.frontend.set_access(access);
    rig
}

#[tokio::test]
async fn every_route_that_reaches_a_worker_or_names_a_model_needs_a_key() {
    let rig = locked().await;
    let mut lines = Vec::from_iter(Api::ALL.iter().map(|api| format!("POST {}", api.path())));
    let others = [
        "GET /v1/models",
        "GET /v1/models/m",
        "POST /v1/messages/count_tokens",
        "POST /v1/rerank",
        "GET /v1/responses/resp_1",
        "POST /v1/responses/resp_1/cancel",
        "POST /extra",
        "GET /extra",
    ];
    lines.extend(others.map(String::from));
    for line in &lines {
        for wrong in ["", "Bearer ", "Bearer firs", "Bearer first1", "Basic first", "Bearer token"]
        {
            let reply = rig.public(request(line, &[("authorization", wrong)], HELLO)).await;
            assert_eq!(reply.error(), "401 invalid_api_key", "{line} with {wrong:?}");
        }
        assert_eq!(rig.public(request(line, &[], HELLO)).await.status, 401, "{line}");
        assert!(rig.take_received().is_empty(), "{line}");

        for right in [("authorization", "bearer first"), ("x-api-key", "second")] {
            assert_eq!(rig.public(request(line, &[right], HELLO)).await.status, 200, "{line}");
        }
        for Received { head, .. } in rig.take_received() {
            assert!(!head.headers.contains_key("authorization"), "{line}");
            assert!(!head.headers.contains_key("x-api-key"), "{line}");
        }
    }
    for open in ["GET /health", "GET /ready"] {
        assert_eq!(rig.public(request(open, &[], "")).await.status, 200);
    }
}

#[tokio::test]
async fn every_admin_route_with_data_needs_the_token() {
    let rig = locked().await;
    for line in [
        "GET /admin/workers",
        "POST /admin/workers",
        "DELETE /admin/workers/a",
        "POST /admin/workers/a/drain",
        "POST /admin/workers/a/undrain",
        "POST /admin/route",
        "GET /admin/decisions",
        "GET /admin/decisions/some-id",
        "GET /metrics",
    ] {
        for wrong in [&[][..], &[("authorization", "Bearer first")]] {
            let reply = rig.admin(request(line, wrong, HELLO)).await;
            assert_eq!(reply.error(), "401 invalid_admin_token", "{line}");
        }
        let reply = rig.admin(request(line, &[("authorization", "Bearer token")], HELLO)).await;
        assert_ne!(reply.status, 401, "{line}");
    }
    assert_eq!(rig.admin(request("GET /", &[], "")).await.status, 200);
}

#[tokio::test]
async fn the_admin_port_refuses_other_sites_pages_and_rebound_names() {
    let rig = Rig::new(|frontend| frontend).await;
    let host = ("host", "localhost:8081");
    for (headers, status) in [
        (&[host][..], 200),
        (&[host, ("origin", "http://localhost:8081")], 200),
        (&[host, ("origin", "http://other.test")], 403),
        (&[host, ("sec-fetch-site", "cross-site")], 403),
        (&[("host", "other.test:8081")], 403),
    ] {
        let reply = rig.admin(request("GET /admin/workers", headers, "")).await;
        assert_eq!(reply.status, status, "{headers:?}");
    }
}

#[tokio::test]
async fn hints_count_unless_they_are_ignored() {
    let rig = Rig::new(|frontend| frontend).await;
    let pinned = || request(CHAT, &[("x-warmlane-worker", "nobody")], HELLO);
    assert_eq!(rig.public(pinned()).await.error(), "400 unknown_worker");
    let mut access = Access::default();
    access.ignore_hints = true;
    rig.frontend.set_access(access);
    assert_eq!(rig.public(pinned()).await.status, 200);
}
