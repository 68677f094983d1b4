//! Made-up chats, with their true lengths in the model's tokens.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};
use warmlane_rig::{Binary, Client, Engine, Request};

use crate::mock::{MODEL, answer_to};

/// A request, and what must come of it.
pub(crate) struct Chat {
    pub(crate) request: Request,
    pub(crate) prompt_tokens: u64,
    pub(crate) answer: String,
    /// The tokens of its reply, if that is streamed.
    pub(crate) chunks: Option<usize>,
}

/// Writes chats that never repeat.
pub(crate) struct Author {
    /// The vocabulary's whole words, commonest first.
    words: Vec<String>,
    random: Rng,
    /// It counts tokens, so that the mock workers need not.
    counter: Client,
    _engine: Engine,
}

impl Author {
    pub(crate) async fn new(binary: &Binary) -> Result<Self> {
        let folder = model_folder().with_context(|| {
            format!("CANNOT RUN: first run `hf download {MODEL} --include '*.json'`")
        })?;
        let tokenizer: Value = serde_json::from_slice(&fs::read(folder.join("tokenizer.json"))?)?;
        let vocabulary = tokenizer["model"]["vocab"].as_object().context("no vocabulary")?;
        let words = vocabulary.keys().filter_map(|token| token.strip_prefix('Ġ'));
        let words = words.filter(|word| word.bytes().all(|byte| byte.is_ascii_alphabetic()));
        let flags = ["--model", MODEL, "--tokenizer", &folder.to_string_lossy()];
        let engine = binary.engine(&flags).await?;
        Ok(Self {
            words: words.filter(|word| !word.is_empty()).map(str::to_owned).collect(),
            random: Rng::with_seed(1),
            counter: Client::new(engine.address()),
            _engine: engine,
        })
    }

    /// A system message and `exchanges` pairs of question and answer, of `bytes` each.
    pub(crate) fn history(&mut self, exchanges: usize, bytes: usize) -> Vec<Value> {
        let roles = ["system"].into_iter().chain(["user", "assistant"].repeat(exchanges));
        roles.map(|role| self.message(role, bytes)).collect()
    }

    /// `history`, and then a new question of `bytes`.
    pub(crate) async fn chat(
        &mut self,
        history: &[Value],
        bytes: usize,
        chunks: Option<usize>,
    ) -> Result<Chat> {
        let messages = Value::from([history, &[self.message("user", bytes)]].concat());
        let answer = answer_to(&messages);
        let mut body = json!({"model": MODEL, "messages": messages});
        let counted = self.counter.send(&Request::post("/tokenize", &body)).await?.json()?;
        let prompt_tokens = counted["count"].as_u64().context("no count of tokens")?;
        body["user"] = prompt_tokens.to_string().into();
        body["stream"] = chunks.is_some().into();
        body["max_tokens"] = chunks.unwrap_or(1).into();
        let request = Request::post("/v1/chat/completions", &body);
        Ok(Chat { request, prompt_tokens, answer, chunks })
    }

    fn message(&mut self, role: &str, bytes: usize) -> Value {
        let mut text = String::new();
        while text.len() < bytes {
            match self.random.u8(..40) {
                // Words that no cache has seen, as names and identifiers are.
                0 | 1 => (0..2).for_each(|_| {
                    text.push_str(&self.words[self.random.usize(..self.words.len())]);
                }),
                2 => text.push_str(&self.random.u32(..3000).to_string()),
                _ => {
                    // Zipf's law.
                    let rank = (self.words.len() as f64).powf(self.random.f64()) as usize;
                    text.push_str(&self.words[rank - 1]);
                }
            }
            text.push_str(match self.random.u8(..60) {
                0 => ".\n\n",
                1..4 => ". ",
                4..8 => ", ",
                _ => " ",
            });
        }
        text.truncate(bytes);
        json!({"role": role, "content": text})
    }
}

/// The model's files in the local cache of the Hugging Face hub.
fn model_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let home = variable("HF_HOME").or_else(|| Some(env::home_dir()?.join(".cache/huggingface")));
    let hub = variable("HF_HUB_CACHE").or_else(|| Some(home?.join("hub")))?;
    let snapshots = hub.join(format!("models--{}/snapshots", MODEL.replace('/', "--")));
    let mut folders = fs::read_dir(snapshots).ok()?.flatten().map(|entry| entry.path());
    folders.find(|folder| folder.join("tokenizer.json").exists())
}
