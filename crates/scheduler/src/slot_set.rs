//! A set of slots, as one bit for each.

use warmlane_core::Slot;

const BITS: usize = u64::BITS as usize;

#[derive(Clone, Debug, Default)]
pub(crate) struct SlotSet(Vec<u64>);

impl SlotSet {
    #[inline]
    pub(crate) fn contains(&self, slot: Slot) -> bool {
        self.0.get(slot.index() / BITS).is_some_and(|word| word >> (slot.index() % BITS) & 1 == 1)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    pub(crate) fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        if let Some(word) = self.0.get_mut(slot.index() / BITS) {
            *word &= !(1 << (slot.index() % BITS));
        }
    }

    /// Removes the slots that are not among `kept`.
    pub(crate) fn keep_only(&mut self, kept: impl Iterator<Item = Slot>) {
        *self = kept.filter(|&slot| self.contains(slot)).collect();
    }
}

impl FromIterator<Slot> for SlotSet {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        let mut words = Vec::new();
        for slot in slots {
            let word = slot.index() / BITS;
            if words.len() <= word {
                words.resize(word + 1, 0);
            }
            words[word] |= 1 << (slot.index() % BITS);
        }
        Self(words)
    }
}
