//! The replies of `/v1/messages`.
//!
//! In a stream, vLLM first gives the whole prompt as `input_tokens`, and divides it up only at the
//! end. The other engines divide it up in `message_start`, and end with the output's length alone.

use std::ops::Range;

use serde_json::{Value, json};
use warmlane_core::EngineKind;

use super::{Envelope, Format, Generation, write_named};
use crate::server::failure::Failure;
use crate::server::text::text;

pub(in crate::server) struct MessagesFormat {
    envelope: Envelope,
    is_vllm: bool,
}

impl MessagesFormat {
    pub(in crate::server) fn new(envelope: Envelope) -> Self {
        Self { is_vllm: envelope.engine == EngineKind::Vllm, envelope }
    }

    /// A message that has no content yet.
    fn message(&self, usage: Value) -> Value {
        json!({
            "id": self.envelope.id,
            "type": "message",
            "role": "assistant",
            "content": [],
            "model": self.envelope.model,
            "usage": usage,
        })
    }

    /// The usage in which the counts of input add up to the prompt's length.
    fn usage(&self, generation: &Generation, output_tokens: u32) -> Value {
        let mut usage = json!({ "output_tokens": output_tokens });
        let mut rest = generation.call.prompt_tokens();
        if self.envelope.reports_cached {
            let cached = generation.cached_tokens;
            if cached > 0 || self.envelope.engine != EngineKind::Sglang {
                usage["cache_read_input_tokens"] = json!(cached);
                rest -= cached;
            }
            if self.is_vllm {
                let written = self.envelope.cache_write_tokens(generation);
                usage["cache_creation_input_tokens"] = json!(written);
                rest -= written;
            }
        }
        usage["input_tokens"] = json!(rest);
        usage
    }
}

impl Format for MessagesFormat {
    fn whole(&self, generation: &Generation, kv_transfer_params: Value) -> Value {
        let output = generation.call.output_tokens;
        let mut message = self.message(self.usage(generation, output));
        message["content"] = json!([{ "type": "text", "text": text(0, 0..output) }]);
        message["stop_reason"] = json!(stop_reason(generation));
        if !kv_transfer_params.is_null() {
            message["kv_transfer_params"] = kv_transfer_params;
        }
        message
    }

    fn write_failure(&mut self, out: &mut String, failure: &Failure) {
        if self.envelope.engine == EngineKind::Sglang {
            let message = self.message(json!({ "input_tokens": 0, "output_tokens": 0 }));
            write_named(out, &json!({ "type": "message_start", "message": message }));
            write_named(out, &failure.anthropic());
            write_named(out, &json!({ "type": "message_stop" }));
        } else {
            write_named(out, &failure.anthropic());
        }
    }

    fn write_opening(&mut self, out: &mut String, generation: &Generation) {
        let mut message = self.message(self.usage(generation, 0));
        if self.is_vllm {
            let prompt = generation.call.prompt_tokens();
            message["usage"] = json!({ "input_tokens": prompt, "output_tokens": 0 });
            message["stop_reason"] = Value::Null;
            message["stop_sequence"] = Value::Null;
        }
        write_named(out, &json!({ "type": "message_start", "message": message }));
        let block = json!({ "type": "text", "text": "" });
        let start = json!({ "type": "content_block_start", "index": 0, "content_block": block });
        write_named(out, &start);
    }

    fn write_tokens(&mut self, out: &mut String, _: &Generation, _: usize, tokens: Range<u32>) {
        let delta = json!({ "type": "text_delta", "text": text(0, tokens) });
        write_named(out, &json!({ "type": "content_block_delta", "index": 0, "delta": delta }));
    }

    fn write_closing(&mut self, out: &mut String, generation: &Generation) {
        let output = generation.call.output_tokens;
        let mut delta = json!({ "stop_reason": stop_reason(generation) });
        let mut usage = json!({ "output_tokens": output });
        if self.is_vllm {
            delta["stop_sequence"] = Value::Null;
            usage = self.usage(generation, output);
        }
        write_named(out, &json!({ "type": "content_block_stop", "index": 0 }));
        write_named(out, &json!({ "type": "message_delta", "delta": delta, "usage": usage }));
        write_named(out, &json!({ "type": "message_stop" }));
    }
}

fn stop_reason(generation: &Generation) -> &'static str {
    if generation.call.limited { "max_tokens" } else { "end_turn" }
}
