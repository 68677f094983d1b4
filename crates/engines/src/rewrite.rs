//! Every change that the router makes to a request's body.

use std::sync::Arc;

use serde_json::value::RawValue;
use warmlane_core::{EngineKind, Target};

use crate::api::Api;
use crate::backend::EnginesConfig;
use crate::call::{Call, Encoding, is_truthy};
use crate::json::{Edits, Object};
use crate::resume::Transcript;
use crate::stored::ResponseId;
use crate::stream::ReplyEdits;
use crate::tenancy::Tenancy;
use crate::transport::Spliced;

const KV_TRANSFER: &str = "kv_transfer_params";

/// These name hosts for the engine to contact, or replace its prompt. Only the router may set them.
const TRANSFER_FIELDS: [&str; 8] = [
    KV_TRANSFER,
    "ec_transfer_params",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "disagg_prefill_dp_rank",
    "encoder_urls",
    "kv_hints",
];

/// vLLM also takes transfer fields from a request's extra arguments: `vllm_xargs`, or
/// `sampling_params.extra_args` on its token routes. With the last key it announces reused blocks
/// again, and the index would count phantom copies.
const UNSAFE_EXTRAS: [&str; 3] = [KV_TRANSFER, "ec_transfer_params", "kv_cache_report_mode"];

/// Claude Code opens its system prompt with such a block, which changes on every request.
const BILLING_LINE: &str = "x-anthropic-billing-header";

