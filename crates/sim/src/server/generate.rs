//! The life of an inference request: faults, handshake, engine, reply.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde_json::Value;
use tokio::sync::watch;
use warmlane_core::EngineKind;

use super::call::{Api, Body, Call};
use super::failure::Failure;
use super::handoff::{self, Leg, Room};
use super::process::Process;
use super::rank::{Sequence, Ticket};
use super::rig::Visit;
use super::routes::{self, Response};
use super::wording::{self, Wording};
use super::{Received, Stall};

const EVENT_STREAM: &str = "text/event-stream; charset=utf-8";
/// Events that are ready together share a write up to this size.
const WRITE_BYTES: usize = 32 << 10;

/// An `Err` breaks the connection.
pub(super) async fn answer(
    process: &Arc<Process>,
    api: Api,
    request: &Received,
) -> io::Result<Response> {
    let visit = Visit::begin(&process.rig, request);
    visit.pass(Stall::BeforeHeaders).await;
    let body = match Body::parse(&request.body) {
        Ok(body) => body,
        Err(failure) => return Ok(routes::refuse(process, &failure)),
    };
    let streamed = body.is_streamed();
    let refuse = |failure: Failure| match failure.in_stream && streamed {
        true => routes::whole(EVENT_STREAM, failure.events(process.config.engine)),
        false => routes::refuse(process, &failure),
    };
    if let Some((status, delay)) = visit.faults.reject {
        tokio::time::sleep(delay).await;
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let failure = Failure::new(status, "The simulated engine was told to reject this request.");
        return Ok(refuse(failure.in_stream(visit.faults.reject_in_stream)));
    }
    let read = Call::read(process, api, request, &body)
        .and_then(|mut call| Ok((Leg::read(process, &body, &mut call)?, call)));
    drop(body);
    let (leg, call) = match read {
        Ok(read) => read,
        Err(failure) => return Ok(refuse(failure)),
    };
    let wording = Wording::new(call, &process.config);
    let run = Run { process: Arc::clone(process), visit, wording, leg, tickets: Vec::new() };
    if run.wording.call.stream {
        return Ok(Streaming { run, stage: Stage::Start, sent: 0, chunks: 0 }.into_response());
    }
    match run.whole().await {
        Ok(Some(reply)) => Ok(routes::json(&reply)),
        Ok(None) => Err(told_to_die()),
        Err(failure) => Ok(refuse(failure)),
    }
}

fn told_to_die() -> io::Error {
    io::Error::other("the simulated engine was told to die")
}

struct Run {
    process: Arc<Process>,
    visit: Visit,
    wording: Wording,
    leg: Leg,
    /// One for each choice.
    tickets: Vec<Ticket>,
}

impl Run {
    /// Takes the request as far as its first token.
    async fn start(&mut self) -> Result<(), Failure> {
        self.visit.pass(Stall::AfterHeaders).await;
        let (process, call) = (&self.process, &self.wording.call);
        let (mut decode, mut cached_at_prefill) = (None, None);
        match &self.leg {
            Leg::Whole | Leg::Lease => {}
            Leg::Meet(room) => decode = Some(Room::open(process, *room)?.meet().await?),
            Leg::Collect { host, port, room } => {
                cached_at_prefill =
                    Some(handoff::collect(process, call, (host, *port, *room)).await?);
            }
        }

        let least_loaded = || {
            let requests = |rank: &usize| {
                let load = process.ranks[*rank].load();
                load.running + load.waiting
            };
            (0..process.ranks.len()).min_by_key(requests).unwrap_or(0)
        };
        let rank = &process.ranks[call.rank.unwrap_or_else(least_loaded)];
        for choice in 0..call.choices() {
            let output = wording::token_ids(choice, 0..call.output_tokens);
            let sequence = Sequence {
                tokens: call.prompt_of(choice).iter().copied().chain(output).collect(),
                lora: call.lora.clone(),
                salt: call.salt.clone(),
                progress: watch::Sender::default(),
            };
            let ticket = rank.submit(sequence, call.output_tokens, self.leg.part());
            let too_large = |_| Failure::bad_request("The request does not fit in the KV cache.");
            self.tickets.push(ticket.map_err(too_large)?);
        }
        self.reach(1).await;

        let call = &self.wording.call;
        let firsts = self.tickets.iter().step_by(call.choices_per_prompt);
        let cached: u64 = firsts.map(|ticket| u64::from(ticket.progress().cached_tokens)).sum();
        self.visit.count(|stats| {
            stats.prompt_tokens += call.prompt_tokens();
            stats.cached_tokens += cached;
        });
        if let Some(decode) = decode {
            handoff::hand_over(decode, call, cached).await?;
        }
        self.wording.cached_tokens = match cached_at_prefill {
            None => cached,
            Some(cached) if self.process.config.engine == EngineKind::Sglang => cached,
            // As vLLM did before 0.33, it counts the transferred KV as a hit.
            Some(_) => call.prompt_tokens() - call.prompts.len() as u64,
        };
        Ok(())
    }

