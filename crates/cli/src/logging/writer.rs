//! Writes the log from a thread of its own, so that a slow reader of it never stalls a stream.

use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Rows that would take the buffer past this are dropped, and a row then says how many.
const MAX_BUFFER_BYTES: usize = 16 << 20;
/// After a write, rows gather for this long, so that a busy router makes few system calls.
const PAUSE: Duration = Duration::from_millis(10);
/// How long an exit waits for a log that nobody reads.
const LAST_WRITE: Duration = Duration::from_secs(2);

pub(super) struct LogWriter {
    pending: Mutex<Pending>,
    changed: Condvar,
}

#[derive(Default)]
struct Pending {
    bytes: Vec<u8>,
    dropped_rows: u64,
    being_written: bool,
}

impl LogWriter {
    pub(super) fn spawn(sink: Box<dyn Write + Send>) -> io::Result<&'static Self> {
        let writer: &Self =
            Box::leak(Box::new(Self { pending: Mutex::default(), changed: Condvar::new() }));
        std::thread::Builder::new().name("log".into()).spawn(|| writer.write_to(sink))?;
        Ok(writer)
    }

    pub(super) fn push(&self, row: &[u8]) {
        let mut pending = self.pending.lock();
        if pending.bytes.len() + row.len() > MAX_BUFFER_BYTES {
            pending.dropped_rows += 1;
            return;
        }
        pending.bytes.extend_from_slice(row);
        self.changed.notify_all();
    }

    pub(super) fn flush_now(&self) {
        let unwritten = |pending: &mut Pending| pending.being_written || !pending.bytes.is_empty();
        self.changed.wait_while_for(&mut self.pending.lock(), unwritten, LAST_WRITE);
    }

    fn write_to(&self, mut sink: Box<dyn Write + Send>) {
        let mut batch = Vec::new();
        loop {
            let mut pending = self.pending.lock();
            self.changed.wait_while(&mut pending, |pending| pending.bytes.is_empty());
            std::mem::swap(&mut batch, &mut pending.bytes);
            let dropped_rows = std::mem::take(&mut pending.dropped_rows);
            pending.being_written = true;
            drop(pending);

            // A log that cannot be written has nowhere to say so.
            let _ = sink.write_all(&batch);
            batch.clear();
            batch.shrink_to(MAX_BUFFER_BYTES / 64);
            if dropped_rows > 0 {
                tracing::warn!(dropped_rows, "the log was read too slowly, and rows were dropped");
            }
            self.pending.lock().being_written = false;
            self.changed.notify_all();
            std::thread::sleep(PAUSE);
        }
    }
}
