//! Models whose prompts the router cannot render itself.

use std::sync::Arc;

use serde_json::json;
use warmlane_core::EngineKind;
use warmlane_fleet::Code;
use warmlane_prompt::Tokenizer;
use warmlane_router::{Router, TokenizerConfig};

use crate::support::*;

const ANSWERED: &str = "warmlane_engine_tokenize_total{outcome=\"answered\"}";

/// Checks that a repeated chat is predicted exactly, from events, while `code` is listed.
async fn is_exact_despite(router: &Router, code: Code) {
    until(|| worker(router, "a").engine_tokenizes).await;
    warm(router, 99).await;
    let (usage, (decision, _)) =
        (chat(router, 99).await.body["usage"].take(), last_request(router).await);
    assert_eq!(decision["prompt_tokens"], usage["prompt_tokens"]);
    assert_eq!(decision["chosen_tokens"], usage["prompt_tokens_details"]["cached_tokens"]);
    let report = worker(router, "a");
    let codes = Vec::from_iter(report.problems.iter().map(|problem| problem.code()));
    assert_eq!((report.exact, codes), (true, vec![code]));
    assert!(metric(router, ANSWERED).await >= 2.0);
}

#[tokio::test]
async fn a_wrong_or_missing_tokenizer_is_named_and_the_engines_stands_in() {
    let folder = tempfile::tempdir().unwrap();
    for kind in [EngineKind::Vllm, EngineKind::Sglang] {
        let wrong =
            TokenizerConfig::default().with_chat_template(None, "{{ messages[-1].content }}");
        let missing =
            TokenizerConfig::default().with_tokenizer(None, folder.path().to_str().unwrap());
        for (config, code) in [(wrong, Code::TokenizerMismatch), (missing, Code::NoTokenizer)] {
            let engine = engine_with(|config| config.engine = kind).await;
            let builder = Router::builder().workers([spec(&engine, "name=a")]).tokenizers(config);
            is_exact_despite(&started(builder).await, code).await;
        }
    }
}

#[tokio::test]
async fn a_difference_that_only_traffic_shows_is_handed_over_too() {
    // The test chat has three messages, and so passes.
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let theirs = format!("{{% if messages | length == 1 %}}Hi there.{{% endif %}}{template}");
    let tokenizer = Arc::new(Tokenizer::builtin().with_template(theirs));
    let engine = engine_with(|config| config.tokenizer = Some(tokenizer)).await;
    let config = TokenizerConfig::default().with_chat_template(None, template);
    let router =
        started(Router::builder().workers([spec(&engine, "name=a")]).tokenizers(config)).await;
    for seed in 0..3 {
        assert!(!worker(&router, "a").engine_tokenizes);
        chat(&router, seed).await;
    }
    is_exact_despite(&router, Code::TokenizerMismatch).await;
}

#[tokio::test]
async fn only_a_request_with_its_own_template_costs_a_sound_fleet_a_question() {
    let engine = engine().await;
    let router = started(Router::builder().workers([spec(&engine, "name=a")])).await;
    chat(&router, 1).await;
    let asked = async || {
        let failed = metric(&router, &ANSWERED.replace("answered", "failed")).await;
        metric(&router, ANSWERED).await + failed
    };
    assert_eq!(asked().await, 0.0);
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let body =
        json!({"model": MODEL, "messages": messages, "max_tokens": 1, "chat_template": "Hi"});
    post(&router, "/v1/chat/completions", &body).await;
    assert_eq!(asked().await, 1.0);
}

#[tokio::test]
async fn a_wrong_tokenizer_is_found_on_a_model_that_takes_no_chats() {
    let folder = tempfile::tempdir().unwrap();
    let model = json!({"type": "BPE", "vocab": {"a": 0, "e": 1}, "merges": []});
    let file = json!({"version": "1.0", "added_tokens": [], "model": model});
    std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    let theirs = Tokenizer::builtin().with_template("{{ raise_exception('no chats') }}".into());
    let engine = engine_with(|config| config.tokenizer = Some(Arc::new(theirs))).await;
    let config = TokenizerConfig::default().with_tokenizer(None, folder.path().to_str().unwrap());
    let router =
        started(Router::builder().workers([spec(&engine, "name=a")]).tokenizers(config)).await;
    until(|| worker(&router, "a").engine_tokenizes).await;
    assert_eq!(worker(&router, "a").problems[0].code(), Code::TokenizerMismatch);

    let body = json!({"model": MODEL, "prompt": " the".repeat(100), "max_tokens": 1});
    let usage = post(&router, "/v1/completions", &body).await.body["usage"].take();
    assert_eq!(last_request(&router).await.0["prompt_tokens"], usage["prompt_tokens"]);
}

#[tokio::test]
async fn a_name_that_moves_to_other_weights_gets_their_tokenizer() {
    let named = |root: &str| {
        let root = root.to_owned();
        engine_with(|config| (config.models, config.model_root) = (vec!["m".into()], root))
    };
    let (before, after) = (named(MODEL).await, named("/gone").await);
    let router = started(Router::builder().workers([spec(&before, "name=a")])).await;
    router.set_workers([spec(&after, "name=a")]).unwrap();
    until(|| worker(&router, "a").problems.iter().any(|one| one.code() == Code::NoTokenizer)).await;
}
