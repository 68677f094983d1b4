//! Names for requests, workers, pools and engines.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// A candidate's place in its pool's flat arrays.
///
/// Slots are dense: a pool hands out the lowest free one, and reuses it after its holder has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(u32);

impl Slot {
    /// The slot at `index`.
    pub const fn new(index: u32) -> Self {
        Self(index)
    }

    /// The slot's position in a per-slot array.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where a request can be sent: one data-parallel rank of a worker.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    worker: Arc<str>,
    dp_rank: u32,
}

impl Target {
    /// Rank `dp_rank` of the worker named `worker`. Without data parallelism the rank is 0.
    pub fn new(worker: impl Into<Arc<str>>, dp_rank: u32) -> Self {
        Self { worker: worker.into(), dp_rank }
    }

    /// The worker's name.
    pub fn worker(&self) -> &str {
        &self.worker
    }

    /// The data-parallel rank.
    pub fn dp_rank(&self) -> u32 {
        self.dp_rank
    }
}

/// The id that joins a request's log rows, decisions and reply.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(Arc<str>);

impl RequestId {
    /// Wraps `id` as it is.
    pub fn new(id: impl Into<Arc<str>>) -> Self {
        Self(id.into())
    }

    /// The id of a query that has none: `-`.
    pub fn anonymous() -> Self {
        Self::new("-")
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The part of a request that a pool's workers serve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PoolRole {
    /// Both prefill and decode.
    #[default]
    Aggregated,
    /// The prompt alone; the KV cache then moves to a decode worker.
    Prefill,
    /// The output.
    Decode,
}

impl PoolRole {
    /// The role's name in flags, logs and the admin API.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Aggregated => "aggregated",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

/// The inference server behind a worker's URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum EngineKind {
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// llama.cpp's server.
    LlamaCpp,
    /// Any other server of the OpenAI API.
    Generic,
}

impl EngineKind {
    /// The engine's name in flags, logs and the admin API.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::LlamaCpp => "llamacpp",
            Self::Generic => "generic",
        }
    }
}

/// A name that is not one of the known ones.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{given:?} is not one of: {known}")]
pub struct UnknownName {
    given: String,
    known: String,
}

/// Implements `Display` and `FromStr` from a type's `as_str`.
macro_rules! named {
    ($kind:ident: $($variant:ident),+) => {
        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl FromStr for $kind {
            type Err = UnknownName;

            fn from_str(name: &str) -> Result<Self, UnknownName> {
                let all = [$(Self::$variant),+];
                all.into_iter().find(|one| one.as_str().eq_ignore_ascii_case(name)).ok_or_else(|| {
                    UnknownName { given: name.to_owned(), known: all.map(Self::as_str).join(", ") }
                })
            }
        }
    };
}

named!(PoolRole: Aggregated, Prefill, Decode);
named!(EngineKind: Vllm, Sglang, LlamaCpp, Generic);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_in_any_case_and_a_wrong_one_lists_the_right_ones() {
        assert_eq!("vLLM".parse(), Ok(EngineKind::Vllm));
        assert_eq!(
            "both".parse::<PoolRole>().unwrap_err().to_string(),
            r#""both" is not one of: aggregated, prefill, decode"#
        );
    }
}
