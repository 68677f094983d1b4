//! Warmlane's instructions for each kind of work, as callgrind counts them. Unlike times, these repeat
//! on a noisy machine.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use warmlane_rig::Client;

use crate::Bench;
use crate::contender::{Contender, Setting};
use crate::lineup::{Kind, WARMLANE};
use crate::load::{self, Work};
use crate::prompts::Author;
use crate::report::Table;

const MOST_FOR_A_SHORT_REQUEST: u64 = 100_000;
/// A slowed router would get several chunks at a time, so streams are left out.
const WORK: [Work; 3] = [Work::Short, Work::Known, Work::Cold];

pub(crate) async fn run(bench: &mut Bench) -> Result<()> {
    let folder = env::temp_dir().join("warmlane-callgrind");
    fs::create_dir_all(&folder)?;
    let mut table = Table(Vec::new());
    for entry in bench.lineup.entries.clone() {
        let Kind::Warmlane { .. } = entry.kind else { continue };
        let file = folder.join(&entry.name);
        let out = format!("--callgrind-out-file={}", file.display());
        let under = &["valgrind", "--tool=callgrind", "--instr-atstart=no", &out];
        let setting = Setting { under, ..Setting::USUAL };
        let Some(router) = bench.start(&entry, setting).await else { continue };
        let mut counts = Vec::new();
        for (work, dump) in WORK.into_iter().zip(1..) {
            let file = file.with_added_extension(dump.to_string());
            counts.push(count(work, &router, &mut bench.author, &file).await?);
        }
        if entry.name == WARMLANE {
            let what = format!("{} instructions for a short request", counts[0]);
            let most = MOST_FOR_A_SHORT_REQUEST;
            bench.bounds.expect(counts[0] <= most, format!("{what}; the bound is {most}"));
        }
        table.0.push((entry.name, counts));
    }
    table.heading("Instructions");
    for (index, work) in WORK.into_iter().enumerate() {
        table.row(work.name(), |counts| counts[index].to_string());
    }
    println!("The profiles are in {}.\n", folder.display());
    Ok(())
}

/// The instructions of all threads for one request. Their profile is dumped to `file`.
async fn count(work: Work, router: &Contender, author: &mut Author, file: &Path) -> Result<u64> {
    let mut client = Client::new(router.public);
    // The router's caches of words and blocks should be as warm as in use.
    for _ in 0..work.turns() {
        work.send(&mut client, router.public, &work.write(author).await?).await?;
    }
    tell(router, &["instrumentation", "on"]).await?;
    let chats = work.write(author).await?;
    let (first, chats) = chats.split_first().context("no chats")?;
    load::exchange(&mut client, first).await?;
    tell(router, &["zero"]).await?;
    work.send(&mut client, router.public, chats).await?;
    tell(router, &["dump"]).await?;
    tell(router, &["instrumentation", "off"]).await?;
    let profile = fs::read_to_string(file)?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.context("the profile has no total")?.parse::<u64>()? / u64::from(load::units(chats)))
}

/// Gives callgrind a command. The workers, which run on this thread, go on answering meanwhile.
async fn tell(router: &Contender, words: &[&str]) -> Result<()> {
    let mut vgdb = Command::new("vgdb");
    vgdb.arg(format!("--pid={}", router.family.0[0].id())).args(words);
    vgdb.stdout(Stdio::null()).stderr(Stdio::null());
    let status = tokio::task::spawn_blocking(move || vgdb.status()).await??;
    ensure!(status.success(), "vgdb failed at {words:?}");
    Ok(())
}
