//! Answers an inference request: with an error, whole, as a stream, or in the background.

use std::io;
use std::sync::Arc;

use serde_json::json;

use super::api::Api;
use super::body::Body;
use super::call::{Call, Delivery};
use super::controls::{Received, Stall, TrackedRequest};
use super::failure::Failure;
use super::format::messages::MessagesFormat;
use super::format::openai::OpenAiFormat;
use super::format::pooling::PoolingFormat;
use super::format::responses::{self, ResponsesFormat};
use super::format::{Envelope, Format};
use super::handoff::Leg;
use super::process::Process;
use super::reply::{self, Response};
use super::run::{Ended, Run};
use super::{stream, text};

/// An `Err` breaks the connection.
pub(super) async fn answer(
    process: &Arc<Process>,
    api: Api,
    request: &Received,
) -> io::Result<Response> {
    let refuse = |failure: &Failure| reply::error(failure, process.config.engine, api);
    let tracked = TrackedRequest::inference(&process.controls, request);
    tracked.stall_at(Stall::BeforeHeaders).await;
    let body = match Body::parse(&request.body) {
        Ok(body) => body,
        Err(failure) => return Ok(refuse(&failure)),
    };
    let envelope = Envelope::new(&process.config, api, request, &body);
    let mut format: Box<dyn Format> = match api {
        Api::Chat | Api::Completion => Box::new(OpenAiFormat::new(envelope, &body)),
        Api::Messages => Box::new(MessagesFormat::new(envelope)),
        Api::Responses => Box::new(ResponsesFormat::new(envelope, &body)),
        Api::Embeddings | Api::Rerank | Api::Score => Box::new(PoolingFormat::new(envelope, &body)),
    };
    let read = match tracked.rejection().await {
        Some(failure) => Err(failure),
        None => read(process, api, request, &body),
    };
    let (call, leg) = match read {
        Ok(read) => read,
        Err(failure) if failure.in_stream && api.generates() && body.value("stream") == true => {
            let mut events = String::new();
            format.write_preamble(&mut events);
            format.write_failure(&mut events, &failure);
            return Ok(reply::events(events));
        }
        Err(failure) => return Ok(refuse(&failure)),
    };
    drop(body);

    let delivery = call.delivery;
    let run = Run::new(process, tracked, call, leg, format);
    match delivery {
        Delivery::Stream => Ok(stream::reply(run)),
        Delivery::Background => Ok(start_in_background(process, run)),
        Delivery::Whole => match run.whole().await {
            Ended::Replied(object) => Ok(reply::json(&object)),
            Ended::Failed(failure) => Ok(refuse(&failure)),
            Ended::Died => Err(reply::told_to_die()),
        },
    }
}

fn read(
    process: &Process,
    api: Api,
    request: &Received,
    body: &Body<'_>,
) -> Result<(Call, Leg), Failure> {
    let mut call = Call::read(process, api, request, body)?;
    let leg = Leg::read(process, body, &mut call)?;
    Ok((call, leg))
}

/// Stores the response as queued, replies with that, and updates the store when the run ends.
fn start_in_background(process: &Process, mut run: Run) -> Response {
    let queued = run.format.queued();
    let response = reply::json(&queued);
    let call = &mut run.generation.call;
    let input = call.to_store.take().map(|conversation| conversation.items).unwrap_or_default();
    let output_bytes = text::text(0, 0..call.output_tokens).len();
    let stored = process.responses.insert(input, queued, output_bytes);
    process.spawn(async move {
        stored.update_if_running(|object| object["status"] = json!("in_progress"));
        let ended = tokio::select! {
            ended = run.whole() => ended,
            () = stored.cancelled.notified() => return,
        };
        stored.update_if_running(|object| match ended {
            Ended::Replied(finished) => *object = finished,
            Ended::Failed(failure) => responses::mark_failed(object, &failure.message),
            Ended::Died => responses::mark_failed(object, &reply::told_to_die().to_string()),
        });
    });
    response
}
