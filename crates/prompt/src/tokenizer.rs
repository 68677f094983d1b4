//! A model's tokenizer and chat template, applied to requests.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use warmlane_core::{EngineKind, Fidelity, Layout, Namespace, View, hash_blocks};

use crate::cache::{Cache, Chain};
use crate::chat::ChatFormat;
use crate::completion::{Completion, Single};
use crate::config::Config;
use crate::draft::{Draft, Truncation, saturate};
use crate::encoder::Encoder;
use crate::files::Files;
use crate::{LoadError, PromptError, Request, RequestKind, TextPrefix, Tokenize, builtin};

/// Enough for some ten million tokens of long messages in blocks of 16.
const DEFAULT_CACHE_BYTES: usize = 8 << 20;

/// A model's tokenizer and chat template, with a cache of the conversations that it has seen.
///
/// A batch of completions is represented by its first prompt, and a chat with images by its text up
/// to the first of them. Their views are [`Fidelity::Prefix`], with the length of the whole.
pub struct Tokenizer {
    encoder: Arc<Encoder>,
    chat: ChatFormat,
    cache: Cache,
}

enum Prepared {
    Text(Draft),
    Ids { ids: Vec<u32>, unknown_tokens: usize },
}

impl Tokenizer {
    /// Loads `tokenizer.json` from a model's folder, with the configuration and templates beside it.
    pub fn from_dir(dir: &Path) -> Result<Self, LoadError> {
        Self::from_files(&Files::read(dir)?)
    }

    /// A small tokenizer for English with a ChatML template, for simulated engines and tests.
    pub fn builtin() -> Self {
        Self::new(builtin::encoder(), builtin::config())
    }

    pub(crate) fn from_files(files: &Files) -> Result<Self, LoadError> {
        let config = Config::read(files)?;
        Ok(Self::new(Arc::new(Encoder::load(files.tokenizer()?, &config)?), config))
    }

    fn new(encoder: Arc<Encoder>, config: Config) -> Self {
        Self { encoder, chat: ChatFormat::new(config), cache: Cache::new(DEFAULT_CACHE_BYTES) }
    }

    /// Bounds the cache of known conversations, which is 8 MiB by default. Zero turns it off.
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

    /// Fails if the chat template is missing or does not compile. Completions work without one.
    pub fn check_template(&self) -> Result<(), PromptError> {
        self.chat.check()
    }

    /// The ids of plain text, without the marks that the tokenizer puts around a completion.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, PromptError> {
        let mut ids = Vec::new();
        self.encoder.encode_into(text, &mut ids)?;
        Ok(ids)
    }

    /// The text that `engine` will encode for `request`.
    pub fn render(&self, request: &Request<'_>, engine: EngineKind) -> Result<String, PromptError> {
        match self.prepare(request, engine)? {
            Prepared::Text(draft) => Ok(draft.text + &draft.continuation.unwrap_or_default()),
            Prepared::Ids { .. } => Err(PromptError::invalid("prompt", "is token ids, not text")),
        }
    }

    /// The ids that `engine` will see for `request`, as far as they are known. Uses no cache.
    pub fn token_ids(
        &self,
        request: &Request<'_>,
        engine: EngineKind,
    ) -> Result<Vec<u32>, PromptError> {
        let prepared = self.prepare(request, engine)?;
        Ok(self.ids(prepared, truncation(request, engine))?.0)
    }

    fn prepare(&self, request: &Request<'_>, engine: EngineKind) -> Result<Prepared, PromptError> {
        match request.kind() {
            RequestKind::Chat => {
                self.chat.draft(request, engine, &self.encoder).map(Prepared::Text)
            }
            RequestKind::Completion => {
                let Completion { first, other_tokens } = Completion::parse(request.raw("prompt"))?;
                let special_tokens =
                    !follows_vllm(engine) || request.flag("add_special_tokens").unwrap_or(true);
                Ok(match first {
                    Single::Ids(ids) => Prepared::Ids { ids, unknown_tokens: other_tokens },
                    Single::Text(text) => Prepared::Text(Draft {
                        text,
                        special_tokens,
                        unknown_tokens: other_tokens,
                        ..Draft::default()
                    }),
                })
            }
            RequestKind::Other => Err(PromptError::Unsupported),
        }
    }

    /// The known ids, and an estimate of how many follow them.
    fn ids(
        &self,
        prepared: Prepared,
        truncation: Option<Truncation>,
    ) -> Result<(Vec<u32>, usize), PromptError> {
        let (mut ids, unknown_tokens) = match prepared {
            Prepared::Ids { ids, unknown_tokens } => (ids, unknown_tokens),
            Prepared::Text(draft) => {
                let mut ids = self.opening(&draft).to_vec();
                self.encoder.encode_into(&draft.text, &mut ids)?;
                self.close(&draft, &mut ids)?;
                if draft.cut {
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

    fn opening(&self, draft: &Draft) -> &[u32] {
        if draft.special_tokens { self.encoder.opening() } else { &[] }
    }

    /// Appends whatever follows the text of `draft`.
    fn close(&self, draft: &Draft, ids: &mut Vec<u32>) -> Result<(), PromptError> {
        if draft.special_tokens && !draft.cut {
            ids.extend_from_slice(self.encoder.closing());
        }
        if let Some(continuation) = &draft.continuation {
            self.encoder.encode_into(continuation, ids)?;
            ids.extend_from_slice(self.encoder.closing());
        }
        Ok(())
    }

    fn cached_view(
        &self,
        draft: &Draft,
        layout: Layout,
        namespace: Namespace,
    ) -> Result<View, PromptError> {
        let mut chain = Chain::new(layout.block_size(), namespace);
        chain.leftover.extend_from_slice(self.opening(draft));
        self.cache.extend(&mut chain, &self.encoder, &draft.text)?;
        self.close(draft, &mut chain.leftover)?;
        chain.settle();
        let mut known = chain.tokens();
        if draft.cut {
            known = known.saturating_sub(1);
            chain.hashes.truncate(known / layout.block_size().get() as usize);
        }
        let tokens = saturate(known + draft.unknown_tokens);
        Ok(View::new(layout, tokens, chain.hashes, fidelity(draft.unknown_tokens)))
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
        match (self.prepare(request, layout.engine())?, truncation(request, layout.engine())) {
            (Prepared::Text(draft), None) => self.cached_view(&draft, layout, namespace),
            (prepared, truncation) => {
                let (ids, unknown_tokens) = self.ids(prepared, truncation)?;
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

/// Servers of no known kind are taken for vLLM, whose rules are those of `transformers`.
fn follows_vllm(engine: EngineKind) -> bool {
    !matches!(engine, EngineKind::Sglang | EngineKind::LlamaCpp)
}

fn truncation(request: &Request<'_>, engine: EngineKind) -> Option<Truncation> {
    Truncation::of(request).filter(|_| follows_vllm(engine))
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
