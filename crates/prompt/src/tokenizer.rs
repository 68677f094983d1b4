//! A model's tokenizer and chat template, applied to requests.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use warmlane_core::{EngineKind, Layout, Namespace, View};

use crate::cache::Cache;
use crate::chat::ChatFormat;
use crate::completion::{Completion, Single, adds_special_tokens};
use crate::config::Config;
use crate::draft::{Draft, Truncation};
use crate::encoder::{Encoder, Encoders};
use crate::files::Files;
use crate::viewer::{Unfinished, Viewer, ids};
use crate::{Effort, LoadError, PromptError, Request, RequestKind, Tokenize, builtin};

/// Enough for 300 conversations of 100,000 tokens in blocks of 16 that are all in use at once.
const DEFAULT_CACHE_BYTES: usize = 64 << 20;

/// A model's tokenizer and chat template, with a cache of the conversations that it has seen.
///
/// A batch of completions is represented by its first prompt: its view is
/// [`Prefix`](warmlane_core::Fidelity::Prefix), with the length of the whole.
/// The view of a conversation with images, audio or video is
/// [`Mixed`](warmlane_core::Fidelity::Mixed): exact up to the first of them, and a chain of content
/// hashes after it.
pub struct Tokenizer {
    encoders: Arc<Encoders>,
    pub(crate) chat: ChatFormat,
    pub(crate) cache: Cache,
}

pub(crate) enum Prepared {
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
        // Bookmarks stand for text that the earlier template printed.
        self.cache = self.cache.emptied();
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

    pub(crate) fn prepare(
        &self,
        request: &Request<'_>,
        engine: EngineKind,
    ) -> Result<Prepared, PromptError> {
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
}

impl Tokenize for Tokenizer {
    /// Requests of [`RequestKind::Other`] get the view of [`TextPrefix`](crate::TextPrefix).
    fn view(
        &self,
        request: &Request<'_>,
        layout: Layout,
        namespace: Namespace,
    ) -> Result<View, PromptError> {
        self.view_within(request, layout, namespace, Effort::default(), &mut Unfinished::default())
    }

    fn view_within(
        &self,
        request: &Request<'_>,
        layout: Layout,
        namespace: Namespace,
        effort: Effort,
        unfinished: &mut Unfinished,
    ) -> Result<View, PromptError> {
        let encoder = self.encoder(layout.engine());
        Viewer { tokenizer: self, encoder, request, layout, namespace, effort }.view(unfinished)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
