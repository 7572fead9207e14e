//! This node's clients that another node serves.

use super::Context;
use crate::runtime::Watched;
use lockstep_protocol::peer::{Head, Question};
use lockstep_protocol::{GroupId, NodeId};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// How long a relayed client has to hear why it is being closed.
pub(crate) const CLOSE_GRACE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct RelayedClients {
    /// The relayed clients by number, each with its serving node and, if it is a connection, its name.
    pub relayed: Watched<BTreeMap<u64, (NodeId, Option<String>)>>,
    /// How far some member has been seen to have applied each Raft group.
    pub furthest: Mutex<BTreeMap<GroupId, u64>>,
}

/// A client counts as relayed while this lives.
pub(crate) struct Relayed(pub Arc<Context>, u64);

impl RelayedClients {
    pub fn furthest(&self, group: GroupId) -> u64 {
        self.furthest.lock().get(&group).copied().unwrap_or(0)
    }
}

impl Relayed {
    pub fn new(context: &Arc<Context>, host: NodeId, connection: Option<String>) -> Self {
        context.relayed_clients.relayed.update(|relayed| {
            let number = relayed.last_key_value().map_or(0, |(last, _)| last + 1);
            relayed.insert(number, (host, connection));
            Self(context.clone(), number)
        })
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        self.0.relayed_clients.relayed.update(|relayed| relayed.remove(&self.1));
    }
}

/// Asks the serving nodes to close the relayed connections, since only they know where a frame ends.
pub(crate) async fn dismiss_relayed(context: &Context, reason: &str) {
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    for (host, name) in context.relayed_clients.relayed.read(Clone::clone).into_values() {
        by_host.entry(host).or_default().extend(name);
    }
    for (host, connections) in by_host {
        context.peers.send(host, Head::Ask { id: 0, question: Question::Close { connections, reason: reason.into() } });
    }
    let are_gone =
        |relayed: &BTreeMap<_, (_, Option<_>)>| relayed.values().all(|(_, name)| name.is_none()).then_some(());
    let _ = timeout(CLOSE_GRACE, context.relayed_clients.relayed.wait(are_gone)).await;
}
