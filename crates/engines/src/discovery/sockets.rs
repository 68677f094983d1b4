//! ZeroMQ endpoints as engines state them, and as the router has to dial them.

use std::net::IpAddr;

use warmlane_fleet::Address;

fn split(endpoint: &str) -> Option<(&str, u16)> {
    let (host, port) = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?;
    Some((host, port.parse().ok()?))
}

/// Rank `dp_rank`'s endpoint: engines add the rank to the port.
pub(super) fn of_rank(base: &str, dp_rank: u32) -> Option<String> {
    let (host, port) = split(base)?;
    Some(format!("tcp://{host}:{}", port.checked_add(dp_rank.try_into().ok()?)?))
}

pub(super) fn same_port(one: &str, other: &str) -> bool {
    split(one).zip(split(other)).is_some_and(|((_, one), (_, other))| one == other)
}

/// `endpoint` with the worker's host in place of a wildcard.
pub(super) fn reachable(endpoint: &str, worker: &Address) -> String {
    let is_wildcard = |host: &str| {
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host == "*" || ip.is_ok_and(|ip| ip.is_unspecified())
    };
    match split(endpoint) {
        Some((host, port)) if is_wildcard(host) => format!("tcp://{}", worker.host_with(port)),
        _ => endpoint.to_owned(),
    }
}
