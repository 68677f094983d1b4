//! One request on its way to a view: rendered, looked up in the cache, encoded and hashed.

use std::fmt;
use std::sync::Arc;

use warmlane_core::{Fidelity, Layout, Namespace, View, hash_blocks};

use crate::bookmark::Bookmark;
use crate::chain::Chain;
use crate::draft::{Draft, Truncation, saturate};
use crate::encoder::Encoder;
use crate::media::Tail;
use crate::tokenizer::Prepared;
use crate::{Effort, PromptError, Request, RequestKind, TextPrefix, Tokenizer};

/// The text that [`view_within`](crate::Tokenize::view_within) had rendered when its effort ran out, if any. The next
/// call for the same request goes on from there.
#[derive(Default)]
pub struct Unfinished(Option<(Purpose, Rendered)>);

/// The tokenizer that a text is from, known by its cache's seed, and the view that it is for.
type Purpose = (u64, Layout, Namespace);

/// Leaves the text out, so that no prompt reaches a log.
impl fmt::Debug for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unfinished").finish_non_exhaustive()
    }
}

pub(crate) struct Rendered {
    pub(crate) draft: Draft,
    /// The keys that a bookmark in this request could have.
    pub(crate) keys: Vec<u128>,
    /// With one, `draft` is of the abridged chat.
    pub(crate) bookmark: Option<Arc<Bookmark>>,
}

pub(crate) struct Viewer<'a> {
    pub(crate) tokenizer: &'a Tokenizer,
    pub(crate) encoder: &'a Encoder,
    pub(crate) request: &'a Request<'a>,
    pub(crate) layout: Layout,
    pub(crate) namespace: Namespace,
    pub(crate) effort: Effort,
}

impl Viewer<'_> {
    pub(crate) fn view(&self, unfinished: &mut Unfinished) -> Result<View, PromptError> {
        if let Some((_, rendered)) = unfinished.0.take_if(|(of, _)| *of == self.purpose()) {
            return self.finish(rendered, unfinished);
        }
        let keys = self.stride_keys();
        if let Some((draft, bookmark)) = self.render_from_bookmark(&keys)? {
            return self.finish(Rendered { draft, keys, bookmark: Some(bookmark) }, unfinished);
        }
        let (request, engine) = (self.request, self.layout.engine());
        self.effort.allow_reading(request)?;
        if request.kind() == RequestKind::Other {
            return Ok(TextPrefix::estimate(request, self.layout, self.namespace));
        }
        match (self.tokenizer.prepare(request, engine)?, Truncation::of(request, engine)) {
            (Prepared::Text(draft), None) => {
                self.finish(Rendered { draft, keys, bookmark: None }, unfinished)
            }
            (prepared, truncation) => self.uncached_view(prepared, truncation),
        }
    }

    /// The chain that `draft`'s text is added to.
    pub(crate) fn chain_before(&self, draft: &Draft) -> Chain {
        let context_length = self.request.context_length();
        let mut chain = Chain::new(self.layout.block_size(), self.namespace, context_length);
        chain.leftover.extend(draft.tail.as_ref().and_then(Tail::salt).into_iter().flatten());
        chain.leftover.extend_from_slice(opening(draft, self.encoder));
        chain
    }

    /// The chain as far as a bookmark knows it, and the text that is left to add.
    pub(crate) fn resume<'a>(&self, rendered: &'a Rendered) -> (Chain, &'a str) {
        let (mut chain, text) = (self.chain_before(&rendered.draft), &rendered.draft.text);
        let Some(bookmark) = &rendered.bookmark else { return (chain, text) };
        chain.append(&bookmark.stretch);
        (chain, &text[bookmark.place..])
    }

    fn purpose(&self) -> Purpose {
        (self.tokenizer.cache.seed, self.layout, self.namespace)
    }

    fn finish(&self, rendered: Rendered, unfinished: &mut Unfinished) -> Result<View, PromptError> {
        let view = self.cached_view(&rendered);
        if matches!(view, Err(PromptError::NeedsMoreEffort)) {
            unfinished.0 = Some((self.purpose(), rendered));
        }
        view
    }

    fn cached_view(&self, rendered: &Rendered) -> Result<View, PromptError> {
        let Self { encoder, layout, effort, .. } = *self;
        let (cache, draft) = (&self.tokenizer.cache, &rendered.draft);
        let context_length = self.request.context_length();
        let (mut chain, text) = self.resume(rendered);
        let new_bytes = cache.extend(&mut chain, encoder, text, effort)?;
        chain.leftover.extend_from_slice(closing(draft, encoder));
        if let Some(continuation) = &draft.continuation {
            effort.allow_encoding(continuation.len())?;
            chain.encode(encoder, continuation)?;
            chain.leftover.extend_from_slice(encoder.closing());
        }
        if chain.is_too_long() {
            return Ok(past_context(layout, context_length));
        }
        self.advance_bookmark(rendered, new_bytes);
        chain.hash_full_blocks();
        let Some(tail) = &draft.tail else {
            let tokens = saturate(chain.tokens() + draft.unknown_tokens);
            return Ok(View::new(layout, tokens, chain.hashes, fidelity(draft.unknown_tokens)));
        };

        // The last token before a medium may merge with what the template prints for the medium.
        let exact_tokens = if tail.salt().is_some() { 0 } else { chain.tokens().saturating_sub(1) };
        for (made_up_ids, text) in tail.segments() {
            chain.leftover.extend(made_up_ids);
            chain.hash_full_blocks();
            cache.extend(&mut chain, encoder, text, effort)?;
            // The lengths of media are guesses, so this prompt may yet fit, and keeps its hashes.
            if chain.is_too_long() {
                break;
            }
        }
        let tokens = if chain.is_too_long() { context_length } else { chain.tokens() };
        let exact_blocks = saturate(exact_tokens) / layout.block_size().get();
        Ok(View::mixed(layout, saturate(tokens), chain.hashes, exact_blocks))
    }

    fn uncached_view(
        &self,
        prepared: Prepared,
        truncation: Option<Truncation>,
    ) -> Result<View, PromptError> {
        if let Prepared::Text(Draft { text, continuation, .. }) = &prepared {
            self.effort
                .allow_encoding(text.len() + continuation.as_ref().map_or(0, String::len))?;
        }
        let context_length = self.request.context_length();
        let (ids, unknown_tokens) = ids(prepared, self.encoder, truncation, context_length)?;
        if ids.len() > context_length {
            return Ok(past_context(self.layout, context_length));
        }
        Ok(view_of_ids(&ids, unknown_tokens, self.layout, self.namespace))
    }
}

