//! Warmlane's scheduler. Its time includes its own index lookup.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use warmlane_core::{BlockSize, EngineKind, Fidelity, Layout, PoolRole, RequestId, Target, View};
use warmlane_scheduler::{
    Ask, Booking, Member, PoolConfig, Schedule, Scheduler, Seat, Settings, policy_named,
};

use super::{BLOCK_SIZE, CACHE_TOKENS, Contender, PROMPT_TOKENS};
use crate::fleet::{Batch, Event};
use crate::workload::{Block, chain};

const LAYOUT: Layout = Layout::new(EngineKind::Vllm, BlockSize::new(BLOCK_SIZE as u32).unwrap());
const OUTPUT_TOKENS: u32 = 300;

pub struct Warmlane {
    scheduler: Scheduler,
    seats: Vec<Seat>,
    running: VecDeque<Booking>,
}

impl Warmlane {
    pub fn new(policy: &str, workers: usize) -> Option<Self> {
        let policy = policy_named(policy, &Settings::default())?;
        let scheduler = Scheduler::new(PoolConfig::new(PoolRole::Aggregated), policy);
        let join = |worker: usize| {
            let mut member = Member::new(Target::new(worker.to_string(), 0), LAYOUT);
            member.capacity_tokens = Some(CACHE_TOKENS as u64);
            let seat = scheduler.join(member);
            seat.set_available(true);
            seat
        };
        Some(Self { seats: (0..workers).map(join).collect(), scheduler, running: VecDeque::new() })
    }
}

impl Contender for Warmlane {
    type Ask = Ask;

    fn ask(&self, serial: u64, prompt: &[Block], _: &[u32]) -> Ask {
        let hashes: Vec<_> = chain(prompt.iter().map(|block| block.content)).collect();
        let view = View::new(LAYOUT, PROMPT_TOKENS as u32, hashes, Fidelity::Exact);
        Ask::new(RequestId::new(serial.to_string()), view.into())
    }

    async fn start(&mut self, ask: Ask) -> Result<(usize, usize)> {
        let mut placed = self.scheduler.schedule(&ask).await?;
        placed.booking.first_token();
        let cached = placed.booking.confirmed_tokens() as usize;
        self.running.push_back(placed.booking);
        Ok((placed.decision.winner_row().slot().index(), cached))
    }

    async fn finish_oldest(&mut self) -> Result<()> {
        self.running.pop_front().context("nothing is running")?.finish(Some(OUTPUT_TOKENS));
        Ok(())
    }

    fn apply(&mut self, worker: usize, batches: &[Batch]) {
        for batch in batches {
            self.seats[worker].apply(&batch.iter().map(Event::for_warmlane).collect::<Vec<_>>());
        }
    }

    fn running(&self) -> usize {
        self.seats.iter().map(|seat| seat.load().active_requests as usize).sum()
    }
}
