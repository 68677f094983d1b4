//! The ledger against its rules and against a naive oracle.

mod oracle;
mod rules;

use warmlane_core::{BlockSize, EngineKind, Layout, Namespace, View};

fn view(block_size: u32, tokens: &[u32]) -> View {
    let layout = Layout::new(EngineKind::Vllm, BlockSize::new(block_size).unwrap());
    View::of_tokens(layout, tokens, Namespace::BASE)
}
