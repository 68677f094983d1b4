//! A snapshot's way from one replica to another. The receiver asks for each chunk in turn, so a
//! transfer never crowds out the messages about load.

use std::collections::VecDeque;
use std::time::Duration;

use async_nats::{Client, Message, Request, Subscriber};
use futures_util::StreamExt;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::format::{self, HEADER_BYTES, MAX_MESSAGE_BYTES, MAX_SNAPSHOT_BYTES, RankKey, Transfer};
use crate::{FormatError, Replica, Snapshot};

const OFFER_WAIT: Duration = Duration::from_millis(500);
/// The first chunk waits for the export, and perhaps for those of other replicas.
const CHUNK_WAIT: Duration = Duration::from_secs(10);
/// Snapshots kept for transfers in progress. A further one pushes out the least recently read.
const MAX_OPEN: usize = 8;
const CHUNK_OVERHEAD: usize = HEADER_BYTES + 13;

/// Why a peer that offered a snapshot did not deliver it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FetchError {
    /// The transfer broke off, and why.
    #[error("a peer's snapshot did not arrive: {0}")]
    Interrupted(String),
    /// What came cannot be read.
    #[error("cannot use a peer's snapshot: {0}")]
    Format(#[from] FormatError),
}

pub(super) fn seek_subject(subject: &str) -> String {
    format!("{subject}.seek")
}

pub(super) fn fetch_subject(subject: &str, replica: u64) -> String {
    format!("{subject}.fetch.{replica:016x}")
}

/// The first replica to say that it has the index of `rank`.
pub(super) async fn seek(client: &Client, subject: &str, rank: RankKey) -> Option<u64> {
    match ask(client, seek_subject(subject), &Transfer::Seek { rank }, OFFER_WAIT).await {
        Ok(Transfer::Offer { replica }) => Some(replica),
        _ => None,
    }
}

pub(super) async fn fetch(
    client: &Client,
    subject: &str,
    peer: u64,
    rank: RankKey,
) -> Result<Snapshot, FetchError> {
    let (ticket, mut whole) = (fastrand::u64(..), Vec::new());
    loop {
        let request = Transfer::Fetch { rank, ticket, offset: whole.len() as u64 };
        match ask(client, fetch_subject(subject, peer), &request, CHUNK_WAIT).await? {
            Transfer::Chunk { last, bytes } if !bytes.is_empty() => {
                whole.extend(bytes);
                if last || whole.len() > MAX_SNAPSHOT_BYTES {
                    break;
                }
            }
            _ => return Err(interrupted("the peer no longer has it")),
        }
    }
    Ok(spawn_blocking(move || Snapshot::decode(&whole)).await.map_err(interrupted)??)
}

/// Answers those who seek an index that this replica has.
pub(super) async fn offer(client: &Client, replica: &Replica, mut seeks: Subscriber) {
    while let Some(message) = seeks.next().await {
        if let Ok(Transfer::Seek { rank }) = format::open(&message.payload)
            && replica.ranks().get(rank).is_some_and(|attached| attached.rank.has_snapshot())
        {
            answer(client, message, &Transfer::Offer { replica: replica.id() }).await;
        }
    }
}

/// Hands out chunks.
pub(super) async fn serve(client: &Client, replica: &Replica, mut fetches: Subscriber) {
    let mut open: VecDeque<(u64, Vec<u8>)> = VecDeque::new();
    loop {
        let message = match timeout(CHUNK_WAIT, fetches.next()).await {
            Ok(Some(message)) => message,
            Ok(None) => return,
            Err(_) => {
                open.clear();
                continue;
            }
        };
        let Ok(Transfer::Fetch { rank, ticket, offset }) = format::open(&message.payload) else {
            continue;
        };
        let held = open.iter().position(|(held, _)| *held == ticket);
        let whole = match held.and_then(|at| open.remove(at)) {
            Some((_, whole)) => whole,
            None if offset == 0 => export(replica, rank).await.unwrap_or_default(),
            None => Vec::new(),
        };
        let rest = usize::try_from(offset).ok().and_then(|at| whole.get(at..)).unwrap_or_default();
        let most = client.max_payload().min(MAX_MESSAGE_BYTES).saturating_sub(CHUNK_OVERHEAD);
        let last = rest.len() <= most;
        let reply = match rest[..rest.len().min(most)].to_vec() {
            bytes if bytes.is_empty() => Transfer::Gone,
            bytes => Transfer::Chunk { last, bytes },
        };
        if !last {
            open.truncate(MAX_OPEN - 1);
            open.push_front((ticket, whole));
        }
        answer(client, message, &reply).await;
    }
}

async fn export(replica: &Replica, rank: RankKey) -> Option<Vec<u8>> {
    let rank = replica.ranks().get(rank)?.rank;
    spawn_blocking(move || rank.snapshot()?.encode().ok()).await.ok()?
}

async fn ask(
    client: &Client,
    subject: String,
    request: &Transfer,
    wait: Duration,
) -> Result<Transfer, FetchError> {
    let request = Request::new().payload(format::seal(request)?.into());
    let reply = timeout(wait, client.send_request(subject, request)).await;
    let reply = reply.map_err(|_| interrupted("the peer is silent"))?.map_err(interrupted)?;
    Ok(format::open(&reply.payload)?)
}

/// A reply that fails is the asker's time-out.
async fn answer(client: &Client, request: Message, reply: &Transfer) {
    if let (Some(inbox), Ok(bytes)) = (request.reply, format::seal(reply)) {
        let _ = client.publish(inbox, bytes.into()).await;
    }
}

fn interrupted(why: impl ToString) -> FetchError {
    FetchError::Interrupted(why.to_string())
}
