use crate::project::Project;

#[test]
fn a_failing_test_does_not_stop_the_rest_and_one_crate_can_be_chosen() {
    let project = Project::new();
    project.write("crates/core/src/lib.rs", "#[test] fn first() { panic!() }");
    project.member("ledger", "");
    project.write("crates/ledger/src/lib.rs", "#[test] fn later() {}");

    project.fails("test", &["test first ... FAILED", "test later ... ok"]);
    project.passes("test ledger");
    project.fails("test warmlane-core", &["test first ... FAILED"]);
    project.fails("test nothing", &["is not one of: core, ledger"]);
}

#[test]
fn bench_peers_passes_on_its_arguments_and_its_failure() {
    let project = Project::new();
    project.member("peers", "[workspace]");
    let main = r#"fn main() { assert!(std::env::args().skip(1).eq(["index", "--quick"])) }"#;
    project.write("crates/peers/src/main.rs", main);
    project.passes("bench peers index --quick");
    project.fails("bench peers other", &["assertion failed"]);
}

#[test]
fn a_fuzz_target_gets_its_seeds_and_fails_past_the_memory_cap() {
    let project = Project::new();
    project.member("fuzz", "[workspace]");
    project.write("crates/core/recorded.jsonl", r#"{"frames": ["", "00", "6869"]}"#);
    let target = r#"fn main() {
        let arguments: Vec<String> = std::env::args().collect();
        assert_eq!(std::fs::read(format!("{}/seed-0", arguments[1])).unwrap(), b"hi");
        if arguments.contains(&"-max_total_time=2".into()) {
            std::hint::black_box(Vec::<u8>::with_capacity(2 << 30));
        }
    }"#;
    project.write("crates/fuzz/src/bin/events.rs", target);
    project.passes("fuzz events --seconds 1");
    project.fails("fuzz events --seconds 2", &["memory allocation", "to repeat a finding"]);
}

#[test]
fn a_wrong_command_is_refused_with_the_right_ones() {
    let project = Project::new();
    project.fails("docs-links --offline", &["docs-links [--online]"]);
    project.fails("lint spelling", &["fmt, layers, clippy, doc"]);
    project.fails("bench", &["peers"]);
    project.fails("fuzz", &["events, stream"]);
    project.fails("fuzz events --seconds 0", &["above 0"]);
    project.fails("fuzz events", &["no fixture gives a seed"]);
}

#[test]
fn an_end_to_end_check_that_cannot_run_fails_and_says_so() {
    let project = Project::new();
    project.fails("e2e", &["soak", "vllm"]);
    project.fails("e2e api", &["CANNOT RUN", "lacks the release's commit"]);
    project.fails("e2e vllm everything", &["chats, recovery, parity"]);
    project.fails("e2e aiperf missing.jsonl", &["CANNOT RUN", "missing.jsonl"]);
}
