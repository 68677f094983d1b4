//! Workers that pass `/health`, and cannot serve some requests or any.

use std::time::Duration;

use warmlane_core::EngineKind;

use crate::support::*;

#[tokio::test]
async fn three_of_eight_cost_at_most_the_first_request_and_are_named_for_what_they_do() {
    for (status, code) in [(500, "failing_requests"), (429, "overloaded"), (503, "overloaded")] {
        let engines = engines_as(EngineKind::Vllm, 8).await;
        let router = router_over(&engines).await;
        for engine in &engines[..3] {
            engine.set_faults(|faults| faults.reject = Some((status, Duration::ZERO)));
        }
        let (mut failed, mut named) = (0, std::collections::BTreeSet::new());
        for seed in 0..2000 {
            failed += u32::from(chat(&router, seed).await.status != 200);
            for worker in router.workers() {
                named.extend(
                    worker
                        .problems
                        .iter()
                        .map(|one| (worker.name.to_string(), one.code().as_str())),
                );
            }
            if named.len() >= 3 {
                break;
            }
        }
        assert!(failed <= 1, "{failed} failed with {status}");
        assert_eq!(named, ["a", "b", "c"].map(|name| (name.to_owned(), code)).into());
    }
}

#[tokio::test]
async fn a_prompt_goes_only_to_workers_whose_context_fits_it() {
    let with_context = |tokens| engine_with(move |config| config.max_model_len = tokens);
    let engines = [with_context(2048).await, with_context(8192).await];
    let router = router_over(&engines).await;
    let mut seed = 0;
    let mut outcomes = async |tokens: usize, output: u32| {
        let mut seen = std::collections::BTreeSet::new();
        for _ in 0..24 {
            seed += 1;
            let body = serde_json::json!({"prompt": vec![seed; tokens], "max_tokens": output});
            let reply = post(&router, "/v1/completions", &body).await;
            seen.insert(format!("{} {}", reply.status.as_u16(), reply.worker));
        }
        Vec::from_iter(seen)
    };
    assert_eq!(outcomes(2040, 8).await, ["200 a", "200 b"]);
    assert_eq!(outcomes(2040, 9).await, ["200 b"]);
    assert_eq!(outcomes(4000, 1).await, ["200 b"]);
    assert_eq!(outcomes(9000, 1).await, ["400 b"]);

    send(router.admin_routes(), "POST", "/admin/workers/b/drain", &serde_json::json!({})).await;
    assert_eq!(outcomes(4000, 1).await, ["503 "]);
    let shorter_only = outcomes(2040, 9).await;
    assert!(shorter_only.iter().all(|outcome| outcome.ends_with(" a")), "{shorter_only:?}");
}

#[tokio::test]
async fn requests_that_only_one_worker_could_serve_do_not_eject_it() {
    let engines = [engine_with(|config| config.loras = vec!["sql".into()]).await, engine().await];
    let router = router_over(&engines).await;
    engines[0].set_faults(|faults| faults.reject = Some((500, Duration::ZERO)));
    for _ in 0..10 {
        let body = serde_json::json!({"model": "sql", "prompt": "Hello"});
        assert_eq!(post(&router, "/v1/completions", &body).await.status, 500);
    }
}