    async fn reach(&mut self, tokens: u32) {
        for ticket in &mut self.tickets {
            ticket.reach(tokens).await;
        }
    }

    fn has_reached(&self, tokens: u32) -> bool {
        self.tickets.iter().all(|ticket| ticket.progress().output_tokens >= tokens)
    }

    /// The counts of tokens at which a fault is waiting.
    fn hazards(&self) -> impl Iterator<Item = u32> {
        let stall = match self.visit.faults.stall {
            Some(Stall::AfterTokens(tokens)) => Some(tokens),
            _ => None,
        };
        stall.into_iter().chain(self.visit.faults.die_after)
    }

    /// The reply to a request that is not streamed, or `None` if it is to die.
    async fn whole(mut self) -> Result<Option<Value>, Failure> {
        self.start().await?;
        let length = self.wording.call.output_tokens;
        let mut stops: Vec<_> = self.hazards().filter(|at| *at < length).chain([length]).collect();
        stops.sort_unstable();
        for tokens in stops {
            self.reach(tokens).await;
            self.visit.pass(Stall::AfterTokens(tokens)).await;
            if self.visit.faults.die_after == Some(tokens) {
                return Ok(None);
            }
        }
        let Wording { call, cached_tokens, .. } = &self.wording;
        let transfer = match self.leg {
            Leg::Lease => handoff::lease(&self.process, call, *cached_tokens, self.tickets)?,
            _ => Value::Null,
        };
        self.visit.count(|stats| stats.completed += 1);
        Ok(Some(self.wording.whole(transfer)))
    }
}

enum Stage {
    Start,
    Tokens,
    Dying,
    Done,
}

/// A streamed reply. It runs only while the connection polls it, and ends with the connection.
struct Streaming {
    run: Run,
    stage: Stage,
    /// The tokens sent of each choice.
    sent: u32,
    chunks: usize,
}

impl Streaming {
    fn into_response(self) -> Response {
        let frames = stream::unfold(self, |mut reply| async {
            let events = reply.next().await?;
            Some((events.map(|events| Frame::data(Bytes::from(events))), reply))
        });
        routes::with_type(EVENT_STREAM, StreamBody::new(frames).boxed_unsync())
    }

    async fn next(&mut self) -> Option<io::Result<String>> {
        let mut events = String::new();
        match self.stage {
            Stage::Start => match self.run.start().await {
                Ok(()) => {
                    self.run.wording.opening(&mut events);
                    self.stage = Stage::Tokens;
                }
                Err(failure) => {
                    self.stage = Stage::Done;
                    return Some(Ok(failure.events(self.run.process.config.engine)));
                }
            },
            Stage::Tokens => {}
            Stage::Dying => {
                // An error would discard what the connection has not flushed yet.
                tokio::time::sleep(Duration::from_millis(10)).await;
                self.stage = Stage::Done;
                return Some(Err(told_to_die()));
            }
            Stage::Done => return None,
        }
        while matches!(self.stage, Stage::Tokens) && events.len() < WRITE_BYTES {
            let end = self.chunk_end();
            let must_wait =
                self.run.hazards().any(|at| at == self.sent) || !self.run.has_reached(end);
            if must_wait && !events.is_empty() {
                break;
            }
            self.chunk(end, &mut events).await;
        }
        Some(Ok(events))
    }

    fn chunk_end(&self) -> u32 {
        let sizes = &self.run.visit.faults.chunk_tokens;
        let size = sizes.get(self.chunks % sizes.len().max(1)).map_or(1, |size| (*size).max(1));
        let end = self.sent.saturating_add(size).min(self.run.wording.call.output_tokens);
        self.run.hazards().filter(|at| *at > self.sent).fold(end, u32::min)
    }

    /// Adds each choice's tokens up to `end`, or the end of the stream.
    async fn chunk(&mut self, end: u32, events: &mut String) {
        let run = &mut self.run;
        run.visit.pass(Stall::AfterTokens(self.sent)).await;
        if run.visit.faults.die_after == Some(self.sent) {
            if run.visit.faults.die_mid_frame {
                run.wording.chunk(events, 0, self.sent..end);
                events.truncate(events.floor_char_boundary(events.len() / 2));
            }
            self.stage = Stage::Dying;
        } else if self.sent == end {
            run.wording.closing(events);
            run.tickets.clear();
            run.visit.count(|stats| stats.completed += 1);
            self.stage = Stage::Done;
        } else {
            run.reach(end).await;
            for choice in 0..run.tickets.len() {
                run.wording.chunk(events, choice, self.sent..end);
            }
            self.sent = end;
            self.chunks += 1;
        }
    }
}
