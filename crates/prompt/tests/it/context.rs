//! A prompt is tokenized only as far as the model's context.

use serde_json::json;
use warmlane_core::{Fidelity, Namespace, View};
use warmlane_prompt::{Tokenize, Tokenizer};

use crate::support::{Body, VLLM};

fn within(tokenizer: &Tokenizer, body: &Body, context: u32) -> View {
    body.lend(|request| {
        tokenizer.view(&request.with_context_length(context), VLLM, Namespace::BASE)
    })
    .unwrap()
}

fn length_alone(tokens: u32) -> View {
    View::new(VLLM, tokens, [], Fidelity::Prefix)
}

fn numbers(count: usize) -> String {
    (0..count).map(|number| format!(" the {number}")).collect()
}

#[test]
fn a_prompt_that_just_fits_is_exact_and_one_token_more_leaves_only_its_length() {
    // The second has so few tokens for its size that it is counted before it is encoded.
    for text in [numbers(3000), "<|endoftext|>".repeat(3000)] {
        for body in [Body::saying(text.clone()), Body::completion(text)] {
            let whole = body.view(&Tokenizer::builtin(), VLLM);
            let (tokenizer, tokens) = (Tokenizer::builtin(), whole.tokens());
            assert_eq!(within(&tokenizer, &body, 100), length_alone(100));
            assert_eq!(within(&tokenizer, &body, tokens - 1), length_alone(tokens - 1));
            assert_eq!(within(&tokenizer, &body, tokens), whole, "a cut text was cached");
        }
    }
}

/// Encoding any of these texts to its end is an error, since its last word is too long.
#[test]
fn the_end_of_a_prompt_far_past_the_context_is_never_encoded() {
    let word = "a".repeat(1 << 20);
    let mut messages = vec![json!({ "role": "user", "content": "Hello" }); 500];
    messages.push(json!({ "role": "user", "content": word }));
    for body in [
        Body::saying(word.clone()),
        Body::completion(numbers(1000) + &word),
        Body::completion(word).with("truncate_prompt_tokens", -1),
        Body::chat(&json!({ "messages": messages })),
        Body::completion(vec![7; 1001]),
    ] {
        assert_eq!(within(&Tokenizer::builtin(), &body, 1000), length_alone(1000));
    }
}

#[test]
fn a_truncated_prompt_is_exact_although_its_middle_is_never_encoded() {
    let (tokenizer, end) = (Tokenizer::builtin(), numbers(5000));
    let long = format!("{end} {} {end}", "a".repeat(1 << 20));
    for side in [r#""left""#, r#""right""#] {
        let keeping = |text: &str, tokens: u32| {
            Body::saying(text).with("truncate_prompt_tokens", tokens).with("truncation_side", side)
        };
        let expected = keeping(&end, 1000).view(&tokenizer, VLLM);
        assert_eq!((expected.tokens(), expected.fidelity()), (1000, Fidelity::Exact));
        assert_eq!(within(&tokenizer, &keeping(&long, 1000), 1000), expected);
        assert_eq!(within(&tokenizer, &keeping(&long, 1001), 1000), length_alone(1000));
    }
}
