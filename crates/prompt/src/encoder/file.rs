//! Rewrites a model's `tokenizer.json` into the form that `tokenizers` 1.0 reads.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use tokenizers::Result;

use super::Splitting;
use super::gaps::Gaps;
use crate::config::{Class, Config};

type RawObject<'a> = BTreeMap<String, &'a RawValue>;

pub(super) struct Upgraded {
    pub(super) json: String,
    /// The bytes that had to be added to the vocabulary.
    pub(super) gaps: Option<Gaps>,
    /// Whether the class replaced the file's pre-tokenizer with one of another type.
    pub(super) changed_splitting: bool,
}

/// Rewrites the text of a `tokenizer.json`.
///
/// The vocabulary and the merges pass through as text. As a tree of values they would take ten
/// times the memory, which the allocator then tends to keep.
pub(super) fn upgrade(json: &str, config: &Config, splitting: Splitting) -> Result<Upgraded> {
    let mut root: RawObject<'_> = serde_json::from_str(json)?;
    let model = root.remove("model").ok_or("it has no `model`")?;
    let mut model: RawObject<'_> = serde_json::from_str(model.get())?;
    let vocab = model.remove("vocab").ok_or("its model has no `vocab`")?.get();
    let merges = model.remove("merges");

    let (mut root, mut model) = (parsed(root)?, parsed(model)?);
    // Old files do not name their kind of model.
    let kind = match (merges, vocab.starts_with('[')) {
        (Some(_), _) => "BPE",
        (None, true) => "Unigram",
        (None, false) if model.contains_key("continuing_subword_prefix") => "WordPiece",
        (None, false) => "WordLevel",
    };
    model.entry("type").or_insert(kind.into());
    let mut changed_splitting = false;
    if splitting == Splitting::ByClass
        && let Some(of_class) = splitting_of_class(config.class, &model)
    {
        let kind_in_file = root.get("pre_tokenizer").and_then(|of_file| of_file.get("type"));
        changed_splitting = kind_in_file.is_some_and(|kind| *kind != of_class["type"]);
        root.remove("normalizer");
        root.insert("pre_tokenizer".into(), of_class);
    }
    root.insert("model".into(), model.into());
    // Engines neither pad nor truncate, whatever the file was trained with.
    root.remove("padding");
    root.remove("truncation");
    add_tokens(&mut root, config);

    let mut root = Value::Object(root);
    tokenizers::canonicalize_value(&mut root)?;
    let model = root.as_object_mut().and_then(|root| root.remove("model")).unwrap_or_default();
    let gaps = if model["byte_level"] == true {
        Gaps::find(vocab, model["unk_token"].as_str())?
    } else {
        None
    };

    let mut out = String::with_capacity(json.len() + json.len() / 4);
    out += unclosed(&root.to_string());
    out += r#","model":"#;
    out += unclosed(&model.to_string());
    out += r#","vocab":"#;
    match &gaps {
        Some(gaps) => out.extend([unclosed(vocab), &gaps.vocab_entries(), "}"]),
        None => out += vocab,
    }
    if let Some(merges) = merges {
        out += r#","merges":"#;
        write_merges(merges.get(), &mut out)?;
    }
    out += "}}";
    Ok(Upgraded { json: out, gaps, changed_splitting })
}

fn splitting_of_class(class: Option<Class>, model: &Map<String, Value>) -> Option<Value> {
    let is_sentencepiece = model.get("byte_fallback").is_some_and(|flag| flag == true);
    match class? {
        Class::Gpt2 => Some(json!({ "type": "ByteLevel", "add_prefix_space": false })),
        // DeepSeek's byte-level tokenizers claim this class, and `transformers` knows better.
        Class::Llama { prepend_scheme } => is_sentencepiece.then(|| {
            json!({
                "type": "Metaspace", "replacement": "▁", "split": false,
                "prepend_scheme": prepend_scheme,
            })
        }),
    }
}

fn parsed(object: RawObject<'_>) -> serde_json::Result<Map<String, Value>> {
    object.into_iter().map(|(key, raw)| Ok((key, serde_json::from_str(raw.get())?))).collect()
}

fn unclosed(object: &str) -> &str {
    object.strip_suffix('}').unwrap_or(object)
}

/// Older files write a merge as `"a b"`, and newer ones as `["a", "b"]`.
fn write_merges(merges: &str, out: &mut String) -> Result<()> {
    let merges: Vec<&RawValue> = serde_json::from_str(merges)?;
    let merges = merges.iter().map(|raw| raw.get()).filter(|raw| !raw.starts_with("\"#version"));
    out.push('[');
    for (index, merge) in merges.enumerate() {
        if index > 0 {
            out.push(',');
        }
        match merge.split_once(' ').filter(|_| merge.starts_with('"')) {
            Some((left, right)) => out.extend(["[", left, r#"",""#, right, "]"]),
            None => out.push_str(merge),
        }
    }
    out.push(']');
    Ok(())
}

/// Adds the tokens that only the configuration lists, as `transformers` does.
fn add_tokens(root: &mut Map<String, Value>, config: &Config) {
    let mut tokens = match root.remove("added_tokens") {
        Some(Value::Array(tokens)) => tokens,
        _ => Vec::new(),
    };
    let content = |token: &Value| token["content"].as_str().unwrap_or_default().to_owned();
    let mut places: BTreeMap<_, _> = tokens.iter().map(content).zip(0..).collect();
    // The reader numbers new tokens itself, and takes an id only as their order.
    let blank = |content: &str| {
        json!({
            "id": u32::MAX, "content": content, "special": true,
            "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let listed = config.added_tokens.iter();
    let listed = listed.filter_map(|token| Some((token.get("content")?.as_str()?, Some(token))));
    let named = config.special_tokens.values().map(|text| (text.as_str(), None));
    for (text, settings) in listed.chain(named) {
        let place = *places.entry(text.to_owned()).or_insert_with(|| {
            tokens.push(blank(text));
            tokens.len() - 1
        });
        if let (Value::Object(token), Some(settings)) = (&mut tokens[place], settings) {
            token.extend(settings.clone());
        }
    }
    root.insert("added_tokens".into(), tokens.into());
}
