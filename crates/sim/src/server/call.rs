//! Reads and checks an inference request.

use std::collections::BTreeMap;

use http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use warmlane_core::EngineKind;
use warmlane_prompt::{Request, RequestKind};

use super::Received;
use super::failure::Failure;
use super::process::Process;

/// The length of a reply whose request sets none.
const DEFAULT_OUTPUT_TOKENS: u32 = 16;
const MAX_CHOICES: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    Chat,
    Completion,
    Responses,
    Messages,
    Embeddings,
}

impl Api {
    pub(super) fn at(path: &str) -> Option<Self> {
        Some(match path {
            "/v1/chat/completions" => Self::Chat,
            "/v1/completions" => Self::Completion,
            "/v1/responses" => Self::Responses,
            "/v1/messages" => Self::Messages,
            "/v1/embeddings" => Self::Embeddings,
            _ => return None,
        })
    }
}

/// A request's top-level fields, parsed and as sent.
pub(super) struct Body<'a> {
    value: Value,
    raw: BTreeMap<String, &'a RawValue>,
}

impl<'a> Body<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self, Failure> {
        let invalid = |error| Failure::bad_request(format!("JSON decode error: {error}"));
        // The full parse comes first because it is the one that bounds nesting.
        let value = serde_json::from_slice(bytes).map_err(invalid)?;
        Ok(Self { value, raw: serde_json::from_slice(bytes).map_err(invalid)? })
    }

    /// The field `name`, unless it is missing or null.
    pub(super) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Failure> {
        serde::Deserialize::deserialize(&self.value[name])
            .map_err(|error| Failure::bad_request(format!("{error} (parameter={name})")))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !self.value[name].is_null()
    }

    pub(super) fn is_streamed(&self) -> bool {
        self.value["stream"] == true
    }

    fn fields(&self) -> Vec<(&str, &str)> {
        self.raw.iter().map(|(name, raw)| (name.as_str(), raw.get())).collect()
    }

    fn token_ids(&self, process: &Process, kind: RequestKind, prompt: Option<&Value>) -> Tokens {
        let prompt = prompt.map(Value::to_string);
        let mut fields = self.fields();
        fields.extend(prompt.as_deref().map(|text| ("prompt", text)));
        let ids = process.tokenizer.token_ids(&Request::new(kind, &fields), process.config.engine);
        Ok(ids?)
    }

    /// The prompts in the field `name`: text, token ids, or a list of either.
    fn prompts(&self, process: &Process, name: &str) -> Result<Vec<Vec<u32>>, Failure> {
        let one = |prompt: &Value| match prompt {
            Value::String(_) => self.token_ids(process, RequestKind::Completion, Some(prompt)),
            _ => serde::Deserialize::deserialize(prompt).map_err(|_| {
                Failure::bad_request(format!("Expected text or token ids. (parameter={name})"))
            }),
        };
        match &self.value[name] {
            Value::Array(all) if all.first().is_some_and(|first| !first.is_number()) => {
                all.iter().take(MAX_CHOICES + 1).map(one).collect()
            }
            prompt => Ok(vec![one(prompt)?]),
        }
    }

    fn chat(&self, process: &Process) -> Tokens {
        let messages = self.value["messages"].as_array().filter(|messages| !messages.is_empty());
        let messages = messages.ok_or_else(|| Failure::bad_request("'messages' is required"))?;
        let mut parts = messages.iter().filter_map(|one| one["content"].as_array()).flatten();
        match parts.any(|part| part["type"] != "text") {
            true => self.loosely(process, &["messages"]),
            false => self.token_ids(process, RequestKind::Chat, None),
        }
    }

    /// Tokenizes every string under the fields `names`, where the model has no true rendering.
    fn loosely(&self, process: &Process, names: &[&str]) -> Tokens {
        fn gather(value: &Value, text: &mut String) {
            match value {
                Value::String(string) => text.extend([string, "\n"]),
                Value::Array(items) => items.iter().for_each(|item| gather(item, text)),
                Value::Object(fields) => fields.values().for_each(|item| gather(item, text)),
                _ => {}
            }
        }
        let mut text = String::new();
        names.iter().for_each(|name| gather(&self.value[name], &mut text));
        if text.is_empty() {
            return Ok(Vec::new());
        }
        self.token_ids(process, RequestKind::Completion, Some(&text.into()))
    }
}

