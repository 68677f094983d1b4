//! Which thread serves what.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use warmlane_core::{Layout, Namespace, View};
use warmlane_frontend::{Cores, Limits, TokenizerState, Tokenizers};
use warmlane_prompt::{Effort, PromptError, Request, Tokenize, Tokenizer, Unfinished};

use crate::support::*;

/// Opens a connection, and gives the number of the core that serves it.
async fn connect(address: SocketAddr) -> (TcpStream, char) {
    let mut socket = TcpStream::connect(address).await.unwrap();
    socket.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    while socket.read_u8().await.unwrap() != b'<' {}
    let mut name = [0; "core-0".len()];
    socket.read_exact(&mut name).await.unwrap();
    (socket, name[5].into())
}

#[tokio::test]
async fn connections_go_to_the_core_with_the_fewest_and_are_closed_at_the_end() {
    let cores = Cores::start(NonZeroUsize::new(3).unwrap()).unwrap();
    let routes =
        axum::Router::new().fallback(async || format!("<{}", thread::current().name().unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel::<()>());
    let stopped = async { _ = stopped.await };
    let serving =
        tokio::spawn(cores.serve(listener, routes, Limits::default(), Arc::new(()), stopped));

    let mut open = Vec::new();
    for _ in 0..9 {
        open.push(connect(address).await);
    }
    assert_eq!(String::from_iter(open.iter().map(|(_, core)| core)), "012012012");

    for (mut socket, _) in open.extract_if(.., |(_, core)| *core == '1') {
        socket.shutdown().await.unwrap();
        socket.read_to_end(&mut Vec::new()).await.unwrap();
    }
    // The last to be closed may still be counted for a moment, which leaves room for two.
    open.extend([connect(address).await, connect(address).await]);
    assert_eq!(String::from_iter(open[6..].iter().map(|(_, core)| core)), "11");

    drop(stop);
    serving.await.unwrap();
    for (mut socket, _) in open {
        assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    }
}

/// Notes the thread on which each view was made.
#[derive(Clone)]
struct Watched(Arc<(Tokenizer, Mutex<Vec<ThreadId>>)>);

impl Tokenize for Watched {
    fn view(&self, _: &Request<'_>, _: Layout, _: Namespace) -> Result<View, PromptError> {
        unreachable!("the frontend always bounds the effort")
    }

    fn view_within(
        &self,
        request: &Request<'_>,
        layout: Layout,
        namespace: Namespace,
        effort: Effort,
        unfinished: &mut Unfinished,
    ) -> Result<View, PromptError> {
        let (tokenizer, threads) = &*self.0;
        tokenizer
            .view_within(request, layout, namespace, effort, unfinished)
            .inspect(|_| threads.lock().push(thread::current().id()))
    }
}

impl Tokenizers for Watched {
    fn of(&self, _: &str) -> TokenizerState {
        TokenizerState::Ready(Arc::new(self.clone()))
    }
}

#[tokio::test]
async fn much_new_text_is_tokenized_elsewhere_and_a_known_history_at_once() {
    let watched = Watched(Arc::new((Tokenizer::builtin(), Mutex::default())));
    let rig = Rig::new(|frontend| frontend.with_tokenizers(Arc::new(watched.clone()))).await;
    let turn = |number| json!({"role": "user", "content": format!("turn {number} ").repeat(300)});
    // The longest is too much to render at once, until its second turn has left a bookmark.
    let long = [(200, true), (201, true), (202, false)];
    for (turns, is_moved) in [(2, false), (30, true), (31, false)].into_iter().chain(long) {
        let body = json!({"messages": Vec::from_iter((0..turns).map(turn))});
        assert_eq!(rig.public(request(CHAT, &[], body.to_string())).await.status, 200);
        let threads = std::mem::take(&mut *watched.0.1.lock());
        assert_eq!(threads.len(), 1, "{turns}");
        assert_eq!(threads[0] != thread::current().id(), is_moved, "{turns}");
    }
}
