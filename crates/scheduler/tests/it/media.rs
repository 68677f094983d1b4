//! Prompts with images: exact as far as the first, and remembered after it.

use std::ops::Range;

use fastrand::Rng;
use warmlane_core::{CacheEvent, ContentHash, Slot, View};
use warmlane_scheduler::{Ask, Knowledge};

use crate::bench::*;

/// A system prompt of 10 blocks.
const SYSTEM: Range<u32> = 0..160;

/// The tokens `exact`, then `tail_blocks` blocks that begin with `image`, then half a block.
pub(crate) fn with_image(exact: Range<u32>, image: u64, tail_blocks: u64) -> View {
    let mut hashes = view(exact).hashes().to_vec();
    let exact_blocks = hashes.len() as u32;
    let mut parent = hashes.last().copied().unwrap_or(warmlane_core::Namespace::BASE.root());
    for block in 0..tail_blocks {
        parent = parent.child(ContentHash::from_bits(block).keyed(&image.to_le_bytes()));
        hashes.push(parent);
    }
    View::mixed(LAYOUT, hashes.len() as u32 * 16 + 8, hashes, exact_blocks)
}

fn chat(image: u64, tail_blocks: u64) -> View {
    with_image(SYSTEM, image, tail_blocks)
}

fn ask_for(view: View) -> Ask {
    ask_with(0..0, |ask| ask.prompt = view.into())
}

impl Bench {
    /// One worker that publishes events, and has served chats 1 and 2 as far as 20 blocks of tail.
    fn with_two_chats(knowledge: Knowledge) -> Self {
        let mut bench = Self::linear(1);
        bench.change_member(W0, |member| member.knowledge = knowledge);
        bench.serve_view(chat(1, 20), 0);
        bench.apply(W0, stored(SYSTEM));
        bench.serve_view(chat(2, 20), 160);
        bench.wait(60_000);
        assert_eq!((bench.credit(chat(1, 30)), bench.credit(chat(2, 30))), (30, 30));
        bench
    }

    fn serve_view(&mut self, view: View, cached: u32) {
        let grant = self.place(&ask_for(view));
        self.pool.delivered(grant.booking, cached, self.now);
        self.finish(&grant);
    }

    /// The blocks of `view` that the policy credits the winner with.
    fn credit(&mut self, view: View) -> u32 {
        let decision = self.pool.query(&ask_for(view), self.now).unwrap();
        decision.winner_row().term("overlap_blocks").unwrap() as u32
    }
}

#[test]
fn every_follow_up_returns_to_the_worker_that_has_its_image() {
    for (name, seed) in [("latency", 1), ("latency", 2), ("linear", 3), ("lmetric", 4)] {
        let mut bench = Bench::new(name, 4, |config| config.seed = seed);
        // Every worker has the system prompt, so the exact part alone cannot tell them apart.
        for slot in 0..4 {
            bench.apply(Slot::new(slot), stored(SYSTEM));
        }
        let mut rng = Rng::with_seed(seed);
        let mut homes = [None; 8];
        let mut returned = 0;
        for turn in 0..5 {
            let mut chats = Vec::from_iter(0..8);
            rng.shuffle(&mut chats);
            let mut running = Vec::new();
            for image in chats {
                let grant = bench.place(&ask_for(chat(image as u64, 64 + 6 * turn)));
                let slot = grant.decision.winner_row().slot();
                let mut cached_blocks = 10;
                if homes[image].replace(slot) == Some(slot) {
                    returned += 1;
                    cached_blocks += 64 + 6 * (turn as u32 - 1);
                }
                assert_eq!(grant.decision.chosen_tokens(), cached_blocks * 16, "{name}");
                bench.wait(50 + u64::from(grant.prefill_tokens) / 10);
                bench.pool.first_token(grant.booking, bench.now);
                bench.pool.delivered(grant.booking, cached_blocks * 16, bench.now);
                // The openings overlap, which spreads them. Follow-ups come one at a time.
                if turn > 0 {
                    bench.finish(&grant);
                } else {
                    running.push(grant);
                }
            }
            for grant in running {
                bench.finish(&grant);
            }
            // Far longer than a finished prompt is predicted to be cached.
            bench.wait(30_000);
        }
        assert_eq!(returned, 32, "{name}");
        assert!(homes.iter().any(|home| *home != homes[0]), "{name} used one worker");
    }
}