type Tokens = Result<Vec<u32>, Failure>;

/// What an inference request asks for.
pub(super) struct Call {
    pub(super) api: Api,
    pub(super) id: String,
    pub(super) model: String,
    pub(super) lora: Option<(usize, String)>,
    pub(super) salt: Option<String>,
    pub(super) prompts: Vec<Vec<u32>>,
    pub(super) choices_per_prompt: usize,
    pub(super) output_tokens: u32,
    /// Whether the reply ends at a limit, and not because the model has finished.
    pub(super) limited: bool,
    pub(super) stream: bool,
    pub(super) include_usage: bool,
    pub(super) continuous_usage: bool,
    pub(super) return_token_ids: bool,
    pub(super) rank: Option<usize>,
}

impl Call {
    pub(super) fn read(
        process: &Process,
        api: Api,
        request: &Received,
        body: &Body<'_>,
    ) -> Result<Self, Failure> {
        let config = &process.config;
        let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
        let (model, lora) = model(process, body)?;
        let stream = body.get("stream")?.unwrap_or(false) && api != Api::Embeddings;
        if config.engine == EngineKind::Vllm && body.has("stream_options") && !stream {
            return Err(Failure::bad_request(
                "Stream options can only be defined when `stream=True`. (parameter=stream_options)",
            ));
        }
        if body.get::<f64>("temperature")?.is_some_and(|temperature| temperature < 0.0) {
            return Err(Failure::bad_request("temperature must be non-negative."));
        }
        let limits = ["max_completion_tokens", "max_tokens", "max_output_tokens"];
        let limit = limits.iter().find_map(|name| body.get::<u32>(name).transpose()).transpose()?;
        let least = body.get::<u32>("min_tokens")?.unwrap_or(0).max(1);
        if let Some(limit) = limit.filter(|limit| *limit < least) {
            let why = format!("max_tokens is {limit}; it must be at least 1 and min_tokens.");
            return Err(Failure::bad_request(why));
        }

        let prompts = match api {
            Api::Chat => vec![body.chat(process)?],
            Api::Completion => body.prompts(process, "prompt")?,
            Api::Embeddings => body.prompts(process, "input")?,
            Api::Responses => vec![body.loosely(process, &["instructions", "input"])?],
            Api::Messages => vec![body.loosely(process, &["system", "messages"])?],
        };
        let choices_per_prompt = match api {
            Api::Chat | Api::Completion => body.get("n")?.unwrap_or(1_usize),
            _ => 1,
        };
        if !(1..=MAX_CHOICES).contains(&prompts.len().saturating_mul(choices_per_prompt)) {
            return Err(Failure::bad_request(format!("A request has 1 to {MAX_CHOICES} choices.")));
        }
        let room = room_for_output(&prompts, config.max_model_len)?;
        let wanted = limit.unwrap_or(DEFAULT_OUTPUT_TOKENS.max(least));

        let option = |name: &str| body.value["stream_options"][name] == true;
        let continuous_usage = option("continuous_usage_stats")
            && match config.engine {
                EngineKind::Vllm => option("include_usage"),
                engine => engine == EngineKind::Sglang,
            };
        Ok(Self {
            api,
            id: header("x-request-id")
                .map_or_else(|| format!("{:016x}", fastrand::u64(..)), str::to_owned),
            model,
            lora,
            salt: body.get::<String>("cache_salt")?.filter(|salt| !salt.is_empty()),
            prompts,
            choices_per_prompt,
            output_tokens: if api == Api::Embeddings { 1 } else { wanted.min(room) },
            limited: limit.is_some() || wanted > room,
            stream,
            include_usage: option("include_usage"),
            continuous_usage,
            return_token_ids: body.get("return_token_ids")?.unwrap_or(false),
            rank: rank(process, header("x-data-parallel-rank"), body)?,
        })
    }

