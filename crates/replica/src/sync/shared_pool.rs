//! A pool whose bookings are also entered in the journal.

use std::sync::Arc;

use async_trait::async_trait;
use warmlane_core::{Decision, Fidelity, Layout, View};
use warmlane_scheduler::{Ask, Booking, Books, Placement, Refusal, Schedule};

use super::Replica;
use crate::format::{Brief, Hashes, Prompt, RankKey};

pub(super) struct SharedPool {
    pub(super) pool: Arc<dyn Schedule>,
    pub(super) replica: Replica,
}

impl SharedPool {
    fn view_on<'a>(&self, rank: RankKey, ask: &'a Ask) -> Option<&'a View> {
        match ask.prompt.views() {
            [only] => Some(only),
            _ => ask.prompt.view(self.replica.ranks().get(rank)?.rank.layout()),
        }
    }
}

#[async_trait]
impl Schedule for SharedPool {
    fn layouts(&self) -> Arc<[Layout]> {
        self.pool.layouts()
    }

    fn has_capacity(&self) -> bool {
        self.pool.has_capacity()
    }

    async fn schedule(&self, ask: &Ask) -> Result<Placement, Refusal> {
        let Placement { decision, booking, waited, .. } = self.pool.schedule(ask).await?;
        let rank = RankKey::of(decision.winner());
        let view = self.view_on(rank, ask);
        let prompt = Prompt {
            block_size: view.map_or(0, |view| view.layout().block_size().get()),
            of_text: view.is_some_and(|view| view.fidelity() == Fidelity::Text),
            hashes: Hashes(view.map_or_else(Arc::default, |view| view.hashes().clone())),
        };
        let brief = Brief {
            id: 0,
            rank,
            prompt_tokens: decision.prompt_tokens(),
            prefill_tokens: booking.prefill_tokens(),
            streamed: ask.streamed,
            prefilled: false,
        };
        let id = self.replica.record(|journal| journal.book(brief, prompt));
        let books = SharedBooks { booking: Some(booking), id, replica: self.replica.clone() };
        Ok(Placement::new(decision, Booking::new(books), waited))
    }

    fn query(&self, ask: &Ask) -> Result<Decision, Refusal> {
        self.pool.query(ask)
    }
}

struct SharedBooks {
    /// Taken by a good ending.
    booking: Option<Booking>,
    id: u64,
    replica: Replica,
}

impl Books for SharedBooks {
    fn first_token(&mut self) {
        self.booking.iter_mut().for_each(Booking::first_token);
        self.replica.record(|journal| journal.prefilled(self.id));
    }

    fn output(&mut self, choice: u32, total_tokens: u32) {
        self.booking.iter_mut().for_each(|booking| booking.output(choice, total_tokens));
    }

    fn delivered(&mut self, cached_tokens: u32) {
        self.booking.iter_mut().for_each(|booking| booking.delivered(cached_tokens));
    }

    fn finish(&mut self, output_tokens: Option<u32>) {
        self.booking.take().into_iter().for_each(|booking| booking.finish(output_tokens));
    }

    fn confirmed_tokens(&self) -> u32 {
        self.booking.as_ref().map_or(0, Booking::confirmed_tokens)
    }

    fn prefill_tokens(&self) -> u32 {
        self.booking.as_ref().map_or(0, Booking::prefill_tokens)
    }
}

impl Drop for SharedBooks {
    fn drop(&mut self) {
        self.replica.record(|journal| journal.release(self.id, self.booking.is_none()));
    }
}
