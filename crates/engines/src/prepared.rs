//! A request that is made ready for a worker, for someone else to send.

use std::fmt;

use bytes::Bytes;
use http::HeaderMap;
use warmlane_core::Target;

use crate::liveness::Owed;
use crate::rewrite::Rewrite;
use crate::{Call, Engines, ReplyEdits, ReplyReader};

/// What the router gets of a reply that someone else carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyAccess {
    /// The reply passes through a [`ReplyReader`], and the client gets what that gives.
    #[default]
    Relayed,
    /// The reply's body is never shown, so the engine is asked for nothing that the client did not
    /// ask for.
    Unseen,
}

/// A request with all the changes that [`Engines`] would make before sending it.
#[non_exhaustive]
pub struct Prepared {
    /// The headers to send. The workers' key is not among them, as whoever gets these could keep it.
    pub headers: HeaderMap,
    /// The body to send.
    pub body: Bytes,
    /// Reads the reply.
    pub reader: ReplyReader,
}

impl Engines {
    /// Makes `call` ready for `target`, and sends nothing. Gives `None` if the worker is unknown.
    pub fn prepare(&self, call: &Call, target: &Target, access: ReplyAccess) -> Option<Prepared> {
        let endpoint = self.get(target.worker())?;
        let engine = endpoint.dialect().engine;
        let mut rewrite = Rewrite::of(call, engine).with_response_id(engine, target);
        let mut edits = ReplyEdits::default();
        if access == ReplyAccess::Relayed {
            edits = rewrite.ask_for_usage(engine, &self.config);
        }
        edits.cache_figure = endpoint.cache_figure(call);
        let owed = (access == ReplyAccess::Relayed)
            .then(|| Owed::by_rank(&endpoint, target.dp_rank(), call));
        Some(Prepared {
            headers: endpoint.headers_for(call, target.dp_rank()),
            body: rewrite.finish().joined(),
            reader: ReplyReader::new(call, edits, owed),
        })
    }
}

/// Shows neither the prompt nor the headers, which may hold a key.
impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").field("reader", &self.reader).finish_non_exhaustive()
    }
}
