//! The architecture, as data. A crate is named by its folder, and any other package by its name.

/// Lowest first. A crate may depend only on those of earlier layers.
pub(super) const LAYERS: &[&[&str]] = &[
    &["core", "json"],
    &["indexer", "ledger", "selector"],
    &["scheduler"],
    &["fleet", "observe"],
    &["host"],
    &["kv-events", "prompt", "engines", "replica"],
    &["frontend", "sim"],
    &["router"],
    &["kube", "picker"],
    &["cli"],
    &["xtask", "rig"],
];

/// Dependencies allowed inside a layer, as (dependent, dependency). None is needed: `router` joins
/// the adapters.
pub(super) const SAME_LAYER: &[(&str, &str)] = &[];

/// Something that a crate can be kept ignorant of, and the packages that would bring it in.
pub(super) type Topic = (&'static str, &'static [&'static str]);

const RUNTIME: Topic = ("async runtimes", &["tokio", "async-std", "smol"]);
const HTTP: Topic = ("HTTP", &["http", "hyper", "axum", "tower", "reqwest", "ureq"]);
const HTTP_CLIENTS: Topic = ("HTTP clients", &["hyper", "reqwest", "ureq"]);
const ZEROMQ: Topic = ("ZeroMQ", &["zeromq", "zmq", "kv-events"]);
const JSON: Topic = ("JSON", &["serde_json", "simd-json", "sonic-rs"]);
const WIRE: Topic = ("wire formats", &["serde_json", "rmp", "bincode", "prost", "zeromq"]);
const LOGGING: Topic = ("logging", &["tracing", "log"]);
const LOCKS: Topic = ("locks", &["parking_lot", "dashmap"]);
const CLOCKS: Topic = ("clocks", &["chrono", "jiff", "time", "quanta"]);
const RANDOMNESS: Topic = ("global randomness", &["rand", "fastrand", "getrandom"]);
const ENGINES: Topic = ("engines", &["zeromq", "tokenizers"]);
const POLICIES: Topic = ("policies", &["selector"]);
const DECIDING: Topic = ("how decisions are made", &["indexer", "ledger", "selector", "scheduler"]);
const ROUTING: Topic = ("routing", &["fleet", "host"]);

/// What each crate must not depend on, itself or through third-party packages.
pub(super) const KNOWS_NOTHING_OF: &[(&str, &[Topic])] = &[
    ("core", &[RUNTIME, HTTP, WIRE, LOGGING, LOCKS, CLOCKS, RANDOMNESS]),
    ("indexer", &[RUNTIME, HTTP, WIRE]),
    ("ledger", &[RUNTIME, HTTP, WIRE]),
    ("selector", &[RUNTIME, HTTP, WIRE, LOGGING, LOCKS, CLOCKS, RANDOMNESS]),
    ("scheduler", &[HTTP, ENGINES]),
    ("fleet", &[HTTP, ZEROMQ]),
    ("observe", &[DECIDING]),
    ("host", &[HTTP, ZEROMQ, JSON]),
    ("kv-events", &[DECIDING, ROUTING]),
    ("prompt", &[DECIDING, ROUTING, RUNTIME, HTTP_CLIENTS]),
    ("engines", &[POLICIES]),
    ("replica", &[("HTTP servers and clients", &["axum", "hyper", "reqwest", "ureq"])]),
    ("frontend", &[ZEROMQ, POLICIES]),
    ("router", &[("flags and log formats", &["clap", "toml", "tracing-subscriber"])]),
];

/// Packages that only these crates may use directly.
pub(super) const ONLY_IN: &[(&str, &[&str])] =
    &[("anyhow", &["cli", "xtask", "rig"]), ("bincode", &["replica"])];

/// All that the repository's root may hold, beside dotfiles.
pub(super) const TOP_LEVEL: &[&str] = &[
    "Cargo.lock",
    "Cargo.toml",
    "LICENSE",
    "README.md",
    "crates",
    "docs",
    "rust-toolchain.toml",
    "target",
    "xtask",
];
