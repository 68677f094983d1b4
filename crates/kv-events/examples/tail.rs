//! Prints what an engine says about its cache:
//!
//! ```sh
//! cargo run -p warmlane-kv-events --example tail -- vllm tcp://HOST:5557 tcp://HOST:5558
//! ```

use std::error::Error;

use warmlane_kv_events::{Batch, Cursor, Notice, Reset, Sink, Source, follow};

struct Print;

impl Sink for Print {
    fn batch(&self, batch: Batch, cursor: Cursor) {
        println!("batch {}: {:?}", cursor.seq(), batch.events);
    }

    fn reset(&self, why: Reset) {
        println!("reset: {why}");
    }

    fn notice(&self, notice: Notice) {
        println!("{notice:?}");
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(engine), Some(endpoint)) = (arguments.next(), arguments.next()) else {
        return Err("usage: tail vllm|sglang EVENT_ENDPOINT [REPLAY_ENDPOINT]".into());
    };
    let mut source = Source::new(endpoint, engine.parse()?);
    source.replay = arguments.next();
    match follow(source, &Print).await {}
}
