//! What the relay does for each chunk of a stream, and for each request's body.

use std::hint::black_box;

use bytes::Bytes;
use criterion::Criterion;
use warmlane_engines::{Api, Object, ReplyEdits, StreamParser};
use warmlane_host::Progress;

const EVENT: &str = concat!(
    r#"data: {"id":"chatcmpl-1","object":"chat.completion.chunk","created":1,"model":"m","#,
    r#""choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}],"#,
    r#""usage":{"prompt_tokens":134,"total_tokens":141,"completion_tokens":7}}"#,
    "\n\n"
);

struct Unheard;

impl Progress for Unheard {}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (name, drop_running_usage) in [("chunk_as_it_came", false), ("chunk_without_usage", true)] {
        let mut edits = ReplyEdits::default();
        edits.drop_running_usage = drop_running_usage;
        let mut parser = StreamParser::new(Api::Chat, edits);
        let event = Bytes::from_static(EVENT.as_bytes());
        criterion
            .bench_function(name, |bench| bench.iter(|| parser.push(event.clone(), &mut Unheard)));
    }
    let message = serde_json::json!({"role": "user", "content": "some words.\n".repeat(170)});
    let body = serde_json::json!({"model": "m", "messages": vec![message; 22]}).to_string();
    criterion
        .bench_function("check_49kB_body", |bench| bench.iter(|| Object::parse(black_box(&body))));
    criterion.final_summary();
}
