use std::collections::BTreeMap;

use warmlane_engines::{Api, ReplyEdits};

use crate::support::{Heard, LLAMACPP, VLLM, body_of, exchanges, relay_as};

fn relay(stream: &str, piece_bytes: usize, edits: ReplyEdits) -> Heard {
    relay_as(Api::Chat, stream, piece_bytes, edits)
}

fn whole(stream: &str) -> Heard {
    relay(stream, usize::MAX, ReplyEdits::default())
}

fn text(heard: &Heard) -> &str {
    str::from_utf8(&heard.relayed).unwrap()
}

#[test]
fn every_captured_stream_passes_unchanged_and_counts_alike_however_it_is_cut() {
    let bodies = exchanges(VLLM)
        .chain(exchanges(LLAMACPP))
        .map(|one| one["body"].as_str().unwrap().to_owned());
    let mut streams: Vec<String> = bodies.filter(|body| body.starts_with("data:")).collect();
    assert_eq!(streams.len(), 20);
    streams.push(
        "data: {\"choices\":[{\"text\":\"日本語\"}]}\n\n: ping\n\ndata: [DONE]\n\n".to_owned(),
    );
    for stream in streams.iter().flat_map(|lf| [lf.clone(), lf.replace('\n', "\r\n")]) {
        let at_once = whole(&stream);
        assert_eq!((text(&at_once), at_once.endings.len()), (&*stream, 1));
        for piece_bytes in [1, 2, 7, 300] {
            assert_eq!(relay(&stream, piece_bytes, ReplyEdits::default()), at_once);
        }
    }
}

#[test]
fn counts_come_from_the_engine_and_a_role_chunk_is_no_token() {
    let plain = whole(&body_of(VLLM, "chat_stream"));
    assert_eq!((plain.events_with_tokens, plain.outputs.len()), (4, 0));

    let grouped = whole(&body_of(VLLM, "chat_stream_interval_3"));
    assert_eq!((grouped.outputs[&0].last(), grouped.usage.cached_tokens), (Some(&8), Some(128)));
    assert!(grouped.events_with_tokens < 8);

    let two = whole(&body_of(VLLM, "chat_stream_n2"));
    assert_eq!(two.outputs, BTreeMap::from([(0, vec![1, 2, 3, 4]), (1, vec![1, 2, 3, 4])]));
    assert_eq!(two.usage.output_tokens, Some(8));

    let llama = whole(&body_of(LLAMACPP, "chat_stream_timings_per_token"));
    assert_eq!((llama.outputs[&0].last(), llama.usage.cached_tokens), (Some(&6), Some(126)));
}

#[test]
fn what_the_client_did_not_ask_for_is_counted_and_taken_out() {
    let mut edits = ReplyEdits::default();
    (edits.drop_final_usage, edits.drop_running_usage) = (true, true);
    let heard = relay(&body_of(VLLM, "chat_stream_continuous_usage"), 50, edits);
    assert_eq!(heard.outputs[&0], [1, 2, 3, 4]);
    assert!(!text(&heard).contains("usage") && text(&heard).matches("data: {").count() == 5);

    let mut edits = ReplyEdits::default();
    edits.drop_running_timings = true;
    let heard = relay(&body_of(LLAMACPP, "chat_stream_timings_per_token"), 50, edits);
    assert_eq!(text(&heard).matches("\"timings\"").count(), 1, "the last chunk always has them");
}

#[test]
fn a_stream_that_stops_short_ends_with_an_error_event_and_no_half_event() {
    let stream = body_of(VLLM, "chat_stream");
    let third_event = stream.match_indices("data:").nth(2).unwrap().0;
    for cut in [third_event, third_event + 40] {
        let heard = whole(&stream[..cut]);
        let error = text(&heard).strip_prefix(&stream[..third_event]).unwrap();
        assert!(error.starts_with("data: {\"error\":{\"message\":") && error.ends_with("}}\n\n"));
        assert_eq!(heard.endings, ["fail"]);
    }
    let without_done = stream.strip_suffix("data: [DONE]\n\n").unwrap();
    assert_eq!(whole(without_done).endings, ["complete"]);
    assert_eq!(text(&whole(stream.trim_end())), stream);
}

