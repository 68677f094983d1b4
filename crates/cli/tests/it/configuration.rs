//! Flags, variables and the file.

use rustix::process::Signal;
use tempfile::NamedTempFile;

use crate::support::*;

fn file(content: impl AsRef<[u8]>) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let flag = format!("--config={}", file.path().display());
    (file, flag)
}

#[tokio::test]
async fn flags_beat_variables_which_beat_the_file() {
    let (_file, config) = file("policy = 'lmetric'");
    let policy = async |flags: &[&str], variable: &str| {
        let mut command = Router::command(flags);
        command.env("WARMLANE_POLICY", variable).env("WARMLANE_PORT", "tcp://a-kubernetes-service");
        Router::start(command).await.rows("listening")[0]["policy"].clone()
    };
    assert_eq!(policy(&[&config], "").await, "lmetric");
    assert_eq!(policy(&[&config], "two-tier").await, "two-tier");
    assert_eq!(policy(&[&config, "--policy=linear"], "two-tier").await, "linear");
}

#[tokio::test]
async fn a_file_works_as_editors_save_it() {
    let engine = engine().await;
    let port = engine.config().listen.port();
    let text = format!(
        "\u{feff}# ours\r\n  max_body_size = ' 1 kB '  \r\nrouter-track-output-blocks = true\r\n\r\n\
         [[worker]]\r\nurl = ' localhost:{port}/v1 '\r\nname = 'gpu 1'\r\nkv_tokens = 1_000\r\n"
    );
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [text.into_bytes(), utf16] {
        let (_file, config) = file(bytes);
        let router = Router::ready(&[&config]).await;
        assert_eq!(router.column("kv_tokens").await, [1000]);
        assert_eq!(router.send(prompt(1, 1)).await.worker(), "gpu 1");
        assert_eq!(router.send(prompt(1, 40)).await.status, 413);
    }
}

#[tokio::test]
async fn a_mistake_names_its_place_and_the_nearest_right_thing() {
    for (text, expected) in [
        ("\npolcy = 'linear'", r#"line 2: unknown key "polcy"; did you mean "policy"?"#),
        ("policy = 'linaer'", r#"line 1: policy: "linaer" is not known; did you mean "linear"?"#),
        ("queue-wait = 30", r#"line 1: queue-wait: "30" is not a time"#),
        ("retries = [1]", "line 1: retries: expected one string, number or boolean"),
        ("worker = [\n'a:1',\n'b:0']", "line 3: worker: \"b:0\" is not a worker's URL: its port"),
        (
            "[[worker]]\nurl = 'a:1'\nrol = 'decode'",
            r#"line 3: unknown worker key "rol"; did you mean "role"?"#,
        ),
        (
            "[[worker]]\nurl = 'a:1'\npolicy = 'linear'",
            "line 3: policy is not a worker's key; move it",
        ),
        ("worker = ['a:1', 'http://a:1/v1']", r#"two workers are both named "a:1""#),
        ("retries = 1\napi-key = 'hush", "line 2: "),
        ("worker = 'http://me:hush@a:1'", "may not hold a user name or password"),
    ] {
        let (_file, config) = file(text);
        let (started, said) = run(Router::command(&[&config])).await;
        assert!(!started && said.contains(expected) && !said.contains("hush"), "{text}: {said}");
    }
    let mut command = Router::command(&[]);
    command.env("WARMLANE_MAX_BODY_SIZE", "big");
    let (started, said) = run(command).await;
    assert!(!started && said.contains(r#"WARMLANE_MAX_BODY_SIZE: "big" is not a size"#), "{said}");
}

#[tokio::test]
async fn sighup_applies_a_good_file_and_keeps_the_old_settings_after_a_bad_one() {
    let engines = engines(2).await;
    let [a, b] =
        [("a", 0), ("b", 1)].map(|(name, n)| format!("'{},name={name}'", engines[n].url()));
    let (file, config) = file(format!("worker = [{a}]"));
    let router = Router::ready(&[&config]).await;
    router.send(prompt(1, 8)).await.worker();
    let reload = async |text: String, message| {
        let before = router.rows(message).len();
        std::fs::write(&file, text).unwrap();
        router.signal(Signal::HUP);
        until_eq!(router.rows(message).len(), before + 1);
    };

    reload(format!("worker = [{b}]\nretries = -1"), "the old settings stay in force").await;
    assert_eq!(router.column("name").await, ["a"]);

    reload(format!("worker = [{a}, {b}]\napi-key = 'k'\nretries = 0"), "settings reloaded").await;
    assert_eq!(router.column("name").await, ["a", "b"]);
    assert_eq!(router.rows("worker is removed").len(), 0, "an unchanged worker is left alone");
    until_eq!(router.rows("a change to retries takes a restart").len(), 1);
    assert_eq!(router.send(prompt(1, 1)).await.status, 401);

    reload(format!("worker = [{b}]"), "settings reloaded").await;
    assert_eq!(router.column("name").await, ["b"]);
}
