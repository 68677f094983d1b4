//! The sockets and timers around a [`Replica`].

mod config;
mod transfer;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Client, Event, Subscriber};
use futures_util::StreamExt;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use warmlane_core::Target;

pub use self::config::{ConfigError, NatsConfig};
pub use self::transfer::FetchError;
use crate::format::RankKey;
use crate::sync::MIN_MESSAGE_BYTES;
use crate::{Replica, Snapshot};

const RETRY: Duration = Duration::from_millis(500);
/// Three pings without an answer end a connection.
const PING: Duration = Duration::from_secs(2);
/// How long a fetch waits for the first attempt to connect.
const FIRST_CONNECT: Duration = Duration::from_secs(1);
/// Messages that wait to be read, for each subject. Further ones are lost.
const INBOUND_MESSAGES: usize = 4096;
/// Messages that wait for the socket. Further news waits in the journal.
const OUTBOUND_MESSAGES: usize = 64;
const FETCHES_AT_ONCE: usize = 2;

/// Joins a [`Replica`] to the others through NATS.
///
/// ```no_run
/// use warmlane_replica::{Link, NatsConfig, Replica};
///
/// # async fn run() -> Result<(), warmlane_replica::ConfigError> {
/// let replica = Replica::new();
/// let link = Link::new(replica.clone(), NatsConfig::new("nats://127.0.0.1:4222")?);
/// tokio::spawn(async move { link.run().await });
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Link {
    replica: Replica,
    config: NatsConfig,
    start: Instant,
    connection: watch::Sender<Connection>,
    fetches: Semaphore,
}

#[derive(Debug)]
enum Connection {
    Untried,
    Up(Client),
    Down,
}

impl Link {
    /// A link that does nothing until it is [`run`](Self::run).
    pub fn new(replica: Replica, config: NatsConfig) -> Self {
        let connection = watch::Sender::new(Connection::Untried);
        let fetches = Semaphore::new(FETCHES_AT_ONCE);
        Self { replica, config, start: Instant::now(), connection, fetches }
    }

    /// The replica that this link drives.
    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    /// Whether the link is connected to a server.
    pub fn is_connected(&self) -> bool {
        self.client().is_some()
    }

    /// Exchanges load and serves snapshots until the future is dropped, reconnecting for as long as
    /// it takes. Each outage is logged once. It needs a tokio runtime with I/O and time.
    ///
    /// # Cancel safety
    /// Dropping the future is the way to stop the link. The peers then release this router's
    /// bookings within a few seconds, as they do after a crash.
    pub async fn run(&self) -> Infallible {
        let expire = async {
            loop {
                sleep(Replica::TICK).await;
                self.replica.expire(self.start.elapsed());
            }
        };
        let stay_connected = async {
            loop {
                let Err(why) = self.session().await;
                if !matches!(self.connection.send_replace(Connection::Down), Connection::Down) {
                    tracing::warn!(
                        servers = self.config.addresses(),
                        "no connection to NATS ({why}); until there is one, this router sees only \
                         its own load"
                    );
                }
                sleep(RETRY).await;
            }
        };
        tokio::select! {
            never = expire => never,
            never = stay_connected => never,
        }
    }

    /// The index of `target` from the first peer that offers it. `None` if no peer does within half
    /// a second, or if NATS is down.
    ///
    /// # Errors
    /// If a peer offered the index, but the transfer broke off or its bytes cannot be read.
    ///
    /// # Cancel safety
    /// Dropping the future abandons the transfer and changes nothing here. A new call starts over.
    pub async fn fetch(&self, target: &Target) -> Result<Option<Snapshot>, FetchError> {
        let mut connection = self.connection.subscribe();
        let tried = connection.wait_for(|connection| !matches!(connection, Connection::Untried));
        drop(timeout(FIRST_CONNECT, tried).await);
        let (subject, rank) = (&self.config.subject, RankKey::of(target));
        let Some(client) = self.client() else { return Ok(None) };
        let Some(peer) = transfer::seek(&client, subject, rank).await else { return Ok(None) };
        let _turn = self.fetches.acquire().await;
        transfer::fetch(&client, subject, peer, rank).await.map(Some)
    }

    fn client(&self) -> Option<Client> {
        match &*self.connection.borrow() {
            Connection::Up(client) if client.connection_state() == State::Connected => {
                Some(client.clone())
            }
            _ => None,
        }
    }

    /// Serves one connection, and says why it ended.
    async fn session(&self) -> Result<Infallible, String> {
        let client = self.connect().await?;
        let subject = &self.config.subject;
        let subscribe = async |name| client.subscribe(name).await.map_err(|e| e.to_string());
        let load = subscribe(format!("{subject}.load")).await?;
        let seeks = subscribe(transfer::seek_subject(subject)).await?;
        let fetches = subscribe(transfer::fetch_subject(subject, self.replica.id())).await?;
        self.connection.send_replace(Connection::Up(client.clone()));
        self.replica.reconnected();
        tracing::info!(servers = self.config.addresses(), subject, "connected to NATS");
        tokio::select! {
            () = self.receive_load(load) => {}
            () = self.publish_load(&client) => {}
            () = transfer::offer(&client, &self.replica, seeks) => {}
            () = transfer::serve(&client, &self.replica, fetches) => {}
        }
        Err("the connection was lost".to_owned())
    }

    async fn connect(&self) -> Result<Client, String> {
        let warned = Arc::new(AtomicBool::new(false));
        let options = (self.config.options().await?)
            .name("warmlane")
            .no_echo()
            .custom_inbox_prefix(format!("{}.reply", self.config.subject))
            .ping_interval(PING)
            .subscription_capacity(INBOUND_MESSAGES)
            .client_capacity(OUTBOUND_MESSAGES)
            // One round of the servers. Left to retry by itself, the client would keep the reason
            // for its failures to itself, and would outlive this link.
            .max_reconnects(self.config.servers.len())
            .event_callback(move |event| {
                if let Event::ServerError(error) = event
                    && !warned.swap(true, Ordering::Relaxed)
                {
                    tracing::warn!("NATS refuses something, so load may not be shared: {error}");
                }
                std::future::ready(())
            });
        let client = options.connect(&self.config.servers[..]).await.map_err(|e| e.to_string())?;
        match client.max_payload() {
            MIN_MESSAGE_BYTES.. => Ok(client),
            _ => Err(format!("the server's max_payload is below {MIN_MESSAGE_BYTES} bytes")),
        }
    }

    async fn receive_load(&self, mut load: Subscriber) {
        let mut warned = false;
        while let Some(message) = load.next().await {
            if let Err(error) = self.replica.receive(&message.payload, self.start.elapsed())
                && !std::mem::replace(&mut warned, true)
            {
                let subject = message.subject.as_str();
                tracing::warn!(subject, "a replica's message is ignored, as {error}");
            }
        }
    }

    async fn publish_load(&self, client: &Client) {
        let subject = async_nats::Subject::from(format!("{}.load", self.config.subject));
        loop {
            match self.replica.transmit(client.max_payload(), self.start.elapsed()) {
                Some(message) => {
                    if client.publish(subject.clone(), message.into()).await.is_err() {
                        return;
                    }
                }
                None => drop(timeout(Replica::TICK, self.replica.has_news()).await),
            }
        }
    }
}
