//! Keeps a prompt's view within its model's context. A longer prompt is still forwarded, but no engine
//! will compute more of it than that, so the router books no more.

use warmlane_core::{Fidelity, View};
use warmlane_fleet::Route;
use warmlane_prompt::RequestKind;

use crate::frontend::Frontend;

/// A length that is estimated from text may be this many times the true one.
const MAX_OVERESTIMATE: u32 = 2;

/// The bound on one request's prompt.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub(super) tokens: u32,
    /// A batch's view has the hashes of its first prompt, and the length of all its prompts.
    may_be_batch: bool,
}

impl Context {
    pub(super) const UNKNOWN: Self = Self { tokens: u32::MAX, may_be_batch: false };

    /// Whether a prompt whose text gives `estimate` is too long, even allowing for the error of that.
    pub(super) fn is_far_exceeded_by(self, estimate: &View) -> bool {
        estimate.tokens() > self.tokens.saturating_mul(MAX_OVERESTIMATE)
    }

    /// `view`, less what lies past the context.
    pub(super) fn fit(self, view: View) -> View {
        if view.tokens() <= self.tokens {
            return view;
        }
        let (layout, hashes) = (view.layout(), view.hashes());
        let block_size = layout.block_size().get();
        let kept = &hashes[..hashes.len().min((self.tokens / block_size) as usize)];
        let dropped_tokens = (hashes.len() - kept.len()) as u32 * block_size;
        let mut tokens = self.tokens;
        if self.may_be_batch {
            tokens = tokens.max(view.tokens() - dropped_tokens);
        }
        match view.fidelity() {
            // These lengths are estimates, so the prompt may yet fit.
            Fidelity::Text => View::new(layout, tokens, kept, Fidelity::Text),
            Fidelity::Mixed => View::mixed(layout, tokens, kept, view.exact_blocks()),
            Fidelity::Prefix if dropped_tokens == 0 => {
                View::new(layout, tokens, kept, Fidelity::Prefix)
            }
            // The engine will refuse this prompt, or cut it in a way of its own.
            _ => View::new(layout, self.tokens, [], Fidelity::Prefix),
        }
    }
}

impl Frontend {
    /// The context of `route`'s model, for a prompt of `kind`.
    pub(super) fn context_of(&self, route: &Route, kind: RequestKind) -> Context {
        // Engines state no context for an adapter, which has that of its base model.
        let of_base = || {
            route.adapter()?;
            let facts = self.fleet.worker(route.workers().first()?)?.facts()?;
            let routes = self.fleet.routes_of(&facts.base_model()?.id);
            routes.iter().find(|base| base.model() == route.model())?.card().max_model_len
        };
        let stated = route.card().max_model_len.or_else(of_base);
        match stated.and_then(|tokens| u32::try_from(tokens).ok()) {
            None | Some(0) => Context::UNKNOWN,
            Some(tokens) => {
                let may_be_batch = matches!(kind, RequestKind::Completion | RequestKind::Other);
                Context { tokens, may_be_batch }
            }
        }
    }
}
