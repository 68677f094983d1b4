//! The router's two listening sockets.

use std::net::SocketAddr;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use warmlane_router::Router;

const BACKLOG: u32 = 4096;
/// Descriptors kept for the admin port, probes, event sockets and files.
const SPARE_DESCRIPTORS: u64 = 256;

pub(crate) struct Ports {
    public: TcpListener,
    admin: TcpListener,
}

impl Ports {
    pub(crate) fn bind(public: SocketAddr, admin: SocketAddr) -> anyhow::Result<Self> {
        let bind = |address: SocketAddr, flag: &str| {
            listen(address).with_context(|| format!("cannot listen on {address} (see {flag})"))
        };
        Ok(Self { public: bind(public, "--listen")?, admin: bind(admin, "--admin-listen")? })
    }

    /// The public and the admin address, with the ports that the system chose for any 0.
    pub(crate) fn addresses(&self) -> anyhow::Result<(SocketAddr, SocketAddr)> {
        Ok((self.public.local_addr()?, self.admin.local_addr()?))
    }

    /// Serves until `stop` completes and the clients' requests have ended. The admin port stays
    /// open to the last, so that a shutdown can be watched.
    pub(crate) fn serve<S: Future<Output = ()>>(
        self,
        router: &Router,
        stop: S,
    ) -> impl Future<Output = ()> + use<S> {
        let (public, admin) = (router.serve(self.public, stop), router.serve_admin(self.admin));
        async {
            tokio::select! {
                () = public => {}
                () = admin => {}
            }
        }
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Raises the process's limit on descriptors as far as it may, and gives the number of connections
/// that fit: each takes one for the client and one for its worker.
pub(crate) fn max_connections_for_fd_limit(wanted: usize) -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let fit = (descriptors.saturating_sub(SPARE_DESCRIPTORS) / 2).max(1);
    let fit = usize::try_from(fit).unwrap_or(usize::MAX);
    if fit < wanted {
        tracing::info!(descriptors, "the limit on open files allows {fit} client connections");
    }
    wanted.min(fit)
}
