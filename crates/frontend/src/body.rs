//! Reads request bodies within their own bound, and a budget that they share with held replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::StatusCode;
use http::header::{EXPECT, HeaderMap};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::Limits;
use crate::error::ApiError;

/// Bodies up to this size may use the last quarter of the budget, so that a few uploads cannot shut
/// out ordinary requests.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// A body reserves up to this many times what has come of it. Reserving it whole would let a few
/// clients that declare a length and stall shut out all others. Reserving only what has come would
/// let a crowd of large uploads each fill memory before most were refused.
const RESERVE_AHEAD: usize = 16;
/// How long the rest of a refused body is read and thrown away.
const LINGER: Duration = Duration::from_secs(10);

/// The bytes of all bodies that are held at once.
pub(crate) struct Budget {
    held: AtomicUsize,
    /// The most that may be held when a small body grows, and when a large one does.
    for_small: usize,
    for_large: usize,
    /// The most that may be held when a reply grows. A reply that finds no room is only relayed more
    /// slowly, while a request would be refused, so replies always leave room for the largest body.
    for_replies: usize,
}

/// One body's share of the budget, given back on drop.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub(crate) fn new(limits: &Limits) -> Arc<Self> {
        let all = limits.max_bytes_in_flight.max(limits.max_body_bytes);
        let for_large = (all / 4 * 3).max(limits.max_body_bytes);
        let for_replies = (all / 2).min(for_large - limits.max_body_bytes);
        Arc::new(Self { held: AtomicUsize::new(0), for_small: all, for_large, for_replies })
    }

    /// A share of `bytes` for a reply, if there is room.
    pub(crate) fn reserve_for_reply(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        self.take(bytes, self.for_replies).then(|| Reservation { budget: self.clone(), bytes })
    }

    /// Adds `bytes` to what is held, unless the sum would pass `room`.
    fn take(&self, bytes: usize, room: usize) -> bool {
        let add = |held: usize| held.checked_add(bytes).filter(|&total| total <= room);
        self.held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_ok()
    }

    pub(crate) fn held(&self) -> usize {
        self.held.load(Ordering::Relaxed)
    }
}

impl Reservation {
    fn grow_to(&mut self, bytes: usize, limits: &Limits) -> Result<(), ApiError> {
        if bytes > limits.max_body_bytes {
            let message = format!("the body is larger than {} bytes", limits.max_body_bytes);
            let status = StatusCode::PAYLOAD_TOO_LARGE;
            return Err(ApiError::rejection(status, "body_too_large", message));
        }
        let Some(more) = bytes.checked_sub(self.bytes).filter(|&more| more > 0) else {
            return Ok(());
        };
        let budget = &self.budget;
        let room = if bytes <= SMALL_BODY_BYTES { budget.for_small } else { budget.for_large };
        if !budget.take(more, room) {
            let message = "the router holds as many request bytes as it may; try again shortly";
            let status = StatusCode::TOO_MANY_REQUESTS;
            return Err(ApiError::rejection(status, "bytes_in_flight", message));
        }
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// The whole of `body`. One that declares too large a length is refused before any of it is read.
pub(crate) async fn read(
    mut body: Body,
    headers: &HeaderMap,
    budget: &Arc<Budget>,
    limits: &Limits,
) -> Result<(Bytes, Reservation), ApiError> {
    let mut reservation = Reservation { budget: budget.clone(), bytes: 0 };
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    // This reservation is given back at once. It only shows whether the declared length would fit.
    if let Err(refusal) =
        (Reservation { budget: budget.clone(), bytes: 0 }).grow_to(declared, limits)
    {
        discard(body, headers);
        return Err(refusal);
    }
    match timeout(limits.client_timeout, collect(&mut body, &mut reservation, limits)).await {
        Ok(Ok(bytes)) => Ok((bytes, reservation)),
        Ok(Err(refusal)) => {
            discard(body, &HeaderMap::new());
            Err(refusal)
        }
        Err(_) => {
            let message = format!("the body did not arrive within {:?}", limits.client_timeout);
            Err(ApiError::rejection(StatusCode::REQUEST_TIMEOUT, "body_timeout", message))
        }
    }
}

async fn collect(
    body: &mut Body,
    reservation: &mut Reservation,
    limits: &Limits,
) -> Result<Bytes, ApiError> {
    let declared = body.size_hint().exact();
    let mut whole = Vec::new();
    while let Some(frame) = body.frame().await {
        let cut_off = |_| ApiError::bad_request("body_incomplete", "the body was cut off");
        let Ok(data) = frame.map_err(cut_off)?.into_data() else { continue };
        let arrived = whole.len() + data.len();
        let promised = declared.map_or(arrived, |declared| declared as usize);
        reservation.grow_to(promised.min(arrived.saturating_mul(RESERVE_AHEAD)), limits)?;
        if declared == Some(data.len() as u64) {
            return Ok(data);
        }
        whole.reserve(reservation.bytes.saturating_sub(whole.len()));
        whole.extend_from_slice(&data);
    }
    Ok(whole.into())
}

/// Reads and drops a body that will not be used. Many clients send all of it before they read a reply;
/// closing on them would reset the connection, and they would never see why.
pub(crate) fn discard(mut body: Body, headers: &HeaderMap) {
    let waits_to_be_asked = headers.contains_key(EXPECT);
    if !waits_to_be_asked && !body.is_end_stream() {
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}
