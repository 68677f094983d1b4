//! What an engine says about itself that changes how it renders a prompt.

use minijinja::Value;

use crate::{json, template};

/// Where an engine puts a system message that follows other messages, in `/v1/messages` and
/// `/v1/responses`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InlineSystem {
    /// The message stays where the client put it.
    InPlace,
    /// The message's text moves into another message, because the template has no place for it.
    Merged,
}

/// The settings of one engine that change its prompts. The default is an engine started without
/// such flags. Attach them with [`Request::with_settings`](crate::Request::with_settings).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct EngineSettings {
    /// If this is unknown, the model's template is tried as the engine tries it.
    pub(crate) inline_system: Option<InlineSystem>,
    pub(crate) reasoning_parser: Option<String>,
    /// The JSON text of SGLang's `--default-chat-template-kwargs`.
    default_arguments: Option<String>,
}

impl EngineSettings {
    pub(crate) const DEFAULT: &'static Self =
        &Self { inline_system: None, reasoning_parser: None, default_arguments: None };

    /// Reads the body of SGLang's `/server_info`. Older versions state less, so a setting that is
    /// absent or unreadable keeps its default.
    pub fn from_sglang_server_info(json: &str) -> Self {
        let info = json::parse(json).unwrap_or_default();
        let inline_system = json::member(&info, "supports_inline_system").map(|supported| {
            if supported.is_true() { InlineSystem::InPlace } else { InlineSystem::Merged }
        });
        let default_arguments = json::member(&info, "default_chat_template_kwargs");
        Self {
            inline_system,
            reasoning_parser: json::text(&info, "reasoning_parser").map(|name| name.to_string()),
            default_arguments: default_arguments
                .and_then(|arguments| template::to_json(&arguments, usize::MAX)),
        }
    }

    /// States where the engine puts later system messages. vLLM does not report this, and
    /// [`tokenize_body`](crate::tokenize_body) has no template to learn it from.
    #[must_use]
    pub fn with_inline_system(mut self, inline_system: InlineSystem) -> Self {
        self.inline_system = Some(inline_system);
        self
    }

    /// The template arguments that apply wherever a request sets none of its own.
    pub(crate) fn default_arguments(&self) -> Value {
        self.default_arguments.as_deref().and_then(|raw| json::parse(raw).ok()).unwrap_or_default()
    }
}
