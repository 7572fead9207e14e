//! Accepts connections, each of which becomes a child of the listener.

use super::{Acceptor, Address, Behaviour, Evictable, Exit, PendingHandshakes, Socket, spawn, spawn_task};
use ractor::{ActorCell, ActorId};
use std::sync::Arc;
use std::time::Duration;

/// Running out of file descriptors fails every accept at once, until some are closed.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub(crate) fn spawn_listener<F: Future<Output = ()> + Send + 'static>(
    parent: &ActorCell,
    acceptor: Arc<dyn Acceptor>,
    handshakes: PendingHandshakes,
    is_full: impl Fn() -> bool + Send + Sync + 'static,
    serve: impl Fn(Socket, Evictable) -> F + Send + 'static,
) -> ActorCell {
    let listener = spawn(Some(parent), move |myself: Address<std::convert::Infallible>| {
        let parent = ActorCell::clone(&myself);
        let accepting = spawn_task(&myself, async move {
            loop {
                match acceptor.accept().await {
                    Ok(socket) => {
                        handshakes.make_room(&is_full).await;
                        let (evictable, eviction) = handshakes.enter();
                        spawn_task(&parent, eviction.with(serve(socket, evictable)));
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::NotConnected => {}
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                    }
                }
            }
        });
        Listener { myself: ActorCell::clone(&myself), accepting: accepting.get_id() }
    });
    ActorCell::clone(&listener)
}

struct Listener {
    myself: ActorCell,
    accepting: ActorId,
}

impl Behaviour for Listener {
    type Message = std::convert::Infallible;

    async fn handle(&mut self, _: Self::Message) {}

    fn on_exit(&mut self, exit: Exit) {
        if exit.actor == self.accepting {
            super::kill_tree(&self.myself);
        } else if let Some(crash) = exit.crash {
            tracing::error!("a connection crashed: {crash}");
        }
    }
}
