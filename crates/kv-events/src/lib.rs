//! Follows the KV-cache events of vLLM and SGLang.
//!
//! [`follow`] subscribes to one engine's event socket and hands a [`Sink`] each batch once and in
//! order, through gaps, disconnects and restarts. A [`Decoder`] alone turns the payload of any
//! release into [`CacheEvent`](warmlane_core::CacheEvent)s:
//!
//! ```
//! use warmlane_kv_events::warmlane_core::{CacheEvent, EngineKind};
//! use warmlane_kv_events::Decoder;
//!
//! // The msgpack for `[0, [["AllBlocksCleared"]], 3]`.
//! let payload = b"\x93\x00\x91\x91\xb0AllBlocksCleared\x03";
//! let batch = Decoder::new(EngineKind::Vllm).decode(payload)?;
//!
//! assert_eq!(batch.events, [CacheEvent::Cleared]);
//! assert_eq!(batch.dp_rank, Some(3));
//! # Ok::<(), warmlane_kv_events::DecodeError>(())
//! ```

mod decode;
mod follow;
mod sink;

pub use decode::{Batch, DecodeError, Decoder, MAX_PAYLOAD_BYTES};
pub use follow::{Source, follow};
pub use sink::{Cursor, Notice, Reset, Sink};
pub use warmlane_core;
