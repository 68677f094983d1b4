//! Every change that the router makes to a request's body.

use std::sync::Arc;

use bytes::Bytes;
use warmlane_core::EngineKind;

use crate::call::is_truthy;
use crate::{Api, Call, Edits, ReplyEdits};

const KV_TRANSFER: &str = "kv_transfer_params";

/// These name hosts for the engine to contact, or replace its prompt. Only the router may set them.
const TRANSFER_FIELDS: [&str; 6] = [
    KV_TRANSFER,
    "ec_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "disagg_prefill_dp_rank",
];

/// vLLM also takes transfer fields from `vllm_xargs`. With the last key it announces reused blocks
/// again, and the index would count phantom copies.
const UNSAFE_EXTRAS: [&str; 3] = [KV_TRANSFER, "ec_transfer_params", "kv_cache_report_mode"];

/// What lets a decode worker fetch a prefill worker's KV blocks.
#[derive(Clone, Debug)]
pub struct Ticket(Fields);

#[derive(Clone, Debug)]
enum Fields {
    /// vLLM's `kv_transfer_params`, kept opaque: its keys change from release to release.
    Transfer(Arc<str>),
    /// Where SGLang's two legs meet.
    Bootstrap { host: String, port: u16, room: u64 },
}

impl Ticket {
    pub(crate) fn from_prefill_reply(body: &crate::Object<&str>) -> Option<Self> {
        let params = body.get(KV_TRANSFER).filter(|json| json.starts_with('{'))?;
        Some(Self(Fields::Transfer(params.into())))
    }

    /// SGLang finds the prefill rank as the room modulo the number of ranks.
    pub(crate) fn for_room(host: &str, port: u16, dp_rank: u32, ranks: u32) -> Self {
        let ranks = u64::from(ranks.max(1));
        // A batch takes the rooms after this one, and all must stay within 63 bits.
        let room = fastrand::u64(..(1 << 62) / ranks) * ranks + u64::from(dp_rank);
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        Self(Fields::Bootstrap { host, port, room })
    }
}

/// A request's body with the changes made so far.
pub(crate) struct Rewrite<'a> {
    call: &'a Call,
    edits: Edits,
}

impl<'a> Rewrite<'a> {
    /// Starts by removing the fields that no client may send.
    pub(crate) fn of(call: &'a Call) -> Self {
        let present = TRANSFER_FIELDS.into_iter().filter(|key| call.body.get(key).is_some());
        let mut edits = present.fold(Edits::default(), Edits::remove);
        let unsafe_extras = UNSAFE_EXTRAS.into_iter().fold(Edits::default(), Edits::remove);
        if let Some(extra) = call.body.object("vllm_xargs")
            && extra.is_changed_by(&unsafe_extras)
        {
            edits = edits.set("vllm_xargs", extra.edited(&unsafe_extras));
        }
        Self { call, edits }
    }

    pub(crate) fn with_ticket(mut self, ticket: Option<&Ticket>) -> Self {
        self.edits = match ticket.map(|ticket| &ticket.0) {
            None => self.edits,
            Some(Fields::Transfer(params)) => self.edits.set(KV_TRANSFER, params.to_string()),
            Some(Fields::Bootstrap { host, port, room }) => self
                .edits
                .set("bootstrap_host", format!("\"{host}\""))
                .set("bootstrap_port", port.to_string())
                .set("bootstrap_room", room.to_string()),
        };
        self
    }

    /// vLLM's prefill leg: compute the prompt and keep its blocks for another worker.
    pub(crate) fn for_remote_decode(self) -> Self {
        let Self { call, edits } = self.for_one_token();
        let params = r#"{"do_remote_decode":true,"do_remote_prefill":false}"#;
        Self { call, edits: edits.set(KV_TRANSFER, params) }
    }

    pub(crate) fn for_one_token(self) -> Self {
        let Self { call, edits } = self;
        let mut edits = edits
            .set("stream", "false")
            .set("max_tokens", "1")
            .remove("stream_options")
            .remove("min_tokens");
        if call.body.get("max_completion_tokens").is_some() {
            edits = edits.set("max_completion_tokens", "1");
        }
        Self { call, edits }
    }

    /// Asks a stream for its final usage, and for `running` counts too. Returns what then has to be
    /// taken out of the reply, because the client did not ask for it.
    pub(crate) fn ask_for_usage(&mut self, engine: EngineKind, running: bool) -> ReplyEdits {
        let mut unasked = ReplyEdits::default();
        let body = &self.call.body;
        if !self.call.streamed() || !matches!(self.call.api(), Api::Chat | Api::Completions) {
            return unasked;
        }
        let edits = std::mem::take(&mut self.edits);
        if engine == EngineKind::LlamaCpp {
            // Its last chunk always has the totals, in `timings`; it ignores running usage.
            unasked.drop_running_timings =
                running && !body.get("timings_per_token").is_some_and(is_truthy);
            let add = unasked.drop_running_timings;
            self.edits = if add { edits.set("timings_per_token", "true") } else { edits };
            return unasked;
        }
        let given = body.get("stream_options").filter(|json| *json != "null").unwrap_or("{}");
        let Ok(options) = crate::Object::parse(given) else {
            self.edits = edits; // The engine will refuse it, and should see what the client sent.
            return unasked;
        };
        let asked = |key| options.get(key).is_some_and(is_truthy);
        let (asked_final, asked_running) =
            (asked("include_usage"), asked("continuous_usage_stats"));
        let mut added = Edits::default();
        if !asked_final {
            added = added.set("include_usage", "true");
        }
        if running && !asked_running {
            added = added.set("continuous_usage_stats", "true");
        }
        let changed = options.is_changed_by(&added);
        // vLLM ignores the running option without the final one; SGLang does not.
        let expects_running = asked_running && (asked_final || engine == EngineKind::Sglang);
        unasked.drop_final_usage = !asked_final;
        unasked.drop_running_usage = changed && !expects_running;
        self.edits =
            if changed { edits.set("stream_options", options.edited(&added)) } else { edits };
        unasked
    }

    /// The body to send: the client's own buffer, unless something has to change.
    pub(crate) fn finish(self) -> Bytes {
        let body = &self.call.body;
        if body.is_changed_by(&self.edits) {
            body.edited(&self.edits).into()
        } else {
            body.text().as_bytes().clone()
        }
    }
}
