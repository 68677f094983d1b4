//! Turns a request into the prompts that the engine computes.
//!
//! The router's own tokenizer does most of this. Two things that an engine sees are not in its
//! result: the tokens from the first medium on, and the billing line that SGLang keeps. For those,
//! the request is rendered with marks in their places, and the marks are then replaced.

use serde_json::Value;
use warmlane_core::{EngineKind, Fidelity, Layout, Namespace};
use warmlane_prompt::{Request, RequestKind, Tokenize};

use super::body::{Body, Field};
use super::failure::Failure;
use super::media;
use super::process::Process;
use super::sequence::Prompt;

/// The most prompts, or choices, in one request.
pub(super) const MAX_PROMPTS: usize = 128;
const MAX_MEDIA: usize = 1024;

/// Claude Code opens its system prompt with such a line, which changes on every request.
const BILLING_LINE: &str = "x-anthropic-billing-header";
const BILLING_MARK: &str = "SIMBILLING8d27e4b0";

/// The prompt of a chat, a message or a response.
pub(super) fn render(
    process: &Process,
    kind: RequestKind,
    fields: &[Field<'_>],
) -> Result<Prompt, Failure> {
    let (tokenizer, engine) = (&process.tokenizer, process.config.engine);
    let mut fields: Vec<_> = fields.iter().map(|(name, raw)| (*name, raw.to_string())).collect();
    // The server runs no template that a client sends, and uses the model's instead.
    fields.retain(|(name, _)| *name != "chat_template");
    let mut keeps_billing_line = false;
    for (_, raw) in &mut fields {
        if engine == EngineKind::Sglang && raw.contains(BILLING_LINE) {
            *raw = raw.replace(BILLING_LINE, BILLING_MARK);
            keeps_billing_line = true;
        }
    }
    let fields: Vec<_> = fields.iter().map(|(name, raw)| (*name, raw.as_str())).collect();
    let list = if kind == RequestKind::Responses { "input" } else { "messages" };
    let (_, messages) =
        fields.iter().rfind(|(name, _)| *name == list).ok_or(Failure::missing_field(list))?;
    let mut identifiers = Vec::new();
    let marked_messages = media::replace_with_marks(messages, &mut identifiers);
    if identifiers.len() > MAX_MEDIA {
        return Err(Failure::bad_request(format!("A prompt has at most {MAX_MEDIA} media.")));
    }
    let request = Request::new(kind, &fields);
    if !identifiers.is_empty() {
        // SGLang drops the media if the template takes only strings. The whole prompt is then known.
        let layout = Layout::new(engine, process.config.block_size);
        if tokenizer.view(&request, layout, Namespace::BASE)?.fidelity() == Fidelity::Exact {
            identifiers.clear();
        }
    }
    if identifiers.is_empty() && !keeps_billing_line {
        return Ok(tokenizer.token_ids(&request, engine)?.into());
    }

    let mut text = tokenizer.render(&request, engine)?;
    if !identifiers.is_empty() {
        let marked_fields = [&fields[..], &[(list, &marked_messages)]].concat();
        let marked = tokenizer.render(&Request::new(kind, &marked_fields), engine)?;
        text = continue_after_first_medium(text, &marked);
    }
    let mut prompt = Prompt::default();
    let mut identifiers = identifiers.into_iter();
    for (index, piece) in text.replace(BILLING_MARK, BILLING_LINE).split(media::MARK).enumerate() {
        if index > 0
            && let Some(identifier) = identifiers.next()
        {
            media::append(&mut prompt, identifier, engine);
        }
        prompt.tokens.extend(tokenizer.encode(piece)?);
    }
    Ok(prompt)
}

/// `known` ends where the engine puts the first medium. That may differ from the first mark's place
/// in `marked`, since an engine can move a medium, as to the front of its message. So the mark is
/// moved there, and the rest is taken from `marked`.
fn continue_after_first_medium(known: String, marked: &str) -> String {
    let rest = marked.replacen(media::MARK, "", 1);
    let shared = known.bytes().zip(rest.bytes()).take_while(|(one, other)| one == other).count();
    known + media::MARK + &rest[rest.floor_char_boundary(shared)..]
}

/// The prompts in the field `name`: text, token ids, or a list of either.
pub(super) fn listed(
    process: &Process,
    body: &Body<'_>,
    name: &str,
) -> Result<Vec<Prompt>, Failure> {
    let one = |prompt: &Value| -> Result<Prompt, Failure> {
        if prompt.is_string() {
            let text = prompt.to_string();
            let mut fields = body.fields();
            fields.push(("prompt", &text));
            let request = Request::new(RequestKind::Completion, &fields);
            return Ok(process.tokenizer.token_ids(&request, process.config.engine)?.into());
        }
        let ids: Vec<u32> = serde::Deserialize::deserialize(prompt).map_err(|_| {
            Failure::bad_request(format!("Expected text or token ids. (parameter={name})"))
        })?;
        Ok(ids.into())
    };
    match body.value(name) {
        Value::Array(all) if all.first().is_some_and(|first| !first.is_number()) => {
            all.iter().take(MAX_PROMPTS + 1).map(one).collect()
        }
        prompt => Ok(vec![one(prompt)?]),
    }
}

/// The prompts of a request to rerank or score: the query, followed by each document in turn.
pub(super) fn pairs(process: &Process, body: &Body<'_>) -> Result<Vec<Prompt>, Failure> {
    let side = |names: [&'static str; 3]| {
        let name = names.into_iter().find(|name| body.has(name));
        listed(process, body, name.ok_or(Failure::missing_field(names[0]))?)
    };
    let queries = side(["query", "queries", "text_1"])?;
    let documents = side(["documents", "items", "text_2"])?;
    let pair = |(query, document): (&Prompt, &Prompt)| {
        Prompt::from([&query.tokens[..], &document.tokens].concat())
    };
    // The query is repeated for each document, so its length is checked before it is copied.
    if queries.iter().any(|query| query.tokens.len() >= process.config.max_model_len as usize) {
        return Err(Failure::bad_request("The query is longer than the model's context."));
    }
    Ok(queries.iter().cycle().zip(&documents).map(pair).collect())
}