    pub(super) fn choices(&self) -> usize {
        self.prompts.len() * self.choices_per_prompt
    }

    pub(super) fn prompt_of(&self, choice: usize) -> &[u32] {
        &self.prompts[choice / self.choices_per_prompt]
    }

    pub(super) fn prompt_tokens(&self) -> u64 {
        self.prompts.iter().map(|prompt| prompt.len() as u64).sum()
    }
}

fn room_for_output(prompts: &[Vec<u32>], context: u32) -> Result<u32, Failure> {
    if prompts.iter().any(Vec::is_empty) {
        return Err(Failure::bad_request("The prompt cannot be empty."));
    }
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    match (context as usize).saturating_sub(longest) {
        0 => Err(Failure::bad_request(format!(
            "This model's maximum context length is {context} tokens. However, your prompt \
             contains {longest} input tokens."
        ))),
        room => Ok(room as u32),
    }
}

/// The model's name, and the adapter that it stands for.
fn model(process: &Process, body: &Body<'_>) -> Result<(String, Option<(usize, String)>), Failure> {
    let config = &process.config;
    let model = body.get::<String>("model")?.unwrap_or_else(|| config.models[0].clone());
    let adapter = match config.engine {
        EngineKind::Sglang => body.get::<String>("lora_path")?.or_else(|| {
            let (base, adapter) = model.split_once(':')?;
            config.models.iter().any(|name| name == base).then(|| adapter.to_owned())
        }),
        _ => None,
    };
    let name = adapter.as_ref().unwrap_or(&model);
    if let Some(index) = config.loras.iter().position(|lora| lora == name) {
        let lora = Some((index + 1, name.clone()));
        Ok((model, lora))
    } else if config.models.contains(name) || config.engine == EngineKind::LlamaCpp {
        Ok((model, None))
    } else {
        Err(Failure::new(StatusCode::NOT_FOUND, format!("The model `{name}` does not exist.")))
    }
}

fn rank(
    process: &Process,
    header: Option<&str>,
    body: &Body<'_>,
) -> Result<Option<usize>, Failure> {
    let rank = match (process.config.engine, header) {
        (EngineKind::Vllm | EngineKind::Sglang, Some(header)) => header.parse().ok(),
        (EngineKind::Sglang, None) => body.get("routed_dp_rank")?,
        _ => None,
    };
    match (rank, process.ranks.len()) {
        (Some(rank), ranks) if rank >= ranks => {
            let why = format!("data_parallel_rank {rank} is out of range [0, {ranks}).");
            Err(Failure::bad_request(why).in_stream(process.config.engine == EngineKind::Vllm))
        }
        _ => Ok(rank),
    }
}

/// Answers `/tokenize`.
pub(super) fn tokenize(process: &Process, bytes: &[u8]) -> Result<Value, Failure> {
    let body = Body::parse(bytes)?;
    model(process, &body)?;
    let tokens = match process.config.engine {
        EngineKind::LlamaCpp => {
            process.tokenizer.encode(&body.get::<String>("content")?.unwrap_or_default())?
        }
        _ if body.has("messages") => body.chat(process)?,
        _ => body.prompts(process, "prompt")?.concat(),
    };
    let context = process.config.max_model_len;
    Ok(json!({ "count": tokens.len(), "max_model_len": context, "tokens": tokens }))
}

/// Answers llama.cpp's `/apply-template`.
pub(super) fn render(process: &Process, bytes: &[u8]) -> Result<Value, Failure> {
    let body = Body::parse(bytes)?;
    let fields = body.fields();
    let request = Request::new(RequestKind::Chat, &fields);
    Ok(json!({ "prompt": process.tokenizer.render(&request, process.config.engine)? }))
}
