//! Drives the sequencer through seeded histories of losses, disconnects and restarts.

use std::collections::VecDeque;

use fastrand::Rng;
use parking_lot::Mutex;
use warmlane_core::{CacheEvent, EngineKind};

use super::message::Message;
use super::sequencer::{Command, Sequencer};
use crate::{Batch, Cursor, Notice, Reset, Sink, Source};

/// Batch `seq` of the engine's `process`th life. It removes one block, whose id names the process.
fn batch(process: u8, seq: u64) -> Message {
    Message::new(seq, [b"\x92\x00\x91\x92\xacBlockRemoved\x91\xcc", &[process][..]].concat())
}

#[derive(Debug, Default)]
struct Heard {
    /// The process and number of each batch since the last reset.
    batches: Vec<(u8, u64)>,
    announced_loss: u64,
    complete: bool,
    resets: u32,
}

impl Sink for Mutex<Heard> {
    fn batch(&self, batch: Batch, cursor: Cursor) {
        let [CacheEvent::Removed { blocks, .. }] = &batch.events[..] else { panic!("{batch:?}") };
        let mut heard = self.lock();
        let loss = std::mem::take(&mut heard.announced_loss);
        if let Some(&(_, last)) = heard.batches.last() {
            assert_eq!(cursor.seq(), last + 1 + loss, "in order, once, and no silent gap");
        }
        heard.batches.push((blocks[0].to_bits() as u8, cursor.seq()));
    }

    fn reset(&self, _: Reset) {
        let mut heard = self.lock();
        *heard = Heard { resets: heard.resets + 1, ..Heard::default() };
    }

