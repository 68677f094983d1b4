//! Compares what the router believed with what one rank did, and names the stage that fails.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;
use warmlane_core::{BlockHash, BlockSize, EngineKind, Fidelity, View};

use crate::window::Window;
use crate::{Code, EventSocket, Evidence, Problem, StreamNews};

/// How long a prompt's events may trail its reply.
const EVENT_LAG: Duration = Duration::from_millis(400);
/// How long an event socket may be away before that is a problem.
const RECONNECT_GRACE: Duration = Duration::from_secs(1);
/// How long lost or corrupt events are held against a rank.
const MEMORY: Duration = Duration::from_secs(300);
/// The most prompts that wait for their events; more are not sampled.
const MAX_AWAITED: usize = 8;
const MAX_OPENINGS: usize = 16;

const CHECK_TOKENIZER: &str = "Give --tokenizer the model that this worker runs, and \
    --chat-template the template that it was started with";

/// A served prompt that the index should show soon.
struct Awaited {
    view: View,
    since: Instant,
}

#[derive(Default)]
pub(crate) struct Diagnosis {
    away: Option<(Instant, String)>,
    other_topic: Option<String>,
    corrupt: Option<(Instant, String)>,
    last_loss: Option<Instant>,
    advertised_block_size: Option<(BlockSize, BlockSize)>,
    awaited: VecDeque<Awaited>,
    /// Whether anything was stored since the last verdict on awaited prompts.
    stored_lately: bool,
    unannounced: Window,
    unmatched: Window,
    wrong_length: Window,
    last_lengths: (u32, u32),
    missed: Window,
    has_cached: bool,
    missed_openings: VecDeque<BlockHash>,
    untokenized: Window,
    untokenized_why: String,
}

/// What a verdict needs to know beside the rank's own record.
pub(crate) struct Setting<'a> {
    pub(crate) engine: EngineKind,
    pub(crate) dp_rank: u32,
    pub(crate) socket: Option<&'a EventSocket>,
    pub(crate) another_rank_publishes: bool,
    /// Failed checks that make a problem.
    pub(crate) threshold: u32,
}

impl Diagnosis {
    pub(crate) fn record_news(&mut self, news: StreamNews, now: Instant) {
        match news {
            StreamNews::Connected => self.away = None,
            StreamNews::Disconnected(why) => {
                self.away = Some((self.away.take().map_or(now, |(since, _)| since), why));
            }
            StreamNews::OtherTopic(topic) => self.other_topic = Some(topic),
            StreamNews::Corrupt(why) => self.corrupt = Some((now, why)),
            StreamNews::Lost(_) => self.last_loss = Some(now),
            StreamNews::Repaired(_) => {}
        }
    }

    pub(crate) fn stored(&mut self, orphans: bool, now: Instant) {
        self.stored_lately = true;
        self.has_cached = true;
        self.unannounced = Window::default();
        self.other_topic = None;
        if orphans {
            self.last_loss = Some(now);
        }
    }

    /// The cache is empty, so the index lacks nothing, and earlier prompts will never show in it.
    pub(crate) fn emptied(&mut self) {
        self.last_loss = None;
        self.awaited.clear();
    }

    pub(crate) fn block_size_changed(&mut self, advertised: BlockSize, published: BlockSize) {
        self.advertised_block_size = (advertised != published).then_some((advertised, published));
    }

    /// Prompts are tokenized in another way from now on, so earlier ones prove nothing about it.
    pub(crate) fn forget_token_checks(&mut self) {
        self.wrong_length = Window::default();
        self.unmatched = Window::default();
        self.untokenized = Window::default();
        self.awaited.clear();
    }

    pub(crate) fn is_away(&self) -> bool {
        self.away.is_some()
    }

    /// Checks a reply's own figures.
    pub(crate) fn compare(&mut self, view: &View, evidence: &Evidence<'_>) {
        if let (Fidelity::Exact, Some(theirs)) = (view.fidelity(), evidence.usage.prompt_tokens) {
            self.wrong_length.record(theirs != view.tokens());
            if theirs != view.tokens() {
                self.last_lengths = (view.tokens(), theirs);
            }
        }
        let expected_blocks = evidence.expected_tokens / view.layout().block_size().get();
        match evidence.usage.cached_tokens {
            Some(0) if self.is_repeat(view) || expected_blocks >= 2 => self.missed.record(true),
            Some(1..) => {
                self.has_cached = true;
                self.missed.record(false);
            }
            _ => {}
        }
        self.untokenized.record(evidence.untokenized.is_some());
        if let Some(why) = evidence.untokenized {
            why.clone_into(&mut self.untokenized_why);
        }
    }

