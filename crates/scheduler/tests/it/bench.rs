//! A pool of workers `w0`, `w1`, … on a clock that the test moves, and prompts to send it.

use std::ops::Range;
use std::time::Duration;

use warmlane_core::{
    BlockSize, CacheEvent, ContentHash, EngineHash, EngineKind, Layout, Namespace, Parent,
    PoolRole, Repeat, RequestId, Slot, Target, Tier, View,
};
use warmlane_scheduler::{
    Admission, Ask, Grant, Member, Policy, Pool, PoolConfig, Refusal, Settings, Ticket,
    policy_named,
};

pub(crate) const LAYOUT: Layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
pub(crate) const W0: Slot = Slot::new(0);
pub(crate) const W1: Slot = Slot::new(1);

pub(crate) fn config(change: impl FnOnce(&mut PoolConfig)) -> PoolConfig {
    let mut config = PoolConfig::new(PoolRole::Aggregated);
    config.seed = 1;
    change(&mut config);
    config
}

pub(crate) fn policy(name: &str) -> Box<dyn Policy> {
    policy_named(name, &Settings::default()).unwrap()
}

pub(crate) fn member(number: usize) -> Member {
    Member::new(Target::new(format!("w{number}"), 0), LAYOUT)
}

/// A prompt whose token ids are `tokens`, so that ranges with one start share a prefix.
pub(crate) fn view(tokens: Range<u32>) -> View {
    View::of_tokens(LAYOUT, &tokens.collect::<Vec<_>>(), Namespace::BASE)
}

pub(crate) fn ask(tokens: Range<u32>) -> Ask {
    Ask::new(RequestId::anonymous(), view(tokens).into())
}

pub(crate) fn ask_with(tokens: Range<u32>, change: impl FnOnce(&mut Ask)) -> Ask {
    let mut ask = ask(tokens);
    change(&mut ask);
    ask
}

pub(crate) fn pinned(worker: &str, tokens: Range<u32>) -> Ask {
    ask_with(tokens, |ask| ask.pin = Some(worker.into()))
}

/// The engine's id for a block is its first token.
fn ids(tokens: Range<u32>) -> impl Iterator<Item = EngineHash> {
    tokens.step_by(16).map(|first| EngineHash::from_bits(first.into()))
}

/// Announces `tokens`, which follow the block that begins with token `after`, if any.
pub(crate) fn stored_in(tier: Tier, after: Option<u32>, tokens: Range<u32>) -> CacheEvent {
    let all: Vec<u32> = tokens.clone().collect();
    let blocks = ids(tokens).zip(all.chunks_exact(16).map(ContentHash::of)).collect();
    let block = |first: u32| Parent::Block(EngineHash::from_bits(first.into()));
    let parent = after.map_or(Parent::Root(Namespace::BASE), block);
    CacheEvent::Stored { tier, parent, blocks, repeat: Repeat::Ignored }
}

pub(crate) fn stored(tokens: Range<u32>) -> CacheEvent {
    stored_in(Tier::Device, None, tokens)
}

pub(crate) fn removed(tokens: Range<u32>) -> CacheEvent {
    CacheEvent::Removed { tier: Tier::Device, blocks: ids(tokens).collect() }
}

pub(crate) struct Bench {
    pub(crate) pool: Pool,
    pub(crate) now: Duration,
}

impl Bench {
    pub(crate) fn new(name: &str, workers: usize, change: impl FnOnce(&mut PoolConfig)) -> Self {
        let mut pool = Pool::new(config(change), policy(name));
        for number in 0..workers {
            let slot = pool.join(member(number));
            pool.set_available(slot, true);
        }
        Self { pool, now: Duration::ZERO }
    }

    pub(crate) fn linear(workers: usize) -> Self {
        Self::new("linear", workers, |_| ())
    }

    pub(crate) fn change_member(&mut self, slot: Slot, change: impl FnOnce(&mut Member)) {
        let mut member = member(slot.index());
        change(&mut member);
        self.pool.update(slot, member);
    }

    #[track_caller]
    pub(crate) fn place(&mut self, ask: &Ask) -> Grant {
        match self.pool.submit(ask, self.now) {
            Ok(Admission::Placed(grant)) => grant,
            other => panic!("not placed: {other:?}"),
        }
    }

    #[track_caller]
    pub(crate) fn enqueue(&mut self, ask: &Ask) -> Ticket {
        match self.pool.submit(ask, self.now) {
            Ok(Admission::Queued(ticket)) => ticket,
            other => panic!("not queued: {other:?}"),
        }
    }

    pub(crate) fn refusal(&mut self, ask: &Ask) -> Option<Refusal> {
        self.pool.submit(ask, self.now).err()
    }

    pub(crate) fn finish(&mut self, grant: &Grant) {
        self.pool.finish(grant.booking, None, self.now);
    }

    pub(crate) fn apply(&mut self, slot: Slot, event: CacheEvent) {
        self.pool.apply(slot, &[event], self.now);
    }

    /// Lets time pass, and gives the answers that are due.
    pub(crate) fn wait(&mut self, millis: u64) -> Vec<(Ticket, Result<Grant, Refusal>)> {
        self.now += Duration::from_millis(millis);
        std::iter::from_fn(|| self.pool.poll(self.now)).collect()
    }

    /// Finishes `running`, and gives the one request that takes its place.
    #[track_caller]
    pub(crate) fn succeed(&mut self, running: &Grant) -> (Ticket, Grant) {
        self.finish(running);
        let [(ticket, grant)] = self.wait(0).try_into().unwrap();
        (ticket, grant.unwrap())
    }

    /// The cached tokens that `w0` is expected to deliver.
    pub(crate) fn expected(&mut self, tokens: Range<u32>) -> u32 {
        self.pool.query(&pinned("w0", tokens), self.now).unwrap().chosen_tokens()
    }

    /// The blocks that the policy credits `w0` with.
    pub(crate) fn scored(&mut self, tokens: Range<u32>) -> f64 {
        let decision = self.pool.query(&pinned("w0", tokens), self.now).unwrap();
        decision.winner_row().term("overlap_blocks").unwrap()
    }
}
