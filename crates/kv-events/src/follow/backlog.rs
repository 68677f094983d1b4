//! Live batches that wait while replay fills in what came before them.

use std::collections::VecDeque;

use super::message::Message;
use crate::MAX_PAYLOAD_BYTES;

const MAX_BATCHES: usize = 10_000;
const MAX_BYTES: usize = 2 * MAX_PAYLOAD_BYTES;

/// In order of sequence. Past its bounds the oldest go, which only widens the gap being filled.
#[derive(Default)]
pub(super) struct Backlog {
    messages: VecDeque<Message>,
    bytes: usize,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(super) fn push(&mut self, message: Message) {
        self.bytes += message.bytes();
        self.messages.push_back(message);
        while self.messages.len() > MAX_BATCHES || self.bytes > MAX_BYTES {
            self.pop_through(u64::MAX);
        }
    }

    /// The oldest batch, if its number is `seq` or lower.
    pub(super) fn pop_through(&mut self, seq: u64) -> Option<Message> {
        let message = self.messages.pop_front_if(|message| message.seq() <= seq)?;
        self.bytes -= message.bytes();
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_past_either_bound() {
        for (batches, bytes) in [(MAX_BATCHES, 1), (2, MAX_PAYLOAD_BYTES)] {
            let mut backlog = Backlog::default();
            for seq in 0..=batches as u64 {
                let cursor = crate::Cursor::new(seq, 0);
                backlog.push(Message { cursor, payload: Ok(vec![0; bytes]) });
            }
            assert_eq!(backlog.pop_through(u64::MAX).map(|oldest| oldest.seq()), Some(1));
        }
    }
}
