//! What SGLang's `--reasoning-parser` decides about a Messages request.

use minijinja::Value;

use super::{Variables, variable};

/// A parser by its name on SGLang's command line.
#[derive(Clone, Copy)]
pub(super) struct ReasoningParser<'a>(pub(super) &'a str);

impl ReasoningParser<'_> {
    /// Past reasoning between the model's own marks, for a template that has no place for it.
    pub(super) fn wrap(self, reasoning: &Value) -> Value {
        let (open, close) = match self.0 {
            "apertus2509" => ("<|inner_prefix|>", "<|inner_suffix|>"),
            "beam" => ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
            "cohere_command4" => ("<|START_THINKING|>", "<|END_THINKING|>"),
            "ernie55" => ("<ernie:think>", "</ernie:think>"),
            "gemma4" => ("<|channel>thought\n", "<channel|>"),
            "gpt-oss" => ("<|channel|>analysis<|message|>", "<|end|>"),
            "k2_horizon" => ("<ifm|think>", "</ifm|think>"),
            "kimi" => ("◁think▷", "◁/think▷"),
            "minimax-m3" => ("<mm:think>", "</mm:think>"),
            "mistral" => ("[THINK]", "[/THINK]"),
            "muse" => (" to=self<|message|>", "<|eom|>"),
            _ => ("<think>", "</think>"),
        };
        format!("{open}{reasoning}\n{close}").into()
    }

    /// Whether the models of this parser usually take past reasoning as `reasoning_content`. Those
    /// whose prompts SGLang builds in code all do.
    pub(super) fn usually_reads_reasoning_content(self) -> bool {
        !matches!(self.0, "gpt-oss" | "mistral" | "deepseek-r1" | "kimi")
    }

    /// The template arguments for the `type` of a request's `thinking`. The variable that the
    /// template reads, `switch`, wins over the one that is usual for the parser's models.
    pub(super) fn arguments(self, kind: &str, switch: Option<&'static str>) -> Variables {
        let thinks = kind != "disabled";
        let effort = |on, off| vec![variable("reasoning_effort", if thinks { on } else { off })];
        let usual = match self.0 {
            "mistral" => return effort("medium", "none"),
            "hunyuan" => return effort("high", "no_think"),
            "deepseek-v3" | "deepseek-v4" | "deepseek-v41" | "ergo" | "kimi_k2" | "kimi_k3" => {
                "thinking"
            }
            "gigachat4" => "reasoning",
            _ => "enable_thinking",
        };
        vec![variable(switch.unwrap_or(usual), thinks)]
    }
}
