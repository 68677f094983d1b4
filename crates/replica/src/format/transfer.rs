//! The messages that carry a snapshot from one replica to another.

use bincode::{Decode, Encode};

use super::{MAX_MESSAGE_BYTES, Payload, RankKey};

/// A request or a reply on the way to a peer's snapshot.
#[derive(Debug, PartialEq, Encode, Decode)]
pub(crate) enum Transfer {
    /// To all: who has this rank's index?
    Seek {
        rank: RankKey,
    },
    Offer {
        replica: u64,
    },
    /// To one. Offset 0 makes it take the snapshot that later requests with this ticket read.
    Fetch {
        rank: RankKey,
        ticket: u64,
        offset: u64,
    },
    Chunk {
        last: bool,
        bytes: Vec<u8>,
    },
    Gone,
}

impl Payload for Transfer {
    const KIND: u16 = 3;
    const NAME: &'static str = "transfer message";
    const MAX_BYTES: usize = MAX_MESSAGE_BYTES;
}

#[cfg(test)]
mod tests {
    use warmlane_core::Target;

    use super::*;
    use crate::format::{HEADER_BYTES, Header, open};

    #[test]
    fn transfers_of_format_1_are_read() {
        let rank = RankKey::of(&Target::new("gpu-0", 1));
        let all = [
            Transfer::Seek { rank },
            Transfer::Offer { replica: 7 },
            Transfer::Fetch { rank, ticket: 8, offset: 9 },
            Transfer::Chunk { last: true, bytes: vec![1, 2, 3] },
            Transfer::Gone,
        ];
        let mut golden = &include_bytes!("../../tests/golden/transfers-1.bin")[..];
        for transfer in all {
            let length = Header::read(golden).unwrap().length();
            let bytes = golden.split_off(..HEADER_BYTES + length).unwrap();
            assert_eq!(open(bytes), Ok(transfer));
        }
        assert!(golden.is_empty());
    }
}
