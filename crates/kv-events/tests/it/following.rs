//! The follower heals whatever happens between it and a well-behaved engine.

use serde_json::json;
use warmlane_core::EngineKind;
use warmlane_kv_events::{Cursor, Decoder, Notice, Reset};

use crate::engine::{Engine, marked};
use crate::fixtures::{frames, lines, list, pack, payload};
use crate::recorder::Follower;

const COMPLETE: Notice = Notice::CaughtUp { complete: true };
const INCOMPLETE: Notice = Notice::CaughtUp { complete: false };

/// An engine and a follower that has had its batches 0 to 2 live.
async fn warm(replay: bool) -> (Engine, Follower) {
    let mut engine = Engine::start().await;
    let source = if replay { engine.source.clone() } else { engine.without_replay() };
    let follower = Follower::start(source);
    engine.subscribed(1).await;
    follower.noticed(Notice::CaughtUp { complete: replay }).await;
    engine.publish(0..3).await;
    assert_eq!(follower.has(0..3).await.count(&COMPLETE), 1);
    (engine, follower)
}

#[tokio::test]
async fn a_late_join_and_a_gap_are_replayed_in_both_shapes_under_live_traffic() {
    for old_shape in [false, true] {
        let mut engine = Engine::start().await;
        engine.buffer.lock().old_shape = old_shape;
        engine.lose(0..200);
        let follower = Follower::start(engine.source.clone());
        engine.subscribed(1).await;
        engine.publish(200..300).await;
        follower.noticed(COMPLETE).await;

        engine.lose(300..302);
        engine.publish(302..400).await;
        follower.has(0..400).await;
        let repaired = |notice: &Notice| matches!(notice, Notice::Repaired { batches: 2.. });
        let heard = follower.until(|heard| heard.notices.iter().any(repaired)).await;
        assert_eq!((heard.marks(), heard.resets), ((0..400).collect(), vec![]));
    }
}

#[tokio::test]
async fn a_real_vllm_s_replay_gives_the_batches_that_it_sent_live() {
    let answers = lines("live-vllm-0.33.0-replay.jsonl");
    let engine = Engine::start().await;
    for reply in list(&answers[2]["replies"]).split_last().unwrap().1 {
        let [_, _, seq, payload] = frames(reply).try_into().unwrap();
        engine.buffer.lock().batches.push((u64::from_be_bytes(seq.try_into().unwrap()), payload));
    }
    let heard = Follower::start(engine.source.clone()).noticed(COMPLETE).await;

    let mut decoder = Decoder::new(EngineKind::Vllm);
    let requests = lines("live-vllm-0.33.0-kv-events.jsonl");
    let live = requests.iter().flat_map(|line| list(&line["messages"]));
    let live: Vec<_> = live.map(|message| decoder.decode(&payload(message)).unwrap()).collect();
    assert_eq!(live.len(), 13);
    assert_eq!(heard.batches.into_iter().map(|(batch, _)| batch).collect::<Vec<_>>(), live);
}

#[tokio::test]
async fn an_answer_that_breaks_off_is_asked_for_again() {
    let mut engine = Engine::start().await;
    engine.lose(0..10);
    engine.buffer.lock().break_off = vec![4];
    let heard = Follower::start(engine.source.clone()).noticed(COMPLETE).await;
    assert_eq!(
        (heard.marks(), heard.notices),
        ((0..10).collect(), vec![Notice::Connected, COMPLETE])
    );
}

#[tokio::test]
async fn a_gap_beyond_repair_is_announced_and_a_clear_makes_the_history_whole() {
    for replay in [false, true] {
        let (mut engine, follower) = warm(replay).await;
        engine.lose(3..5);
        engine.keep_only(0);
        engine.publish([5]).await;
        let heard = follower.has([0, 1, 2, 5]).await;
        assert_eq!((heard.count(&Notice::Lost { batches: 2 }), heard.resets), (1, vec![]));

        engine.publish_payload(pack(&[json!(["AllBlocksCleared"])])).await;
        follower.until(|heard| heard.count(&COMPLETE) == 2).await;
    }
}

#[tokio::test]
async fn a_lost_last_batch_is_found_on_an_idle_engine() {
    let (mut engine, follower) = warm(true).await;
    engine.lose([3]);
    let heard = follower.noticed(Notice::Repaired { batches: 1 }).await;
    assert_eq!((heard.marks(), heard.count(&Notice::Connected)), (vec![0, 1, 2, 3], 1));
}

