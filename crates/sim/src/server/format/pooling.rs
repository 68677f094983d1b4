//! The replies to requests to embed, rerank and score, in vLLM's format on every engine.
//!
//! The numbers come from a hash of the prompt, so equal prompts get equal ones.

use serde_json::{Value, json};

use super::{Envelope, Format, Generation};
use crate::server::api::Api;
use crate::server::body::Body;

pub(in crate::server) struct PoolingFormat {
    envelope: Envelope,
    /// The texts to rerank, which the reply repeats.
    documents: Value,
}

impl PoolingFormat {
    pub(in crate::server) fn new(envelope: Envelope, body: &Body<'_>) -> Self {
        Self { envelope, documents: body.value("documents").clone() }
    }
}

impl Format for PoolingFormat {
    fn whole(&self, Generation { call, .. }: &Generation, _: Value) -> Value {
        let hashes = call.prompts.iter().map(|prompt| prompt.content_hash().to_bits());
        let mut hashes: Vec<_> = hashes.enumerate().collect();
        let api = self.envelope.api;
        if api == Api::Rerank {
            hashes.sort_by_key(|(_, hash)| std::cmp::Reverse(*hash));
        }
        let entry = |(index, hash): (usize, u64)| {
            let score = hash as f64 / u64::MAX as f64;
            match api {
                Api::Rerank => {
                    let document = json!({ "text": self.documents[index] });
                    json!({ "index": index, "document": document, "relevance_score": score })
                }
                Api::Score => json!({ "index": index, "object": "score", "score": score }),
                _ => {
                    let vector =
                        hash.to_le_bytes().map(|byte| f64::from(byte.cast_signed()) / 128.0);
                    json!({ "index": index, "object": "embedding", "embedding": vector })
                }
            }
        };
        let entries: Value = hashes.into_iter().map(entry).collect();
        let tokens = call.prompt_tokens();
        let mut reply = json!({
            "id": self.envelope.id,
            "model": self.envelope.model,
            "usage": { "prompt_tokens": tokens, "total_tokens": tokens },
        });
        if api == Api::Rerank {
            reply["results"] = entries;
        } else {
            reply["object"] = json!("list");
            reply["created"] = json!(self.envelope.created);
            reply["data"] = entries;
        }
        reply
    }
}
