//! The prefill/decode handshakes.
//!
//! The KV itself is imaginary, but its hand-over is a real connection to the prefill server's
//! bootstrap port, so the legs can be in different processes. The decode side sends a room number;
//! the prefill side answers with a digest of its prompt and the tokens that it found cached.

use std::collections::hash_map::Entry;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;
use warmlane_core::{ContentHash, EngineKind, Namespace, PoolRole};

use super::call::{Body, Call};
use super::failure::Failure;
use super::process::Process;
use super::rank::Ticket;

/// A request's part in a handshake.
pub(super) enum Leg {
    /// None: the server does all the work.
    Whole,
    /// vLLM's prefill, which answers first and holds its KV under a lease.
    Lease,
    /// SGLang's prefill, which waits in this room for its decode.
    Meet(u64),
    /// A decode, which fetches the KV first.
    Collect { host: String, port: u16, room: u64 },
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TransferParams {
    do_remote_decode: bool,
    do_remote_prefill: bool,
    remote_host: Option<String>,
    remote_port: Option<u16>,
    remote_request_id: Option<String>,
}

impl Leg {
    /// Checks the handshake in `body`, and fits `call` to it.
    pub(super) fn read(
        process: &Process,
        body: &Body<'_>,
        call: &mut Call,
    ) -> Result<Self, Failure> {
        let config = &process.config;
        let (foreign, read): (_, fn(&Process, &Body<'_>, &mut Call) -> _) = match config.engine {
            _ if config.role == PoolRole::Aggregated => return Ok(Self::Whole),
            EngineKind::Sglang => ("kv_transfer_params", Self::of_sglang),
            _ => ("bootstrap_room", Self::of_vllm),
        };
        if body.has(foreign) {
            return Err(wrong(&format!("{foreign} is no part of {}'s", config.engine)));
        }
        read(process, body, call)
    }

    fn of_vllm(process: &Process, body: &Body<'_>, call: &mut Call) -> Result<Self, Failure> {
        let Some(params) = body.get::<TransferParams>("kv_transfer_params")? else {
            return Ok(Self::Whole);
        };
        match (process.config.role, params.do_remote_decode, params.do_remote_prefill) {
            (PoolRole::Prefill, true, false) if call.stream || call.output_tokens != 1 => {
                Err(wrong("a prefill leg asks for one token and is not streamed"))
            }
            (PoolRole::Prefill, true, false) => Ok(Self::Lease),
            (PoolRole::Decode, false, true) => {
                let room = params.remote_request_id.and_then(|id| id.parse().ok());
                match (params.remote_host, params.remote_port, room) {
                    (Some(host), Some(port), Some(room)) => Ok(Self::Collect { host, port, room }),
                    _ => Err(wrong("kv_transfer_params is not the one that the prefill returned")),
                }
            }
            (role, ..) => Err(wrong(&format!("these kv_transfer_params are not for a {role} leg"))),
        }
    }

    fn of_sglang(process: &Process, body: &Body<'_>, call: &mut Call) -> Result<Self, Failure> {
        let (Some(host), Some(port), Some(room)) = (
            body.get("bootstrap_host")?,
            body.get("bootstrap_port")?,
            body.get::<u64>("bootstrap_room")?.filter(|room| room >> 63 == 0),
        ) else {
            return Err(wrong(
                "it needs bootstrap_host, bootstrap_port and a 63-bit bootstrap_room",
            ));
        };
        if process.config.role == PoolRole::Decode {
            return Ok(Self::Collect { host, port, room });
        }
        if port != process.config.bootstrap_port {
            return Err(wrong(&format!("{port} is not this server's bootstrap port")));
        }
        let ranks = process.ranks.len();
        let sought = body.get("disagg_prefill_dp_rank")?.unwrap_or((room % ranks as u64) as usize);
        if sought >= ranks || *call.rank.get_or_insert(sought) != sought {
            return Err(wrong(&format!("the decode leg will look for the KV on rank {sought}")));
        }
        call.output_tokens = 1;
        call.limited = true;
        Ok(Self::Meet(room))
    }

    pub(super) fn part(&self) -> PoolRole {
        match self {
            Self::Whole => PoolRole::Aggregated,
            Self::Lease | Self::Meet(_) => PoolRole::Prefill,
            Self::Collect { .. } => PoolRole::Decode,
        }
    }
}

fn wrong(why: &str) -> Failure {
    Failure::bad_request(format!("Wrong prefill/decode handshake: {why}."))
}

fn failed(why: impl std::fmt::Display) -> Failure {
    Failure::internal(format!("KV transfer failed: {why}"))
}

/// The rooms in which a prefill waits for its decode. Each belongs to a request or to held KV.
#[derive(Default)]
pub(super) struct Rooms {
    waiting: Mutex<HashMap<u64, oneshot::Sender<TcpStream>>>,
    opened: Notify,
}

impl Rooms {
    /// Takes a decode's connection to its room.
    pub(super) async fn serve(process: Arc<Process>, mut decode: TcpStream) {
        let rooms = &process.rooms;
        let lead = async {
            let room = decode.read_u64().await.ok()?;
            loop {
                let opened = rooms.opened.notified();
                let prefill = rooms.waiting.lock().remove(&room);
                // vLLM's KV is there before its decode is sent, or it never will be.
                if prefill.is_some() || process.config.engine != EngineKind::Sglang {
                    return prefill;
                }
                tokio::select! {
                    () = opened => {}
                    _ = decode.read_u8() => return None,
                }
            }
        };
        if let Ok(Some(prefill)) = timeout(process.config.handoff_timeout, lead).await {
            let _ = prefill.send(decode);
        }
    }
}

/// An open room. Dropping it closes the room.
pub(super) struct Room {
    process: Arc<Process>,
    number: u64,
    decode: oneshot::Receiver<TcpStream>,
}

impl Room {
    pub(super) fn open(process: &Arc<Process>, number: u64) -> Result<Self, Failure> {
        let (sender, decode) = oneshot::channel();
        match process.rooms.waiting.lock().entry(number) {
            Entry::Occupied(_) => return Err(wrong("that bootstrap_room is in use")),
            Entry::Vacant(room) => room.insert(sender),
        };
        process.rooms.opened.notify_waiters();
        Ok(Self { process: Arc::clone(process), number, decode })
    }

