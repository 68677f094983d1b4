//! A model's tokenizer and chat template, applied to requests.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use warmlane_core::{EngineKind, Fidelity, Layout, Namespace, View, hash_blocks};

use crate::cache::{Cache, Chain};
use crate::chat::ChatFormat;
use crate::completion::{Completion, Single, adds_special_tokens};
use crate::config::Config;
use crate::draft::{Draft, Truncation, saturate};
use crate::encoder::{Encoder, Encoders};
use crate::files::Files;
use crate::media::Tail;
use crate::{LoadError, PromptError, Request, RequestKind, TextPrefix, Tokenize, builtin};

/// Enough for 300 conversations of 100,000 tokens in blocks of 16 that are all in use at once.
const DEFAULT_CACHE_BYTES: usize = 64 << 20;

/// A model's tokenizer and chat template, with a cache of the conversations that it has seen.
///
/// A batch of completions is represented by its first prompt: its view is [`Fidelity::Prefix`],
/// with the length of the whole. The view of a conversation with images, audio or video is
/// [`Fidelity::Mixed`]: exact up to the first of them, and a chain of content hashes after it.
pub struct Tokenizer {
    encoders: Arc<Encoders>,
    chat: ChatFormat,
    cache: Cache,
}

enum Prepared {
    Text(Draft),
    Ids { ids: Vec<u32>, unknown_tokens: usize },
}

impl Tokenizer {
    /// Loads `tokenizer.json` from a model's folder, with the configuration and templates beside
    /// it.
    ///
    /// # Errors
    ///
    /// Fails if the folder has no `tokenizer.json`, or if a file is unreadable or malformed.
    pub fn from_dir(dir: &Path) -> Result<Self, LoadError> {
        Self::from_files(&Files::read(dir)?)
    }

    /// A small tokenizer for English with a ChatML template, for simulated engines and tests.
    pub fn builtin() -> Self {
        Self::new(builtin::encoders(), builtin::config())
    }

    pub(crate) fn from_files(files: &Files) -> Result<Self, LoadError> {
        let config = Config::read(files)?;
        Ok(Self::new(Arc::new(Encoders::load(files.tokenizer()?, &config)?), config))
    }

    fn new(encoders: Arc<Encoders>, config: Config) -> Self {
        Self { encoders, chat: ChatFormat::new(config), cache: Cache::new(DEFAULT_CACHE_BYTES) }
    }

    /// Bounds the cache of known conversations, which is 64 MiB by default. Zero turns it off.
    #[must_use]
    pub fn with_cache_bytes(mut self, bytes: usize) -> Self {
        self.cache = Cache::new(bytes);
        self
    }

    /// Replaces the model's chat template, as an engine's `--chat-template` does.
    #[must_use]
    pub fn with_template(mut self, template: String) -> Self {
        self.chat.replace_template(&template);
        self
    }

    /// Checks that chats can be rendered. Completions work without a template.
    ///
    /// # Errors
    ///
    /// Fails if the chat template is missing or does not compile.
    pub fn check_template(&self) -> Result<(), PromptError> {
        self.chat.check()
    }

    /// The ids of plain text, without the marks that the tokenizer puts around a completion.
    ///
    /// # Errors
    ///
    /// Fails if the text, or a word in it, is too long, or if the tokenizer cannot encode it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, PromptError> {
        let mut ids = Vec::new();
        self.encoders.usual.encode_into(text, &mut ids)?;
        Ok(ids)
    }

    /// The text that `engine` will encode for `request`, up to its first medium.
    ///
    /// # Errors
    ///
    /// Fails if the request is malformed, is token ids or brings its own template, or if the
    /// model's template is missing or fails.
    pub fn render(&self, request: &Request<'_>, engine: EngineKind) -> Result<String, PromptError> {
        match self.prepare(request, engine)? {
            Prepared::Text(draft) => Ok(draft.text + &draft.continuation.unwrap_or_default()),
            Prepared::Ids { .. } => Err(PromptError::invalid("prompt", "is token ids, not text")),
        }
    }

    /// The ids that `engine` will see for `request`, as far as they are known. Uses no cache.
    ///
    /// # Errors
    ///
    /// Fails where [`render`](Self::render) or [`encode`](Self::encode) would, except on token ids.
    pub fn token_ids(
        &self,
        request: &Request<'_>,
        engine: EngineKind,
    ) -> Result<Vec<u32>, PromptError> {
        let prepared = self.prepare(request, engine)?;
        Ok(ids(prepared, self.encoder(engine), Truncation::of(request, engine), usize::MAX)?.0)
    }

    fn encoder(&self, engine: EngineKind) -> &Encoder {
        match engine {
            EngineKind::Sglang => &self.encoders.sglang,
            _ => &self.encoders.usual,
        }
    }

    fn prepare(&self, request: &Request<'_>, engine: EngineKind) -> Result<Prepared, PromptError> {
        if let Some(ids) = request.input_ids(engine) {
            return Ok(Prepared::Ids { ids, unknown_tokens: 0 });
        }
        if request.kind() != RequestKind::Completion {
            return self.chat.draft(request, engine, self.encoder(engine)).map(Prepared::Text);
        }
        let Completion { first, other_tokens } = Completion::parse(request.raw("prompt"))?;
        Ok(match first {
            Single::Ids(ids) => Prepared::Ids { ids, unknown_tokens: other_tokens },
            Single::Text(text) => Prepared::Text(Draft {
                text,
                special_tokens: adds_special_tokens(request, engine),
                unknown_tokens: other_tokens,
                ..Draft::default()
            }),
        })
    }

    fn cached_view(
        &self,
        draft: &Draft,
        layout: Layout,
        namespace: Namespace,
        request: &Request<'_>,
    ) -> Result<View, PromptError> {
        let (context_length, effort) = (request.context_length(), request.effort);
        let encoder = self.encoder(layout.engine());
        let salt = draft.tail.as_ref().and_then(Tail::salt);
        let mut chain = Chain::new(layout.block_size(), namespace, context_length);
        chain.leftover.extend(salt.into_iter().flatten());
        chain.leftover.extend_from_slice(opening(draft, encoder));
        self.cache.extend(&mut chain, encoder, &draft.text, effort)?;
        chain.leftover.extend_from_slice(closing(draft, encoder));
        if let Some(continuation) = &draft.continuation {
            effort.allow(continuation.len())?;
            chain.encode(encoder, continuation)?;
            chain.leftover.extend_from_slice(encoder.closing());
        }
        if chain.is_too_long() {
            return Ok(past_context(layout, context_length));
        }
        chain.hash_full_blocks();
        let Some(tail) = &draft.tail else {
            let tokens = saturate(chain.tokens() + draft.unknown_tokens);
            return Ok(View::new(layout, tokens, chain.hashes, fidelity(draft.unknown_tokens)));
        };

        // The last token before a medium may merge with what the template prints for the medium.
        let exact_tokens = if salt.is_some() { 0 } else { chain.tokens().saturating_sub(1) };
        for (made_up_ids, text) in tail.segments() {
            chain.leftover.extend(made_up_ids);
            chain.hash_full_blocks();
            self.cache.extend(&mut chain, encoder, text, effort)?;
            // The lengths of media are guesses, so this prompt may yet fit, and keeps its hashes.
            if chain.is_too_long() {
                break;
            }
        }
        let tokens = if chain.is_too_long() { context_length } else { chain.tokens() };
        let exact_blocks = saturate(exact_tokens) / layout.block_size().get();
        Ok(View::mixed(layout, saturate(tokens), chain.hashes, exact_blocks))
    }
}

