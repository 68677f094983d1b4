//! The four kinds of work, and sending them with every reply checked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::task::JoinSet;
use warmlane_rig::Client;

use crate::mock::CHUNK_GAP;
use crate::prompts::{Author, Chat};

/// With 22 messages of this size, a body has 49 kB.
pub(crate) const MESSAGE_BYTES: usize = 2175;
const EXCHANGES: usize = 10;
pub(crate) const SHORT_BYTES: usize = 80;
const STREAMS: usize = 64;
const CHUNKS: usize = 150;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    Short,
    Known,
    Cold,
    Chunk,
}

impl Work {
    pub(crate) const ALL: [Self; 4] = [Self::Short, Self::Known, Self::Cold, Self::Chunk];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Short => "short request",
            Self::Known => "49 kB chat, known history",
            Self::Cold => "49 kB chat, cold",
            Self::Chunk => "streamed chunk",
        }
    }

    /// How often the routers take turns at it in a round. Short turns even out a machine's moods.
    pub(crate) fn turns(self) -> usize {
        if self == Self::Chunk { 1 } else { 5 }
    }

    /// One turn's chats. The first only opens connections, and makes its history known.
    pub(crate) async fn write(self, author: &mut Author) -> Result<Vec<Arc<Chat>>> {
        let (count, bytes, chunks) = match self {
            Self::Short => (100, SHORT_BYTES, None),
            Self::Known | Self::Cold => (20, MESSAGE_BYTES, None),
            Self::Chunk => (STREAMS, SHORT_BYTES, Some(CHUNKS)),
        };
        let (mut history, mut chats) = (Vec::new(), Vec::new());
        for index in 0..=count {
            if self == Self::Cold || (self == Self::Known && index == 0) {
                history = author.history(EXCHANGES, bytes);
            }
            let chunks = chunks.filter(|_| index > 0);
            chats.push(Arc::new(author.chat(&history, bytes, chunks).await?));
        }
        Ok(chats)
    }

    /// Sends `chats`, and gives each one's time to its first token. Streams run side by side,
    /// spread over the gap between two chunks; all else goes one request at a time.
    pub(crate) async fn send(
        self,
        client: &mut Client,
        address: SocketAddr,
        chats: &[Arc<Chat>],
    ) -> Result<Vec<Duration>> {
        if self != Self::Chunk {
            let mut times = Vec::new();
            for chat in chats {
                times.push(exchange(client, chat).await?);
            }
            return Ok(times);
        }
        let streams = chats.iter().cloned().zip(0..).map(|(chat, index)| async move {
            tokio::time::sleep(CHUNK_GAP * index / STREAMS as u32).await;
            exchange(&mut Client::new(address), &chat).await
        });
        JoinSet::from_iter(streams).join_all().await.into_iter().collect()
    }
}

pub(crate) fn prompt_tokens(chats: &[Arc<Chat>]) -> u64 {
    chats.iter().map(|chat| chat.prompt_tokens()).sum()
}

/// The requests among `chats`, or the chunks of those that are streamed.
pub(crate) fn units(chats: &[Arc<Chat>]) -> u32 {
    chats.iter().map(|chat| chat.chunks.unwrap_or(1) as u32).sum()
}

/// Sends `chat`, checks its reply, and gives the time to its first token.
pub(crate) async fn exchange(client: &mut Client, chat: &Chat) -> Result<Duration> {
    let reply = client.send(&chat.request).await?;
    let is_right = match chat.chunks {
        None => {
            let reply = reply.json()?;
            reply["choices"][0]["message"]["content"] == chat.answer
                && reply["usage"]["prompt_tokens"] == chat.prompt_tokens()
        }
        Some(chunks) => {
            let is_token = |event: &Value| event["choices"][0]["delta"]["content"] == chat.answer;
            reply.is_complete_stream() && reply.events().filter(is_token).count() == chunks
        }
    };
    ensure!(is_right, "a wrong reply, with status {}: {}", reply.status, reply.text());
    Ok(reply.first_token.unwrap_or(reply.duration))
}
