//! Envoy: on its own, or asking an endpoint picker.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};

pub(crate) fn alone(
    program: &Path,
    folder: &Path,
    threads: usize,
    public: SocketAddr,
    workers: &[SocketAddr],
) -> Result<Command> {
    let mut cluster = cluster("workers", workers);
    cluster["lb_policy"] = "LEAST_REQUEST".into();
    command(program, folder, threads, &bootstrap(public, None, &[cluster]))
}

/// Both bodies pass through the picker, as they do in a gateway.
pub(crate) fn with_picker(
    program: &Path,
    folder: &Path,
    threads: usize,
    public: SocketAddr,
    picker: SocketAddr,
) -> Result<Command> {
    let processor = json!({
        "grpc_service": {"envoy_grpc": {"cluster_name": "picker"}},
        "message_timeout": "60s",
        "processing_mode": {
            "request_header_mode": "SEND", "response_header_mode": "SEND",
            "request_trailer_mode": "SEND", "response_trailer_mode": "SEND",
            "request_body_mode": "FULL_DUPLEX_STREAMED",
            "response_body_mode": "FULL_DUPLEX_STREAMED",
        },
    });
    let processor = extension("filters.http.ext_proc.v3.ExternalProcessor", processor);
    let (kind, mut picker) =
        ("upstreams.http.v3.HttpProtocolOptions", cluster("picker", &[picker]));
    let http2 = typed(kind, json!({"explicit_http_config": {"http2_protocol_options": {}}}));
    picker["typed_extension_protocol_options"] = json!({format!("envoy.extensions.{kind}"): http2});
    let workers = json!({
        "name": "workers", "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": {
            "use_http_header": true, "http_header_name": "x-gateway-destination-endpoint",
        },
    });
    command(program, folder, threads, &bootstrap(public, Some(processor), &[picker, workers]))
}

fn command(program: &Path, folder: &Path, threads: usize, bootstrap: &Value) -> Result<Command> {
    let (file, mut command) = (folder.join("envoy.json"), Command::new(program));
    fs::write(&file, bootstrap.to_string())?;
    command.args(["--disable-hot-restart", "--concurrency", &threads.to_string(), "-c"]).arg(file);
    Ok(command)
}

fn bootstrap(public: SocketAddr, filter: Option<Value>, clusters: &[Value]) -> Value {
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "workers", "timeout": "0s"}});
    let router = extension("filters.http.router.v3.Router", json!({}));
    let manager = json!({
        "stat_prefix": "gateway",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": Vec::from_iter(filter.into_iter().chain([router])),
    });
    let kind = "filters.network.http_connection_manager.v3.HttpConnectionManager";
    let chain = json!({"filters": [extension(kind, manager)]});
    let listener = json!({"name": "in", "address": socket(public), "filter_chains": [chain]});
    json!({"static_resources": {"listeners": [listener], "clusters": clusters}})
}

fn cluster(name: &str, members: &[SocketAddr]) -> Value {
    let members = members.iter().map(|&one| json!({"endpoint": {"address": socket(one)}}));
    let endpoints = json!([{"lb_endpoints": Vec::from_iter(members)}]);
    json!({"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}})
}

fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip().to_string(), "port_value": address.port()}})
}

fn extension(kind: &str, config: Value) -> Value {
    json!({"name": kind, "typed_config": typed(kind, config)})
}

fn typed(kind: &str, mut config: Value) -> Value {
    config["@type"] = format!("type.googleapis.com/envoy.extensions.{kind}").into();
    config
}
