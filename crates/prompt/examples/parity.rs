//! Compares this crate's token ids with vLLM's, and fails on any difference.
//!
//! ```text
//! parity captured TOKENIZER_DIR
//! parity live TOKENIZER_DIR http://127.0.0.1:PORT [TEMPLATE.jinja...]
//! ```
//!
//! `captured` needs the tokenizer of HuggingFaceTB/SmolLM2-135M-Instruct. `live` needs a vLLM that
//! serves the tokenizer's model with `--trust-request-chat-template --enable-auto-tool-choice
//! --tool-call-parser hermes`. With `--enable-scale-out` it answers without running the model.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use warmlane_prompt::warmlane_core::{BlockSize, EngineKind, Layout, Namespace, View};
use warmlane_prompt::{Request, RequestKind, Tokenize, Tokenizer};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A request's fields as JSON text, which keeps the order of the keys inside them.
type Body = BTreeMap<String, Box<RawValue>>;

/// A line of either fixture.
#[derive(Deserialize)]
struct Case {
    name: String,
    request: Body,
    #[serde(default)]
    prompt_token_ids: Vec<u32>,
}

const CAPTURED: &str = include_str!("../tests/fixtures/vllm-captured.jsonl");
const CONVERSATIONS: &str = include_str!("../tests/fixtures/conversations.jsonl");

/// These print all that a template is given, so they show any difference in it.
const ECHOES: [(&str, &str); 2] = [
    ("echo-string.jinja", include_str!("../tests/fixtures/echo-string.jinja")),
    ("echo-parts.jinja", include_str!("../tests/fixtures/echo-parts.jinja")),
];

/// A template that refuses nearly everything proves nothing.
const MIN_EQUAL: usize = 24;

const USAGE: &str = "usage: parity captured DIR | parity live DIR http://HOST:PORT [TEMPLATE...]";

fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let passed = match &args[..] {
        [mode, dir] if mode == "captured" => captured(Path::new(dir))?,
        [mode, dir, url, templates @ ..] if mode == "live" => live(Path::new(dir), url, templates)?,
        _ => return Err(USAGE.into()),
    };
    if passed { Ok(()) } else { Err("the token ids do not match vLLM's".into()) }
}

fn captured(dir: &Path) -> Result<bool> {
    let usual = Tokenizer::from_dir(dir)?;
    let mut tally = Tally::default();
    for line in CAPTURED.lines() {
        let Case { name, mut request, prompt_token_ids } = serde_json::from_str(line)?;
        let mut special = None;
        if let Some(template) = request.remove("chat_template") {
            let template = serde_json::from_str(template.get())?;
            special = Some(Tokenizer::from_dir(dir)?.with_template(template));
        }
        let tokenizer = special.as_ref().unwrap_or(&usual);
        tally.count(&name, compare(tokenizer, RequestKind::Chat, &request, &prompt_token_ids));
    }
    Ok(tally.report("captured prompts", 1))
}

fn live(dir: &Path, url: &str, paths: &[String]) -> Result<bool> {
    let vllm = Vllm::connect(url)?;
    let tokenizer = Tokenizer::from_dir(dir)?;
    let mut passed = completions(&vllm, &tokenizer)?;
    passed &= conversations(&vllm, &tokenizer, "the model's template", None)?;
    let mut templates = ECHOES.map(|(name, text)| (name, text.to_owned())).to_vec();
    for path in paths {
        let text = fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;
        templates.push((path.rsplit('/').next().unwrap_or(path), text));
    }
    for (name, text) in templates {
        let installed = Tokenizer::from_dir(dir)?.with_template(text.clone());
        passed &= conversations(&vllm, &installed, name, Some(&text))?;
    }
    Ok(passed)
}

/// A `template` that replaces the model's in `tokenizer` is sent to vLLM with each request.
fn conversations(
    vllm: &Vllm,
    tokenizer: &Tokenizer,
    title: &str,
    template: Option<&str>,
) -> Result<bool> {
    let mut tally = Tally::default();
    for line in CONVERSATIONS.lines() {
        let case: Case = serde_json::from_str(line)?;
        let mut body = case.request.clone();
        if let Some(text) = template {
            body.insert("chat_template".into(), to_raw_value(text)?);
        }
        let Some(ids) = vllm.prompt_ids("/v1/chat/completions", &body)? else {
            tally.refused += 1;
            continue;
        };
        tally.count(&case.name, compare(tokenizer, RequestKind::Chat, &case.request, &ids));
    }
    Ok(tally.report(title, MIN_EQUAL))
}

