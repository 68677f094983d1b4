//! The program as a child process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use warmlane_sim::SimServer;

use super::client::Stream;
use super::{Post, Reply, until_eq};

/// The program, with nothing of the caller's environment that could steer it or reach a hub.
pub(crate) fn program(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_warmlane"));
    command.args(arguments).env_clear().env("HF_HUB_OFFLINE", "1").stdin(Stdio::null());
    command
}

/// Runs `command` to its end, and gives whether it succeeded and all that it printed.
pub(crate) async fn run(mut command: Command) -> (bool, String) {
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub(crate) struct Router {
    child: Child,
    log: Arc<Mutex<Vec<Value>>>,
    pub(crate) public: String,
    pub(crate) admin: String,
}

impl Router {
    /// A router whose workers `a`, `b`, … are `engines`, once all are in use.
    pub(crate) async fn over<'a>(
        engines: impl IntoIterator<Item = &'a SimServer>,
        flags: &[&str],
    ) -> Self {
        let describe = |(engine, name): (&SimServer, char)| {
            format!("--worker={},name={name},role={}", engine.url(), engine.config().role)
        };
        let workers: Vec<String> = engines.into_iter().zip('a'..).map(describe).collect();
        let flags: Vec<&str> =
            workers.iter().map(String::as_str).chain(flags.iter().copied()).collect();
        Self::ready(&flags).await
    }

    /// A router with `flags`, once all its workers are in use.
    pub(crate) async fn ready(flags: &[&str]) -> Self {
        let router = Self::start(Self::command(flags)).await;
        until_eq!(router.column("state").await.iter().all(|state| state == "healthy"), true);
        until_eq!(router.send(Post::bare("GET", "/ready")).await.status, 200);
        router
    }

    pub(crate) fn command(flags: &[&str]) -> Command {
        let mut command =
            program(&["serve", "--listen=0", "--admin-listen=0", "--log-format=json"]);
        command.args(flags);
        command
    }

    pub(crate) async fn start(mut command: Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (lines, log) = (BufReader::new(child.stderr.take().unwrap()).lines(), Arc::default());
        let mut router =
            Self { child, log: Arc::clone(&log), public: String::new(), admin: String::new() };
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                let row =
                    serde_json::from_str(&line).unwrap_or_else(|_| panic!("not a row: {line}"));
                log.lock().push(row);
            }
        });
        until_eq!(router.rows("listening").len(), 1);
        let address = |port: &str| router.rows("listening")[0][port].as_str().unwrap().to_owned();
        (router.public, router.admin) = (address("public"), address("admin"));
        router
    }

    pub(crate) fn open(&self, request: Post) -> impl Future<Output = Stream> + use<> {
        request.open(self.public.clone())
    }

    pub(crate) fn send(&self, request: Post) -> impl Future<Output = Reply> + use<> {
        request.send(self.public.clone())
    }

    pub(crate) async fn ask(&self, request: Post) -> Reply {
        request.send(self.admin.clone()).await
    }

    pub(crate) async fn get(&self, path: &str) -> Value {
        self.ask(Post::bare("GET", path)).await.json()
    }

    /// One key of each worker, in order of name.
    pub(crate) async fn column(&self, key: &str) -> Vec<Value> {
        let listed = self.get("/admin/workers").await;
        listed["workers"].as_array().unwrap().iter().map(|worker| worker[key].clone()).collect()
    }

    /// The codes of the first worker's problems.
    pub(crate) async fn problems(&self) -> Vec<Value> {
        let problems = &self.column("problems").await[0];
        problems.as_array().unwrap().iter().map(|problem| problem["code"].clone()).collect()
    }

    pub(crate) async fn decide(&self, request: Post) -> Value {
        let reply = self.ask(request.at("/admin/route")).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json()
    }

    /// The blocks of `request` that each candidate is credited with, by name and rank.
    pub(crate) async fn overlaps(&self, request: Post) -> Vec<f64> {
        let mut candidates = self.decide(request).await["candidates"].as_array().unwrap().clone();
        candidates.sort_by_key(|row| (row["worker"].to_string(), row["dp_rank"].as_u64()));
        candidates.iter().map(|row| row["overlap_blocks"].as_f64().unwrap()).collect()
    }

    /// The sum of the series whose lines begin with `prefix`.
    pub(crate) async fn metric(&self, prefix: &str) -> f64 {
        let text = self.ask(Post::bare("GET", "/metrics")).await.text;
        let series: Vec<&str> = text.lines().filter(|line| line.starts_with(prefix)).collect();
        assert!(!series.is_empty(), "no {prefix} in {text}");
        series.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Waits until every figure of load is back at zero.
    pub(crate) async fn settles(&self) {
        for key in ["active_requests", "active_blocks", "prefill_tokens"] {
            until_eq!(
                Vec::from_iter(self.column(key).await.into_iter().filter(|n| n != 0)),
                [0; 0]
            );
        }
        until_eq!(self.metric("warmlane_queue_depth").await, 0.0);
        until_eq!(self.metric("warmlane_body_bytes").await, 0.0);
    }

    pub(crate) fn log(&self) -> Vec<Value> {
        self.log.lock().clone()
    }

    /// The log rows whose message begins with `message`.
    pub(crate) fn rows(&self, message: &str) -> Vec<Value> {
        let matches = |row: &Value| row["message"].as_str().unwrap().starts_with(message);
        self.log().into_iter().filter(matches).collect()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
