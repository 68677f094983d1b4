//! Tries a model's templates as the engines do when they start.

use minijinja::Value;

use super::ChatFormat;
use super::message::Message;
use crate::input::{TemplateFacts, variable};
use crate::template::Template;
use crate::{InlineSystem, json};

/// The text of the second system message, to be looked for in what is rendered.
const LATER_SYSTEM_TEXT: &str = "LATER7c41e9d0b35a";

const THINKING_EFFORTS: [&str; 5] = ["low", "medium", "high", "xhigh", "max"];

pub(super) fn learn(format: &ChatFormat) -> Option<TemplateFacts> {
    let usual = format.for_tools(&[]).ok()?;
    let for_vllm = [format.for_vllm(None).ok()?, format.for_vllm(Some(&[])).ok()?];
    let placement = |stays| if stays { InlineSystem::InPlace } else { InlineSystem::Merged };
    // vLLM asks only that a template does not fail, and SGLang that it prints the message.
    let is_accepted = for_vllm.iter().all(|template| with_later_system(template).is_some());
    let is_printed = with_later_system(usual).is_some_and(|text| text.contains(LATER_SYSTEM_TEXT));
    Some(TemplateFacts {
        inline_system_for_vllm: placement(is_accepted),
        inline_system_for_sglang: placement(is_printed),
        least_effort: least_effort(format, for_vllm[0]),
        reads_reasoning_content: usual.shape.reads_reasoning_content,
        thinking_switch: usual.shape.thinking_switch,
    })
}

fn with_later_system(template: &Template) -> Option<String> {
    let messages = [("system", "t"), ("user", "t"), ("system", LATER_SYSTEM_TEXT), ("user", "t")];
    let messages: Value =
        messages.iter().map(|&(role, text)| Message::new(role, text).to_value()).collect();
    let context = [variable("messages", messages), variable("add_generation_prompt", false)];
    template.render_in_plain_jinja(json::object(context)).ok()
}

/// `none`, unless the template refuses it or renders it as one of the efforts that think.
fn least_effort(format: &ChatFormat, template: &Template) -> &'static str {
    let content = if template.shape.parts_for_vllm {
        vec![json::text_part("Hi".into())].into()
    } else {
        Value::from("Hi")
    };
    let messages = [Message::new("user", content)];
    let render = |effort: &str| {
        let variables = [
            variable("reasoning_effort", effort),
            variable("enable_thinking", effort != "none"),
            variable("add_generation_prompt", true),
        ];
        format.render(template, &messages, variables, 0).ok()
    };
    let none = render("none");
    let is_ignored = none.is_none() || THINKING_EFFORTS.iter().any(|effort| render(effort) == none);
    if is_ignored { "low" } else { "none" }
}
