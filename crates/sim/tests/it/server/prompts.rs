//! What ends a match in the cache: the billing line, and images.

use std::sync::Arc;

use warmlane_core::EngineKind::{Sglang, Vllm};
use warmlane_prompt::{Request, RequestKind, Tokenizer};

use super::*;

/// The prompt tokens and the cached tokens of one request, by the server's counts.
async fn counts(server: &SimServer, path: &str, body: &Value) -> (u64, u64) {
    let before = server.stats();
    let reply = post(server, path, body).await;
    assert_eq!(reply.status, 200, "{reply:?}");
    let after = server.stats();
    (after.prompt_tokens - before.prompt_tokens, after.cached_tokens - before.cached_tokens)
}

#[tokio::test]
async fn only_sglang_keeps_the_billing_line() {
    let message = |billing: &[&str]| {
        let lines = billing.iter().map(|hash| format!("x-anthropic-billing-header: cch={hash};"));
        let texts = lines.chain(["Be brief.".to_owned()]);
        let system: Value = texts.map(|text| json!({ "type": "text", "text": text })).collect();
        agent_request(MESSAGES, 1, json!({ "system": system }))
    };
    let vllm = start(Vllm, |_| {}).await;
    let (plain, _) = counts(&vllm, MESSAGES, &message(&[])).await;
    assert_eq!(counts(&vllm, MESSAGES, &message(&["a1"])).await, (plain, (plain - 1) / 16 * 16));

    let sglang = start(Sglang, |_| {}).await;
    let tokens = |text| Tokenizer::builtin().encode(text).unwrap().len() as u64;
    let before_hash = tokens("<|im_start|>system\nx-anthropic-billing-header: cch=");
    let (prompt, _) = counts(&sglang, MESSAGES, &message(&["a1"])).await;
    assert_eq!(prompt, plain + tokens("x-anthropic-billing-header: cch=a1;\n"));
    assert_eq!(counts(&sglang, MESSAGES, &message(&["c7"])).await.1, before_hash / 16 * 16);
    assert_eq!(counts(&sglang, MESSAGES, &message(&["c7"])).await.1, (prompt - 1) / 16 * 16);
}

#[tokio::test]
async fn a_match_goes_through_the_same_image_and_ends_at_another() {
    let takes_parts = "{% for message in messages %}<{{ message.role }}>\
        {% for part in message.content %}{{ part.text }}{% endfor %}{% endfor %}<assistant>";
    let takes_parts = || Tokenizer::builtin().with_template(takes_parts.to_owned());
    for (engine, tokenizer) in
        [(Vllm, Tokenizer::builtin()), (Vllm, takes_parts()), (Sglang, takes_parts())]
    {
        let tokenizer = Arc::new(tokenizer);
        let server = start(engine, |config| config.tokenizer = Some(Arc::clone(&tokenizer))).await;
        let body = chat_with_image("one");
        let messages = body["messages"].to_string();
        let fields = [("messages", messages.as_str())];
        let known = tokenizer.token_ids(&Request::new(RequestKind::Chat, &fields), engine).unwrap();
        let ids = post(&server, "/tokenize", &body).await.json()["tokens"].clone();
        assert!(serde_json::from_value::<Vec<u32>>(ids).unwrap().starts_with(&known));

        let (prompt, _) = counts(&server, CHAT, &body).await;
        assert!(prompt > 256 + known.len() as u64);
        let mut follow_up = body.clone();
        follow_up["messages"].as_array_mut().unwrap().extend([
            json!({ "role": "assistant", "content": "A pear." }),
            json!({ "role": "user", "content": "Is it ripe?" }),
        ]);
        assert_eq!(counts(&server, CHAT, &follow_up).await.1, prompt / 16 * 16, "{engine}");
        // The router's tokenizer leaves out the last token before an image.
        let before_image = (known.len() as u64 + 1) / 16 * 16;
        assert_eq!(counts(&server, CHAT, &chat_with_image("two")).await, (prompt, before_image));
    }
}

#[tokio::test]
async fn images_count_in_a_tools_result_and_in_a_response() {
    let message = |data: &str| {
        let source = json!({ "type": "base64", "media_type": "image/png", "data": data });
        let call = json!({ "type": "tool_use", "id": "t", "name": "look", "input": {} });
        let image = json!({ "type": "image", "source": source });
        let result = json!({ "type": "tool_result", "tool_use_id": "t", "content": [image] });
        let messages = json!([
            { "role": "user", "content": "Look." },
            { "role": "assistant", "content": [call] },
            { "role": "user", "content": [result] },
        ]);
        json!({ "messages": messages, "max_tokens": 1 })
    };
    let response = |data: &str| {
        let image = json!({ "type": "input_image", "image_url": format!("data:,{data}") });
        json!({ "input": [{ "role": "user", "content": [image] }] })
    };
    let server = start(Vllm, |_| {}).await;
    for (path, [one, two]) in
        [(MESSAGES, ["AA", "BB"].map(message)), (RESPONSES, ["AA", "BB"].map(response))]
    {
        let (prompt, _) = counts(&server, path, &one).await;
        assert_eq!(counts(&server, path, &one).await.1, (prompt - 1) / 16 * 16);
        assert!(counts(&server, path, &two).await.1 + 256 < prompt, "{path}");
    }
}

#[tokio::test]
async fn what_the_template_cannot_use_is_left_out() {
    let server = start(Sglang, |_| {}).await;
    let (prompt, _) = counts(&server, CHAT, &chat_with_image("one")).await;
    assert_eq!(counts(&server, CHAT, &chat_with_image("two")).await.1, (prompt - 1) / 16 * 16);

    let server = start(Vllm, |_| {}).await;
    let (prompt, _) = counts(&server, CHAT, &chat_with_image("one")).await;
    let own_template = with(chat_with_image("one"), json!({ "chat_template": "{{ 1 }}" }));
    assert_eq!(counts(&server, CHAT, &own_template).await.0, prompt);
}
