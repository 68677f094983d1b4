//! Stored responses on engines that choose their own ids.

use http::StatusCode;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_response_whose_id_names_no_worker_is_found_by_asking() {
    let rig = Rig::empty(|frontend| frontend);
    for name in ["a", "b", "c"] {
        rig.add(name, &["m"], move |request| {
            let (path, body) = (request.head.uri.path(), String::from_utf8_lossy(&request.body));
            if format!("{path}{body}").contains(&format!("resp_of_{name}")) {
                (StatusCode::OK, json!({"usage": {"input_tokens": 900, "output_tokens": 100}}))
            } else {
                (StatusCode::NOT_FOUND, json!({"error": {"code": "theirs"}}))
            }
        })
        .await;
    }
    let follow_up = |id: &str| {
        let body = json!({"previous_response_id": id, "input": "More."}).to_string();
        rig.public(request("POST /v1/responses", &[("x-request-id", id)], body))
    };
    for name in ["a", "b", "c"] {
        let id = format!("resp_of_{name}");
        for line in [format!("GET /v1/responses/{id}"), format!("POST /v1/responses/{id}/cancel")] {
            assert_eq!(
                rig.public(request(&line, &[], "")).await.headers["x-warmlane-worker"],
                name
            );
        }
        assert_eq!(follow_up(&id).await.status, 200);
        let story = rig.admin(request(&format!("GET /admin/decisions/{id}"), &[], "")).await.json();
        let decision = &story["decisions"][0];
        assert_eq!([&decision["prompt_tokens"], &decision["chosen_tokens"]], [1002, 992]);
    }
    assert_eq!(follow_up("resp_gone").await.error(), "404 theirs");
    let gone = request("GET /v1/responses/resp_gone", &[], "");
    assert_eq!(rig.public(gone).await.error(), "404 response_not_found");
}