/// What lets a decode worker fetch a prefill worker's KV blocks.
#[doc(alias = "KvTransferParams")]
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
    pub(crate) fn from_prefill_reply(body: &Object<&str>) -> Option<Self> {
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
    /// Starts with the changes that every request to `engine` gets.
    pub(crate) fn of(call: &'a Call, engine: EngineKind) -> Self {
        let present = TRANSFER_FIELDS.into_iter().filter(|key| call.body.get(key).is_some());
        let mut edits = present.fold(Edits::default(), Edits::remove);
        edits = without_unsafe_extras(&call.body, &["vllm_xargs"], edits);
        edits = without_unsafe_extras(&call.body, &["sampling_params", "extra_args"], edits);
        if let Some(model) = &call.model {
            edits = edits.set("model", serde_json::Value::from(&**model).to_string());
        }
        if let Some(tenancy) = &call.tenancy {
            edits = tenancy.edit(call, engine, edits);
        }
        if engine == EngineKind::Sglang && call.path().starts_with(Api::Messages.path()) {
            edits = without_billing_block(&call.body, edits);
        }
        if engine == EngineKind::Sglang && call.api() == Api::Responses {
            edits = without_billing_line(&call.body, edits);
        }
        Self { call, edits }
    }

    /// Gives a response that may be stored an id that names `target`, so that any router can find it
    /// again. vLLM and SGLang take a response's id from `request_id`; other servers may refuse that.
    ///
    /// A tenant may not choose the id, which says whose the response is.
    pub(crate) fn with_response_id(mut self, engine: EngineKind, target: &Target) -> Self {
        let (body, tenant) = (&self.call.body, self.call.tenancy.as_ref().map(|it| &*it.name));
        if self.call.api() == Api::Responses
            && matches!(engine, EngineKind::Vllm | EngineKind::Sglang)
            && body.get("store") != Some("false")
            && (!body.has("request_id") || tenant.is_some())
            && let Some(id) = ResponseId::naming(target, tenant)
        {
            self.edits = self.edits.set("request_id", format!("\"{}\"", id.as_str()));
        }
        self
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

    pub(crate) fn for_transcript(self, transcript: &Transcript) -> Self {
        Self { call: self.call, edits: transcript.edit_request(self.call, self.edits) }
    }

    /// vLLM's prefill leg: compute the prompt and keep its blocks for another worker.
    pub(crate) fn for_remote_decode(self) -> Self {
        let Self { call, edits } = self.for_one_token();
        let params = r#"{"do_remote_decode":true,"do_remote_prefill":false}"#;
        Self { call, edits: edits.set(KV_TRANSFER, params) }
    }

    pub(crate) fn for_one_token(self) -> Self {
        let Self { call, edits } = self;
        let mut edits = edits.set("stream", "false").remove("stream_options").remove("min_tokens");
        edits = match call.api() {
            Api::Responses => edits.set("max_output_tokens", "1").set("store", "false"),
            _ => edits.set("max_tokens", "1"),
        };
        if call.body.get("max_completion_tokens").is_some() {
            edits = edits.set("max_completion_tokens", "1");
        }
        // vLLM refuses a thinking budget above `max_tokens`. Without one, the prompt is the same.
        if call.api() == Api::Messages
            && let Some(thinking) = call.body.object("thinking")
            && thinking.read::<String>("type").is_some_and(|kind| kind == "enabled")
        {
            let unbounded = Edits::default().set("type", r#""adaptive""#).remove("budget_tokens");
            edits = edits.set("thinking", thinking.edited(&unbounded));
        }
        Self { call, edits }
    }

    /// Asks a stream for the usage that `config` wants. Returns what then has to be taken out of the
    /// reply, because the client did not ask for it.
    pub(crate) fn ask_for_usage(
        &mut self,
        engine: EngineKind,
        config: &EnginesConfig,
    ) -> ReplyEdits {
        let mut unasked = ReplyEdits::default();
        let (body, running) = (&self.call.body, config.running_usage);
        let is_wanted = running || config.final_usage;
        if !is_wanted || !self.call.streamed() || !self.call.api().has_choices() {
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
        let Ok(options) = Object::parse(given) else {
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
    pub(crate) fn finish(self) -> Spliced {
        let (body, tenancy) = (&self.call.body, &self.call.tenancy);
        match &self.call.encoding {
            Encoding::Empty => Spliced::default(),
            Encoding::Form(form) => {
                let is_kept = |name: &str, content: &[u8]| {
                    is_safe_part(name, content) && (tenancy.is_none() || Tenancy::allows_part(name))
                };
                form.edited(self.call.model.as_deref(), is_kept).into()
            }
            Encoding::Json if body.is_changed_by(&self.edits) => body.spliced(&self.edits),
            Encoding::Json => body.text().as_bytes().clone().into(),
        }
    }
}

/// Adds to `edits` what takes [`UNSAFE_EXTRAS`] out of the object that `path` leads to in `outer`.
fn without_unsafe_extras(
    outer: &Object<impl AsRef<str>>,
    path: &[&'static str],
    edits: Edits,
) -> Edits {
    let [key, further @ ..] = path else {
        return UNSAFE_EXTRAS.into_iter().fold(edits, Edits::remove);
    };
    let Some(json) = outer.get(key).filter(|json| json.starts_with('{')) else { return edits };
    // An object with too many fields to read could hide one that is unsafe.
    let Ok(inner) = Object::parse(json) else { return edits.remove(key) };
    let within = without_unsafe_extras(&inner, further, Edits::default());
    if inner.is_changed_by(&within) { edits.set(key, inner.edited(&within)) } else { edits }
}

/// Whether a form's part may be passed on. `vllm_xargs` is dropped whole unless it is plainly safe.
fn is_safe_part(name: &str, content: &[u8]) -> bool {
    if name.starts_with("vllm_xargs") {
        let extras = str::from_utf8(content).ok().and_then(|json| Object::parse(json).ok());
        return extras.is_some_and(|all| UNSAFE_EXTRAS.iter().all(|key| all.get(key).is_none()));
    }
    !TRANSFER_FIELDS.iter().any(|field| name.starts_with(field))
}

/// A gateway that turns a message into a response puts the billing line first in `instructions`.
fn without_billing_line(body: &Object<impl AsRef<str>>, edits: Edits) -> Edits {
    let instructions = body.read::<String>("instructions").unwrap_or_default();
    match instructions.strip_prefix(BILLING_LINE).map(|line| line.split_once('\n')) {
        None => edits,
        Some(None | Some((_, ""))) => edits.remove("instructions"),
        Some(Some((_, rest))) => {
            edits.set("instructions", serde_json::Value::from(rest).to_string())
        }
    }
}

/// vLLM leaves the billing block out of the prompt. SGLang keeps it, which would end all reuse there.
fn without_billing_block(body: &Object<impl AsRef<str>>, edits: Edits) -> Edits {
    let Some(blocks) = body.read::<Vec<&RawValue>>("system") else { return edits };
    let is_billing = |block: &str| {
        let text = Object::parse(block).ok().and_then(|block| block.read::<String>("text"));
        text.is_some_and(|text| text.starts_with(BILLING_LINE))
    };
    let kept: Vec<&str> = blocks.iter().map(|raw| raw.get()).filter(|b| !is_billing(b)).collect();
    match kept.len() {
        count if count == blocks.len() => edits,
        0 => edits.remove("system"),
        _ => edits.set("system", format!("[{}]", kept.join(","))),
    }
}