#[test]
fn an_error_that_clients_would_skip_is_followed_by_one_that_they_raise() {
    let heard = whole("data: {\"object\":\"error\",\"message\":\"x\"}\n\ndata: [DONE]\n\n");
    assert!(text(&heard).ends_with("\"code\":\"worker_failed\"}}\n\n"));
    assert_eq!(heard.endings, ["fail"]);
}

#[test]
fn an_endless_event_is_cut_off() {
    let heard = relay(&"x".repeat(17 << 20), 1 << 20, ReplyEdits::default());
    assert!(heard.relayed.len() < 300 && text(&heard).contains("larger than"));
}

#[test]
fn an_error_that_names_an_address_is_replaced_and_a_failed_response_is_a_failure() {
    let heard = whole("data: {\"error\":{\"message\":\"lost 10.1.2.3:8998\"}}\n\n");
    assert!(text(&heard).contains("worker_failed") && !text(&heard).contains("10.1.2.3"));
    assert_eq!(whole("data: {\"type\":\"response.failed\"}\n\n").endings, ["fail"]);
}

#[test]
fn a_stream_is_whole_without_its_done_only_if_every_choice_has_finished() {
    let chunk = |index: u32, reason: &str| {
        format!("data: {{\"choices\":[{{\"index\":{index},\"finish_reason\":{reason}}}]}}\n\n")
    };
    let first_of_two = [chunk(0, "null"), chunk(1, "null"), chunk(0, "\"stop\"")].concat();
    assert_eq!(whole(&first_of_two).endings, ["fail"]);
    assert_eq!(whole(&(first_of_two + &chunk(1, "\"length\""))).endings, ["complete"]);
}

/// An event that repeats an earlier one is not parsed. With a number of its own in each, all are.
#[test]
fn events_that_repeat_each_other_count_as_they_do_when_each_is_parsed() {
    const CHAT: [&str; 9] = [
        r#""choices":[{"index":0,"delta":{"content":@},"finish_reason":null}]"#,
        r#""choices":[{"index":1,"delta":{"role":null,"reasoning":@,"content":""}}]"#,
        r#""choices":[{"index":0,"delta":{"role":"assistant","content":@}}]"#,
        r#""choices":[{"index":0,"delta":{"tool_calls":@}}],"usage":null"#,
        r#""choices":[{"index":0,"text":@}]"#,
        r#""choices":[{"index":0,"delta":{"content":@}}],"usage":{"completion_tokens":3}"#,
        r#""choices":[{"index":0,"delta":{"content":@},"finish_reason":"stop"}]"#,
        r#""choices":[{"index":1,"delta":{"content":@},"finish_reason":"stop"}]"#,
        r#""choices":[],"delta":@"#,
    ];
    const TYPED: [&str; 3] = [
        r#""type":"content_block_delta","delta":@"#,
        r#""type":"message_delta","delta":@"#,
        r#""type":"ping","delta":@"#,
    ];
    // The last ones close their field, and would slip others in.
    const OUTPUTS: [&str; 8] = [
        r#""a""#,
        r#""""#,
        r#""\"é\n""#,
        "null",
        r#"[{"b":1}]"#,
        "\"cut",
        r#""a"},"finish_reason":"abort","x":{"y":"b""#,
        r#""a","error":{"message":"x"}"#,
    ];
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (api, shapes) =
            if rng.bool() { (Api::Chat, &CHAT[..]) } else { (Api::Messages, &TYPED[..]) };
        let (mut shape, mut events) = (shapes[0], Vec::new());
        for _ in 0..8 {
            if rng.u8(..3) == 0 {
                shape = shapes[rng.usize(..shapes.len())];
            }
            let choices = if rng.u8(..4) == 0 { OUTPUTS.len() } else { 5 };
            events.push(shape.replace('@', OUTPUTS[rng.usize(..choices)]));
        }
        let heard = |step: usize| {
            let event = |(at, fields)| format!("data: {{\"n\":{},{fields}}}\n\n", at * step);
            let stream = String::from_iter(events.iter().enumerate().map(event));
            let mut heard = relay_as(api, &stream, usize::MAX, ReplyEdits::default());
            heard.relayed.retain(|byte| !byte.is_ascii_digit());
            heard
        };
        assert_eq!(heard(0), heard(1), "{events:#?}");
    }
}
