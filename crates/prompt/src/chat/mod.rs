//! A chat request to text. Each engine reshapes the messages and tools in its own way before the
//! template sees them, and has a module here.

mod llamacpp;
mod message;
mod sglang;
mod vllm;

use std::collections::BTreeMap;

use minijinja::Value;
use minijinja::value::ValueKind;
use warmlane_core::EngineKind;

use self::message::{MEDIA_MARK, Media, Message};
use crate::config::{Config, DEFAULT_TEMPLATE};
use crate::draft::{BYTES_PER_TOKEN, Draft, TOKENS_PER_MEDIUM};
use crate::encoder::Encoder;
use crate::template::{Author, Template};
use crate::{PromptError, Request, json};

/// A model's chat templates and the special tokens that they may name.
pub(crate) struct ChatFormat {
    /// One that does not compile fails only the requests that need it.
    templates: BTreeMap<String, Result<Template, PromptError>>,
    special_tokens: Vec<(Value, Value)>,
}

impl ChatFormat {
    pub(crate) fn new(config: Config) -> Self {
        let Config { templates, special_tokens, .. } = config;
        let compile = |(name, text): (_, String)| (name, Template::compile(&text, Author::Trusted));
        Self {
            templates: templates.into_iter().map(compile).collect(),
            special_tokens: special_tokens.into_iter().map(|(k, v)| (k.into(), v.into())).collect(),
        }
    }

    pub(crate) fn replace_template(&mut self, text: &str) {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        self.templates =
            [(DEFAULT_TEMPLATE.to_owned(), Template::compile(text, Author::Trusted))].into();
    }

    pub(crate) fn check(&self) -> Result<(), PromptError> {
        self.named(DEFAULT_TEMPLATE).map(drop)
    }

    pub(crate) fn draft(
        &self,
        request: &Request<'_>,
        engine: EngineKind,
        encoder: &Encoder,
    ) -> Result<Draft, PromptError> {
        let messages = request.value("messages")?.filter(|list| list.kind() == ValueKind::Seq);
        let messages = messages.filter(Value::is_true);
        let chat = Chat {
            request,
            format: self,
            messages: messages
                .ok_or(PromptError::invalid("messages", "must list some messages"))?,
            media: Media::default(),
        };
        match engine {
            EngineKind::Sglang => sglang::draft(&chat),
            EngineKind::LlamaCpp => llamacpp::draft(&chat, encoder),
            _ => vllm::draft(&chat),
        }
    }

    fn named(&self, name: &str) -> Result<&Template, PromptError> {
        self.templates.get(name).ok_or(PromptError::NoTemplate)?.as_ref().map_err(Clone::clone)
    }

    fn usual(&self, has_tools: bool) -> Result<&Template, PromptError> {
        let for_tools = has_tools && self.templates.contains_key("tool_use");
        self.named(if for_tools { "tool_use" } else { DEFAULT_TEMPLATE })
    }
}

/// One request on its way to text.
struct Chat<'a> {
    request: &'a Request<'a>,
    format: &'a ChatFormat,
    messages: Value,
    media: Media,
}

impl Chat<'_> {
    /// Runs `work` with the template that the request names or brings as `own`, or else the model's.
    fn with_template<T>(
        &self,
        own: Option<Value>,
        has_tools: bool,
        work: impl FnOnce(&Template) -> Result<T, PromptError>,
    ) -> Result<T, PromptError> {
        match own.as_ref().and_then(Value::as_str).filter(|own| !own.is_empty()) {
            None => work(self.format.usual(has_tools)?),
            Some(name) if self.format.templates.contains_key(name) => {
                work(self.format.named(name)?)
            }
            Some(text) => work(&Template::compile(text, Author::Client)?),
        }
    }

    /// Each message, reshaped by an engine's `rule`.
    fn messages(
        &self,
        rule: impl Fn(Value, &Value) -> Result<Message, PromptError>,
    ) -> Result<Vec<Message>, PromptError> {
        let reshape = |message| {
            let role = json::member(&message, "role").filter(|role| role.as_str().is_some());
            rule(role.ok_or(PromptError::invalid("messages", "has one without a role"))?, &message)
        };
        json::items(&self.messages).map(reshape).collect()
    }

    /// The request's `chat_template_kwargs`.
    fn arguments(&self) -> Result<Value, PromptError> {
        Ok(self.request.value("chat_template_kwargs")?.unwrap_or_default())
    }

    /// Renders `messages` with `variables`, of which the later ones win.
    fn render(
        &self,
        template: &Template,
        messages: &[Message],
        variables: impl IntoIterator<Item = (Value, Value)>,
    ) -> Result<String, PromptError> {
        let absent = ["tools", "documents"].map(|name| (name.into(), ().into()));
        let messages = ("messages".into(), messages.iter().map(Message::to_value).collect());
        let context = self.format.special_tokens.iter().cloned().chain(absent);
        let context = Value::from_pairs(context.chain(variables).chain([messages]));
        template.render(context, self.request.bytes())
    }

    /// Ends `draft` where its first image or sound would be, and estimates the rest.
    fn cut_at_media(&self, mut draft: Draft) -> Draft {
        if self.media.count() > 0 {
            let known = draft.text.find(MEDIA_MARK).unwrap_or(draft.text.len());
            let rest = draft.text.len() - known + draft.continuation.take().map_or(0, |c| c.len());
            draft.text.truncate(known);
            draft.cut = true;
            draft.unknown_tokens = rest / BYTES_PER_TOKEN + self.media.count() * TOKENS_PER_MEDIUM;
        }
        draft
    }
}

fn variable(name: &str, value: impl Into<Value>) -> (Value, Value) {
    (name.into(), value.into())
}
