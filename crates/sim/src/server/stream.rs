//! Sends a run's output as server-sent events.

use std::io;
use std::time::Duration;

use super::controls::Stall;
use super::reply::{self, Response};
use super::run::Run;

/// Events that are ready together share a write up to this size.
const WRITE_BYTES: usize = 32 << 10;

/// A streamed reply. It runs only while the connection polls it, and ends with the connection.
pub(super) fn reply(run: Run) -> Response {
    let stream = EventStream { run, stage: Stage::Preamble, sent: 0, chunks: 0 };
    reply::stream(futures_util::stream::unfold(stream, |mut stream| async {
        Some((stream.next().await?, stream))
    }))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Preamble,
    Start,
    Tokens,
    Dying,
    Done,
}

struct EventStream {
    run: Run,
    stage: Stage,
    /// The tokens sent of each choice.
    sent: u32,
    chunks: usize,
}

impl EventStream {
    /// The events of the next write.
    async fn next(&mut self) -> Option<io::Result<String>> {
        let mut events = String::new();
        while events.len() < WRITE_BYTES && (events.is_empty() || self.is_ready()) {
            match self.stage {
                Stage::Preamble => {
                    self.run.format.write_preamble(&mut events);
                    self.stage = Stage::Start;
                }
                Stage::Start => self.start(&mut events).await,
                Stage::Tokens => self.chunk(&mut events).await,
                Stage::Dying => {
                    // An error discards what the connection has not flushed. Yielding makes it
                    // flush, and the pause lets a full socket drain.
                    tokio::task::yield_now().await;
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    self.stage = Stage::Done;
                    return Some(Err(reply::told_to_die()));
                }
                Stage::Done => return None,
            }
        }
        Some(Ok(events))
    }

    /// Whether more events can be added without waiting.
    fn is_ready(&self) -> bool {
        self.stage == Stage::Tokens
            && self.run.fault_points().all(|at| at != self.sent)
            && self.run.has_output(self.chunk_end())
    }

    async fn start(&mut self, events: &mut String) {
        match self.run.start().await {
            Ok(()) => {
                self.run.format.write_opening(events, &self.run.generation);
                self.stage = Stage::Tokens;
            }
            Err(failure) => {
                self.run.format.write_failure(events, &failure);
                self.stage = Stage::Done;
            }
        }
    }

    fn chunk_end(&self) -> u32 {
        let sizes = &self.run.tracked.faults.chunk_tokens;
        let size = sizes.get(self.chunks % sizes.len().max(1)).map_or(1, |size| (*size).max(1));
        let end = self.sent.saturating_add(size).min(self.run.generation.call.output_tokens);
        self.run.fault_points().filter(|at| *at > self.sent).fold(end, u32::min)
    }

    /// Adds each choice's next tokens, or the end of the stream.
    async fn chunk(&mut self, events: &mut String) {
        let end = self.chunk_end();
        let run = &mut self.run;
        run.tracked.stall_at(Stall::AfterTokens(self.sent)).await;
        if run.tracked.faults.die_after == Some(self.sent) {
            if run.tracked.faults.die_mid_frame {
                run.format.write_tokens(events, &run.generation, 0, self.sent..end);
                events.truncate(events.floor_char_boundary(events.len() / 2));
            }
            self.stage = Stage::Dying;
        } else if self.sent == end {
            run.format.write_closing(events, &run.generation);
            run.complete();
            self.stage = Stage::Done;
        } else {
            run.wait_for_output(end).await;
            for choice in 0..run.generation.call.choices() {
                run.format.write_tokens(events, &run.generation, choice, self.sent..end);
            }
            self.sent = end;
            self.chunks += 1;
        }
    }
}
