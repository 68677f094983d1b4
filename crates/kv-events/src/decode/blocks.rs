//! Where a store's blocks hang and what they hold, in the router's own terms.

use warmlane_core::{BlockSize, ContentHash, EngineHash, Namespace, Parent};

use super::msgpack::Reader;
use super::wire::Fields;

/// Pairs each hash with its block's content. Gives nothing if the engine skipped hashes, since it
/// does not say which. A last block that is only partly filled is left out.
pub(super) fn place(
    store: &Fields<'_>,
    size: BlockSize,
) -> Option<(Parent, Vec<(EngineHash, ContentHash)>)> {
    let chunks = store.tokens.chunks_exact(size.get() as usize);
    let partial = usize::from(!chunks.remainder().is_empty());
    if chunks.len() == 0 || !(chunks.len()..=chunks.len() + partial).contains(&store.hashes.len()) {
        return None;
    }

    let mut salt = store.salt;
    let mut key_lists = store.keys.into_iter().flat_map(Reader::values);
    let mut blocks = Vec::with_capacity(chunks.len());
    for (&hash, tokens) in store.hashes.iter().zip(chunks) {
        let begins_prompt = blocks.is_empty() && store.parent.is_none();
        let mut content = ContentHash::of(tokens);
        // vLLM's keys have no labels: the adapter comes first, and the salt is the other string.
        for (position, key) in key_lists.next().into_iter().flat_map(Reader::values).enumerate() {
            match key.text() {
                Some(name) if position == 0 && store.lora_name == Some(name) => {}
                Some(text) if begins_prompt && salt.is_none() => salt = Some(text),
                _ => content = content.keyed(key.rest()),
            }
        }
        blocks.push((hash, content));
    }
    let parent = store.parent.map_or_else(|| Parent::Root(namespace(store, salt)), Parent::Block);
    Some((parent, blocks))
}

/// Whether any block of a store depends on a salt, an image or an embedding.
pub(super) fn has_keys(store: &Fields<'_>) -> bool {
    let adapter = usize::from(store.lora_name.is_some());
    let mut key_lists = store.keys.into_iter().flat_map(Reader::values);
    store.salt.is_some() || key_lists.any(|keys| keys.values().count() > adapter)
}

fn namespace(store: &Fields<'_>, salt: Option<&[u8]>) -> Namespace {
    let lora = match (store.lora_name, store.lora_id) {
        (Some(name @ [_, ..]), _) => Some(String::from_utf8_lossy(name)),
        // Old releases give only a number, which no request carries. No adapter has this name.
        (_, Some(id)) => Some(format!("\0{id}").into()),
        (_, None) => None,
    };
    Namespace::new(lora.as_deref(), salt.map(String::from_utf8_lossy).as_deref())
}