impl Tokenize for Tokenizer {
    /// Requests of [`RequestKind::Other`] get the view of [`TextPrefix`].
    fn view(
        &self,
        request: &Request<'_>,
        layout: Layout,
        namespace: Namespace,
    ) -> Result<View, PromptError> {
        if request.kind() == RequestKind::Other {
            return Ok(TextPrefix::estimate(request, layout, namespace));
        }
        let context_length = request.context_length();
        match (self.prepare(request, layout.engine())?, Truncation::of(request, layout.engine())) {
            (Prepared::Text(draft), None) => self.cached_view(&draft, layout, namespace, request),
            (prepared, truncation) => {
                if let Prepared::Text(Draft { text, continuation, .. }) = &prepared {
                    request
                        .effort
                        .allow(text.len() + continuation.as_ref().map_or(0, String::len))?;
                }
                let (ids, unknown_tokens) =
                    ids(prepared, self.encoder(layout.engine()), truncation, context_length)?;
                if ids.len() > context_length {
                    return Ok(past_context(layout, context_length));
                }
                Ok(view_of_ids(&ids, unknown_tokens, layout, namespace))
            }
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

/// The view of a prompt that is longer than the context. The engine will refuse it or cut it in a way
/// of its own, so no block of it can be expected in a cache, and it costs a full context at most.
fn past_context(layout: Layout, context_length: usize) -> View {
    View::new(layout, saturate(context_length), [], Fidelity::Prefix)
}

/// The known ids, and an estimate of how many follow them. If there are more than `context_length`,
/// some from the middle may be missing: truncation keeps only one end or the other.
fn ids(
    prepared: Prepared,
    encoder: &Encoder,
    truncation: Option<Truncation>,
    context_length: usize,
) -> Result<(Vec<u32>, usize), PromptError> {
    let (mut ids, unknown_tokens) = match prepared {
        Prepared::Ids { ids, unknown_tokens } => (ids, unknown_tokens),
        Prepared::Text(draft) => {
            let mut ids = opening(&draft, encoder).to_vec();
            encoder.encode_ends_into(&draft.text, context_length, &mut ids)?;
            ids.extend_from_slice(closing(&draft, encoder));
            if let Some(continuation) = &draft.continuation {
                encoder.encode_ends_into(continuation, context_length, &mut ids)?;
                ids.extend_from_slice(encoder.closing());
            }
            if draft.tail.is_some() {
                ids.pop();
            }
            (ids, draft.unknown_tokens)
        }
    };
    if let Some(truncation) = truncation {
        truncation.apply(&mut ids);
    }
    Ok((ids, unknown_tokens))
}

fn opening<'a>(draft: &Draft, encoder: &'a Encoder) -> &'a [u32] {
    if draft.special_tokens { encoder.opening() } else { &[] }
}

fn closing<'a>(draft: &Draft, encoder: &'a Encoder) -> &'a [u32] {
    if draft.special_tokens && draft.tail.is_none() { encoder.closing() } else { &[] }
}

fn fidelity(unknown_tokens: usize) -> Fidelity {
    if unknown_tokens == 0 { Fidelity::Exact } else { Fidelity::Prefix }
}

/// The view of a prompt that opens with `ids` and goes on for about `unknown_tokens` more.
pub(crate) fn view_of_ids(
    ids: &[u32],
    unknown_tokens: usize,
    layout: Layout,
    namespace: Namespace,
) -> View {
    let hashes = hash_blocks(ids, layout.block_size(), namespace);
    View::new(layout, saturate(ids.len() + unknown_tokens), hashes, fidelity(unknown_tokens))
}
