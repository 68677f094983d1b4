//! What the router changes in a reply, and how it takes the counts there.

/// What to change in a reply on its way to the client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplyEdits {
    /// Drop the last event of a stream, which holds only usage.
    pub drop_final_usage: bool,
    /// Take `usage` out of the events that have choices.
    pub drop_running_usage: bool,
    /// Take llama.cpp's `timings` out of all events but a choice's last.
    pub drop_running_timings: bool,
    /// Report this many cached tokens in place of the engine's figure.
    pub cached_tokens: Option<u32>,
    pub(crate) cache_figure: CacheFigure,
}

/// How to take a reply's count of cached tokens. This changes no byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CacheFigure {
    #[default]
    AsReported,
    AbsentOnAMiss,
    /// The request made the engine pass over its cache, so the count says nothing of that.
    Meaningless,
}
