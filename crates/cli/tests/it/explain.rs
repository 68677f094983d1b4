//! `warmlane explain` on a real router: from its text log, from its JSON log, and by asking it.

use std::fs;
use std::process::Child;
use std::time::Duration;

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::net::TcpSocket;
use warmlane_sim::{SimServer, Stall};

use crate::support::*;

/// A router that writes its log, with the candidates, to a file.
struct Logged {
    child: Child,
    log: NamedTempFile,
    public: String,
    admin: String,
}

impl Logged {
    async fn start(engines: &[SimServer], format: &str) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut command =
            program(&["serve", "--listen=0", "--admin-listen=0", "--log-format", format]);
        for (engine, name) in engines.iter().zip('a'..) {
            command.arg(format!("--worker={},name={name}", engine.url()));
        }
        command.arg(LINEAR).env("RUST_LOG", "info,warmlane::decision=debug");
        let child = command.stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut router = Self { child, log, public: String::new(), admin: String::new() };
        until_eq!(router.rows_with("worker is healthy").len(), engines.len());
        until_eq!(router.rows_with("listening").len(), 1);
        let row = router.rows_with("listening").remove(0);
        let ports = Vec::from_iter(row.split('"').filter(|part| part.starts_with("127.0.0.1:")));
        (router.public, router.admin) = (ports[0].to_owned(), ports[1].to_owned());
        until_eq!(Post::bare("GET", "/ready").send(router.public.clone()).await.status, 200);
        router
    }

    fn rows_with(&self, text: &str) -> Vec<String> {
        let log = fs::read_to_string(&self.log).unwrap();
        let whole_rows = log.split_inclusive('\n').filter(|row| row.ends_with('\n'));
        whole_rows.filter(|row| row.contains(text)).map(str::to_owned).collect()
    }
}

impl Drop for Logged {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

async fn explain(arguments: &[&str]) -> Result<String, String> {
    let (passed, said) = run(program(&[&["explain"], arguments].concat())).await;
    if passed { Ok(said) } else { Err(said) }
}

/// `account` without what is reckoned from timestamps, which a log and a record each take for themselves.
fn timeless(account: &str) -> Vec<String> {
    let line = |line: &str| match line.split_once("Z  ") {
        Some((_, step)) if step.starts_with("attempt failed") => {
            format!(
                "{}: {}",
                step.split_once(" after ").unwrap().0,
                step.split_once(": ").unwrap().1
            )
        }
        // Only the record knows what status the client got.
        Some((_, step)) => step.replace(", with status 500", ""),
        None if line.starts_with("  Until") => String::new(),
        None => line.to_owned(),
    };
    account.lines().map(line).collect()
}

#[tokio::test]
async fn either_log_and_the_router_itself_give_the_same_account() {
    const ID: &str = r#"a b&c="d" {e}/?#%"#;
    for format in ["text", "json"] {
        let engines = engines(2).await;
        let router = Logged::start(&engines, format).await;
        let send = |request: Post| request.id(ID).send(router.public.clone());
        assert_eq!(send(prompt(1, 8).pin("a")).await.worker(), "a");
        let indexed = async || {
            let workers = Post::bare("GET", "/admin/workers").send(router.admin.clone()).await;
            workers.json()["workers"][0]["indexed_blocks"].as_u64() >= Some(8)
        };
        until_eq!(indexed().await, true);
        engines[0].set_faults(|faults| faults.reject = Some((500, Duration::ZERO)));
        assert_eq!(send(prompt(1, 8).streamed(2)).await.worker(), "b");
        assert_eq!(send(prompt(1, 8).pin("a")).await.status, 500);
        until_eq!(router.rows_with("finished").len(), 3);

        let log = router.log.path().to_str().unwrap();
        let read = explain(&[log, "--request-id", ID]).await.unwrap();
        let asked = explain(&["--router", &router.admin, "--request-id", ID]).await.unwrap();
        assert_eq!(timeless(&read), timeless(&asked), "{read}\n{asked}");
        for part in [
            "(2 of 3 with this id), model warmlane/builtin",
            "Pinned: the client asked for a.",
            "a cost least",
            "attempt failed on a",
            "b was the only candidate: the others had failed",
            "completed on b",
            "failed on a after",
        ] {
            assert!(read.contains(part), "no {part} in\n{read}");
        }
        let sums = [explain(&[log]).await, explain(&["--router", &router.admin]).await];
        let [read, asked] = sums.map(|sum| sum.unwrap().split_once("\n\n").unwrap().1.to_owned());
        assert!(read == asked && read.contains("completed          2"), "{read}\n{asked}");
    }
}

#[tokio::test]
async fn a_router_tells_of_requests_that_are_open_or_were_refused() {
    let engine = engine().await;
    let router = Router::over([&engine], &["--max-concurrency=1"]).await;
    engine.set_faults(|faults| faults.stall = Some(Stall::BeforeHeaders));
    let state = async |id: &str| {
        router.get(&format!("/admin/requests?id={id}")).await["requests"][0]["state"].clone()
    };
    let _first = tokio::spawn(router.send(prompt(1, 1).id("first")));
    until_eq!(state("first").await, Value::from("running"));
    let _second = tokio::spawn(router.send(prompt(2, 1).id("second")));
    until_eq!(state("second").await, Value::from("waiting"));
    router.send(prompt(3, 1).id("third").header("x-warmlane-max-wait-ms", "1")).await;
    router.send(prompt(4, 1).id("fourth").with("model", "other")).await;
    for (id, part) in [
        ("first", "still running on a, after"),
        ("second", "still waiting for a place in the aggregated pool, after"),
        ("third", "with status 429"),
        ("fourth", "with status 404 (model_not_found)"),
    ] {
        let said = explain(&["--router", &router.admin, "--request-id", id]).await.unwrap();
        assert!(said.contains(part) && !said.contains("no finished row"), "{said}");
    }
    let twice = explain(&["--router", &router.admin, "--router", &router.admin]).await.unwrap();
    assert_eq!(twice, explain(&["--router", &router.admin]).await.unwrap());
}

#[tokio::test]
async fn each_failure_to_ask_a_router_names_its_cause() {
    let engine = engine().await;
    let router = Router::start(Router::command(&[
        &format!("--worker={}", engine.url()),
        "--admin-token=secret",
    ]))
    .await;
    // A port that is bound and does not listen refuses connections, and no other test can take it.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = closed.local_addr().unwrap().port().to_string();
    for (arguments, cause) in [
        (&["--router", &router.admin][..], "needs its admin token"),
        (&["--router", &router.admin, "--admin-token=wrong"], "refuses the admin token"),
        (&["--router", &router.admin, "--admin-token=secret"], "or has been forgotten"),
        (&["--router", &format!("http://me:pw@127.0.0.1:{closed}")], "give --admin-token"),
        (&["--router", &router.public], "Give the router's admin port"),
        (&["--router", &closed], "cannot reach a router's admin port at http://127.0.0.1:"),
        (&[&format!("http://{}", router.admin)], "put --router before it"),
    ] {
        let said = explain(&[arguments, &["--request-id=r"]].concat()).await.unwrap_err();
        assert!(said.contains(cause) && !said.contains("secret"), "{said}");
    }
}
