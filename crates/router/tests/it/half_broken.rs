//! Workers that pass `/health` and answer requests with errors.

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
