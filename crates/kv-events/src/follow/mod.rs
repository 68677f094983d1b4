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

/// The pause between connection attempts starts at this, and doubles.
const MIN_RETRY_PAUSE: Duration = Duration::from_millis(25);
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(200);
/// After this much silence, replay is asked whether anything was missed. The time then doubles.
const MIN_IDLE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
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
/// The future needs a tokio runtime with I/O and time.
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
///
/// # Cancel safety
/// Dropping the future is the way to stop. It spawns no task, so its sockets close at once, and the
/// sink has had only whole batches. To go on later, give the last cursor as [`Source::resume`].
#[doc(alias = "subscribe")]
pub async fn follow(source: Source, sink: &dyn Sink) -> Infallible {
    let mut sequencer = Sequencer::new(&source, sink);
    let mut pause = MIN_RETRY_PAUSE;
    let mut reported = None;
    loop {
        let why = match Socket::subscriber(&source.endpoint).await {
            Ok(socket) => {
                pause = MIN_RETRY_PAUSE;
                reported = None;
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
        pause = MAX_RETRY_PAUSE.min(2 * pause);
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
    let mut idle_timeout = MIN_IDLE_TIMEOUT;
    let mut quiet = pin!(sleep(idle_timeout));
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
                idle_timeout = MIN_IDLE_TIMEOUT;
                quiet.as_mut().reset(Instant::now() + idle_timeout);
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
                idle_timeout = MAX_IDLE_TIMEOUT.min(2 * idle_timeout);
                quiet.as_mut().reset(Instant::now() + idle_timeout);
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
