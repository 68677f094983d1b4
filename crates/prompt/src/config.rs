//! What `tokenizer_config.json` and its neighbours add to a tokenizer.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::LoadError;
use crate::files::{CONFIG, Files, MODEL_CONFIG, PROCESSOR_TEMPLATE, SPECIAL_TOKENS, TEMPLATE};

/// The name of the template that serves unless another is asked for.
pub(crate) const DEFAULT_TEMPLATE: &str = "default";

#[derive(Default)]
pub(crate) struct Config {
    /// Chat templates by name.
    pub(crate) templates: BTreeMap<String, String>,
    /// The template of `chat_template.json`, if the tokenizer has another.
    pub(crate) processor_template: Option<String>,
    /// Variables such as `bos_token`, with their text.
    pub(crate) special_tokens: BTreeMap<String, String>,
    /// Entries for the `added_tokens` of `tokenizer.json`, which may lack them.
    pub(crate) added_tokens: Vec<Map<String, Value>>,
    pub(crate) class: Option<Class>,
    /// Whether SGLang opens a text with `bos_token`, whatever `tokenizer.json` says.
    pub(crate) sglang_adds_bos: bool,
}

/// A `tokenizer_class` for which `transformers` 5 ignores how `tokenizer.json` splits text into
/// words, and sets that up itself.
#[derive(Clone, Copy)]
pub(crate) enum Class {
    Gpt2,
    Llama { prepend_scheme: &'static str },
}

/// The kinds of model for which it believes such a class. For most others it goes by the file.
const MODELS_BY_CLASS: [&str; 10] =
    ["llama", "gpt2", "gptj", "gpt_neo", "codegen", "dbrx", "jais2", "opt", "phi", "starcoder2"];

/// The classes that read `add_bos_token`, by default true, in `transformers` 4. SGLang still does.
const CLASSES_WITH_BOS_FLAG: [&str; 4] =
    ["LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer"];

fn class_name(config: &Map<String, Value>) -> Option<&str> {
    Some(config.get("tokenizer_class")?.as_str()?.trim_end_matches("Fast"))
}

impl Class {
    fn of(config: &Map<String, Value>, model: &Map<String, Value>) -> Option<Self> {
        let model_type = model.get("model_type").and_then(Value::as_str);
        if model_type.is_some_and(|kind| !MODELS_BY_CLASS.contains(&kind)) {
            return None;
        }
        let flag = |name| config.get(name).and_then(Value::as_bool);
        let prepend_scheme = match (flag("add_prefix_space"), flag("legacy")) {
            (Some(false), _) => "never",
            (_, Some(true)) => "always",
            _ => "first",
        };
        match class_name(config)? {
            "GPT2Tokenizer" => Some(Self::Gpt2),
            "LlamaTokenizer" => Some(Self::Llama { prepend_scheme }),
            _ => None,
        }
    }
}

impl Config {
    pub(crate) fn read(files: &Files) -> Result<Self, LoadError> {
        let mut config = object(files, CONFIG)?;
        let added_tokens = config.get("added_tokens_decoder").and_then(Value::as_object);
        let mut added_tokens: Vec<_> =
            added_tokens.into_iter().flatten().filter_map(added).collect();
        // The keys are numbers as text, and a map may have sorted "10" before "9".
        added_tokens.sort_by_key(|token| token.get("id").and_then(Value::as_u64));
        // The separate map is the older way, and `transformers` reads it only for older models.
        if !config.contains_key("added_tokens_decoder") {
            config.extend(object(files, SPECIAL_TOKENS)?);
        }
        let extra = config.get("extra_special_tokens").and_then(Value::as_object);
        let special_tokens = (config.iter().filter(|(name, _)| name.ends_with("_token")))
            .chain(extra.into_iter().flatten())
            .filter_map(|(name, token)| {
                let text = token.get("content").unwrap_or(token).as_str()?;
                Some((name.clone(), text.to_owned()))
            })
            .collect();
        let class = Class::of(&config, &object(files, MODEL_CONFIG)?);
        let sglang_adds_bos = class_name(&config)
            .is_some_and(|name| CLASSES_WITH_BOS_FLAG.contains(&name))
            && config.get("add_bos_token").and_then(Value::as_bool).unwrap_or(true);

        let mut templates = tokenizer_templates(files, &config)?;
        let mut of_processor = embedded(PROCESSOR_TEMPLATE, &object(files, PROCESSOR_TEMPLATE)?)?;
        if templates.is_empty() {
            templates.append(&mut of_processor);
        }
        let processor_template = (of_processor.remove(DEFAULT_TEMPLATE))
            .filter(|text| templates.get(DEFAULT_TEMPLATE) != Some(text));
        Ok(Self {
            templates,
            processor_template,
            special_tokens,
            added_tokens,
            class,
            sglang_adds_bos,
        })
    }
}

fn object(files: &Files, name: &str) -> Result<Map<String, Value>, LoadError> {
    let Some(text) = files.text(name)? else { return Ok(Map::new()) };
    // A `model_max_length` without limit is written as `Infinity`.
    serde_json::from_str(&without_python_floats(text))
        .map_err(|error| LoadError::content(name, format!("it is not a JSON object ({error})")))
}

/// `text` with a zero for each `Infinity` and `NaN` outside its strings.
fn without_python_floats(text: &str) -> String {
    let mut is_escaped = false;
    let is_quote = |c| {
        let is_quote = c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_quote
    };
    let mut strict = String::with_capacity(text.len());
    for (place, run) in text.split_inclusive(is_quote).enumerate() {
        let is_inside_string = place % 2 == 1;
        if is_inside_string {
            strict += run;
        } else {
            strict += &run.replace("Infinity", "0").replace("NaN", "0");
        }
    }
    strict
}

fn added((id, token): (&String, &Value)) -> Option<Map<String, Value>> {
    let mut token = token.as_object()?.clone();
    token.insert("id".into(), id.parse::<u32>().ok()?.into());
    Some(token)
}

/// Template files win over the configuration.
fn tokenizer_templates(
    files: &Files,
    config: &Map<String, Value>,
) -> Result<BTreeMap<String, String>, LoadError> {
    let mut templates = BTreeMap::new();
    for (name, file) in files.named_templates().chain([(DEFAULT_TEMPLATE, TEMPLATE)]) {
        templates.extend(files.text(file)?.map(|text| (name.to_owned(), text.to_owned())));
    }
    if templates.is_empty() {
        templates = embedded(CONFIG, config)?;
    }
    Ok(templates)
}

fn embedded(
    file: &str,
    config: &Map<String, Value>,
) -> Result<BTreeMap<String, String>, LoadError> {
    let entry = |name: &str, text: &Value| Some((name.to_owned(), text.as_str()?.to_owned()));
    let templates = match config.get("chat_template") {
        None | Some(Value::Null) => Some(BTreeMap::new()),
        Some(Value::Array(list)) => {
            list.iter().map(|named| entry(named["name"].as_str()?, &named["template"])).collect()
        }
        Some(Value::Object(map)) => map.iter().map(|(name, text)| entry(name, text)).collect(),
        Some(text) => entry(DEFAULT_TEMPLATE, text).map(|entry| BTreeMap::from([entry])),
    };
    templates.ok_or_else(|| {
        LoadError::content(file, "`chat_template` must be text, or a list of `name` and `template`")
    })
}
