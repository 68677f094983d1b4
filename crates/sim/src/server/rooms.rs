//! Where a decode server's connection meets the prefill that it wants.
//!
//! "Room" is SGLang's word for the number that the two legs of one request share.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use warmlane_core::EngineKind;

use super::config::ServerConfig;
use super::failure::Failure;

/// The rooms in which a prefill waits for its decode. Each belongs to a request or to held KV.
pub(super) struct Rooms {
    waiting: Mutex<HashMap<u64, oneshot::Sender<TcpStream>>>,
    opened: Notify,
    timeout: Duration,
    /// SGLang's legs are sent together. vLLM's decode is sent only after its prefill has answered.
    decode_may_come_first: bool,
}

impl Rooms {
    pub(super) fn new(config: &ServerConfig) -> Self {
        Self {
            waiting: Mutex::default(),
            opened: Notify::new(),
            timeout: config.handoff_timeout,
            decode_may_come_first: config.engine == EngineKind::Sglang,
        }
    }

    pub(super) fn open(self: &Arc<Self>, number: u64) -> Result<Room, Failure> {
        let (sender, decode) = oneshot::channel();
        match self.waiting.lock().entry(number) {
            Entry::Occupied(_) => {
                return Err(Failure::wrong_handshake("that bootstrap_room is in use"));
            }
            Entry::Vacant(room) => room.insert(sender),
        };
        self.opened.notify_waiters();
        Ok(Room { rooms: Arc::clone(self), number, decode })
    }

    /// Reads the room number that a decode server sends, and hands its connection to that room.
    pub(super) async fn serve(self: Arc<Self>, mut decode: TcpStream) {
        let find_prefill = async {
            let room = decode.read_u64().await.ok()?;
            loop {
                let opened = self.opened.notified();
                let prefill = self.waiting.lock().remove(&room);
                if prefill.is_some() || !self.decode_may_come_first {
                    return prefill;
                }
                tokio::select! {
                    () = opened => {}
                    _ = decode.read_u8() => return None,
                }
            }
        };
        if let Ok(Some(prefill)) = timeout(self.timeout, find_prefill).await {
            let _ = prefill.send(decode);
        }
    }
}

/// An open room. Dropping it closes the room.
pub(super) struct Room {
    rooms: Arc<Rooms>,
    number: u64,
    decode: oneshot::Receiver<TcpStream>,
}

impl Room {
    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) async fn wait_for_decode(mut self) -> Result<TcpStream, Failure> {
        match timeout(self.rooms.timeout, &mut self.decode).await {
            Ok(Ok(decode)) => Ok(decode),
            _ => Err(Failure::failed_transfer("no decode leg came")),
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        // Another request may have opened a room of this number since a decode was handed to this
        // one. Closing the channel first tells the two apart.
        self.decode.close();
        if let Entry::Occupied(room) = self.rooms.waiting.lock().entry(self.number)
            && room.get().is_closed()
        {
            room.remove();
        }
    }
}
