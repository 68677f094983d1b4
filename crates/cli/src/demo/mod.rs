//! `warmlane demo`: the same chats under two policies, through real HTTP and ZeroMQ on loopback.

mod chats;

use std::fs::File;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;
use warmlane_prompt::BUILTIN_MODEL;
use warmlane_router::{Router, State};
use warmlane_scheduler::DEFAULT_POLICY;
use warmlane_sim::{ServerConfig, SimServer};

use self::chats::Figures;
use crate::config::{LogFormat, Settings, listen_address};
use crate::logging;
use crate::ports::Ports;
use crate::serve::StopSignals;

const ENGINES: usize = 4;
const THREADS: NonZeroUsize = NonZeroUsize::MIN;
const ANY_PORT: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);
const START_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Leave the router up afterwards, for curl, the page and `explain`
    #[arg(long)]
    keep: bool,
    /// With --keep: the address of the OpenAI API
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    #[arg(value_parser = listen_address)]
    listen: SocketAddr,
    /// With --keep: the address of the admin API and the page, on loopback
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8081")]
    #[arg(value_parser = listen_address)]
    admin_listen: SocketAddr,
    /// With --keep: where to write the JSON log [default: a new file in the temporary folder]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Conversations held at once
    #[arg(long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=256))]
    chats: u32,
    /// Turns in each
    #[arg(long, value_name = "N", default_value_t = 6)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=32))]
    turns: u32,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    crate::block_on(None, demo(args))
}

async fn demo(args: &Args) -> anyhow::Result<()> {
    let (kept_ports, log) = if args.keep {
        Settings::parse_from(["warmlane"])
            .check_admin_port(args.admin_listen)
            .context("the demo has no token, so its admin port stays on loopback")?;
        (
            Ports::bind(args.listen, args.admin_listen, THREADS)?,
            Some(start_log(args.log.as_deref())?),
        )
    } else {
        logging::to_stderr(LogFormat::Text, LevelFilter::WARN)?;
        (Ports::bind(ANY_PORT, ANY_PORT, THREADS)?, None)
    };
    println!(
        "{} chats of {} turns each, on {ENGINES} simulated vLLM engines (an 8B model on an H100).\n",
        args.chats, args.turns
    );
    println!(
        "{:<12} {:>9} {:>9} {:>11} {:>10}",
        "policy", "requests", "hit rate", "mean TTFT", "p90 TTFT"
    );

    let (blind, _) =
        measure("round-robin", Ports::bind(ANY_PORT, ANY_PORT, THREADS)?, args).await?;
    let (aware, cluster) = measure(DEFAULT_POLICY, kept_ports, args).await?;
    println!(
        "\nMean time to first token under {DEFAULT_POLICY} is {:.2} times that under round-robin.",
        aware.mean_ttft.div_duration_f64(blind.mean_ttft)
    );
    match log {
        Some(log) => stay_up(&cluster, &log).await,
        None => Ok(()),
    }
}

/// Fresh engines with a router in front.
struct Cluster {
    public: SocketAddr,
    admin: SocketAddr,
    _serving: JoinSet<()>,
    _router: Router,
    _engines: Vec<SimServer>,
}

async fn measure(policy: &str, ports: Ports, args: &Args) -> anyhow::Result<(Figures, Cluster)> {
    let cluster = start_cluster(policy, ports).await?;
    let figures = chats::run(cluster.public, policy, args.chats, args.turns).await?;
    println!(
        "{policy:<12} {:>9} {:>8.1}% {:>8.0} ms {:>7.0} ms",
        figures.requests,
        100.0 * figures.hit_rate,
        1e3 * figures.mean_ttft.as_secs_f64(),
        1e3 * figures.p90_ttft.as_secs_f64(),
    );
    Ok((figures, cluster))
}

async fn start_cluster(policy: &str, ports: Ports) -> anyhow::Result<Cluster> {
    let mut flags = vec!["warmlane".to_owned(), format!("--policy={policy}")];
    let mut engines = Vec::new();
    for number in 1..=ENGINES {
        let engine = SimServer::start(ServerConfig::default()).await;
        let engine = engine.context("cannot start a simulated engine")?;
        flags.push(format!("--worker={},name=engine-{number}", engine.url()));
        engines.push(engine);
    }
    let settings = Settings::try_parse_from(flags)?;
    let router = settings.router()?.start()?;
    let (public, admin) = ports.addresses()?;
    let mut serving = JoinSet::new();
    serving.spawn(ports.serve(&router, std::future::pending(), async {}));
    let ready = async {
        router.ready().await;
        while router.workers().iter().any(|worker| worker.state != State::Healthy) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(START_TIMEOUT, ready).await.context("the router did not become ready")?;
    Ok(Cluster { public, admin, _serving: serving, _router: router, _engines: engines })
}

fn start_log(given: Option<&Path>) -> anyhow::Result<PathBuf> {
    let fresh = || std::env::temp_dir().join(format!("warmlane-demo-{:x}.log", fastrand::u32(..)));
    let path = given.map_or_else(fresh, Path::to_owned);
    let file = File::options().append(true).create(true).create_new(given.is_none()).open(&path);
    logging::decisions_to(file.with_context(|| format!("cannot write {}", path.display()))?)?;
    Ok(path)
}

async fn stay_up(cluster: &Cluster, log: &Path) -> anyhow::Result<()> {
    let mut stop = StopSignals::new()?;
    let (Cluster { public, admin, .. }, log) = (cluster, log.display());
    let program = std::env::args().next().unwrap_or_else(|| "warmlane".to_owned());
    println!(
        r#"
The router stays up until Ctrl-C. Send it a chat:

  curl http://{public}/v1/chat/completions -H 'x-request-id: hello' \
    -d '{{"model": "{BUILTIN_MODEL}", "messages": [{{"role": "user", "content": "Hello"}}]}}'

See why it went where it did, on the page at http://{admin}/ or with:

  {program} explain {log} --request-id hello"#
    );
    stop.next().await;
    Ok(())
}
