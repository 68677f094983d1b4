//! A project of someone else's that embeds the router, under a policy of its own.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Outside;
use crate::process::{self, Supervised};

const EXAMPLE: &str = "crates/router/examples/custom_policy.rs";
/// Embedding the router must take fewer lines than this.
const LINE_LIMIT: usize = 40;
/// Only a failing check waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

pub(super) fn serve_a_chat(outside: &Outside<'_>) -> Result<()> {
    let source = fs::read_to_string(outside.clone_folder().join(EXAMPLE))
        .with_context(|| format!("cannot read {EXAMPLE}"))?;
    let lines = source.lines().count();
    ensure!(lines < LINE_LIMIT, "{EXAMPLE} has {lines} lines, and must have under {LINE_LIMIT}");

    let project = outside.project("warmlane-router", &source)?;
    let add_tokio = ["add", "tokio", "--features", "macros,rt-multi-thread"];
    process::run(&mut outside.cargo(&project, &add_tokio))?;
    process::run(&mut outside.cargo(&project, &["build"]))?;
    answer_through(&outside.target.join("debug/uses-warmlane-router"), &outside.warmlane())?;
    println!("A program of {lines} lines served a chat under its own policy.");
    Ok(())
}

fn answer_through(program: &Path, warmlane: &Path) -> Result<()> {
    let mut command = Command::new(warmlane);
    command.args(["sim-engine", "--listen", "127.0.0.1:0"]).env_clear();
    let mut engine = Supervised::start(command.stdout(Stdio::piped()))?;
    let url = engine.first_line(DEADLINE).context("the engine did not start")?;

    let mut command = Command::new(program);
    command.args([&url, "127.0.0.1:0"]).env("HF_HUB_OFFLINE", "1");
    let mut router = Supervised::start(command.stdout(Stdio::piped()))?;
    let line = router.first_line(DEADLINE).context("the program did not start")?;
    let address =
        line.strip_prefix("listening on ").with_context(|| format!("it printed {line:?}"))?;

    // The router answers with an error until it has discovered its worker.
    let began = Instant::now();
    let mut reply = chat(address)?;
    while !reply.starts_with("HTTP/1.1 200") && began.elapsed() < DEADLINE {
        std::thread::sleep(Duration::from_millis(100));
        reply = chat(address)?;
    }
    let answered = ["HTTP/1.1 200", "x-warmlane-worker: ", r#""role":"assistant""#];
    ensure!(answered.iter().all(|part| reply.contains(part)), "no answer to the chat:\n{reply}");
    Ok(())
}

/// Sends one chat, and gives the whole reply with its head.
fn chat(address: &str) -> Result<String> {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let body = json!({"model": "warmlane/builtin", "messages": messages}).to_string();
    let request = format!(
        "POST /v1/chat/completions HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(DEADLINE))?;
    socket.write_all(request.as_bytes())?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply)?;
    Ok(reply)
}