#[test]
fn another_image_is_credited_with_the_exact_part_alone() {
    let mut bench = Bench::with_two_chats(Knowledge::Events);
    assert_eq!((bench.credit(chat(3, 30)), bench.scored(0..400)), (10, 10.0));
    assert_eq!(bench.pool.overlap(W0, &chat(1, 20)), 10, "events show no tail");
    assert_eq!(bench.place(&ask_for(chat(1, 30))).confirmed_tokens, 160);
}

#[test]
fn a_tail_goes_with_an_eviction_from_its_exact_part_and_does_not_come_back() {
    for knowledge in [Knowledge::Events, Knowledge::Patchy] {
        let mut bench = Bench::with_two_chats(knowledge);
        bench.apply(W0, stored(1000..1160));
        bench.apply(W0, removed(1000..1160));
        assert_eq!(bench.credit(chat(1, 30)), 30, "another prompt's eviction is no matter");

        bench.apply(W0, removed(144..160));
        assert_eq!((bench.credit(chat(1, 30)), bench.scored(0..400)), (9, 9.0));
        bench.apply(W0, stored(SYSTEM));
        bench.serve_view(chat(2, 20), 160);
        assert_eq!((bench.credit(chat(1, 30)), bench.credit(chat(2, 30))), (10, 30));
    }
}

#[test]
fn a_tail_goes_with_a_reset_even_if_its_request_ends_afterwards() {
    let resets: [fn(&mut Bench); 3] = [
        |bench| bench.apply(W0, CacheEvent::Cleared),
        |bench| bench.pool.forget_cache(W0),
        |bench| bench.pool.import(W0, &[]).unwrap(),
    ];
    for reset in resets {
        let mut bench = Bench::with_two_chats(Knowledge::Events);
        let grant = bench.place(&ask_for(chat(2, 25)));
        bench.pool.first_token(grant.booking, bench.now);
        reset(&mut bench);
        bench.pool.free(grant.booking, bench.now);
        assert_eq!((bench.credit(chat(1, 30)), bench.credit(chat(2, 30))), (0, 0));
    }
}

#[test]
fn a_prompt_that_is_computed_again_after_an_eviction_is_remembered() {
    let mut bench = Bench::with_two_chats(Knowledge::Events);
    let grant = bench.place(&ask_for(chat(1, 25)));
    bench.apply(W0, removed(SYSTEM));
    bench.apply(W0, stored(SYSTEM));
    bench.finish(&grant);
    assert_eq!((bench.credit(chat(1, 30)), bench.credit(chat(2, 30))), (35, 10));
}

#[test]
fn a_failed_follow_up_leaves_the_earlier_turn() {
    let mut bench = Bench::with_two_chats(Knowledge::Events);
    let grant = bench.place(&ask_for(chat(1, 25)));
    bench.pool.free(grant.booking, bench.now);
    assert_eq!(bench.credit(chat(1, 30)), 30);
}

#[test]
fn a_reply_without_the_tail_corrects_that_chat_and_leaves_the_index_alone() {
    // A scaled count can fall far below the exact part, if the image was underestimated.
    for delivered in [160, 40] {
        let mut bench = Bench::with_two_chats(Knowledge::Events);
        bench.serve_view(chat(1, 12), delivered);
        bench.wait(1000);
        assert_eq!((bench.credit(chat(1, 30)), bench.credit(chat(2, 30))), (22, 30));
        assert_eq!(bench.pool.overlap(W0, &view(SYSTEM)), 10);
    }
}

