//! A message being filled up to its size.

use crate::format::{Item, Message};

pub(super) struct MessageBuilder {
    items: Vec<Item>,
    room: usize,
    capacity: usize,
}

impl MessageBuilder {
    /// More than the fixed part of any item.
    const ITEM_HEAD: usize = 64;

    pub(super) fn new(max_bytes: usize) -> Self {
        let capacity = max_bytes - Message::EMPTY_BYTES;
        Self { items: Vec::new(), room: capacity, capacity }
    }

    /// Adds `item`, unless it is too large for what room is left.
    pub(super) fn add(&mut self, item: Item) -> bool {
        let Some(left) = self.room.checked_sub(item.encoded_bytes()) else { return false };
        self.room = left;
        self.items.push(item);
        true
    }

    /// Adds all of `items` in a row, or none if they are too large for what room is left.
    pub(super) fn add_all(&mut self, items: Vec<Item>) -> bool {
        let bytes = items.iter().map(Item::encoded_bytes).sum();
        let Some(left) = self.room.checked_sub(bytes) else { return false };
        self.room = left;
        self.items.extend(items);
        true
    }

    /// How many elements of `bytes` each a further item can list.
    pub(super) fn room_for(&self, bytes: usize) -> usize {
        self.room.saturating_sub(Self::ITEM_HEAD) / bytes
    }

    /// How many hashes a booking can list if it has a message to itself, in up to two items.
    pub(super) fn most_hashes(&self) -> usize {
        (self.capacity - 2 * Self::ITEM_HEAD) / size_of::<u64>()
    }

    pub(super) fn into_items(self) -> Vec<Item> {
        self.items
    }
}