#[tokio::test]
async fn a_half_open_connection_is_replaced() {
    let (mut engine, follower) = warm(true).await;
    engine.stall();
    for mark in 3..5 {
        engine.publish([mark]).await;
        follower.has(0..=mark).await;
    }
    let heard = follower.until(|heard| heard.count(&COMPLETE) == 2).await;
    assert_eq!((heard.count(&Notice::Connected), heard.resets), (2, vec![]));
}

#[tokio::test]
async fn a_disconnect_from_the_same_process_loses_nothing() {
    let (mut engine, follower) = warm(true).await;
    engine.cut();
    engine.lose(3..6);
    let heard = follower.until(|heard| heard.count(&COMPLETE) == 2).await;
    assert_eq!((heard.marks(), heard.resets), ((0..6).collect(), vec![]));
}

#[tokio::test]
async fn a_restart_resets_whether_the_new_process_is_silent_behind_level_or_ahead() {
    for replay in [false, true] {
        for published in [0, 2, 3, 9] {
            let (mut engine, follower) = warm(replay).await;
            engine.cut();
            engine.restart();
            engine.lose(100..100 + published);
            let heard = follower.until(|heard| !heard.resets.is_empty()).await;
            assert_eq!(heard.resets, [if replay { Reset::Restarted } else { Reset::Unverifiable }]);

            engine.subscribed(2).await;
            engine.publish([100 + published]).await;
            follower.has(if replay { 100 } else { 100 + published }..=100 + published).await;
        }
    }
}

#[tokio::test]
async fn a_restart_is_seen_through_a_connection_that_stays_up() {
    for replay in [false, true] {
        let (mut engine, follower) = warm(replay).await;
        engine.restart();
        engine.publish([100]).await;
        assert_eq!(follower.has([100]).await.resets, [Reset::Restarted]);
    }
    for published in [0, 9] {
        let (mut engine, follower) = warm(true).await;
        engine.stall();
        engine.restart();
        engine.lose(100..100 + published);
        assert_eq!(follower.has(100..100 + published).await.resets, [Reset::Restarted]);
        engine.subscribed(2).await;
    }
}

#[tokio::test]
async fn a_resume_goes_on_only_from_a_batch_that_replay_vouches_for() {
    let (mut engine, follower) = warm(true).await;
    let cursor = follower.has(0..3).await.batches[2].1;
    drop(follower);
    engine.lose(3..6);
    let resume = |mut source: warmlane_kv_events::Source, cursor| {
        source.resume = Some(cursor);
        Follower::start(source)
    };

    engine.keep_only(4);
    let heard = resume(engine.source.clone(), cursor).noticed(COMPLETE).await;
    assert_eq!((heard.marks(), heard.resets), (vec![3, 4, 5], vec![]));

    for foreign in [Cursor::new(2, !cursor.digest()), Cursor::new(u64::MAX, 0)] {
        let heard = resume(engine.source.clone(), foreign).noticed(INCOMPLETE).await;
        assert_eq!((heard.marks(), heard.resets), (vec![2, 3, 4, 5], vec![Reset::Restarted]));
    }

    engine.keep_only(3);
    let heard = resume(engine.source.clone(), cursor).noticed(INCOMPLETE).await;
    assert_eq!((heard.marks(), heard.resets), (vec![3, 4, 5], vec![Reset::Unverifiable]));

    let heard = resume(engine.without_replay(), cursor).noticed(INCOMPLETE).await;
    assert_eq!((heard.marks(), heard.resets), (vec![], vec![Reset::Unverifiable]));
}

#[tokio::test]
async fn another_topic_is_named_once_and_not_applied() {
    let mut engine = Engine::start().await;
    let mut source = engine.without_replay();
    source.topic = Some("mine".into());
    let follower = Follower::start(source);
    engine.subscribed(1).await;
    engine.publish(0..3).await;
    engine.send(&[b"mine@pod", &[0; 8], &marked(9)]).await;
    assert_eq!(follower.has([9]).await.count(&Notice::OtherTopic("kv".into())), 1);
}

#[tokio::test]
async fn dropping_the_follower_closes_both_sockets() {
    let (engine, follower) = warm(true).await;
    drop(follower);
    engine.all_closed().await;
}