    pub(super) async fn meet(mut self) -> Result<TcpStream, Failure> {
        let decode = timeout(self.process.config.handoff_timeout, &mut self.decode).await;
        decode.ok().and_then(Result::ok).ok_or_else(|| failed("no decode leg came"))
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.decode.close();
        if let Entry::Occupied(room) = self.process.rooms.waiting.lock().entry(self.number)
            && room.get().is_closed()
        {
            room.remove();
        }
    }
}

fn digest(call: &Call) -> u64 {
    let lora = call.lora.as_ref().map(|(_, name)| name.as_str());
    let root = Namespace::new(lora, call.salt.as_deref()).root();
    call.prompts.iter().fold(root, |hash, prompt| hash.child(ContentHash::of(prompt))).to_bits()
}

fn receipt(call: &Call, cached_tokens: u64) -> Vec<u8> {
    [digest(call).to_be_bytes(), cached_tokens.to_be_bytes()].concat()
}

pub(super) async fn hand_over(
    mut decode: TcpStream,
    call: &Call,
    cached: u64,
) -> Result<(), Failure> {
    decode.write_all(&receipt(call, cached)).await.map_err(failed)
}

/// Holds a finished prefill's KV until a decode collects it or the lease ends. Returns the
/// `kv_transfer_params` that lead to it.
pub(super) fn lease(
    process: &Arc<Process>,
    call: &Call,
    cached_tokens: u64,
    kv: Vec<Ticket>,
) -> Result<Value, Failure> {
    let config = &process.config;
    let room = Room::open(process, fastrand::u64(..))?;
    let blocks = call.prompt_tokens().div_ceil(config.block_size.get().into());
    let params = json!({
        "do_remote_prefill": true,
        "do_remote_decode": false,
        "remote_block_ids": [(1..=blocks).collect::<Vec<_>>()],
        "remote_engine_id": format!("sim-{}", config.listen.port()),
        "remote_request_id": room.number.to_string(),
        "remote_host": config.listen.ip().to_string(),
        "remote_port": config.bootstrap_port,
        "tp_size": 1,
    });
    let (receipt, rig) = (receipt(call, cached_tokens), Arc::clone(&process.rig));
    process.spawn(async move {
        let decode = room.meet().await;
        drop(kv);
        match decode {
            Ok(mut decode) => _ = decode.write_all(&receipt).await,
            Err(_) => rig.stats.lock().expired_leases += 1,
        }
    });
    Ok(params)
}

/// Fetches a prompt's KV. Returns how many of its tokens the prefill found cached.
pub(super) async fn collect(
    process: &Process,
    call: &Call,
    (host, port, room): (&str, u16, u64),
) -> Result<u64, Failure> {
    let config = &process.config;
    // The request names the host, and a server on loopback must not be a way to reach others.
    let address = host.trim_matches(['[', ']']);
    let local = host == "localhost" || address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if config.listen.ip().is_loopback() && !local {
        return Err(wrong("a decode server on loopback collects only from loopback"));
    }
    let fetch = async {
        let mut prefill = TcpStream::connect((address, port)).await?;
        prefill.write_u64(room).await?;
        io::Result::Ok((prefill.read_u64().await?, prefill.read_u64().await?))
    };
    let (prefilled, cached_tokens) = timeout(config.handoff_timeout, fetch)
        .await
        .map_err(|_| failed("no prefill leg came"))?
        .map_err(|error| failed(format!("the prefill server does not hold it ({error})")))?;
    if prefilled != digest(call) {
        return Err(failed("the two legs have different prompts"));
    }
    let transfer = config.profile.transfer(call.prompt_tokens().try_into().unwrap_or(u32::MAX));
    if !transfer.is_zero() {
        tokio::time::sleep(transfer).await;
    }
    Ok(cached_tokens)
}
