//! A chat to text. Each engine reshapes the messages and tools in its own way before the template
//! sees them, and has a module here.
//!
//! [Bookmarks](crate::bookmark) rely on each message being reshaped by itself and keeping its place,
//! but for the last. A rule that does otherwise must set its draft's `needs_whole_chat`.

mod facts;
mod llamacpp;
mod message;
mod sglang;
mod vllm;

use std::collections::BTreeMap;

use minijinja::Value;
use warmlane_core::EngineKind;

use self::message::Message;
pub(crate) use self::message::has_media;
use crate::config::{Config, DEFAULT_TEMPLATE};
use crate::draft::Draft;
use crate::encoder::Encoder;
use crate::input::{ChatInput, TemplateFacts, Variables};
use crate::media::Media;
use crate::template::{Template, Workload};
use crate::{PromptError, Request, json};

/// The name of the template that serves requests with tools, if a model has one.
const TOOL_TEMPLATE: &str = "tool_use";

/// A template that does not compile fails only the requests that need it.
type Compiled = Result<Template, PromptError>;

/// A model's chat templates and the special tokens that they may name.
pub(crate) struct ChatFormat {
    templates: BTreeMap<String, Compiled>,
    /// The template of a vision model's processor, where it differs from the tokenizer's.
    processor_template: Option<Compiled>,
    special_tokens: Variables,
    facts: Option<TemplateFacts>,
}

impl ChatFormat {
    pub(crate) fn new(config: Config) -> Self {
        let Config { templates, processor_template, special_tokens, .. } = config;
        let compile = |(name, text): (_, String)| (name, Template::compile(&text));
        let mut format = Self {
            templates: templates.into_iter().map(compile).collect(),
            processor_template: processor_template.map(|text| Template::compile(&text)),
            special_tokens: special_tokens.into_iter().map(|(k, v)| (k.into(), v.into())).collect(),
            facts: None,
        };
        format.facts = facts::learn(&format);
        format
    }

    pub(crate) fn replace_template(&mut self, text: &str) {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        self.templates = [(DEFAULT_TEMPLATE.to_owned(), Template::compile(text))].into();
        self.processor_template = None;
        self.facts = facts::learn(self);
    }

    pub(crate) fn check(&self) -> Result<(), PromptError> {
        self.named(DEFAULT_TEMPLATE).map(drop)
    }

    /// How many leading messages any of the templates may read, if all are local.
    pub(crate) fn leading_messages(&self) -> Option<usize> {
        let mut templates = self.templates.values().chain(&self.processor_template).flatten();
        templates.try_fold(0, |most, template| Some(template.leading_messages?.max(most)))
    }

    pub(crate) fn draft(
        &self,
        request: &Request<'_>,
        engine: EngineKind,
        encoder: &Encoder,
    ) -> Result<Draft, PromptError> {
        let chat = Chat {
            request,
            format: self,
            input: ChatInput::of(request, engine, self.facts)?,
            media: Media::new(request, engine)?,
        };
        let draft = match engine {
            EngineKind::Sglang => sglang::draft(&chat),
            EngineKind::LlamaCpp => llamacpp::draft(&chat, encoder),
            _ => vllm::draft(&chat),
        }?;
        Ok(chat.media.split(Draft { messages: chat.input.messages.len(), ..draft }))
    }

    fn named(&self, name: &str) -> Result<&Template, PromptError> {
        self.templates.get(name).ok_or(PromptError::NoTemplate)?.as_ref().map_err(Clone::clone)
    }

    /// The template that a request's `chat_template` names, if it has that field.
    fn chosen(&self, choice: Option<Value>) -> Result<Option<&Template>, PromptError> {
        match choice.as_ref().and_then(Value::as_str) {
            None | Some("") => Ok(None),
            Some(name) if self.templates.contains_key(name) => self.named(name).map(Some),
            Some(_) => Err(PromptError::OwnTemplate),
        }
    }

    /// The tokenizer's template for a request that offers `tools`.
    fn for_tools(&self, tools: &[Value]) -> Result<&Template, PromptError> {
        let is_special = !tools.is_empty() && self.templates.contains_key(TOOL_TEMPLATE);
        self.named(if is_special { TOOL_TEMPLATE } else { DEFAULT_TEMPLATE })
    }

    /// vLLM takes even an empty list for tools, and without tools prefers the processor's template.
    fn for_vllm(&self, tools: Option<&[Value]>) -> Result<&Template, PromptError> {
        match (tools, &self.processor_template) {
            (None, Some(template)) => template.as_ref().map_err(Clone::clone),
            (Some(_), _) if self.templates.contains_key(TOOL_TEMPLATE) => self.named(TOOL_TEMPLATE),
            _ => self.named(DEFAULT_TEMPLATE),
        }
    }

    /// Renders `messages` with `variables`, of which the later ones win.
    fn render(
        &self,
        template: &Template,
        messages: &[Message],
        variables: impl IntoIterator<Item = (Value, Value)>,
        request_bytes: usize,
    ) -> Result<String, PromptError> {
        let workload = Workload { bytes: request_bytes, messages: messages.len() };
        let absent = ["tools", "documents"].map(|name| (name.into(), ().into()));
        let messages = ("messages".into(), messages.iter().map(Message::to_value).collect());
        let context = self.special_tokens.iter().cloned().chain(absent);
        template.render(json::object(context.chain(variables).chain([messages])), workload)
    }
}

/// One request on its way to text.
struct Chat<'a> {
    request: &'a Request<'a>,
    format: &'a ChatFormat,
    input: ChatInput,
    media: Media,
}

impl Chat<'_> {
    /// Each message, reshaped by an engine's `rule`.
    fn messages(
        &self,
        rule: impl Fn(Value, &Value) -> Result<Message, PromptError>,
    ) -> Result<Vec<Message>, PromptError> {
        let reshape = |message| {
            let role = json::member(message, "role").filter(|role| role.as_str().is_some());
            rule(role.ok_or(PromptError::invalid("messages", "has one without a role"))?, message)
        };
        self.input.messages.iter().map(reshape).collect()
    }

    fn render(
        &self,
        template: &Template,
        messages: &[Message],
        variables: impl IntoIterator<Item = (Value, Value)>,
    ) -> Result<String, PromptError> {
        self.format.render(template, messages, variables, self.request.bytes())
    }
}
