//! Threads that each serve their own connections.
//!
//! A work-stealing runtime wakes a second thread for most requests and chunks, which costs more than
//! relaying them does. Here a connection stays on one thread, and so do its connections to workers.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::{fmt, io, thread};

use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// Threads with a single-threaded runtime each. They end, and cut off their connections, when the last
/// clone is dropped.
#[derive(Clone)]
pub struct Cores(Arc<[Core]>);

struct Core {
    runtime: Handle,
    /// Each open connection holds a clone, so its count is theirs.
    connections: Arc<()>,
    _keeps_running: oneshot::Sender<()>,
}

impl Cores {
    /// Starts `count` threads.
    ///
    /// # Errors
    /// If the system refuses a thread or a descriptor.
    pub fn start(count: NonZeroUsize) -> io::Result<Self> {
        (0..count.get()).map(Core::start).collect::<io::Result<_>>().map(Self)
    }

    /// Has the thread with the fewest connections `serve` this one.
    pub(super) fn adopt<F: Future<Output = ()> + Send>(
        &self,
        stream: TcpStream,
        serve: impl FnOnce(TcpStream) -> F + Send + 'static,
    ) {
        let least_busy = self.0.iter().min_by_key(|core| Arc::strong_count(&core.connections));
        let core = least_busy.expect("there is at least one core");
        let (socket, counted) = (stream.into_std(), core.connections.clone());
        core.runtime.spawn(async move {
            match socket.and_then(TcpStream::from_std) {
                Ok(stream) => serve(stream).await,
                Err(error) => tracing::warn!("cannot serve a connection: {error}"),
            }
            drop(counted);
        });
    }
}

impl Core {
    fn start(number: usize) -> io::Result<Self> {
        let (tell_started, started) = std::sync::mpsc::channel();
        let (keeps_running, ended) = oneshot::channel();
        // A runtime must not be dropped within another, so only its own thread ever has it.
        thread::Builder::new().name(format!("core-{number}")).spawn(move || {
            match Builder::new_current_thread().thread_name("prompts").enable_all().build() {
                Ok(runtime) => {
                    _ = tell_started.send(Ok(runtime.handle().clone()));
                    _ = runtime.block_on(ended);
                    runtime.shutdown_background();
                }
                Err(error) => _ = tell_started.send(Err(error)),
            }
        })?;
        let runtime = started.recv().map_err(io::Error::other)??;
        Ok(Self { runtime, connections: Arc::default(), _keeps_running: keeps_running })
    }
}

impl fmt::Debug for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cores").field("count", &self.0.len()).finish_non_exhaustive()
    }
}
