//! The cost of `Tokenize::view`, from a request's JSON text to its block hashes.
//!
//! Set `WARMLANE_BENCH_TOKENIZER` to a model's folder to measure it and not the built-in tokenizer.

use std::hint::black_box;
use std::path::Path;
use std::time::Duration;

use criterion::{BatchSize, Criterion};
use fastrand::Rng;
use serde_json::json;
use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, View};
use warmlane_prompt::{Request, RequestKind, TextPrefix, Tokenize, Tokenizer};

const MESSAGE_BYTES: usize = 2200;

/// Common words, one in eight of them made rare by an ending, in sentences and paragraphs.
fn prose(random: &mut Rng, bytes: usize) -> String {
    let words: Vec<_> = include_str!("../src/builtin/words.txt").split_whitespace().collect();
    let endings: Vec<_> = include_str!("../src/builtin/fragments.txt").split_whitespace().collect();
    let mut text = String::new();
    while text.len() < bytes {
        text += words[random.usize(..words.len())];
        if random.u8(..8) == 0 {
            text += endings[random.usize(..endings.len())];
        }
        text += match random.u8(..100) {
            0 => ".\n\n",
            1..6 => ". ",
            6..12 => ", ",
            _ => " ",
        };
    }
    text
}

fn message(random: &mut Rng, turn: usize, bytes: usize) -> String {
    let role = if turn.is_multiple_of(2) { "assistant" } else { "user" };
    json!({ "role": role, "content": prose(random, bytes) }).to_string()
}

fn history(random: &mut Rng, turns: usize) -> String {
    (1..turns).map(|turn| message(random, turn, MESSAGE_BYTES)).collect::<Vec<_>>().join(",")
}

fn view(tokenize: &dyn Tokenize, messages: &str) -> View {
    let fields = [("model", r#""m""#), ("messages", messages)];
    let layout = Layout::new(EngineKind::Vllm, BlockSize::DEFAULT);
    let request = Request::new(RequestKind::Chat, black_box(&fields));
    tokenize.view(&request, layout, Namespace::BASE).expect("the request is valid")
}

fn main() {
    let tokenizer = match std::env::var_os("WARMLANE_BENCH_TOKENIZER") {
        Some(dir) => Tokenizer::from_dir(Path::new(&dir)).expect("the tokenizer loads"),
        None => Tokenizer::builtin(),
    };
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    let mut random = Rng::with_seed(1);
    let (long, huge) = (history(&mut random, 22), history(&mut random, 2000));

    let mut bench = |name, tokenize: &dyn Tokenize, make: &dyn Fn(&mut Rng) -> String| {
        let example = make(&mut random);
        println!("{name}: {} bytes, {} tokens", example.len(), view(tokenize, &example).tokens());
        criterion.bench_function(name, |bencher| {
            let run = |messages: &mut String| view(tokenize, messages);
            bencher.iter_batched_ref(|| make(&mut random), run, BatchSize::PerIteration);
        });
    };
    // A new last message leaves the history known, and a new first one leaves nothing known.
    let new = |random: &mut Rng| message(random, 1, MESSAGE_BYTES);
    bench("short chat", &tokenizer, &|random| format!("[{}]", message(random, 1, 60)));
    bench("long chat, known history", &tokenizer, &|random| format!("[{long},{}]", new(random)));
    bench("long chat, cold", &tokenizer, &|random| format!("[{}]", history(random, 23)));
    bench("long chat, by text", &TextPrefix, &|random| format!("[{long},{}]", new(random)));
    bench("huge chat, known history", &tokenizer, &|random| format!("[{huge},{}]", new(random)));
    bench("huge chat, cold", &tokenizer, &|random| format!("[{},{huge}]", new(random)));
    bench("huge message, cold", &tokenizer, &|random| {
        format!("[{}]", message(random, 1, 2000 * MESSAGE_BYTES))
    });
    criterion.final_summary();
}
