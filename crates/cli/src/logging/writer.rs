//! Formats and writes the log on a thread of its own, so that neither that work nor a slow reader
//! of the log holds up a stream.

use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::format::Lines;
use super::rows::Notes;

/// Rows that would take the buffer past this are dropped, and a row then says how many.
const MAX_BUFFER_BYTES: usize = 16 << 20;
/// The memory that each buffer keeps between two writes.
const KEPT_BYTES: usize = 256 << 10;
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
    rows: Notes,
    dropped_rows: u64,
    being_written: bool,
}

impl LogWriter {
    pub(super) fn spawn(sink: Box<dyn Write + Send>, lines: Lines) -> io::Result<&'static Self> {
        let writer: &Self =
            Box::leak(Box::new(Self { pending: Mutex::default(), changed: Condvar::new() }));
        std::thread::Builder::new().name("log".into()).spawn(|| writer.write_to(sink, lines))?;
        Ok(writer)
    }

    pub(super) fn push(&self, row: &Notes) {
        let mut pending = self.pending.lock();
        if pending.rows.bytes() + row.bytes() > MAX_BUFFER_BYTES {
            pending.dropped_rows += 1;
            return;
        }
        pending.rows.append(row);
        self.changed.notify_all();
    }

    pub(super) fn flush_now(&self) {
        let unwritten =
            |pending: &mut Pending| pending.being_written || !pending.rows.items.is_empty();
        self.changed.wait_while_for(&mut self.pending.lock(), unwritten, LAST_WRITE);
    }

    fn write_to(&self, mut sink: Box<dyn Write + Send>, mut lines: Lines) {
        let mut batch = Notes::default();
        loop {
            let mut pending = self.pending.lock();
            self.changed.wait_while(&mut pending, |pending| pending.rows.items.is_empty());
            std::mem::swap(&mut batch, &mut pending.rows);
            let dropped_rows = std::mem::take(&mut pending.dropped_rows);
            pending.being_written = true;
            drop(pending);

            lines.add(&batch);
            // A log that cannot be written has nowhere to say so.
            let _ = sink.write_all(&lines.bytes);
            lines.bytes.clear();
            lines.bytes.shrink_to(KEPT_BYTES);
            batch.clear(KEPT_BYTES);
            if dropped_rows > 0 {
                tracing::warn!(dropped_rows, "the log was read too slowly, and rows were dropped");
            }
            self.pending.lock().being_written = false;
            self.changed.notify_all();
            std::thread::sleep(PAUSE);
        }
    }
}
