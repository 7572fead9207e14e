//! AMQP 1.0. Proton and rhea have tests of their own, in their languages.

mod bad_input;
mod fe2o3;
mod flow;
mod limits;
mod oversight;
mod transactions;

use crate::peer::{Heard, Peer, Received};
use crate::process::Node;
use crate::soon;
use lockstep_protocol::wire::amqp10::Descriptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct Wire<Socket = TcpStream> {
    pub socket: Socket,
    pub peer: Peer,
}

impl Wire {
    pub async fn dial(node: &Node, peer: Peer) -> Self {
        Self { socket: TcpStream::connect(&node.amqp).await.unwrap(), peer }
    }

    /// With a session begun.
    pub async fn open(node: &Node) -> Self {
        Self::open_as(node, super::ADMIN).await
    }

    async fn open_as(node: &Node, login: &str) -> Self {
        let mut wire = Self::dial(node, Peer::new(login, 0, 1 << 20)).await;
        assert_eq!(wire.hear().await, Heard::Begun);
        wire
    }
}

impl<Socket: AsyncRead + AsyncWrite + Unpin> Wire<Socket> {
    pub async fn hear(&mut self) -> Heard {
        // The broker may close before it has read all.
        let _ = soon(self.socket.write_all(&std::mem::take(&mut self.peer.unsent))).await;
        loop {
            if let Some(heard) = self.peer.next() {
                return heard;
            }
            assert_ne!(soon(self.socket.read_buf(&mut self.peer.arrived)).await.unwrap(), 0, "the broker hung up");
        }
    }

    /// Passes over what only keeps a link going.
    async fn news(&mut self) -> Heard {
        loop {
            match self.hear().await {
                Heard::Attached(_) | Heard::Flow { is_drained: false, .. } => {}
                heard => return heard,
            }
        }
    }

    async fn credit_for(&mut self, link: u32) -> u32 {
        loop {
            match self.hear().await {
                Heard::Flow { handle, credit, .. } if handle == link => return credit,
                Heard::Attached(_) | Heard::Flow { .. } => {}
                other => panic!("expected credit, heard {other:?}"),
            }
        }
    }

    pub async fn sender(&mut self, handle: u32, queue: &str) {
        self.peer.sender(handle, queue);
        self.credit_for(handle).await;
    }

    pub async fn outcome(&mut self) -> (Descriptor, Vec<u8>) {
        match self.news().await {
            Heard::Settled(_, Some(outcome), detail) => (outcome, detail),
            other => panic!("expected an outcome, heard {other:?}"),
        }
    }

    pub async fn message(&mut self) -> Received {
        match self.news().await {
            Heard::Message(received) => received,
            other => panic!("expected a message, heard {other:?}"),
        }
    }

    /// What the broker next ends or rejects, and with which error.
    async fn failure(&mut self) -> String {
        match self.news().await {
            Heard::Settled(_, Some(Descriptor::Rejected), error) => {
                format!("delivery {}", String::from_utf8_lossy(&error))
            }
            Heard::Detached(_, error) => format!("link {error}"),
            Heard::Ended(error) => format!("session {error}"),
            Heard::Closed(error) => format!("connection {error}"),
            other => panic!("expected a failure, heard {other:?}"),
        }
    }

    pub async fn fails_with(&mut self, start: &str) {
        let failure = self.failure().await;
        assert!(failure.starts_with(start), "expected {start:?}, heard {failure:?}");
    }
}

async fn node_with_queue(arguments: serde_json::Value) -> Node {
    let node = super::ready_node().await;
    node.call("PUT", "queues/%2F/q", serde_json::json!({ "durable": true, "arguments": arguments })).await;
    node
}
