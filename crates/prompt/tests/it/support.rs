//! Requests and model folders for the other modules.

use std::collections::BTreeMap;
use std::fs;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, View};
use warmlane_prompt::{
    Effort, EngineSettings, PromptError, Request, RequestKind, Tokenize, Tokenizer, Unfinished,
};

pub(crate) const VLLM: Layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);

pub(crate) const ECHO_STRING: &str = include_str!("../fixtures/echo-string.jinja");
pub(crate) const ECHO_PARTS: &str = include_str!("../fixtures/echo-parts.jinja");

/// Renders as SmolLM2's template does.
pub(crate) const CHATML: &str = "{% if messages[0].role != 'system' %}<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}";

pub(crate) fn with(template: &str) -> Tokenizer {
    Tokenizer::builtin().with_template(template.into())
}

pub(crate) fn layout(engine: EngineKind, block_size: u32) -> Layout {
    Layout::new(engine, BlockSize::new(block_size).unwrap())
}

/// A request's body, which owns what a [`Request`] borrows.
pub(crate) struct Body {
    kind: RequestKind,
    fields: Vec<(String, String)>,
    settings: EngineSettings,
}

impl Body {
    pub(crate) fn kind(&self) -> RequestKind {
        self.kind
    }

    pub(crate) fn new(kind: RequestKind, body: &Value) -> Self {
        Self::parse(kind, &body.to_string())
    }

    /// Keeps the order of the keys inside each field, which a [`Value`] need not.
    pub(crate) fn parse(kind: RequestKind, body: &str) -> Self {
        let fields = raw_members(body).into_iter().map(|(key, raw)| (key, raw.get().to_owned()));
        Self { kind, fields: fields.collect(), settings: EngineSettings::default() }
    }

    /// Attaches the settings of an SGLang that answers `/server_info` so.
    pub(crate) fn served_by(mut self, server_info: &Value) -> Self {
        self.settings = EngineSettings::from_sglang_server_info(&server_info.to_string());
        self
    }

    pub(crate) fn chat(body: &Value) -> Self {
        Self::new(RequestKind::Chat, body)
    }

    pub(crate) fn completion(prompt: impl Into<Value>) -> Self {
        Self::new(RequestKind::Completion, &json!({ "prompt": prompt.into() }))
    }

    /// A chat of one message from the user.
    pub(crate) fn saying(content: impl Into<Value>) -> Self {
        Self::chat(&json!({ "messages": [{ "role": "user", "content": content.into() }] }))
    }

    /// Adds a field as JSON text, which wins over an earlier one of that name.
    pub(crate) fn with(mut self, key: &str, raw: impl ToString) -> Self {
        self.fields.push((key.to_owned(), raw.to_string()));
        self
    }

