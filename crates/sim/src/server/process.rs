//! One life of a server, from binding its sockets to its crash.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use warmlane_core::PoolRole;
use warmlane_prompt::Tokenizer;

use super::handoff::Rooms;
use super::rank::Rank;
use super::rig::Rig;
use super::{ServerConfig, publisher, routes};

/// On each listening socket. Further ones wait in its backlog.
const MAX_CONNECTIONS: usize = 16_384;

pub(super) struct Process {
    pub(super) config: ServerConfig,
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) rig: Arc<Rig>,
    pub(super) ranks: Vec<Arc<Rank>>,
    pub(super) rooms: Rooms,
    /// `None` once it has crashed.
    tasks: Mutex<Option<JoinSet<()>>>,
}

impl Process {
    pub(super) async fn start(mut config: ServerConfig, rig: Arc<Rig>) -> io::Result<Arc<Self>> {
        let host = config.listen.ip();
        let http = listen(config.listen)?;
        config.listen = http.local_addr()?;
        let sockets = |wanted: bool| if wanted { config.ranks } else { 0 };
        let (publishers, replayers) = (sockets(config.events), sockets(config.replays()));
        let events = listen_in_a_row(host, &mut config.events_port, publishers)?;
        let replays = listen_in_a_row(host, &mut config.replay_port, replayers)?;
        let hands_over = u32::from(config.role == PoolRole::Prefill);
        let bootstrap = listen_in_a_row(host, &mut config.bootstrap_port, hands_over)?.pop();

        let ranks: Vec<_> =
            (0..config.ranks).map(|rank| Arc::new(Rank::new(rank, &config, &rig))).collect();
        let mut tasks = JoinSet::new();
        for (rank, listener) in ranks.iter().zip(replays) {
            tasks.spawn(publisher::replay(Arc::clone(rank), listener).await?);
        }
        let mut events = events.into_iter();
        for rank in &ranks {
            if let Some(listener) = events.next() {
                tasks.spawn(publisher::publish(Arc::clone(rank), listener).await?);
            }
            tasks.spawn(Arc::clone(rank).keep_time());
        }

        let tokenizer =
            Arc::clone(config.tokenizer.get_or_insert_with(|| Arc::new(Tokenizer::builtin())));
        let tasks = Mutex::new(Some(tasks));
        let process =
            Arc::new(Self { config, tokenizer, rig, ranks, rooms: Rooms::default(), tasks });
        process.spawn(Arc::clone(&process).accept(http, routes::serve));
        if let Some(listener) = bootstrap {
            process.spawn(Arc::clone(&process).accept(listener, Rooms::serve));
        }
        Ok(process)
    }

    /// Runs `task` until it ends or the process does.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = self.tasks.lock().as_mut() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn(task);
        }
    }

    pub(super) fn take_tasks(&self) -> Option<JoinSet<()>> {
        self.tasks.lock().take()
    }

    async fn accept<F>(self: Arc<Self>, listener: TcpListener, serve: fn(Arc<Self>, TcpStream) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // Most likely out of descriptors, which only time can mend.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let _ = stream.set_nodelay(true);
            let connection = serve(Arc::clone(&self), stream);
            self.spawn(async move {
                connection.await;
                drop(permit);
            });
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
    })
}

/// Binds `count` consecutive ports from `base`. A `base` of 0 becomes the first of a free row.
fn listen_in_a_row(host: IpAddr, base: &mut u16, count: u32) -> io::Result<Vec<TcpListener>> {
    let row = |mut first: u16| {
        let bind = |offset| {
            let port = first.checked_add(offset).ok_or_else(|| {
                let why = format!("{count} ports from {first} on do not exist");
                io::Error::new(io::ErrorKind::InvalidInput, why)
            })?;
            let listener = listen((host, port).into())?;
            first = listener.local_addr()?.port() - offset;
            Ok(listener)
        };
        let listeners = (0..count as u16).map(bind).collect::<io::Result<_>>()?;
        io::Result::Ok((first, listeners))
    };
    let mut bound = row(*base);
    for _ in 0..if *base == 0 { 100 } else { 0 } {
        bound = bound.or_else(|_| row(0));
    }
    let (first, listeners) = bound?;
    *base = first;
    Ok(listeners)
}

pub(super) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
