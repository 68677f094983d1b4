//! Images, audio and video. Only the engine's processor knows their tokens, so each is rendered as
//! a mark that holds its digest, and each mark is later hashed as a run of made-up token ids.

use std::cell::RefCell;

use minijinja::Value;
use warmlane_core::EngineKind;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::draft::{BYTES_PER_TOKEN, Draft};
use crate::{PromptError, Request, json, text_prefix};

/// The length assumed for an image, a sound or a file. Models spend from 64 to several thousand.
pub(crate) const TOKENS_PER_MEDIUM: usize = 1024;

/// Later media count only as their digest, so that a small request cannot ask for endless hashes.
const MAX_FULL_LENGTH_MEDIA: usize = 1024;

/// A mark is this text, and then a digest in hexadecimal.
const MARK: &str = "MEDIA7c41e9d0b35a";
const DIGEST_DIGITS: usize = 16;

/// No vocabulary has ids with this bit, so a block with a made-up id never equals an engine's.
const MADE_UP: u32 = 1 << 31;

/// The request's fields that change what the engine's processor makes of a medium.
const PROCESSOR_OPTIONS: [&str; 4] =
    ["mm_processor_kwargs", "media_io_kwargs", "max_dynamic_patch", "min_dynamic_patch"];

/// Collects the media of one request while its messages are prepared.
pub(crate) struct Media {
    digests: RefCell<Vec<u64>>,
    options: u64,
    /// vLLM knows a medium by its `uuid`, so a client may leave the data out of a follow-up.
    trusts_uuid: bool,
    /// SGLang salts the whole of a request that has a `session_id` with all of its media.
    salts_prompt: bool,
}

impl Media {
    pub(crate) fn new(request: &Request<'_>, engine: EngineKind) -> Result<Self, PromptError> {
        let mut options = 0;
        for key in PROCESSOR_OPTIONS {
            if let Some(value) = request.value(key)? {
                options = text_prefix::digest(&Value::from_pairs([(key, value)]), options);
            }
        }
        Ok(Self {
            digests: RefCell::default(),
            options,
            trusts_uuid: engine == EngineKind::Vllm,
            salts_prompt: engine == EngineKind::Sglang && request.raw("session_id").is_some(),
        })
    }

    /// Notes the medium in `part`, and gives the text that marks its place.
    pub(crate) fn mark(&self, part: &Value) -> Value {
        let digest = match json::member(part, "uuid") {
            Some(uuid) if self.trusts_uuid => text_prefix::digest(&uuid, self.options),
            _ => text_prefix::digest(part, self.options),
        };
        self.digests.borrow_mut().push(digest);
        mark(digest).into()
    }

    /// Ends the text of `draft` at its first medium, and moves the rest to its tail.
    pub(crate) fn split(&self, mut draft: Draft) -> Draft {
        let digests = self.digests.borrow();
        if digests.is_empty() {
            return draft;
        }
        let mut text = match draft.text.find(MARK) {
            Some(place) => draft.text.split_off(place),
            // The template printed no mark, so where the media go is unknown.
            None => digests.iter().copied().map(mark).collect(),
        };
        text.extend(draft.continuation.take());
        let salt = self.salts_prompt.then(|| {
            digests.iter().fold(0, |salt, digest| xxh3_64_with_seed(&digest.to_le_bytes(), salt))
        });
        draft.unknown_tokens = text.len() / BYTES_PER_TOKEN + digests.len() * TOKENS_PER_MEDIUM;
        draft.tail = Some(Tail { text, salt });
        draft
    }
}

fn mark(digest: u64) -> String {
    format!("{MARK}{digest:0DIGEST_DIGITS$x}")
}

/// A rendered prompt from its first medium on.
pub(crate) struct Tail {
    text: String,
    salt: Option<u64>,
}

impl Tail {
    /// Made-up ids that must open the whole prompt, if the engine salts it.
    pub(crate) fn salt(&self) -> Option<[u32; 2]> {
        self.salt.map(made_up_ids)
    }

    /// Each medium's made-up ids, with the text that follows it.
    pub(crate) fn segments(&self) -> impl Iterator<Item = (impl Iterator<Item = u32>, &str)> {
        self.text.split(MARK).skip(1).enumerate().map(|(place, segment)| {
            let (digits, text) = segment.split_at_checked(DIGEST_DIGITS).unwrap_or(("", segment));
            let ids = made_up_ids(xxh3_64(digits.as_bytes()));
            let length = if place < MAX_FULL_LENGTH_MEDIA { TOKENS_PER_MEDIUM } else { ids.len() };
            (ids.into_iter().cycle().take(length), text)
        })
    }
}

fn made_up_ids(digest: u64) -> [u32; 2] {
    [digest as u32 | MADE_UP, (digest >> 32) as u32 | MADE_UP]
}
