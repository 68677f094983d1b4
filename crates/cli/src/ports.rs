//! The router's two listening sockets.

use std::net::SocketAddr;
use std::num::NonZeroUsize;

use anyhow::Context;
use futures_util::future::join;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use warmlane_router::{Cores, Router};

const BACKLOG: u32 = 4096;
/// Descriptors kept for the admin port, probes, event sockets and files.
const SPARE_DESCRIPTORS: u64 = 256;
/// What the runtime of each serving thread keeps open.
const DESCRIPTORS_A_THREAD: u64 = 4;

pub(crate) struct Ports {
    public: TcpListener,
    admin: TcpListener,
    cores: Cores,
}

impl Ports {
    /// The public port will be served by so many `threads`.
    pub(crate) fn bind(
        public: SocketAddr,
        admin: SocketAddr,
        threads: NonZeroUsize,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            public: bind(public, "--listen")?,
            admin: bind(admin, "--admin-listen")?,
            cores: Cores::start(threads).context("cannot start the threads (see --threads)")?,
        })
    }

    /// The public and the admin address, with the ports that the system chose for any 0.
    pub(crate) fn addresses(&self) -> anyhow::Result<(SocketAddr, SocketAddr)> {
        Ok((self.public.local_addr()?, self.admin.local_addr()?))
    }

    /// Serves until `stop` completes, the clients' requests have ended, and the server `beside` has
    /// ended too. The admin port stays open to the last, so that a shutdown can be watched.
    pub(crate) fn serve<S: Future<Output = ()>, B: Future<Output = ()>>(
        self,
        router: &Router,
        stop: S,
        beside: B,
    ) -> impl Future<Output = ()> + use<S, B> {
        let public = router.serve_on(self.cores.clone(), self.public, stop);
        let admin = router.serve_admin(self.admin);
        async {
            // A request may have left work on a core that the other server's requests depend on.
            let _cores = self.cores;
            tokio::select! {
                _ = join(public, beside) => {}
                () = admin => {}
            }
        }
    }
}

/// Listens on `address`, which `flag` sets.
pub(crate) fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    listen(address).with_context(|| format!("cannot listen on {address} (see {flag})"))
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Raises the process's limit on descriptors as far as it may, and gives the number of connections
/// that fit: each takes one for the client and one for its worker.
pub(crate) fn max_connections_for_fd_limit(wanted: usize, threads: NonZeroUsize) -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let kept =
        DESCRIPTORS_A_THREAD.saturating_mul(threads.get() as u64).saturating_add(SPARE_DESCRIPTORS);
    let fit = (descriptors.saturating_sub(kept) / 2).max(1);
    let fit = usize::try_from(fit).unwrap_or(usize::MAX);
    if fit < wanted {
        tracing::info!(descriptors, "the limit on open files allows {fit} client connections");
    }
    wanted.min(fit)
}
