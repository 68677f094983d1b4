//! Turns a chat, completion, Messages or Responses request into the token ids that the engine will
//! see.
//!
//! A [`Tokenizer`] renders a chat with the model's own template, by the rules of the engine that
//! will serve it, and hashes the tokens into a [`View`]. [`TextPrefix`] stands in where there is no
//! tokenizer, [`tokenize_body`] asks the engine instead, and [`locate`] finds a model's files.
//!
//! ```
//! use warmlane_prompt::warmlane_core::{BlockSize, EngineKind, Fidelity, Layout, Namespace};
//! use warmlane_prompt::{Request, RequestKind, Tokenize, Tokenizer};
//!
//! let fields = [("messages", r#"[{"role": "user", "content": "Hello"}]"#)];
//! let request = Request::new(RequestKind::Chat, &fields);
//! let tokenizer = Tokenizer::builtin();
//!
//! let text = tokenizer.render(&request, EngineKind::Vllm)?;
//! assert_eq!(text, "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n");
//!
//! let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
//! let view = tokenizer.view(&request, layout, Namespace::BASE)?;
//! assert_eq!(view.tokens() as usize, tokenizer.encode(&text)?.len());
//! assert_eq!(view.fidelity(), Fidelity::Exact);
//! # Ok::<(), warmlane_prompt::PromptError>(())
//! ```

mod bookmark;
mod builtin;
mod cache;
mod chain;
mod chat;
mod completion;
mod config;
mod draft;
mod effort;
mod encoder;
mod error;
mod files;
mod hub;
mod input;
mod json;
mod media;
mod request;
mod settings;
mod template;
mod text_prefix;
mod tokenize_body;
mod tokenizer;
mod viewer;

use warmlane_core::{Layout, Namespace, View};

/// Implement [`Download`] under this attribute.
pub use async_trait::async_trait;
pub use builtin::BUILTIN_MODEL;
pub use effort::Effort;
pub use error::{LoadError, PromptError};
pub use hub::{Download, Hub, Source, locate};
pub use request::{Request, RequestKind};
pub use settings::{EngineSettings, InlineSystem};
pub use text_prefix::TextPrefix;
pub use tokenize_body::tokenize_body;
pub use tokenizer::Tokenizer;
pub use viewer::Unfinished;
pub use warmlane_core;

/// Says how a request's prompt looks to a worker.
pub trait Tokenize: Send + Sync {
    /// The prompt as workers with `layout` will cache it under `namespace`.
    ///
    /// The work grows with the prompt: run a large one off the threads that relay streams.
    ///
    /// # Errors
    ///
    /// Fails if the prompt cannot be tokenized here. The engine may still accept the request.
    fn view(
        &self,
        request: &Request<'_>,
        layout: Layout,
        namespace: Namespace,
    ) -> Result<View, PromptError>;

    /// Like [`view`](Self::view), but with no more than so much `effort`. Start each request with a
    /// new `unfinished`, and pass that again with more effort. By default, only the request's size is
    /// held to the bounds.
    ///
    /// # Errors
    ///
    /// Fails with [`NeedsMoreEffort`](PromptError::NeedsMoreEffort), or where `view` would.
    fn view_within(
        &self,
        request: &Request<'_>,
        layout: Layout,
        namespace: Namespace,
        effort: Effort,
        _unfinished: &mut Unfinished,
    ) -> Result<View, PromptError> {
        effort.allow_reading(request)?;
        self.view(request, layout, namespace)
    }
}
