//! Shovels, federation and mirrors between real processes.

mod federation;
mod mirrors;
mod plain_ends;
mod rabbitmq;
mod safeguards;
mod shovels;

use crate::eventually;
use crate::process::{GUEST, Node};
use serde_json::{Value, json};

impl Node {
    pub(super) fn uri(&self) -> String {
        format!("amqp://guest:guest@{}", self.amqp)
    }

    async fn set_link(&self, component: &str, name: &str, value: Value) {
        self.call("PUT", &format!("parameters/{component}/%2F/{name}"), json!({ "value": value })).await;
    }

    async fn link_when(&self, name: &str, check: impl Fn(&Value) -> bool) -> Value {
        let found = async || {
            let (_, links) = self.http_get("/api/links", GUEST).await?;
            links.as_array()?.iter().find(|link| link["name"] == name && check(link)).cloned()
        };
        eventually("the link's state", found).await
    }

    pub(super) async fn running(&self, name: &str) -> Value {
        self.link_when(name, |link| link["state"] == "running").await
    }
}

fn uris(nodes: &[Node]) -> Value {
    nodes.iter().map(Node::uri).collect()
}

async fn two_nodes() -> [Node; 2] {
    let nodes = [Node::alone(), Node::alone()];
    for node in &nodes {
        node.ready().await;
    }
    nodes
}

/// Kills and starts the node that runs the link.
async fn restart_owner(nodes: &mut [Node], name: &str) {
    let owner = nodes[0].running(name).await["node"].clone();
    let owner = nodes.iter_mut().find(|node| owner == node.name).unwrap();
    owner.restart();
    owner.ready().await;
}
