//! A mock worker's KV cache, and the events in which it is published as vLLM would.

use std::collections::{HashMap, VecDeque};
use std::net::TcpListener;
use std::sync::Arc;

use anyhow::Result;
use rmp::encode::{self, ByteBuf};
use tokio::sync::mpsc;
use zeromq::{PubSocket, Socket, SocketSend, ZmqMessage};

use crate::prompts::{BLOCK_TOKENS, Tokens};

/// Publishes what each of `prompts` stores and evicts.
pub(crate) async fn publish(
    listener: TcpListener,
    kv_tokens: usize,
    mut prompts: mpsc::Receiver<Arc<Tokens>>,
) -> Result<()> {
    let mut socket = PubSocket::new();
    socket.bind_listener(listener).await?;
    // A large table that grew would hold up the client, which runs on this thread too.
    let users = HashMap::with_capacity(2 * kv_tokens / BLOCK_TOKENS);
    let (mut cache, mut sequence) = (Cache { prompts: VecDeque::new(), users }, 0_u64);
    while let Some(prompt) = prompts.recv().await {
        let held = cache.add(&prompt);
        let evicted = cache.shrink_to(kv_tokens / BLOCK_TOKENS);
        if held < prompt.blocks.len() {
            let mut message = ZmqMessage::from(Vec::new());
            message.push_back(sequence.to_be_bytes().to_vec().into());
            message.push_back(batch(&prompt, held, &evicted).into());
            socket.send(message).await?;
            sequence += 1;
        }
    }
    Ok(())
}

/// The latest prompts. A block stays while any of them has it.
struct Cache {
    prompts: VecDeque<Arc<Tokens>>,
    users: HashMap<u64, u32>,
}

impl Cache {
    /// Gives the number of the prompt's blocks that were there already, which are its first.
    fn add(&mut self, prompt: &Arc<Tokens>) -> usize {
        self.prompts.push_back(prompt.clone());
        let before = self.users.len();
        for &block in &prompt.blocks {
            *self.users.entry(block).or_default() += 1;
        }
        prompt.blocks.len() - (self.users.len() - before)
    }

    /// Gives the evicted blocks, each prompt's from its end.
    fn shrink_to(&mut self, blocks: usize) -> Vec<u64> {
        let mut evicted = Vec::new();
        while self.users.len() > blocks
            && let Some(oldest) = self.prompts.pop_front()
        {
            for &block in oldest.blocks.iter().rev() {
                let users = self.users.entry(block).or_insert(1);
                *users -= 1;
                if *users == 0 {
                    self.users.remove(&block);
                    evicted.push(block);
                }
            }
        }
        evicted
    }
}

/// One event for each evicted block, and one for the blocks of `prompt` after the first `held`.
fn batch(prompt: &Tokens, held: usize, evicted: &[u64]) -> Vec<u8> {
    let mut out = Packer(ByteBuf::new());
    out.array(3).number(0).array(evicted.len() + 1);
    for &block in evicted {
        out.event("BlockRemoved", 0, &[block]);
    }
    let blocks = &prompt.blocks[held..];
    out.event("BlockStored", 7, blocks).text("parent_block_hash");
    match held.checked_sub(1) {
        Some(parent) => out.number(prompt.blocks[parent]),
        None => out.nil(),
    };
    let ids = &prompt.ids[held * BLOCK_TOKENS..][..blocks.len() * BLOCK_TOKENS];
    out.text("token_ids").array(ids.len());
    ids.iter().for_each(|&id| _ = out.number(id.into()));
    out.text("block_size").number(BLOCK_TOKENS as u64);
    out.text("lora_id").nil().text("lora_name").nil();
    out.text("kv_cache_spec_kind").text("full_attention").text("extra_keys").array(blocks.len());
    blocks.iter().for_each(|_| _ = out.nil());
    out.number(0);
    out.0.into_vec()
}

/// MessagePack. Writes to memory cannot fail.
struct Packer(ByteBuf);

impl Packer {
    /// Begins an event with the fields that all have, which `more` others will follow.
    fn event(&mut self, kind: &str, more: u32, blocks: &[u64]) -> &mut Self {
        _ = encode::write_map_len(&mut self.0, 4 + more);
        self.text("type").text(kind).text("medium").text("GPU").text("group_idx").number(0);
        self.text("block_hashes").array(blocks.len());
        blocks.iter().fold(self, |out, &block| out.number(block))
    }

    fn array(&mut self, length: usize) -> &mut Self {
        _ = encode::write_array_len(&mut self.0, length as u32);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        _ = encode::write_str(&mut self.0, text);
        self
    }

    fn number(&mut self, number: u64) -> &mut Self {
        _ = encode::write_uint(&mut self.0, number);
        self
    }

    fn nil(&mut self) -> &mut Self {
        _ = encode::write_nil(&mut self.0);
        self
    }
}