    /// Whether a rank that has never shown a cache has missed this prompt's opening before. The
    /// pool stops expecting hits after the first miss, so its expectations alone prove too little.
    fn is_repeat(&mut self, view: &View) -> bool {
        let Some(&opening) = view.hashes().get(1).filter(|_| !self.has_cached) else {
            return false;
        };
        let seen = self.missed_openings.contains(&opening);
        self.missed_openings.push_front(opening);
        self.missed_openings.truncate(MAX_OPENINGS);
        seen
    }

    /// Expects the index to show a prompt that was just served, if it brought any new block.
    pub(crate) fn expect(
        &mut self,
        view: &View,
        confirmed_before: u32,
        overlap: impl Fn(&View) -> u32,
        now: Instant,
    ) {
        let before = confirmed_before / view.layout().block_size().get();
        if view.fidelity() == Fidelity::Text || due_blocks(view) <= before {
            return;
        }
        if overlap(view) >= due_blocks(view) {
            self.unmatched.record(false);
        } else if self.awaited.len() < MAX_AWAITED {
            self.awaited.push_back(Awaited { view: view.clone(), since: now });
        }
    }

    /// Judges the prompts whose events have come or are overdue.
    pub(crate) fn judge_awaited(&mut self, overlap: impl Fn(&View) -> u32, now: Instant) {
        let incomplete = self.is_incomplete(now);
        let waiting = self.awaited.len();
        self.awaited.retain(|Awaited { view, since }| {
            if overlap(view) >= due_blocks(view) {
                self.unmatched.record(false);
            } else if now.duration_since(*since) < EVENT_LAG {
                return true;
            } else if !self.stored_lately {
                self.unannounced.record(true);
            } else if !incomplete {
                self.unmatched.record(true);
            }
            false
        });
        if self.awaited.len() < waiting && self.awaited.is_empty() {
            self.stored_lately = false;
        }
    }

    fn is_incomplete(&self, now: Instant) -> bool {
        self.last_loss.is_some_and(|at| now.duration_since(at) < MEMORY)
    }

    pub(crate) fn problems(&self, setting: &Setting<'_>, now: Instant) -> Vec<Problem> {
        let stream = setting.socket.and_then(|socket| self.stream_problem(setting, socket, now));
        let others = [
            self.block_size_problem(),
            self.token_problem(setting.threshold),
            self.untokenized_problem(setting.threshold),
            self.miss_problem(setting),
        ];
        stream.into_iter().chain(others.into_iter().flatten()).collect()
    }

    /// The first stage of the event stream that fails; the later ones follow from it.
    fn stream_problem(
        &self,
        setting: &Setting<'_>,
        socket: &EventSocket,
        now: Instant,
    ) -> Option<Problem> {
        let (rank, endpoint) = (setting.dp_rank, &socket.endpoint);
        let older_than = |at: &Instant, age: Duration| now.duration_since(*at) >= age;
        let silent = self.unannounced.failures_in_a_row() >= setting.threshold;
        let (code, message) = if let Some((since, why)) = &self.away
            && (silent || older_than(since, RECONNECT_GRACE))
        {
            let message = format!(
                "rank {rank}'s event socket {endpoint} cannot be reached ({why}). The engine \
                 listens only if its endpoint is written tcp://*:PORT; open that port to the \
                 router, or correct events= in --worker"
            );
            (Code::EventsUnreachable, message)
        } else if let Some(topic) = &self.other_topic {
            let wanted = socket.topic.as_deref().unwrap_or_default();
            let message = format!(
                "rank {rank} publishes under topic {topic:?}, not {wanted:?}. Correct or remove \
                 topic= in --worker"
            );
            (Code::WrongTopic, message)
        } else if let Some((at, why)) = &self.corrupt
            && !older_than(at, MEMORY)
        {
            let message = format!(
                "an event frame from rank {rank} was skipped ({why}). Check that {endpoint} is \
                 the engine's KV event socket"
            );
            (Code::CorruptEvents, message)
        } else if silent {
            let message = format!(
                "rank {rank} served new prompts, but {endpoint} published no events for them. \
                 Check that this is the rank's own event port, and that prefix caching is on"
            );
            let partly = setting.another_rank_publishes;
            (if partly { Code::SilentRank } else { Code::EventsSilent }, message)
        } else if self.is_incomplete(now) {
            let remedy = match socket.replay {
                Some(_) => "Raise the engine's buffer_steps, or give the router --state-dir",
                None => "Give the engine a replay_endpoint",
            };
            let message = format!(
                "some of rank {rank}'s events were missed and could not be replayed, so its \
                 index is degraded and recently routed prompts fill the gaps. {remedy}"
            );
            (Code::IndexIncomplete, message)
        } else {
            return None;
        };
        Some(Problem::new(code, message))
    }

