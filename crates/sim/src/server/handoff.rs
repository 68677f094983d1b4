//! The prefill/decode handshakes.
//!
//! The KV itself is imaginary, but its hand-over is a real connection to the prefill server's
//! bootstrap port, so the legs can be in different processes. The decode side sends a room number;
//! the prefill side answers with a digest of its prompt and the tokens that it found cached.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use warmlane_core::{EngineKind, Namespace, PoolRole};

use super::body::Body;
use super::call::{Call, Delivery};
use super::failure::Failure;
use super::process::Process;
use super::rank::SequenceHandle;

/// A request's part in a handshake.
pub(super) enum Leg {
    /// There is no handshake, and the server does all the work.
    Whole,
    /// vLLM's prefill, which answers first and holds its KV under a lease.
    VllmPrefill,
    /// SGLang's prefill, which waits in this room for its decode.
    SglangPrefill(u64),
    /// A decode, which fetches the KV first.
    Decode { host: String, port: u16, room: u64 },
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
        if config.role == PoolRole::Aggregated {
            return Ok(Self::Whole);
        }
        let is_sglang = config.engine == EngineKind::Sglang;
        let foreign = if is_sglang { "kv_transfer_params" } else { "bootstrap_room" };
        if body.has(foreign) {
            return Err(Failure::wrong_handshake(&format!(
                "{foreign} is no part of {}'s",
                config.engine
            )));
        }
        if is_sglang {
            Self::of_sglang(process, body, call)
        } else {
            Self::of_vllm(process, body, call)
        }
    }

    fn of_vllm(process: &Process, body: &Body<'_>, call: &Call) -> Result<Self, Failure> {
        let Some(params) = body.get::<TransferParams>("kv_transfer_params")? else {
            return Ok(Self::Whole);
        };
        match (process.config.role, params.do_remote_decode, params.do_remote_prefill) {
            (PoolRole::Prefill, true, false)
                if call.delivery != Delivery::Whole || call.output_tokens != 1 =>
            {
                Err(Failure::wrong_handshake(
                    "a prefill leg asks for one token and is neither streamed nor run in the background",
                ))
            }
            (PoolRole::Prefill, true, false) => Ok(Self::VllmPrefill),
            (PoolRole::Decode, false, true) => {
                let room = params.remote_request_id.and_then(|id| id.parse().ok());
                match (params.remote_host, params.remote_port, room) {
                    (Some(host), Some(port), Some(room)) => Ok(Self::Decode { host, port, room }),
                    _ => Err(Failure::wrong_handshake(
                        "kv_transfer_params is not the one that the prefill returned",
                    )),
                }
            }
            (role, ..) => Err(Failure::wrong_handshake(&format!(
                "these kv_transfer_params are not for a {role} leg"
            ))),
        }
    }

    fn of_sglang(process: &Process, body: &Body<'_>, call: &mut Call) -> Result<Self, Failure> {
        let (Some(host), Some(port), Some(room)) = (
            body.get("bootstrap_host")?,
            body.get("bootstrap_port")?,
            body.get::<u64>("bootstrap_room")?.filter(|room| room >> 63 == 0),
        ) else {
            return Err(Failure::wrong_handshake(
                "it needs bootstrap_host, bootstrap_port and a 63-bit bootstrap_room",
            ));
        };
        if process.config.role == PoolRole::Decode {
            return Ok(Self::Decode { host, port, room });
        }
        if port != process.config.bootstrap_port {
            return Err(Failure::wrong_handshake(&format!(
                "{port} is not this server's bootstrap port"
            )));
        }
        let ranks = process.ranks.len();
        let sought = body.get("disagg_prefill_dp_rank")?.unwrap_or((room % ranks as u64) as usize);
        if sought >= ranks || *call.rank.get_or_insert(sought) != sought {
            return Err(Failure::wrong_handshake(&format!(
                "the decode leg will look for the KV on rank {sought}"
            )));
        }
        call.output_tokens = 1;
        call.limited = true;
        Ok(Self::SglangPrefill(room))
    }

    pub(super) fn part(&self) -> PoolRole {
        match self {
            Self::Whole => PoolRole::Aggregated,
            Self::VllmPrefill | Self::SglangPrefill(_) => PoolRole::Prefill,
            Self::Decode { .. } => PoolRole::Decode,
        }
    }
}

