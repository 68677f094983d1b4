use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use warmlane_core::{
    CacheEvent, ContentHash, EngineHash, EngineKind, Namespace, Parent, Repeat, RequestId, Tier,
    View,
};
use warmlane_fleet::{
    Code, EventSocket, Evidence, Facts, Fleet, ModelCard, Monitor, Rank, StreamNews, Usage, Worker,
};
use warmlane_scheduler::{Ask, Schedule};

use crate::support::{fleet, join};

/// One vLLM with an event socket, whose part the test plays.
struct Engine {
    fleet: Fleet,
    worker: Arc<Worker>,
    rank: Arc<Rank>,
}

impl Engine {
    fn new() -> Self {
        let mut facts = Facts::new(EngineKind::Vllm, vec![ModelCard::new("m")]);
        facts.ranks[0].events = Some(EventSocket::new("tcp://a:5557"));
        let fleet = fleet();
        let worker = join(&fleet, "a", facts);
        Self { rank: worker.ranks().remove(0), fleet, worker }
    }

    /// Serves 33 tokens of `token`, and reports a prompt of `length`.
    fn serve(&self, token: u32, length: u32) {
        let views = [View::of_tokens(self.rank.layout(), &[token; 33], Namespace::BASE)];
        let mut usage = Usage::default();
        usage.prompt_tokens = Some(length);
        self.fleet.served(self.rank.target(), Evidence::new(&views, usage));
    }

    /// Announces two blocks of `token`.
    fn publish(&self, token: u32) {
        let block =
            |n| (EngineHash::from_bits(u64::from(2 * token + n)), ContentHash::of(&[token; 16]));
        let (parent, blocks) = (Parent::Root(Namespace::BASE), vec![block(0), block(1)]);
        let stored =
            CacheEvent::Stored { tier: Tier::Device, parent, blocks, repeat: Repeat::AddsCopy };
        self.rank.apply(&[stored], None);
    }

    /// The problems a second later, and whether the index is then trusted alone.
    async fn verdict(&self) -> (Vec<Code>, bool) {
        sleep(Duration::from_secs(1)).await;
        let report = self.worker.report();
        (report.problems.iter().map(|problem| problem.code()).collect(), report.exact)
    }
}

#[tokio::test(start_paused = true)]
async fn three_prompts_without_events_are_a_problem_until_events_come() {
    let engine = Engine::new();
    for token in 1..=2 {
        engine.serve(token, 33);
    }
    assert_eq!(engine.verdict().await, (vec![], true));
    engine.serve(3, 33);
    assert_eq!(engine.verdict().await, (vec![Code::EventsSilent], false));
    engine.serve(4, 33);
    engine.publish(4);
    assert_eq!(engine.verdict().await, (vec![], true));
}

#[tokio::test(start_paused = true)]
async fn other_lengths_or_other_blocks_than_the_routers_show_a_wrong_tokenizer() {
    for (length, shift, wanted) in [(33, 0, None), (34, 0, Some(())), (33, 100, Some(()))] {
        let engine = Engine::new();
        for token in 1..=3 {
            engine.serve(token, length);
            engine.publish(token + shift);
        }
        let codes = Vec::from_iter(wanted.map(|()| Code::TokenizerMismatch));
        assert_eq!(engine.verdict().await, (codes, wanted.is_none()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_socket_may_be_away_briefly_and_lost_events_are_forgiven_by_a_reset() {
    let engine = Engine::new();
    engine.rank.hear(StreamNews::Disconnected("refused".into()));
    assert_eq!(engine.worker.review(), []);
    assert_eq!(engine.verdict().await, (vec![Code::EventsUnreachable], false));
    engine.rank.hear(StreamNews::Connected);
    engine.rank.hear(StreamNews::Lost(2));
    assert_eq!(engine.verdict().await, (vec![Code::IndexIncomplete], false));
    engine.rank.reset();
    assert_eq!(engine.verdict().await, (vec![], true));
}

#[tokio::test(start_paused = true)]
async fn an_index_that_the_pool_drops_is_counted_and_not_blamed_on_replay_or_the_tokenizer() {
    let engine = Engine::new();
    engine.publish(1);
    let view = View::of_tokens(engine.rank.layout(), &[1; 33], Namespace::BASE);
    let (_, _, pool) = engine.fleet.pools().remove(0);
    let mut placed = pool.schedule(&Ask::new(RequestId::anonymous(), view.into())).await.unwrap();
    placed.booking.delivered(0);
    assert_eq!(engine.verdict().await, (vec![Code::IndexIncomplete], false));

    // The engine goes on from blocks that the index has lost.
    for token in 2..=5 {
        engine.serve(token, 33);
        let blocks = vec![(EngineHash::from_bits(100), ContentHash::of(&[token; 16]))];
        let (tier, parent) = (Tier::Device, Parent::Block(EngineHash::from_bits(3)));
        let orphan = CacheEvent::Stored { tier, parent, blocks, repeat: Repeat::AddsCopy };
        engine.rank.apply(&[orphan], None);
    }
    assert_eq!(engine.verdict().await, (vec![Code::IndexIncomplete], false));
    let message = || engine.worker.report().problems[0].message().to_owned();
    assert!(message().contains("was dropped") && !message().contains("replay"), "{}", message());

    engine.rank.hear(StreamNews::Lost(1));
    assert!(message().contains("replay_endpoint"), "{}", message());
    engine.rank.apply(&[CacheEvent::Cleared], None);
    assert_eq!(engine.verdict().await, (vec![], true));
    assert_eq!(engine.worker.report().events.dropped, 1);
}
