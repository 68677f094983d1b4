//! Replies, in the formats of each route and engine.

use std::fmt::Write;
use std::ops::Range;

use serde_json::{Value, json};
use warmlane_core::{ContentHash, EngineKind};

use super::ServerConfig;
use super::call::{Api, Call};
use super::process::unix_time;

/// What the model says, a word a token and over again. Choice `n` begins at word `n`.
const WORDS: [&str; 24] = [
    "This",
    "reply",
    "comes",
    "from",
    "a",
    "simulated",
    "engine,",
    "which",
    "keeps",
    "real",
    "prefix",
    "caches",
    "and",
    "takes",
    "plausible",
    "time,",
    "but",
    "has",
    "no",
    "model",
    "to",
    "answer",
    "your",
    "question.",
];

fn words(choice: usize, tokens: Range<u32>) -> impl Iterator<Item = usize> {
    tokens.map(move |token| (choice + token as usize) % WORDS.len())
}

pub(super) fn token_ids(choice: usize, tokens: Range<u32>) -> impl Iterator<Item = u32> {
    words(choice, tokens).map(|word| 100 + word as u32)
}

fn text(choice: usize, tokens: Range<u32>) -> String {
    let spaces = tokens.clone().map(|token| if token == 0 { "" } else { " " });
    spaces.zip(words(choice, tokens)).flat_map(|(space, word)| [space, WORDS[word]]).collect()
}

pub(super) struct Wording {
    pub(super) call: Call,
    pub(super) cached_tokens: u64,
    engine: EngineKind,
    reports_cached: bool,
    id: String,
    created: u64,
    /// Every chat or completion event up to its choices. Tokens are many, so their events are
    /// written as text and never built as values.
    event_head: String,
}

impl Wording {
    pub(super) fn new(call: Call, config: &ServerConfig) -> Self {
        let (prefix, object) = match call.api {
            Api::Chat => ("chatcmpl-", "chat.completion.chunk"),
            Api::Completion => ("cmpl-", "text_completion"),
            Api::Responses => ("resp_", ""),
            Api::Messages => ("msg_", ""),
            Api::Embeddings => ("embd-", ""),
        };
        let (id, created) = (format!("{prefix}{}", call.id), unix_time().as_secs());
        let event_head = format!(
            r#"data: {{"id":{},"object":"{object}","created":{created},"model":{},"choices":["#,
            json!(id),
            json!(call.model),
        );
        let (engine, reports_cached) = (config.engine, config.report_cached_tokens);
        Self { call, cached_tokens: 0, engine, reports_cached, id, created, event_head }
    }