    fn block_size_problem(&self) -> Option<Problem> {
        let (advertised, published) = self.advertised_block_size?;
        let message = format!(
            "the block size was given as {advertised}, but events have {published}, which is now \
             used. Set block-size={published} in --worker"
        );
        Some(Problem::new(Code::BlockSizeMismatch, message))
    }

    fn token_problem(&self, threshold: u32) -> Option<Problem> {
        let message = if self.wrong_length.failures() >= threshold {
            let (ours, theirs) = self.last_lengths;
            format!(
                "the router counted {ours} tokens in a prompt where the engine counted {theirs}. \
                 {CHECK_TOKENIZER}"
            )
        } else if self.unmatched.failures_in_a_row() >= threshold
            || self.unmatched.failures() >= 3 * threshold
        {
            format!(
                "the blocks that the engine stores do not match the prompts sent to it. \
                 {CHECK_TOKENIZER}; and check that its event socket is not another worker's"
            )
        } else {
            return None;
        };
        Some(Problem::new(Code::TokenizerMismatch, message))
    }

    fn untokenized_problem(&self, threshold: u32) -> Option<Problem> {
        (self.untokenized.failures() >= threshold).then(|| {
            let message = format!(
                "the router cannot tokenize prompts that the engine serves ({}), and routes them \
                 by text prefix. {CHECK_TOKENIZER}",
                self.untokenized_why
            );
            Problem::new(Code::UntokenizedPrompts, message)
        })
    }

    fn miss_problem(&self, setting: &Setting<'_>) -> Option<Problem> {
        // A burst on one cold prefix can miss several times by right, so this takes more proof.
        (self.missed.failures_in_a_row() > 3 * (setting.threshold - 1))
            .then(|| caching_off(setting.engine, "repeated prompts report 0 cached tokens"))
    }
}

/// The blocks that events must confirm. With speculative decoding, a block that ends with the
/// prompt is stored only once a token follows it.
fn due_blocks(view: &View) -> u32 {
    let before_last_token = view.tokens().saturating_sub(1) / view.layout().block_size().get();
    before_last_token.min(view.exact_blocks())
}

pub(crate) fn caching_off(engine: EngineKind, seen: &str) -> Problem {
    let remedy = match engine {
        EngineKind::Vllm => "Start vLLM with --enable-prefix-caching",
        EngineKind::Sglang => "Start SGLang without --disable-radix-cache",
        _ => "Turn on the engine's prompt cache",
    };
    Problem::new(Code::PrefixCachingOff, format!("prefix caching is off: {seen}. {remedy}"))
}

/// The problem of an engine that could publish events and does not.
pub(crate) fn events_off(engine: EngineKind) -> Option<Problem> {
    let enable = match engine {
        EngineKind::Vllm => r#""enable_kv_cache_events":true,"#,
        EngineKind::Sglang => "",
        _ => return None,
    };
    let message = format!(
        "the engine names no KV event socket, so its cache is only estimated. Start it with \
         --kv-events-config '{{{enable}\"publisher\":\"zmq\",\"endpoint\":\"tcp://*:5557\",\
         \"replay_endpoint\":\"tcp://*:5657\"}}'; an older release also needs events= and \
         replay= in --worker"
    );
    Some(Problem::new(Code::EventsOff, message))
}