#[test]
fn a_reply_with_nothing_cached_still_shows_a_silent_clear() {
    let mut bench = Bench::with_two_chats(Knowledge::Events);
    bench.serve_view(chat(1, 25), 0);
    bench.wait(1000);
    assert_eq!(bench.pool.overlap(W0, &view(SYSTEM)), 0);
    bench.apply(W0, stored(1000..1160));
    bench.apply(W0, removed(1000..1160));
    assert_eq!((bench.credit(chat(1, 30)), bench.credit(chat(2, 30))), (35, 10));
}

#[test]
fn an_unstreamed_prefill_does_not_end_when_only_the_exact_part_is_stored() {
    let mut bench = Bench::linear(1);
    let mut ask = ask_for(chat(1, 90));
    ask.streamed = false;
    bench.place(&ask);
    bench.apply(W0, stored(SYSTEM));
    assert_eq!(bench.pool.load(W0).prefill_tokens, 1608);
    bench.wait(200);
    assert_eq!(bench.pool.load(W0).prefill_tokens, 0);
}

#[test]
fn a_prompt_is_remembered_without_an_exact_part_and_without_events() {
    for (knowledge, exact) in [(Knowledge::Events, 0..0), (Knowledge::Approximate, SYSTEM)] {
        let mut bench = Bench::linear(1);
        bench.change_member(W0, |member| member.knowledge = knowledge);
        let prompt = with_image(exact, 1, 20);
        bench.serve_view(prompt.clone(), 0);
        bench.wait(60_000);
        assert_eq!(bench.credit(prompt.clone()), prompt.hashes().len() as u32);
    }
}

#[test]
fn tails_stay_within_the_capacity_and_their_bound_and_a_conversation_counts_once() {
    let mut bench = Bench::with_two_chats(Knowledge::Events);
    for turn in 21..700 {
        bench.serve_view(chat(2, turn), 16 * (9 + turn as u32));
    }
    assert_eq!(bench.credit(chat(1, 30)), 30);
    for image in 3..514 {
        bench.serve_view(chat(image, 2), 160);
    }
    assert_eq!((bench.credit(chat(1, 30)), bench.credit(chat(2, 30))), (10, 40));

    bench.change_member(W0, |member| member.capacity_tokens = Some(60 * 16));
    for image in 1001..=1003 {
        bench.serve_view(chat(image, 20), 160);
    }
    assert_eq!([1001, 1002, 1003].map(|image| bench.credit(chat(image, 20))), [10, 30, 30]);
}

/// The oracle keeps every served prompt in a list, and strikes out those whose system prompt loses
/// a block.
#[test]
fn credit_agrees_with_a_plain_list_of_served_prompts() {
    let system = |number: u32| number * 1600..number * 1600 + 160;
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let mut bench = Bench::linear(1);
        let mut served: Vec<(u32, u64, u64)> = Vec::new();
        let mut held_blocks = [0; 3];
        for _ in 0..200 {
            let (number, image, tail) = (rng.u32(..3), rng.u64(..3), rng.u64(1..20));
            let prompt = with_image(system(number), image, tail);
            let alike = served.iter().filter(|one| (one.0, one.1) == (number, image));
            let longest = alike.map(|one| 10 + one.2.min(tail) as u32).max();
            assert_eq!(
                bench.credit(prompt.clone()),
                longest.unwrap_or(held_blocks[number as usize])
            );

            match rng.u8(..8) {
                0 => {
                    let kept = rng.u32(..10);
                    bench.apply(W0, removed(system(number).start + 16 * kept..system(number).end));
                    held_blocks[number as usize] = kept.min(held_blocks[number as usize]);
                    served.retain(|one| one.0 != number);
                }
                1 => {
                    bench.apply(W0, stored(system(number)));
                    held_blocks[number as usize] = 10;
                }
                2 => {
                    let grant = bench.place(&ask_for(prompt));
                    bench.pool.free(grant.booking, bench.now);
                }
                _ => {
                    let grant = bench.place(&ask_for(prompt));
                    bench.finish(&grant);
                    bench.apply(W0, stored(system(number)));
                    held_blocks[number as usize] = 10;
                    served.push((number, image, tail));
                }
            }
        }
    }
}
