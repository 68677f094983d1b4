//! Skips the known middle of a long chat, so that it is neither parsed nor rendered again.
//!
//! Under a local template, the text of a message depends only on the leading messages and on its two
//! neighbours. So a chat with a gap in its middle ends in the same text as the whole chat does:
//!
//! ```text
//! whole      | leading | ........ gap ........ | two known messages | the rest |
//! abridged   | leading |                       | two known messages | the rest |
//!                                                   ^ the texts agree from here on
//! ```
//!
//! A bookmark holds such a place in the abridged text, and the block hashes of the whole text up to
//! it. It is found by a hash of the request's own bytes, up to past those two messages. So a known
//! history costs one pass of hashing, and a client that respells its history only misses the bookmark.

use std::borrow::Cow;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use warmlane_json::{Reader, Token};
use xxhash_rust::xxh3::Xxh3;

use crate::cache::MIN_PIECE_BYTES;
use crate::chain::Stretch;
use crate::draft::Draft;
use crate::request::PROMPT_FIELDS;
use crate::tokenizer::Prepared;
use crate::viewer::{Rendered, Viewer};
use crate::{PromptError, RequestKind};

/// The JSON text of the messages has a key at each multiple of this length.
const STRIDE_BYTES: usize = 4 << 10;
/// Placing a bookmark takes a render of its own, so it must skip this much more than the last one.
const MIN_GAIN_BYTES: usize = 16 << 10;
/// The first message after the gap has a false neighbour, and its true text depends on the second.
const KNOWN_AFTER_GAP: usize = 2;

pub(crate) struct Bookmark {
    key: u128,
    /// The whole messages that are left out, by their place in the JSON text.
    gap: Range<usize>,
    /// Where the abridged text begins to agree with the whole one, at the start of a piece.
    pub(crate) place: usize,
    /// What the whole text adds to a chain up to there.
    pub(crate) stretch: Stretch,
    /// The end of that piece, and the cache's key for the abridged text up to there. They show that
    /// a later request's text still has its cut at `place`, and that its opening is the same.
    checked_bytes: usize,
    check: u128,
}

impl Bookmark {
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>() + self.stretch.bytes()
    }
}