    pub(crate) fn lend<T>(&self, work: impl FnOnce(&Request<'_>) -> T) -> T {
        let fields: Vec<_> = self.fields.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect();
        work(&Request::new(self.kind, &fields).with_settings(&self.settings))
    }

    pub(crate) fn text(
        &self,
        tokenizer: &Tokenizer,
        engine: EngineKind,
    ) -> Result<String, PromptError> {
        self.lend(|request| tokenizer.render(request, engine))
    }

    pub(crate) fn ids(&self, tokenizer: &Tokenizer, engine: EngineKind) -> Vec<u32> {
        self.lend(|request| tokenizer.token_ids(request, engine)).unwrap()
    }

    pub(crate) fn view(&self, tokenize: &dyn Tokenize, layout: Layout) -> View {
        self.lend(|request| tokenize.view(request, layout, Namespace::BASE)).unwrap()
    }

    pub(crate) fn view_within(
        &self,
        tokenize: &dyn Tokenize,
        layout: Layout,
        effort: Effort,
    ) -> Result<View, PromptError> {
        let unfinished = &mut Unfinished::default();
        self.lend(|request| {
            tokenize.view_within(request, layout, Namespace::BASE, effort, unfinished)
        })
    }
}

fn raw_members(object: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(object).unwrap()
}

/// Each line of a fixture, with the body of its `request`. A line without a `path` is a chat.
pub(crate) fn cases(jsonl: &str) -> impl Iterator<Item = (Value, Body)> {
    lines(jsonl).zip(jsonl.lines()).map(|(case, line)| {
        let kind = match case["path"].as_str() {
            Some("/v1/messages") => RequestKind::Messages,
            Some("/v1/responses") => RequestKind::Responses,
            _ => RequestKind::Chat,
        };
        (case, Body::parse(kind, raw_members(line)["request"].get()))
    })
}

pub(crate) fn lines(jsonl: &str) -> impl Iterator<Item = Value> {
    jsonl.lines().map(|line| serde_json::from_str(line).unwrap())
}

/// A `tokenizer.json` whose tokens are the characters of `alphabet`, and then the `merges`.
pub(crate) fn bpe(alphabet: impl IntoIterator<Item = char>, merges: &[&str]) -> Value {
    let merged = merges.iter().map(|merge| merge.replace(' ', ""));
    let tokens = alphabet.into_iter().map(String::from).chain(merged);
    let vocab: Map<_, _> = tokens.zip((0..).map(|id: u32| id.into())).collect();
    json!({ "model": { "type": "BPE", "vocab": vocab, "merges": merges } })
}

/// A byte-level `tokenizer.json`. With no byte left out, a printable one's id is its value.
pub(crate) fn byte_level(without: &[u8], merges: &[&str]) -> Value {
    let mut stand_ins = '\u{100}'..;
    let alphabet = (0..=u8::MAX).filter_map(|byte| {
        let printable = matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let c = if printable { char::from(byte) } else { stand_ins.next()? };
        (!without.contains(&byte)).then_some(c)
    });
    let mut file = bpe(alphabet, merges);
    file["pre_tokenizer"] = json!({ "type": "ByteLevel", "add_prefix_space": false });
    file
}

/// Lists `content` among the file's added tokens, with the `flags` set, and gives its id.
pub(crate) fn add_token(file: &mut Value, content: &str, flags: &[&str]) -> u32 {
    let mut tokens = file["added_tokens"].as_array().cloned().unwrap_or_default();
    let id = file["model"]["vocab"].as_object().unwrap().len() + tokens.len();
    let mut token = json!({ "id": id, "content": content });
    for flag in ["special", "normalized", "single_word", "lstrip", "rstrip"] {
        token[flag] = flags.contains(&flag).into();
    }
    tokens.push(token);
    file["added_tokens"] = tokens.into();
    id as u32
}

/// Has the tokenizer open each text with a new token `<s>`, and gives its id.
pub(crate) fn add_start_token(file: &mut Value) -> u32 {
    let id = add_token(file, "<s>", &["special"]);
    let sequence = |name| json!({ "Sequence": { "id": name, "type_id": 0 } });
    file["post_processor"] = json!({
        "type": "TemplateProcessing",
        "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, sequence("A")],
        "pair": [sequence("A"), sequence("B")],
        "special_tokens": { "<s>": { "id": "<s>", "ids": [id], "tokens": ["<s>"] } },
    });
    id
}

pub(crate) fn folder(files: &[(&str, &dyn ToString)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.to_string()).unwrap();
    }
    dir
}

pub(crate) fn load(tokenizer: &Value, config: &Value) -> Tokenizer {
    let dir = folder(&[("tokenizer.json", tokenizer), ("tokenizer_config.json", config)]);
    Tokenizer::from_dir(dir.path()).unwrap()
}

/// Plain English of about `bytes`, the same for the same `seed`.
pub(crate) fn prose(seed: u64, bytes: usize) -> String {
    let words = ["the ", "router ", "sends ", "each ", "request ", "to ", "a ", "warm ", "cache. "];
    let mut random = fastrand::Rng::with_seed(seed);
    let mut text = String::new();
    while text.len() < bytes {
        text += words[random.usize(..words.len())];
    }
    text
}

pub(crate) fn shared_blocks(a: &View, b: &View) -> usize {
    a.hashes().iter().zip(b.hashes().iter()).take_while(|(a, b)| a == b).count()
}
