//! The allocator, and when it gives freed memory back to the system.

use std::time::Duration;
use std::{io, thread};

use mimalloc::sys::mi_option_purge_delay;

/// glibc's allocator keeps much of what long prompts have used, and is slower on short requests.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How often memory that has been free for a few seconds is given back.
const PURGE_INTERVAL: Duration = Duration::from_secs(1);
/// A router that is not ready by then may still serve, and should do so at its usual cost.
const LONGEST_START: Duration = Duration::from_secs(60);

/// mimalloc gives memory back only in the course of other large allocations, so a router that is quiet
/// after a burst would stay at its peak.
pub(crate) fn start_purging() -> io::Result<()> {
    let purge = || {
        loop {
            thread::sleep(PURGE_INTERVAL);
            mimalloc::collect(false);
        }
    };
    thread::Builder::new().name("purge".into()).spawn(purge).map(drop)
}

/// Gives freed memory back at once, from this call until the router is `ready`.
///
/// Loading a tokenizer frees several times the memory that it keeps. If the first requests took that
/// over, their half-empty pages would keep it resident for good. Later on, a delay pays: without one,
/// each long prompt has its buffers' pages mapped anew, which takes half as much CPU time again.
/// So a tokenizer that loads later, as a second model's may, can leave about 10 MiB more resident.
pub(crate) fn purge_at_once_until(ready: impl Future<Output = ()>) -> impl Future<Output = ()> {
    let usual_delay = mimalloc::option_get(mi_option_purge_delay);
    mimalloc::option_set(mi_option_purge_delay, 0);
    async move {
        _ = tokio::time::timeout(LONGEST_START, ready).await;
        mimalloc::option_set(mi_option_purge_delay, usual_delay);
    }
}