impl Viewer<'_> {
    /// A key for each stride of the request's messages. Each stands for all of the request that
    /// decides its text so far. A request that can have no bookmark has none.
    pub(crate) fn stride_keys(&self) -> Vec<u128> {
        let (request, cache) = (self.request, &self.tokenizer.cache);
        if request.kind() != RequestKind::Chat
            || self.messages().len() < MIN_GAIN_BYTES
            || !cache.is_on()
            || self.tokenizer.chat.leading_messages().is_none()
        {
            return Vec::new();
        }
        let mut hasher = Xxh3::with_seed(cache.seed);
        (self.layout, self.namespace, request.settings()).hash(&mut hasher);
        for key in PROMPT_FIELDS.iter().filter(|key| **key != "messages") {
            request.raw(key).hash(&mut hasher);
        }
        let key_after = |stride| {
            hasher.update(stride);
            hasher.digest128()
        };
        self.messages().as_bytes().chunks_exact(STRIDE_BYTES).map(key_after).collect()
    }

    /// The chat's furthest bookmark with its abridged text, if it has one that still holds.
    pub(crate) fn render_from_bookmark(
        &self,
        keys: &[u128],
    ) -> Result<Option<(Draft, Arc<Bookmark>)>, PromptError> {
        let found = keys.iter().rev().find_map(|&key| self.tokenizer.cache.bookmark(key));
        let Some(bookmark) = found else { return Ok(None) };
        let draft = self.render_without(&bookmark.gap)?;
        let holds =
            |draft: &Draft| self.check(draft, bookmark.checked_bytes) == Some(bookmark.check);
        Ok(draft.filter(holds).map(|draft| (draft, bookmark)))
    }

    /// Moves the chat's bookmark on, if that gains enough. It stays before the last `new_bytes`, so
    /// that most chats which are seen only once cost no bookmark.
    pub(crate) fn advance_bookmark(&self, rendered: &Rendered, new_bytes: usize) {
        let Some(bookmark) = self.next_bookmark(rendered, new_bytes) else { return };
        // Each one holds the hashes of its whole history, so a chat keeps only its latest.
        if let Some(earlier) = &rendered.bookmark {
            self.tokenizer.cache.forget(earlier.key);
        }
        self.tokenizer.cache.keep_bookmark(bookmark.key, bookmark);
    }

    fn next_bookmark(&self, rendered: &Rendered, new_bytes: usize) -> Option<Bookmark> {
        let (key, gap) = self.next_gap(rendered, new_bytes)?;
        let abridged = self.render_without(&gap).ok()??;
        let (mut chain, text) = self.resume(rendered);
        let (ours, theirs) = (rendered.draft.text.bytes(), abridged.text.bytes());
        let same_end = equal_length(ours.clone().rev(), theirs.clone().rev());
        // In a chat that repeats itself the two ends can overlap, and the check must cover the opening.
        let agreed_bytes = same_end.min(abridged.text.len() - equal_length(ours, theirs));

        let (mut pieces, mut rest) = (self.encoder.pieces(text, MIN_PIECE_BYTES), text);
        while rest.len() > agreed_bytes {
            rest = &rest[pieces.next()?.len()..];
        }
        // Only a piece that another follows is sure to stay as it is.
        let piece = pieces.next().filter(|piece| piece.len() < rest.len())?;
        let before = &text[..text.len() - rest.len()];
        self.tokenizer.cache.extend(&mut chain, self.encoder, before, self.effort).ok()?;

        let place = abridged.text.len() - rest.len();
        let checked_bytes = place + piece.len();
        let check = self.check(&abridged, checked_bytes)?;
        Some(Bookmark { key, gap, place, stretch: chain.since(0), checked_bytes, check })
    }

    /// The widest gap that the chat's known messages allow, and the key that stands for them.
    fn next_gap(&self, rendered: &Rendered, new_bytes: usize) -> Option<(u128, Range<usize>)> {
        let Rendered { draft, keys, bookmark } = rendered;
        let gap = bookmark.as_ref().map_or(0..0, |bookmark| bookmark.gap.clone());
        let known_bytes = self.messages().len().saturating_sub(new_bytes);
        if keys.is_empty() || known_bytes < gap.end + MIN_GAIN_BYTES {
            return None;
        }
        let leading = self.tokenizer.chat.leading_messages()?;
        if draft.messages.saturating_sub(leading) <= KNOWN_AFTER_GAP + 1
            || draft.needs_whole_chat
            || draft.tail.is_some()
        {
            return None;
        }
        let starts = item_starts(&without(self.messages(), &gap))?;
        let after_leading = starts.get(leading..)?;
        let gap_start = *after_leading.first()?;
        let starts = Vec::from_iter(after_leading.iter().map(|start| start + gap.len()));

        // Engines treat the last message in ways of their own, so the key has no more than its start.
        let strides = known_bytes.min(starts.last()? + 1) / STRIDE_BYTES;
        let begun = starts.partition_point(|&start| start < strides * STRIDE_BYTES);
        // An even number is left out, since templates check that roles alternate.
        let left_out = begun.checked_sub(KNOWN_AFTER_GAP + 1)? / 2 * 2;
        let wider = gap_start..starts[left_out];
        (wider.len() >= gap.len() + MIN_GAIN_BYTES).then(|| (keys[strides - 1], wider))
    }

    /// The text of the chat without the messages in `gap`, unless only the whole chat will do.
    fn render_without(&self, gap: &Range<usize>) -> Result<Option<Draft>, PromptError> {
        self.request.with_messages(&without(self.messages(), gap), |abridged| {
            self.effort.allow_reading(abridged)?;
            Ok(match self.tokenizer.prepare(abridged, self.layout.engine()) {
                Ok(Prepared::Text(draft)) if !draft.needs_whole_chat => Some(draft),
                _ => None,
            })
        })
    }

    /// Stands for the first `bytes` of `draft`, and for the ids that go before them.
    fn check(&self, draft: &Draft, bytes: usize) -> Option<u128> {
        let opening = draft.text.get(..bytes)?;
        Some(self.tokenizer.cache.key(&self.chain_before(draft), self.encoder, opening))
    }

    fn messages(&self) -> &str {
        self.request.raw("messages").unwrap_or_default()
    }
}

fn without<'a>(text: &'a str, gap: &Range<usize>) -> Cow<'a, str> {
    if gap.is_empty() {
        text.into()
    } else {
        [&text[..gap.start], &text[gap.end..]].concat().into()
    }
}

/// How many bytes two texts open with alike.
fn equal_length(ours: impl Iterator<Item = u8>, theirs: impl Iterator<Item = u8>) -> usize {
    ours.zip(theirs).take_while(|(a, b)| a == b).count()
}

/// Where each item of a JSON array begins.
fn item_starts(array: &str) -> Option<Vec<usize>> {
    let (mut reader, mut starts) = (Reader::new(array), Vec::new());
    reader.token().ok().filter(|token| *token == Token::Array)?;
    while reader.next_item().ok()? {
        starts.push(reader.skip_value().ok()?.as_ptr().addr() - array.as_ptr().addr());
    }
    Some(starts)
}
