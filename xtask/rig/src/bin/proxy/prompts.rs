//! Made-up chats, with their true lengths in the model's tokens.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::{env, fs};

use anyhow::{Context, Result};
use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};
use warmlane_rig::{Binary, Client, Engine, Request};

use crate::mock::{MODEL, answer_to};

pub(crate) const BLOCK_TOKENS: usize = 16;

/// A prompt as an engine has it.
pub(crate) struct Tokens {
    pub(crate) ids: Vec<u32>,
    /// An id for each full block, which stands for all before it too.
    pub(crate) blocks: Vec<u64>,
}

/// The tokens of the chats that are in use, so that the mock workers need not tokenize.
#[derive(Clone, Default)]
pub(crate) struct Library(Arc<Mutex<Vec<Weak<Tokens>>>>);

impl Library {
    pub(crate) fn get(&self, place: usize) -> Option<Arc<Tokens>> {
        self.0.lock().get(place)?.upgrade()
    }

    fn add(&self, ids: Vec<u32>) -> (usize, Arc<Tokens>) {
        let mut so_far = DefaultHasher::new();
        let blocks = ids.chunks_exact(BLOCK_TOKENS).map(|block| {
            block.hash(&mut so_far);
            so_far.finish()
        });
        let tokens = Arc::new(Tokens { blocks: blocks.collect(), ids });
        let mut all = self.0.lock();
        all.push(Arc::downgrade(&tokens));
        (all.len() - 1, tokens)
    }
}

/// A request, and what must come of it.
pub(crate) struct Chat {
    pub(crate) request: Request,
    tokens: Arc<Tokens>,
    pub(crate) answer: String,
    /// The tokens of its reply, if that is streamed.
    pub(crate) chunks: Option<usize>,
}

impl Chat {
    pub(crate) fn prompt_tokens(&self) -> u64 {
        self.tokens.ids.len() as u64
    }
}

/// Writes chats that never repeat.
pub(crate) struct Author {
    /// The vocabulary's whole words, commonest first.
    words: Vec<String>,
    random: Rng,
    library: Library,
    /// It tokenizes, apart from the router under test.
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
            library: Library::default(),
            counter: Client::new(engine.address()),
            _engine: engine,
        })
    }

    pub(crate) fn library(&self) -> Library {
        self.library.clone()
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
        let messages = [history, &[self.message("user", bytes)]].concat();
        self.chat_of(&messages, chunks).await
    }

    pub(crate) async fn chat_of(
        &mut self,
        messages: &[Value],
        chunks: Option<usize>,
    ) -> Result<Chat> {
        let mut body = json!({"model": MODEL, "messages": messages});
        let answer = answer_to(&body["messages"]);
        let mut counted = self.counter.send(&Request::post("/tokenize", &body)).await?.json()?;
        let (place, tokens) = self.library.add(serde_json::from_value(counted["tokens"].take())?);
        body["user"] = place.to_string().into();
        body["stream"] = chunks.is_some().into();
        body["max_tokens"] = chunks.unwrap_or(1).into();
        let request = Request::post("/v1/chat/completions", &body);
        Ok(Chat { request, tokens, answer, chunks })
    }

    pub(crate) fn message(&mut self, role: &str, bytes: usize) -> Value {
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