fn digest(call: &Call) -> u64 {
    let lora = call.lora.as_ref().map(|lora| lora.name.as_str());
    let root = Namespace::new(lora, call.salt.as_deref()).root();
    call.prompts.iter().fold(root, |hash, prompt| hash.child(prompt.content_hash())).to_bits()
}

fn receipt(call: &Call, cached_tokens: u64) -> Vec<u8> {
    [digest(call).to_be_bytes(), cached_tokens.to_be_bytes()].concat()
}

pub(super) async fn hand_over(
    mut decode: TcpStream,
    call: &Call,
    cached: u64,
) -> Result<(), Failure> {
    decode.write_all(&receipt(call, cached)).await.map_err(Failure::failed_transfer)
}

/// Holds a finished prefill's KV until a decode collects it or the lease ends. Returns the
/// `kv_transfer_params` that lead to it.
pub(super) fn lease(
    process: &Arc<Process>,
    call: &Call,
    cached_tokens: u64,
    kv: Vec<SequenceHandle>,
) -> Result<Value, Failure> {
    let config = &process.config;
    let room = process.rooms.open(fastrand::u64(..))?;
    let blocks = call.prompt_tokens().div_ceil(config.block_size.get().into());
    let params = json!({
        "do_remote_prefill": true,
        "do_remote_decode": false,
        "remote_block_ids": [(1..=blocks).collect::<Vec<_>>()],
        "remote_engine_id": format!("sim-{}", config.listen.port()),
        "remote_request_id": room.number().to_string(),
        "remote_host": config.listen.ip().to_string(),
        "remote_port": config.bootstrap_port,
        "tp_size": 1,
    });
    let (receipt, controls) = (receipt(call, cached_tokens), Arc::clone(&process.controls));
    process.spawn(async move {
        let decode = room.wait_for_decode().await;
        drop(kv);
        match decode {
            Ok(mut decode) => _ = decode.write_all(&receipt).await,
            Err(_) => controls.stats.lock().expired_leases += 1,
        }
    });
    Ok(params)
}

/// Fetches a prompt's KV. Returns how many of its tokens the prefill found cached.
pub(super) async fn collect(
    process: &Process,
    call: &Call,
    host: &str,
    port: u16,
    room: u64,
) -> Result<u64, Failure> {
    let config = &process.config;
    // The request names the host, and a server on loopback must not be a way to reach others.
    let address = host.trim_matches(['[', ']']);
    let local = host == "localhost" || address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if config.listen.ip().is_loopback() && !local {
        return Err(Failure::wrong_handshake(
            "a decode server on loopback collects only from loopback",
        ));
    }
    let fetch = async {
        let mut prefill = TcpStream::connect((address, port)).await?;
        prefill.write_u64(room).await?;
        io::Result::Ok((prefill.read_u64().await?, prefill.read_u64().await?))
    };
    let (prefilled, cached_tokens) = timeout(config.handoff_timeout, fetch)
        .await
        .map_err(|_| Failure::failed_transfer("no prefill leg came"))?
        .map_err(|error| {
            Failure::failed_transfer(format!("the prefill server does not hold it ({error})"))
        })?;
    if prefilled != digest(call) {
        return Err(Failure::failed_transfer("the two legs have different prompts"));
    }
    let transfer = config.profile.transfer(call.prompt_tokens().try_into().unwrap_or(u32::MAX));
    if !transfer.is_zero() {
        tokio::time::sleep(transfer).await;
    }
    Ok(cached_tokens)
}