    fn notice(&self, notice: Notice) {
        let mut heard = self.lock();
        match notice {
            Notice::Lost { batches } => (heard.announced_loss, heard.complete) = (batches, false),
            Notice::CaughtUp { complete } => heard.complete = complete,
            _ => {}
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Replay {
    Absent,
    /// Keeps every batch. An answer may break off or skip a batch, once the anchor is through.
    Whole,
    /// Keeps only the last few batches.
    Short,
    /// Keeps every batch, but any request may fail.
    Flaky,
}

#[derive(Clone, Copy, PartialEq)]
enum Line {
    Open,
    /// Carries nothing more, and never says so.
    HalfOpen,
    /// Ends once what is on its way has arrived.
    Closing,
    Closed,
}

enum Reply {
    Batch(Message),
    End,
    Failure,
}

struct World<'a> {
    random: Rng,
    sequencer: Sequencer<'a>,
    replay: Replay,
    faults: bool,
    process: u8,
    published: u64,
    line: Line,
    live: VecDeque<Message>,
    asked: Option<u64>,
    replies: VecDeque<Reply>,
}

impl World<'_> {
    fn one_in(&mut self, times: u32) -> bool {
        self.faults && self.random.u32(..times) == 0
    }

    fn publish(&mut self) {
        if self.line == Line::Open && !self.one_in(5) {
            self.live.push_back(batch(self.process, self.published));
        }
        self.published += 1;
    }

    fn cut_line(&mut self) {
        if self.line == Line::Open {
            self.line = if self.random.bool() { Line::Closing } else { Line::HalfOpen };
        }
    }

    fn restart(&mut self) {
        self.cut_line();
        self.process += 1;
        self.published = 0;
        if self.replay == Replay::Short {
            // No engine starts and overruns its buffer within the time of one request.
            self.drain();
        }
        for _ in 0..self.random.choice([0, 0, 3, 60]).unwrap() {
            self.publish();
        }
    }

    fn step_live(&mut self) {
        match (self.live.pop_front(), self.line) {
            (Some(message), _) => self.sequencer.live(message),
            (None, Line::Closing) => self.hang_up(),
            (None, Line::Closed) => {
                self.line = Line::Open;
                self.sequencer.connected();
            }
            (None, _) => {}
        }
        self.obey();
    }

    fn step_replay(&mut self) {
        match (self.asked.take(), self.replies.pop_front()) {
            (Some(from), _) => self.answer(from),
            (_, Some(Reply::Batch(message))) => self.sequencer.replayed(message),
            (_, Some(Reply::End)) => self.sequencer.replay_ended(),
            (_, Some(Reply::Failure)) => self.sequencer.replay_failed("failed".into()),
            (None, None) => {}
        }
        self.obey();
    }

    fn answer(&mut self, from: u64) {
        if self.replay == Replay::Flaky && self.one_in(2) {
            return self.replies.push_back(Reply::Failure);
        }
        let kept = if self.replay == Replay::Short { 4 } else { u64::MAX };
        for seq in from.max(self.published.saturating_sub(kept))..self.published {
            let may_fail = self.replies.len() >= 2;
            if may_fail && self.one_in(20) {
                return self.replies.push_back(Reply::Failure);
            }
            if !(may_fail && self.one_in(10)) {
                self.replies.push_back(Reply::Batch(batch(self.process, seq)));
            }
        }
        self.replies.push_back(Reply::End);
    }

    fn poll(&mut self) {
        if self.line != Line::Closed {
            self.sequencer.quiet();
            self.obey();
        }
    }

    fn obey(&mut self) {
        match self.sequencer.command() {
            Some(Command::Ask(seq)) => {
                assert_ne!(self.replay, Replay::Absent);
                self.asked = Some(seq);
                self.replies.clear();
            }
            Some(Command::Reconnect(_)) => self.hang_up(),
            None => {}
        }
    }

    fn hang_up(&mut self) {
        self.line = Line::Closed;
        self.asked = None;
        self.live.clear();
        self.replies.clear();
    }

    /// Lets all that is on its way arrive.
    fn drain(&mut self) {
        for _ in 0..10_000 {
            let connected = matches!(self.line, Line::Open | Line::HalfOpen);
            if connected && self.live.is_empty() && self.replies.is_empty() && self.asked.is_none()
            {
                return;
            }
            if self.random.bool() { self.step_live() } else { self.step_replay() }
        }
        panic!("the sequencer never comes to rest");
    }

    /// Ends the faults, and waits on an idle engine.
    fn run_until_idle(&mut self) {
        self.faults = false;
        if self.replay == Replay::Absent {
            // Only the kernel's keepalive and the next batch can tell it anything.
            if self.line == Line::HalfOpen {
                self.line = Line::Closing;
            }
            self.drain();
            self.publish();
        }
        self.drain();
        self.poll();
        self.drain();
    }
}

fn run(seed: u64, replay: Replay, restarts: bool) {
    let heard = Mutex::new(Heard::default());
    let mut source = Source::new("", EngineKind::Vllm);
    source.replay = (replay != Replay::Absent).then(String::new);
    let mut random = Rng::with_seed(seed);
    let published = random.u64(..20);
    if published > 0 && random.bool() {
        let (process, last) = (if restarts { random.u8(..2) } else { 1 }, random.u64(..published));
        source.resume = Some(batch(process, last).cursor);
        heard.lock().batches = (0..=last).map(|seq| (process, seq)).collect();
    }
    let mut world = World {
        random,
        sequencer: Sequencer::new(&source, &heard),
        replay,
        faults: true,
        process: 1,
        published,
        line: Line::Closed,
        live: VecDeque::new(),
        asked: None,
        replies: VecDeque::new(),
    };
    for _ in 0..world.random.u32(..300) {
        match world.random.u32(..100) {
            // A third unseen restart in a row would pass for another engine's replay socket.
            0 if restarts && world.process < 3 => world.restart(),
            1 => world.cut_line(),
            2..7 => world.poll(),
            7..25 => world.publish(),
            25..50 => world.step_live(),
            _ => world.step_replay(),
        }
    }
    world.run_until_idle();

    let heard = heard.lock();
    let case = format!("seed {seed}, {replay:?}, restarts: {restarts}: {heard:?}");
    let all: Vec<_> = (0..world.published).map(|seq| (world.process, seq)).collect();
    assert!(heard.batches.iter().all(|&(process, _)| process == world.process), "stale: {case}");
    assert_eq!(heard.batches.last(), all.last(), "behind: {case}");
    assert_eq!(heard.complete, heard.batches == all, "wrong about its history: {case}");
    if replay == Replay::Whole {
        assert_eq!(heard.batches, all, "not repaired: {case}");
        assert!(restarts || heard.resets == 0, "a needless reset: {case}");
    }
}

#[test]
fn every_history_ends_with_the_running_process_s_batches_in_order() {
    for seed in 0..1000 {
        for replay in [Replay::Absent, Replay::Whole, Replay::Short, Replay::Flaky] {
            run(seed, replay, false);
            run(seed, replay, true);
        }
    }
}