/// The view of a prompt that is longer than the context. The engine will refuse it or cut it in a way
/// of its own, so no block of it can be expected in a cache, and it costs a full context at most.
fn past_context(layout: Layout, context_length: usize) -> View {
    View::new(layout, saturate(context_length), [], Fidelity::Prefix)
}

/// The known ids, and an estimate of how many follow them. If there are more than `context_length`,
/// some from the middle may be missing: truncation keeps only one end or the other.
pub(crate) fn ids(
    prepared: Prepared,
    encoder: &Encoder,
    truncation: Option<Truncation>,
    context_length: usize,
) -> Result<(Vec<u32>, usize), PromptError> {
    let (mut ids, unknown_tokens) = match prepared {
        Prepared::Ids { ids, unknown_tokens } => (ids, unknown_tokens),
        Prepared::Text(draft) => {
            let mut ids = opening(&draft, encoder).to_vec();
            encoder.encode_ends_into(&draft.text, context_length, &mut ids)?;
            ids.extend_from_slice(closing(&draft, encoder));
            if let Some(continuation) = &draft.continuation {
                encoder.encode_ends_into(continuation, context_length, &mut ids)?;
                ids.extend_from_slice(encoder.closing());
            }
            if draft.tail.is_some() {
                ids.pop();
            }
            (ids, draft.unknown_tokens)
        }
    };
    if let Some(truncation) = truncation {
        truncation.apply(&mut ids);
    }
    Ok((ids, unknown_tokens))
}

fn opening<'a>(draft: &Draft, encoder: &'a Encoder) -> &'a [u32] {
    if draft.special_tokens { encoder.opening() } else { &[] }
}

fn closing<'a>(draft: &Draft, encoder: &'a Encoder) -> &'a [u32] {
    if draft.special_tokens && draft.tail.is_none() { encoder.closing() } else { &[] }
}

fn fidelity(unknown_tokens: usize) -> Fidelity {
    if unknown_tokens == 0 { Fidelity::Exact } else { Fidelity::Prefix }
}

/// The view of a prompt that opens with `ids` and goes on for about `unknown_tokens` more.
pub(crate) fn view_of_ids(
    ids: &[u32],
    unknown_tokens: usize,
    layout: Layout,
    namespace: Namespace,
) -> View {
    let hashes = hash_blocks(ids, layout.block_size(), namespace);
    View::new(layout, saturate(ids.len() + unknown_tokens), hashes, fidelity(unknown_tokens))
}
