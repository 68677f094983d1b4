//! A KV-cache-aware router for LLM inference.

mod replay;
mod sim_engine;

use clap::Parser;

#[derive(Parser)]
#[command(name = "warmlane", version)]
enum Command {
    Replay(replay::Args),
    SimEngine(sim_engine::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Replay(args) => replay::run(args),
        Command::SimEngine(args) => tokio::runtime::Runtime::new()?.block_on(sim_engine::run(args)),
    }
}