/// The first message of each conversation, as a text prompt.
fn completions(vllm: &Vllm, tokenizer: &Tokenizer) -> Result<bool> {
    let mut tally = Tally::default();
    for line in CONVERSATIONS.lines() {
        let case: Value = serde_json::from_str(line)?;
        let prompt = &case["request"]["messages"][0]["content"];
        if prompt.is_string() {
            let body = Body::from([("prompt".into(), to_raw_value(prompt)?)]);
            match vllm.prompt_ids("/v1/completions", &body)? {
                Some(ids) => {
                    tally.count(
                        case["name"].as_str().unwrap_or_default(),
                        compare(tokenizer, RequestKind::Completion, &body, &ids),
                    );
                }
                None => tally.refused += 1,
            }
        }
    }
    Ok(tally.report("completions", MIN_EQUAL))
}

/// Checks both the ids and the view, which comes through the cache.
fn compare(tokenizer: &Tokenizer, kind: RequestKind, body: &Body, expected: &[u32]) -> Result<()> {
    let fields: Vec<_> = body.iter().map(|(key, raw)| (key.as_str(), raw.get())).collect();
    let request = Request::new(kind, &fields);
    let ids = tokenizer.token_ids(&request, EngineKind::Vllm)?;
    if ids != expected {
        let place = ids.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let near = |ids: &[u32]| ids.iter().skip(place).take(8).copied().collect::<Vec<_>>();
        return Err(
            format!("from token {place}: {:?}, not {:?}", near(&ids), near(expected)).into()
        );
    }
    let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
    let view = tokenizer.view(&request, layout, Namespace::BASE)?;
    let equal = view == View::of_tokens(layout, expected, Namespace::BASE);
    if equal { Ok(()) } else { Err("the ids agree, but not the cached view".into()) }
}

#[derive(Default)]
struct Tally {
    equal: usize,
    different: usize,
    /// By vLLM, so that there is no prompt to match.
    refused: usize,
}

impl Tally {
    fn count(&mut self, name: &str, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.equal += 1,
            Err(difference) => {
                self.different += 1;
                println!("  {name}: {difference}");
            }
        }
    }

    fn report(self, title: &str, min_equal: usize) -> bool {
        let Self { equal, different, refused } = self;
        println!("{title}: {equal} equal, {different} different, {refused} refused by vLLM");
        different == 0 && equal >= min_equal
    }
}

struct Vllm {
    address: String,
    model: Value,
    can_render: bool,
}

impl Vllm {
    fn connect(url: &str) -> Result<Self> {
        let address = url.strip_prefix("http://").ok_or(USAGE)?.trim_end_matches('/').to_owned();
        let mut vllm = Self { address, model: Value::Null, can_render: false };
        vllm.model = vllm.send("GET", "/v1/models", "")?.1["data"][0]["id"].clone();
        let hello =
            serde_json::from_str(r#"{"messages": [{"role": "user", "content": "Hello"}]}"#)?;
        let generated =
            vllm.prompt_ids("/v1/chat/completions", &hello)?.ok_or("vLLM refuses chats")?;
        vllm.can_render = vllm.send("POST", "/v1/chat/completions/render", "{}")?.0 != 404;
        if vllm.prompt_ids("/v1/chat/completions", &hello)? != Some(generated) {
            return Err("vLLM's render endpoint disagrees with its chat endpoint".into());
        }
        Ok(vllm)
    }

    /// The ids that the model is given for `body`, or `None` if vLLM refuses it.
    fn prompt_ids(&self, path: &str, body: &Body) -> Result<Option<Vec<u32>>> {
        let mut body = body.clone();
        body.insert("model".into(), to_raw_value(&self.model)?);
        body.insert("max_tokens".into(), to_raw_value(&1)?);
        body.insert("return_token_ids".into(), to_raw_value(&true)?);
        let path = if self.can_render { format!("{path}/render") } else { path.to_owned() };
        let (status, reply) = self.send("POST", &path, &serde_json::to_string(&body)?)?;
        let places =
            ["/token_ids", "/0/token_ids", "/prompt_token_ids", "/choices/0/prompt_token_ids"];
        match (status, places.iter().find_map(|place| reply.pointer(place)?.as_array())) {
            (200, Some(ids)) => Ok(Some(serde_json::from_value(ids.clone().into())?)),
            (400, _) => Ok(None),
            _ => Err(format!("{path} answered {status}: {reply}").into()),
        }
    }

    /// HTTP/1.0, whose reply is not chunked and ends with the connection.
    fn send(&self, method: &str, path: &str, body: &str) -> Result<(u16, Value)> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(300)))?;
        let head = format!("host: {}\r\ncontent-type: application/json", self.address);
        let length = body.len();
        let request =
            format!("{method} {path} HTTP/1.0\r\n{head}\r\ncontent-length: {length}\r\n\r\n{body}");
        stream.write_all(request.as_bytes())?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        let (head, body) = reply.split_once("\r\n\r\n").ok_or("the reply is not HTTP")?;
        let status = head.split(' ').nth(1).ok_or("the reply has no status")?.parse()?;
        Ok((status, serde_json::from_str(body).unwrap_or_else(|_| body.into())))
    }
}
