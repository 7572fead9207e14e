//! The limits of `docs/limits.md`, from both sides, on nodes that die if they take too much memory.

mod amqp091;
mod api;
mod crowds;
mod files;
mod frames;
mod memory;

use crate::client::Shorthand;
use crate::process::Node;
use lapin::{Channel, Connection};

/// 1 GiB of memory, and 1,024 open files.
const CAPS: &[&str] = &["-d 1048576", "-n 1024"];

pub(super) async fn capped_node() -> Node {
    let mut node = Node::new("solo");
    node.caps = CAPS;
    node.start();
    node.ready().await;
    node
}

/// A client that was there first.
pub(super) struct Bystander(#[expect(dead_code, reason = "it keeps the channel open")] Connection, Channel);

impl Bystander {
    pub async fn at(node: &Node) -> Self {
        let (connection, channel) = node.channel().await;
        channel.declare("bystander").await;
        Self(connection, channel)
    }

    pub async fn is_unharmed(&self) {
        self.1.fill("bystander", ["unharmed"]).await;
        assert_eq!(self.1.drain("bystander").await, ["unharmed"]);
    }
}
