//! Wherever a streamed reply is cut into pieces, the client gets the same bytes and the guard the
//! same accounting, which ends exactly once.
//!
//! The input's first byte chooses the route, the second the edits and the ending, and the third the
//! cuts. The rest is the reply.

#![no_main]

use bytes::Bytes;
use libfuzzer_sys::fuzz_target;
use warmlane_engines::{Api, ReplyEdits, StreamParser};
use warmlane_host::{Progress, Usage};

fuzz_target!(|input: &[u8]| {
    let Some((&[route, flags, seed], reply)) = input.split_first_chunk() else { return };
    let api = Api::ALL[usize::from(route) % Api::ALL.len()];
    let flag = |bit: u8| flags >> bit & 1 == 1;
    let mut edits = ReplyEdits::default();
    edits.drop_final_usage = flag(0);
    edits.drop_running_usage = flag(1);
    edits.drop_running_timings = flag(2);
    edits.cached_tokens = flag(3).then_some(48);
    let case = Case { api, edits, breaks: flag(4), reply: Bytes::copy_from_slice(reply) };

    let whole = case.relay(|| usize::MAX);
    let mut random = fastrand::Rng::with_seed(seed.into());
    assert_eq!(case.relay(|| 1), whole, "byte by byte");
    assert_eq!(case.relay(|| random.usize(..=2 << (seed % 10))), whole, "in random pieces");

    let (relayed, Calls(calls)) = whole;
    let ending = calls.iter().position(|call| matches!(call, Call::Complete | Call::Fail(_)));
    assert_eq!(ending.map(|at| at + 1), Some(calls.len()), "one ending, and it comes last");
    if edits == ReplyEdits::default() && calls.last() == Some(&Call::Complete) {
        // Only a last event's blank line may be added, and only an unfinished event left out.
        let body = relayed.strip_suffix(b"\n\n").unwrap_or(&relayed);
        assert!(reply.starts_with(body), "a whole reply is relayed unchanged");
    }
});

struct Case {
    api: Api,
    edits: ReplyEdits,
    /// Whether the connection breaks after the reply, instead of ending.
    breaks: bool,
    reply: Bytes,
}

impl Case {
    fn relay(&self, mut next_length: impl FnMut() -> usize) -> (Bytes, Calls) {
        let mut parser = StreamParser::new(self.api, self.edits);
        let (mut rest, mut relayed, mut calls) = (self.reply.clone(), Vec::new(), Calls::default());
        while !rest.is_empty() {
            let piece = rest.split_to(next_length().min(rest.len()));
            relayed.extend_from_slice(&parser.push(piece, &mut calls));
        }
        relayed.extend_from_slice(&match self.breaks {
            true => parser.abort("the connection broke", &mut calls),
            false => parser.finish(&mut calls),
        });
        (relayed.into(), calls)
    }
}

#[derive(Debug, PartialEq)]
enum Call {
    TokensArrived,
    Output { choice: u32, total: u32 },
    Usage(Usage),
    Complete,
    Fail(String),
}

#[derive(Debug, Default, PartialEq)]
struct Calls(Vec<Call>);

impl Progress for Calls {
    fn tokens_arrived(&mut self) {
        self.0.push(Call::TokensArrived);
    }

    fn output(&mut self, choice: u32, total: u32) {
        self.0.push(Call::Output { choice, total });
    }

    fn usage(&mut self, usage: Usage) {
        self.0.push(Call::Usage(usage));
    }

    fn complete(&mut self) {
        self.0.push(Call::Complete);
    }

    fn fail(&mut self, why: &str) {
        self.0.push(Call::Fail(why.to_owned()));
    }
}
