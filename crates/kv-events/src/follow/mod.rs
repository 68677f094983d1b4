//! The sockets and timers around the sequencer.

mod backlog;
mod delivery;
mod framing;
mod message;
mod replay;
mod sequencer;
#[cfg(test)]
mod simulation;
mod socket;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use tokio::task::coop::consume_budget;
use tokio::time::{Instant, sleep};
use warmlane_core::EngineKind;

use self::message::{Envelope, Message};
use self::replay::Replay;
use self::sequencer::{Command, Sequencer};
use self::socket::Socket;
use crate::{Cursor, Notice, Sink};

/// The pause between connection attempts doubles from the first of these to the second.
const RETRY: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(200)];
/// So does the silence after which replay is asked whether anything was missed.
const QUIET: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const TOPIC_BYTES_SHOWN: usize = 128;

/// Where one data-parallel rank of an engine publishes its cache events.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The event socket: `tcp://HOST:PORT` or `ipc://PATH`.
    pub endpoint: String,
    /// The engine behind it.
    pub engine: EngineKind,
    /// The replay socket. Without one, gaps stay and each disconnect is a reset.
    pub replay: Option<String>,
    /// What a message's topic must begin with. `None` takes any.
    pub topic: Option<String>,
    /// The last batch that the sink already holds, from a snapshot. The stream goes on from there
    /// if replay shows the engine to be the same process; otherwise the sink is reset.
    pub resume: Option<Cursor>,
}

impl Source {
    /// Every topic of the event socket at `endpoint`, without replay.
    pub fn new(endpoint: impl Into<String>, engine: EngineKind) -> Self {
        Self { endpoint: endpoint.into(), engine, replay: None, topic: None, resume: None }
    }
}

/// Feeds `sink` from `source` until the future is dropped, reconnecting for as long as it takes.
///
/// It spawns no task, so dropping it closes its sockets at once. It needs a tokio runtime with I/O
/// and time.
///
/// ```no_run
/// use warmlane_kv_events::warmlane_core::EngineKind;
/// use warmlane_kv_events::{Sink, Source, follow};
///
/// # async fn run(sink: &dyn Sink) {
/// let mut source = Source::new("tcp://127.0.0.1:5557", EngineKind::Vllm);
/// source.replay = Some("tcp://127.0.0.1:5558".into());
/// follow(source, sink).await;
/// # }
/// ```
pub async fn follow(source: Source, sink: &dyn Sink) -> Infallible {
    let mut sequencer = Sequencer::new(&source, sink);
    let mut pause = RETRY[0];
    let mut reported = None;
    loop {
        let why = match Socket::subscriber(&source.endpoint).await {
            Ok(socket) => {
                (pause, reported) = (RETRY[0], None);
                sink.notice(Notice::Connected);
                listen(socket, &source, &mut sequencer, sink).await
            }
            Err(error) => error.to_string(),
        };
        if reported.as_ref() != Some(&why) {
            sink.notice(Notice::Disconnected(format!("{}: {why}", source.endpoint)));
            reported = Some(why);
        }
        sleep(pause).await;
        pause = RETRY[1].min(2 * pause);
    }
}

/// Serves one connection to the event socket, and says why it ended.
async fn listen(
    mut socket: Socket,
    source: &Source,
    sequencer: &mut Sequencer<'_>,
    sink: &dyn Sink,
) -> String {
    let replay_endpoint = source.replay.as_deref().unwrap_or_default();
    let mut replay = Replay::default();
    let mut topics = TopicFilter { wanted: source.topic.as_deref(), reported: None, sink };
    let mut patience = QUIET[0];
    let mut quiet = pin!(sleep(patience));
    sequencer.connected();
    loop {
        match sequencer.command() {
            Some(Command::Ask(seq)) => replay.ask(replay_endpoint, seq),
            Some(Command::Reconnect(why)) => return why.to_owned(),
            None => {}
        }
        // One read can hold hundreds of batches. Other tasks get their turn between them.
        consume_budget().await;
        tokio::select! {
            live = socket.receive() => {
                let multipart = match live {
                    Ok(multipart) => multipart,
                    Err(error) => return error.to_string(),
                };
                match Envelope::live(multipart).map(|envelope| topics.admit(envelope)) {
                    Ok(Some(message)) => sequencer.live(message),
                    Ok(None) => sequencer.heard_live(),
                    Err(error) => sink.notice(Notice::Corrupt(error)),
                }
                patience = QUIET[0];
                quiet.as_mut().reset(Instant::now() + patience);
            }
            reply = replay.next() => match reply {
                Ok(Some(envelope)) => {
                    if let Some(message) = topics.admit(envelope) {
                        sequencer.replayed(message);
                    }
                }
                Ok(None) => sequencer.replay_ended(),
                Err(error) => sequencer.replay_failed(format!("{replay_endpoint}: {error}")),
            },
            () = &mut quiet, if source.replay.is_some() => {
                sequencer.quiet();
                patience = QUIET[1].min(2 * patience);
                quiet.as_mut().reset(Instant::now() + patience);
            }
        }
    }
}

/// Filters here and not in the publisher, so that a wrong topic can be named.
struct TopicFilter<'a> {
    wanted: Option<&'a str>,
    reported: Option<String>,
    sink: &'a dyn Sink,
}

impl TopicFilter<'_> {
    fn admit(&mut self, envelope: Envelope) -> Option<Message> {
        let wanted = self.wanted.unwrap_or_default().as_bytes();
        let Some(topic) = envelope.topic.filter(|topic| !topic.starts_with(wanted)) else {
            return Some(envelope.message);
        };
        let shown = String::from_utf8_lossy(&topic[..topic.len().min(TOPIC_BYTES_SHOWN)]);
        if self.reported.as_deref() != Some(&shown) {
            self.reported = Some(shown.to_string());
            self.sink.notice(Notice::OtherTopic(shown.into_owned()));
        }
        None
    }
}
