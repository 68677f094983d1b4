//! Why a prompt or a tokenizer could not be read.

use std::error::Error;
use std::io;
use std::path::PathBuf;

/// Why a request could not be tokenized. The engine may still accept it.
///
/// No message quotes the prompt, so all are safe to log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PromptError {
    /// A field of the request has a shape that engines refuse.
    #[error("`{field}` {problem}")]
    Invalid {
        /// The top-level field.
        field: &'static str,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// The model has no chat template.
    #[error("the model has no chat template")]
    NoTemplate,
    /// The chat template does not compile, refused the conversation or outran its bounds.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// The tokenizer could not encode the text.
    #[error("the tokenizer could not encode the prompt")]
    Encode,
    /// Tokenizing the request would take too much memory.
    #[error("a message, or a word in it, is too long to tokenize")]
    TooLong,
    /// The request is of a kind or a form whose token ids cannot be learned this way.
    #[error("requests of this kind cannot be tokenized")]
    Unsupported,
    /// The request brings a template of its own. Running a client's code is left to the engine.
    #[error("the request brings its own chat template, which only the engine renders")]
    OwnTemplate,
    /// The request has images, audio or video, which an engine would fetch and process to answer.
    #[error("the request has media, so the engine is not asked for its tokens")]
    Media,
    /// The prompt takes more than the [`Effort`](crate::Effort) that was allowed.
    #[error("the prompt takes more work than is allowed here")]
    NeedsMoreEffort,
}

impl PromptError {
    pub(crate) const fn invalid(field: &'static str, problem: &'static str) -> Self {
        Self::Invalid { field, problem }
    }
}

/// Why a tokenizer could not be found or loaded. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The name is neither a folder nor a hub id.
    #[error("{0:?} is neither a folder on this machine nor a hub id such as `owner/model`")]
    BadName(String),
    /// The revision is not the name of a branch, a tag or a commit.
    #[error("{0:?} is not the name of a branch, a tag or a commit on the hub")]
    BadRevision(String),
    /// The model is not on this machine, and downloads are off.
    #[error(
        "{0:?} is not in the local hub cache, and HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE) forbids a download"
    )]
    Offline(String),
    /// The folder or the hub has no `tokenizer.json`.
    #[error("{0} has no tokenizer.json")]
    NoTokenizer(String),
    /// A download failed.
    #[error("cannot download {file} of {model} (a gated model needs HF_TOKEN): {cause}")]
    Download {
        /// The hub id.
        model: String,
        /// The file's name.
        file: &'static str,
        /// What the [`Download`](crate::Download) reported.
        cause: Box<dyn Error + Send + Sync>,
    },
    /// A file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file or folder.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },
    /// A file's content is malformed or unsupported.
    #[error("cannot use {file}: {problem}")]
    Content {
        /// The file's name.
        file: String,
        /// What is wrong with it.
        problem: String,
    },
}

impl LoadError {
    pub(crate) fn content(file: &str, problem: impl ToString) -> Self {
        Self::Content { file: file.to_owned(), problem: problem.to_string() }
    }
}