    /// The reply to a request that is not streamed.
    pub(super) fn whole(&self, kv_transfer_params: Value) -> Value {
        let call = &self.call;
        let (object, choice): (_, fn(String) -> _) = match call.api {
            Api::Chat => (
                "chat.completion",
                |text| json!({ "message": { "role": "assistant", "content": text } }),
            ),
            Api::Completion => ("text_completion", |text| json!({ "text": text })),
            Api::Responses => return self.response(true),
            Api::Messages => return self.message(true),
            Api::Embeddings => return self.embeddings(),
        };
        let choices = (0..call.choices()).map(|index| {
            let mut choice = choice(text(index, 0..call.output_tokens));
            choice["index"] = json!(index);
            choice["logprobs"] = Value::Null;
            choice["finish_reason"] = json!(self.finish_reason());
            if call.return_token_ids {
                choice["token_ids"] = token_ids(index, 0..call.output_tokens).collect();
                if call.api == Api::Completion {
                    choice["prompt_token_ids"] = json!(call.prompt_of(index));
                }
            }
            choice
        });
        let mut reply = json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": call.model,
            "choices": choices.collect::<Value>(),
            "usage": self.usage(),
        });
        if call.return_token_ids && call.api == Api::Chat {
            reply["prompt_token_ids"] = json!(call.prompt_of(0));
        }
        match self.engine {
            EngineKind::Vllm => reply["kv_transfer_params"] = kv_transfer_params,
            EngineKind::LlamaCpp => reply["timings"] = self.timings(),
            _ => {}
        }
        reply
    }

    /// What a stream sends just before its first token.
    pub(super) fn opening(&self, out: &mut String) {
        match self.call.api {
            Api::Chat => (0..self.call.choices()).for_each(|choice| {
                let content = if self.engine == EngineKind::LlamaCpp { "null" } else { "\"\"" };
                let delta = format!(r#""delta":{{"role":"assistant","content":{content}}}"#);
                self.event(out, choice, &delta, 0..0, false);
            }),
            Api::Responses => {
                named(out, json!({ "type": "response.created", "response": self.response(false) }));
            }
            Api::Messages => {
                named(out, json!({ "type": "message_start", "message": self.message(false) }));
                let block = json!({ "type": "text", "text": "" });
                named(
                    out,
                    json!({ "type": "content_block_start", "index": 0, "content_block": block }),
                );
            }
            Api::Completion | Api::Embeddings => {}
        }
    }

    pub(super) fn chunk(&self, out: &mut String, choice: usize, tokens: Range<u32>) {
        let words = text(choice, tokens.clone());
        let last = tokens.end == self.call.output_tokens;
        match self.call.api {
            Api::Chat => {
                // Only vLLM puts the finish reason on the last token's own event.
                let apart =
                    last && matches!(self.engine, EngineKind::Sglang | EngineKind::LlamaCpp);
                let delta = format!(r#""delta":{{"content":"{words}"}}"#);
                self.event(out, choice, &delta, tokens.clone(), last && !apart);
                if apart {
                    self.event(out, choice, r#""delta":{}"#, tokens.end..tokens.end, true);
                }
            }
            Api::Completion => {
                self.event(out, choice, &format!(r#""text":"{words}""#), tokens, last)
            }
            Api::Responses => named(
                out,
                json!({
                    "type": "response.output_text.delta",
                    "item_id": self.id, "output_index": 0, "content_index": 0, "delta": words,
                }),
            ),
            Api::Messages => {
                let delta = json!({ "type": "text_delta", "text": words });
                named(out, json!({ "type": "content_block_delta", "index": 0, "delta": delta }));
            }
            Api::Embeddings => {}
        }
    }

    pub(super) fn closing(&self, out: &mut String) {
        match self.call.api {
            Api::Responses => {
                named(
                    out,
                    json!({ "type": "response.completed", "response": self.response(true) }),
                );
            }
            Api::Messages => {
                let message = self.message(true);
                let delta = json!({ "stop_reason": message["stop_reason"] });
                named(out, json!({ "type": "content_block_stop", "index": 0 }));
                named(
                    out,
                    json!({ "type": "message_delta", "delta": delta, "usage": message["usage"] }),
                );
                named(out, json!({ "type": "message_stop" }));
            }
            _ => {
                if self.call.include_usage {
                    let _ = write!(out, "{}],\"usage\":{}}}\n\n", self.event_head, self.usage());
                }
                out.push_str("data: [DONE]\n\n");
            }
        }
    }

    /// One choice's event, which carries `tokens` as `content`.
    fn event(
        &self,
        out: &mut String,
        choice: usize,
        content: &str,
        tokens: Range<u32>,
        last: bool,
    ) {
        let call = &self.call;
        let (prompt, chat) = (call.prompt_of(choice), call.api == Api::Chat);
        let _ = write!(out, r#"{}{{"index":{choice},{content},"logprobs":null"#, self.event_head);
        let _ = match last {
            true => write!(out, r#","finish_reason":"{}""#, self.finish_reason()),
            false => write!(out, r#","finish_reason":null"#),
        };
        if call.return_token_ids && !tokens.is_empty() {
            let ids: Value = token_ids(choice, tokens.clone()).collect();
            let _ = write!(out, r#","token_ids":{ids}"#);
            if !chat && tokens.start == 0 {
                let _ = write!(out, r#","prompt_token_ids":{}"#, json!(prompt));
            }
        }
        out.push_str("}]");
        if call.return_token_ids && chat && tokens.end == 0 {
            let _ = write!(out, r#","prompt_token_ids":{}"#, json!(prompt));
        }
        if call.continuous_usage {
            let (prompt, output) = (prompt.len(), tokens.end as usize);
            let _ = write!(out, r#","usage":{{"prompt_tokens":{prompt},"#);
            let total = prompt + output;
            let _ = write!(out, r#""total_tokens":{total},"completion_tokens":{output}}}"#);
        }
        if last && self.engine == EngineKind::LlamaCpp {
            let _ = write!(out, r#","timings":{}"#, self.timings());
        }
        out.push_str("}\n\n");
    }

    fn finish_reason(&self) -> &'static str {
        if self.call.limited { "length" } else { "stop" }
    }

    fn usage(&self) -> Value {
        let prompt = self.call.prompt_tokens();
        let output = u64::from(self.call.output_tokens) * self.call.choices() as u64;
        // SGLang has no details for a miss.
        let details =
            self.reports_cached && (self.cached_tokens > 0 || self.engine != EngineKind::Sglang);
        let details = details.then(|| json!({ "cached_tokens": self.cached_tokens }));
        json!({
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": details,
        })
    }

    fn timings(&self) -> Value {
        json!({
            "cache_n": self.cached_tokens,
            "prompt_n": self.call.prompt_tokens() - self.cached_tokens,
            "predicted_n": self.call.output_tokens,
        })
    }

    /// The object of `/v1/responses`, at its start or when `done`.
    fn response(&self, done: bool) -> Value {
        let (input, output) = (self.call.prompt_tokens(), self.call.output_tokens);
        let item = done.then(|| {
            let text =
                json!({ "type": "output_text", "text": text(0, 0..output), "annotations": [] });
            json!({
                "type": "message", "id": self.id, "role": "assistant", "status": "completed",
                "content": [text],
            })
        });
        let usage = done.then(|| {
            json!({
                "input_tokens": input,
                "input_tokens_details": { "cached_tokens": self.cached_tokens },
                "output_tokens": output,
                "total_tokens": input + u64::from(output),
            })
        });
        json!({
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.call.model,
            "status": if done { "completed" } else { "in_progress" },
            "output": item.as_slice(),
            "usage": usage,
        })
    }

    /// The object of `/v1/messages`, at its start or when `done`.
    fn message(&self, done: bool) -> Value {
        let output = if done { self.call.output_tokens } else { 0 };
        let reason = if self.call.limited { "max_tokens" } else { "end_turn" };
        let block = done.then(|| json!({ "type": "text", "text": text(0, 0..output) }));
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.call.model,
            "content": block.as_slice(),
            "stop_reason": done.then_some(reason),
            "usage": { "input_tokens": self.call.prompt_tokens(), "output_tokens": output },
        })
    }

    fn embeddings(&self) -> Value {
        let data = self.call.prompts.iter().enumerate().map(|(index, prompt)| {
            let bytes = ContentHash::of(prompt).to_bits().to_le_bytes();
            let embedding = bytes.map(|byte| f64::from(byte.cast_signed()) / 128.0);
            json!({ "index": index, "object": "embedding", "embedding": embedding })
        });
        let tokens = self.call.prompt_tokens();
        json!({
            "id": self.id,
            "object": "list",
            "created": self.created,
            "model": self.call.model,
            "data": data.collect::<Value>(),
            "usage": { "prompt_tokens": tokens, "total_tokens": tokens },
        })
    }
}

/// An event that is named after its `type`.
fn named(out: &mut String, event: Value) {
    let _ = write!(out, "event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default());
}
