//! The commands that need no engine.

use serde_json::Value;
use warmlane_scheduler::DEFAULT_POLICY;

use crate::support::*;

#[tokio::test]
async fn the_demo_measures_the_hit_rates_of_two_policies() {
    // Five turns on four engines must come back to one, whatever a policy makes of the clock.
    // Round-robin comes back with only the first turn cached, which is the least that can be.
    let (passed, said) = run(program(&["demo", "--chats=1", "--turns=5"])).await;
    let rates = said.split_whitespace().filter_map(|word| word.strip_suffix('%')?.parse().ok());
    let rates: Vec<f64> = rates.collect();
    assert!(passed && rates.len() == 2 && rates[0] > 0.0 && rates[1] >= rates[0], "{said}");
    assert!(said.contains("round-robin") && said.contains(DEFAULT_POLICY));
}

#[tokio::test]
async fn on_virtual_time_the_default_policy_has_a_higher_hit_rate_than_round_robin() {
    let policies = format!("--policy={DEFAULT_POLICY},round-robin");
    let (_, said) = run(program(&["replay", "--requests=100", &policies, "--json"])).await;
    let results = &serde_json::from_str::<Value>(&said).unwrap()["results"];
    let [aware, blind] = [0, 1].map(|row| results[row]["hit_rate"].as_f64().unwrap());
    assert!(aware > blind, "{said}");
}

#[tokio::test]
async fn replay_prints_the_same_json_for_the_same_seed() {
    let replay =
        || run(program(&["replay", "--requests=100", "--policy=linear,round-robin", "--json"]));
    let (passed, said) = replay().await;
    assert_eq!((passed, &said), (true, &replay().await.1));
    let results = &serde_json::from_str::<Value>(&said).unwrap()["results"];
    assert_eq!((&results[0]["policy"], &results[1]["requests"]), (&"linear".into(), &100.into()));
    assert!(results[0]["ttft_ms"]["p99"].as_f64() >= results[0]["ttft_ms"]["p50"].as_f64());
}

#[tokio::test]
async fn completions_and_the_manual_know_every_flag_of_serve() {
    let (_, help) = run(program(&["serve", "--help"])).await;
    let (_, completions) = run(program(&["completions", "bash"])).await;
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    let flags =
        help.lines().filter_map(|line| line.strip_prefix("      --")?.split([' ', '[']).next());
    let flags: Vec<String> = flags.map(|name| format!("--{name}")).collect();
    assert!(flags.len() > 30, "{help}");
    for flag in flags {
        assert!(completions.contains(&flag), "{flag} is not completed");
        assert!(manual.contains(&format!("`{flag}")), "{flag} is not in docs/configuration.md");
    }
}
