//! Each router, started with no more than its addresses and its workers.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use warmlane_rig::{Client, Process, until};

use crate::family::Family;
use crate::load;
use crate::prompts::Chat;

pub(crate) const WARMLANE: &str = "warmlane";
pub(crate) const NGINX: &str = "nginx";
pub(crate) const SMG: &str = "smg";
pub(crate) const VLLM_ROUTER: &str = "vllm-router";

pub(crate) struct Contender {
    pub(crate) name: String,
    pub(crate) public: SocketAddr,
    /// Where its metrics are, if it has any.
    pub(crate) admin: SocketAddr,
    pub(crate) family: Family,
    _folder: TempDir,
}

impl Contender {
    /// Starts `command`, and waits until it answers `probe`. A name that is no peer's is taken for
    /// a build of Warmlane, whose `command` already says `serve`.
    pub(crate) async fn start(
        name: &str,
        mut command: Command,
        workers: &[SocketAddr],
        probe: &Chat,
    ) -> Result<Self> {
        let ([public, admin], folder) = (free_addresses()?, TempDir::new()?);
        let urls: Vec<String> = workers.iter().map(|worker| format!("http://{worker}")).collect();
        match name {
            NGINX => {
                fs::write(folder.path().join("nginx.conf"), nginx_config(public, workers))?;
                command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
            }
            SMG | VLLM_ROUTER => {
                if name == SMG {
                    command.args(["launch", "--backend", "vllm"]);
                }
                for (prefix, address) in [("--", public), ("--prometheus-", admin)] {
                    command.args([format!("{prefix}host"), address.ip().to_string()]);
                    command.args([format!("{prefix}port"), address.port().to_string()]);
                }
                command.args(["--policy", "cache_aware", "--worker-urls"]).args(&urls);
                // Whatever they might ask of the hub stays on loopback.
                command.env("HF_HUB_OFFLINE", "1").env("HF_ENDPOINT", &urls[0]);
            }
            _ => {
                command.args([format!("--listen={public}"), format!("--admin-listen={admin}")]);
                command.args(urls.iter().map(|url| format!("--worker={url}")));
            }
        }
        let command = command.env_remove("RUST_LOG").env_remove("RUST_BACKTRACE");
        let family = Family(Process::start(command)?);
        let answers = async || {
            if family.0.usage().is_err() {
                bail!("it has ended");
            }
            Ok(load::exchange(&mut Client::new(public), probe).await.is_ok())
        };
        let log = || family.0.log().unwrap_or_default();
        until("it answers a chat", answers)
            .await
            .with_context(|| format!("its log:\n{}", log()))?;
        Ok(Self { name: name.to_owned(), public, admin, family, _folder: folder })
    }
}

/// The peers cannot take port 0 and say which one they got.
fn free_addresses() -> Result<[SocketAddr; 2]> {
    let (first, second) = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    Ok([first.local_addr()?, second.local_addr()?])
}

fn nginx_config(public: SocketAddr, workers: &[SocketAddr]) -> String {
    let servers: String = workers.iter().map(|worker| format!("server {worker}; ")).collect();
    // With the default body buffer, nginx would write each long chat to a file.
    format!(
        "daemon off; master_process off; pid nginx.pid;
        events {{ worker_connections 512; }}
        http {{
            access_log off;
            client_body_buffer_size 128k;
            client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
            scgi_temp_path scgi; uwsgi_temp_path uwsgi;
            upstream workers {{ least_conn; {servers} keepalive 64; }}
            server {{
                listen {public};
                location / {{
                    proxy_pass http://workers;
                    proxy_http_version 1.1;
                    proxy_set_header Connection \"\";
                    proxy_buffering off;
                }}
            }}
        }}"
    )
}
