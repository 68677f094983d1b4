use warmlane_core::{Scorecard, Slot};
use warmlane_selector::{Candidate, Context, Filter, Habits, Policy, QueueOrder, select};

use crate::context;

struct Fixed(&'static [f64], f64);

impl Policy for Fixed {
    fn score(&self, _: &Context, _: &[Candidate]) -> Scorecard {
        let mut card = Scorecard::new("fixed", &[], 0);
        (0..).zip(self.0).for_each(|(slot, &logit)| card.push(Slot::new(slot), &[], logit));
        card
    }

    fn habits(&self) -> Habits {
        let mut habits = Habits::default();
        habits.temperature = self.1;
        habits
    }
}

/// How often each row wins over evenly spread draws.
#[track_caller]
fn assert_shares(logits: &'static [f64], temperature: f64, expected: &[f64]) {
    let mut shares = vec![0.0; logits.len()];
    for step in 0..10_000 {
        let draw = f64::from(step) / 1e4;
        shares[select(&Fixed(logits, temperature), &context(), &[], draw).unwrap().1] += 1e-4;
    }
    assert!(shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-4), "{shares:?}");
}

#[test]
fn temperature_draws_as_dynamo_does() {
    assert_shares(&[52.0, 45.0, 41.0], 1.0, &[0.1783, 0.3370, 0.4847]);
}

#[test]
fn ties_share_evenly_at_any_temperature() {
    assert_shares(&[3.0, 1.0, 2.0, 1.0], 0.0, &[0.0, 0.5, 0.0, 0.5]);
    assert_shares(&[1.0, 1.0], 1.0, &[0.5, 0.5]);
}

#[test]
fn a_cost_that_is_no_number_wins_only_among_its_like() {
    assert_shares(&[f64::NAN, 9.0, f64::NAN], 0.0, &[0.0, 1.0, 0.0]);
    assert_shares(&[f64::NAN, f64::INFINITY], 0.0, &[0.0, 1.0]);
    assert_shares(&[f64::NAN, 1.0, f64::INFINITY, 2.0], 1.0, &[0.0, 0.7311, 0.0, 0.2689]);
    assert_shares(&[f64::NAN, f64::NAN], 1.0, &[0.5, 0.5]);
    assert_shares(&[2.0, 1.0], f64::NAN, &[0.0, 1.0]);
}

#[test]
fn no_rows_give_no_winner_and_no_draw_is_out_of_range() {
    assert!(select(&Fixed(&[], 0.0), &context(), &[], 0.0).is_none());
    for draw in [-1.0, 1.0, f64::NAN, f64::INFINITY] {
        for temperature in [0.0, 1.0] {
            assert!(select(&Fixed(&[1.0, 1.0, 2.0], temperature), &context(), &[], draw).is_some());
        }
    }
}

#[test]
fn a_filter_admits_only_what_meets_all_its_conditions() {
    let admitted = |filter: &Filter| ["a", "b", "c"].map(|worker| filter.admits(worker));
    let mut filter = Filter::default();
    assert_eq!(admitted(&filter), [true, true, true]);
    filter.allow = Some(["a".into(), "b".into()].into());
    assert_eq!(admitted(&filter), [true, true, false]);
    filter.avoid.push("a".into());
    assert_eq!(admitted(&filter), [false, true, false]);
    filter.pin = Some("c".into());
    assert_eq!(admitted(&filter), [false, false, false]);
}

#[test]
fn a_wrong_queue_order_lists_the_right_ones() {
    assert_eq!("Shortest-First".parse(), Ok(QueueOrder::ShortestFirst));
    let error = "lifo".parse::<QueueOrder>().unwrap_err();
    assert_eq!(error.to_string(), r#""lifo" is not one of: fcfs, shortest-first"#);
}
