//! The replies of `/v1/responses`.

use std::ops::Range;

use serde_json::{Value, json};
use warmlane_core::EngineKind;

use super::{Envelope, Format, Generation, random_id, write_named};
use crate::server::body::Body;
use crate::server::failure::Failure;
use crate::server::text::text;

/// The request's fields that both engines repeat in the response, as null if they are absent.
const REPEATED: &str = "instructions max_output_tokens metadata previous_response_id reasoning \
                        temperature text top_p user";
/// The further ones that vLLM repeats.
const REPEATED_BY_VLLM: &str = "frequency_penalty max_tool_calls presence_penalty prompt \
                                prompt_cache_key prompt_cache_options prompt_cache_retention \
                                safety_identifier top_logprobs";
/// vLLM's own fields, which are null unless a feature fills them.
const VLLM_EXTENSIONS: &str =
    "ec_transfer_params input_messages kv_transfer_params output_messages";

pub(in crate::server) struct ResponsesFormat {
    envelope: Envelope,
    is_vllm: bool,
    /// The response as it is before any output.
    in_progress: Value,
    item_id: String,
    events_written: u64,
}

impl ResponsesFormat {
    pub(in crate::server) fn new(envelope: Envelope, body: &Body<'_>) -> Self {
        let is_vllm = envelope.engine == EngineKind::Vllm;
        let given_or =
            |name, default| if body.has(name) { body.value(name).clone() } else { default };
        let tool_choice = if is_vllm && !body.has("tools") { "none" } else { "auto" };
        let mut object = json!({
            "id": envelope.id,
            "object": "response",
            "created_at": envelope.created,
            "model": envelope.model,
            "status": "in_progress",
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "parallel_tool_calls": given_or("parallel_tool_calls", json!(true)),
            "tool_choice": given_or("tool_choice", json!(tool_choice)),
            "tools": given_or("tools", json!([])),
            "truncation": given_or("truncation", json!("disabled")),
        });
        for name in REPEATED.split(' ') {
            object[name] = body.value(name).clone();
        }
        if is_vllm {
            for name in REPEATED_BY_VLLM.split(' ') {
                object[name] = body.value(name).clone();
            }
            for name in VLLM_EXTENSIONS.split(' ') {
                object[name] = Value::Null;
            }
            object["background"] = given_or("background", json!(false));
            object["service_tier"] = given_or("service_tier", json!("auto"));
        } else {
            object["error"] = Value::Null;
            object["store"] = given_or("store", json!(true));
        }
        let item_id = format!("msg_{}", random_id());
        Self { envelope, is_vllm, in_progress: object, item_id, events_written: 0 }
    }

    /// The one output item.
    fn item(&self, status: &str, parts: &[Value]) -> Value {
        json!({
            "id": self.item_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": parts,
            "phase": if self.is_vllm { None } else { Some("final_answer") },
        })
    }

    fn usage(&self, generation: &Generation) -> Value {
        let (input, output) = (generation.call.prompt_tokens(), generation.call.output_tokens);
        let mut usage = json!({
            "input_tokens": input,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output,
            "output_tokens_details": { "reasoning_tokens": 0 },
            "total_tokens": input + u64::from(output),
        });
        if self.is_vllm {
            let details = &mut usage["input_tokens_details"];
            details["cache_write_tokens"] = json!(self.envelope.cache_write_tokens(generation));
            details["input_tokens_per_turn"] = json!([]);
            details["cached_tokens_per_turn"] = json!([]);
            let details = &mut usage["output_tokens_details"];
            details["tool_output_tokens"] = json!(0);
            details["output_tokens_per_turn"] = json!([]);
            details["tool_output_tokens_per_turn"] = json!([]);
        }
        if !self.envelope.reports_cached {
            // SGLang's count is then 0, which a client cannot tell from a miss.
            let unreported = json!({ "cached_tokens": 0, "cache_write_tokens": 0 });
            let is_sglang = self.envelope.engine == EngineKind::Sglang;
            usage["input_tokens_details"] = if is_sglang { unreported } else { Value::Null };
        }
        usage
    }

    /// Numbers `event`, and writes it as one of the type `response.{kind}`.
    fn write(&mut self, out: &mut String, kind: &str, mut event: Value) {
        event["sequence_number"] = json!(self.events_written);
        event["type"] = json!(format!("response.{kind}"));
        self.events_written += 1;
        write_named(out, &event);
    }

    /// Writes an event about the output item's one part.
    fn write_about_part(&mut self, out: &mut String, kind: &str, mut event: Value) {
        event["item_id"] = json!(self.item_id);
        event["output_index"] = json!(0);
        event["content_index"] = json!(0);
        self.write(out, kind, event);
    }
}

impl Format for ResponsesFormat {
    fn whole(&self, generation: &Generation, kv_transfer_params: Value) -> Value {
        let call = &generation.call;
        let status = if call.limited { "incomplete" } else { "completed" };
        // SGLang calls the item completed even if the response is not.
        let item_status = if self.is_vllm { status } else { "completed" };
        let mut object = self.in_progress.clone();
        object["status"] = json!(status);
        object["output"] =
            json!([self.item(item_status, &[part(&text(0, 0..call.output_tokens))])]);
        object["usage"] = self.usage(generation);
        if call.limited {
            object["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        if self.is_vllm {
            object["kv_transfer_params"] = kv_transfer_params;
        }
        object
    }

    fn queued(&self) -> Value {
        let mut object = self.in_progress.clone();
        object["status"] = json!("queued");
        object
    }

    fn write_preamble(&mut self, out: &mut String) {
        for kind in ["created", "in_progress"] {
            self.write(out, kind, json!({ "response": self.in_progress }));
        }
    }

    fn write_failure(&mut self, out: &mut String, failure: &Failure) {
        let mut object = self.in_progress.clone();
        mark_failed(&mut object, &failure.message);
        self.write(out, "failed", json!({ "response": object }));
    }

    fn write_opening(&mut self, out: &mut String, _: &Generation) {
        let item = self.item("in_progress", &[]);
        self.write(out, "output_item.added", json!({ "item": item, "output_index": 0 }));
        self.write_about_part(out, "content_part.added", json!({ "part": part("") }));
    }

    fn write_tokens(&mut self, out: &mut String, _: &Generation, _: usize, tokens: Range<u32>) {
        let event = json!({ "delta": text(0, tokens), "logprobs": [] });
        self.write_about_part(out, "output_text.delta", event);
    }

    fn write_closing(&mut self, out: &mut String, generation: &Generation) {
        let object = self.whole(generation, Value::Null);
        let item = &object["output"][0];
        let part = &item["content"][0];
        let done = json!({ "text": part["text"], "logprobs": [] });
        self.write_about_part(out, "output_text.done", done);
        self.write_about_part(out, "content_part.done", json!({ "part": part }));
        self.write(out, "output_item.done", json!({ "item": item, "output_index": 0 }));
        let status = object["status"].as_str().unwrap_or_default();
        self.write(out, status, json!({ "response": object }));
    }
}

fn part(text: &str) -> Value {
    json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": null })
}

/// Ends a response with an error. As on SGLang, the code blames the server whatever the cause.
pub(in crate::server) fn mark_failed(object: &mut Value, message: &str) {
    object["status"] = json!("failed");
    object["error"] = json!({ "code": "server_error", "message": message });
}
