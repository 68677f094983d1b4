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
const PROBLEM_LIFETIME: Duration = Duration::from_secs(300);
/// The most prompts that wait for their events; more are not sampled.
const MAX_AWAITED: usize = 8;
/// The most prefixes that are remembered as having missed the cache.
const MAX_MISSED_PREFIXES: usize = 16;

const CHECK_TOKENIZER: &str = "Give --tokenizer the model that this worker runs, and \
    --chat-template the template that it was started with";

/// A served prompt that the index should show soon.
struct Awaited {
    view: View,
    since: Instant,
}

/// What one rank's event stream and replies have shown. Each [`Window`] holds one check's last outcomes.
#[derive(Default)]
pub(crate) struct Diagnosis {
    /// Since when the event socket has been disconnected, and why.
    away: Option<(Instant, String)>,
    other_topic: Option<String>,
    corrupt: Option<(Instant, String)>,
    last_loss: Option<Instant>,
    /// The advertised block size and the one in the events, if they differ.
    advertised_block_size: Option<(BlockSize, BlockSize)>,
    awaited: VecDeque<Awaited>,
    /// Whether anything was stored since the last verdict on awaited prompts.
    stored_lately: bool,
    /// A prompt fails this check if no event at all followed it.
    unannounced: Window,
    /// A prompt fails this check if events followed it, but not with its blocks.
    unmatched: Window,
    /// A prompt fails this check if the router and the engine counted its tokens differently.
    wrong_length: Window,
    /// The router's count and the engine's, when they last differed.
    last_lengths: (u32, u32),
    /// A prompt fails this check if it should have hit the cache and did not.
    missed: Window,
    /// Whether an event or a reply has ever shown that the rank caches.
    has_cached: bool,
    missed_prefixes: VecDeque<BlockHash>,
    /// A prompt fails this check if the router could not tokenize it.
    untokenized: Window,
    untokenized_why: String,
}

/// What a verdict needs to know beside the rank's own record.
pub(crate) struct Setting<'a> {
    pub(crate) engine: EngineKind,
    pub(crate) dp_rank: u32,
    pub(crate) socket: Option<&'a EventSocket>,
    pub(crate) another_rank_publishes: bool,
    /// How many failed checks make a problem.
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

    /// Compares a reply's token counts with what the router expected.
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

    /// Whether a rank that has never shown a cache has missed this prompt's first two blocks before.
    /// The pool stops expecting hits after one miss, so its expectations would never show a second.
    fn is_repeat(&mut self, view: &View) -> bool {
        if self.has_cached {
            return false;
        }
        let Some(&prefix) = view.hashes().get(1) else { return false };
        let seen = self.missed_prefixes.contains(&prefix);
        self.missed_prefixes.push_front(prefix);
        self.missed_prefixes.truncate(MAX_MISSED_PREFIXES);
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
        self.last_loss.is_some_and(|at| now.duration_since(at) < PROBLEM_LIFETIME)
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
            && !older_than(at, PROBLEM_LIFETIME)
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
        // A burst on one cold prefix rightly misses several times, so this needs a longer run.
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
