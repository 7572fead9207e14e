//! The events that plugins can follow.

use super::hook_queue::{BATCH_MAX, PluginSlot};
use lockstep_protocol::log::Destination;
use lockstep_protocol::machine::{Change, Metadata};
use lockstep_protocol::{GroupId, Name};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

/// Nothing waits for a plugin that is slow or down, so beyond this many waiting events it misses some.
const WAITING_MAX: usize = 65_536;

/// Something that has happened in the broker.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// The virtual host in which it happened, unless it concerns a whole node.
    pub virtual_host: Option<String>,
    /// What happened.
    pub kind: EventKind,
}

/// The kinds of [`Event`]. Connections and stale acks are reported on their own node, and the rest on every node.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum EventKind {
    /// A client has logged in and opened the virtual host.
    #[non_exhaustive]
    ConnectionOpened { user: String, remote: SocketAddr },
    /// A client's connection has ended, in whatever way.
    #[non_exhaustive]
    ConnectionClosed { user: String, remote: SocketAddr },
    /// A queue has been created.
    #[non_exhaustive]
    QueueDeclared { name: String },
    /// A queue has gone, with its bindings.
    #[non_exhaustive]
    QueueDeleted { name: String },
    /// An exchange has been created.
    #[non_exhaustive]
    ExchangeDeclared { name: String, kind: String },
    /// An exchange has gone, with its bindings.
    #[non_exhaustive]
    ExchangeDeleted { name: String },
    /// A queue or an exchange has been bound to the exchange `source`.
    #[non_exhaustive]
    Bound { source: String, destination: super::Resource, key: String },
    /// A client has removed such a binding.
    #[non_exhaustive]
    Unbound { source: String, destination: super::Resource, key: String },
    /// This node follows another leader, or knows of none.
    #[non_exhaustive]
    LeaderChanged { leader: Option<String>, term: u64 },
    /// A member has run short of disk or memory. Both are false when it has enough again.
    #[non_exhaustive]
    Alarm { node: String, disk: bool, memory: bool },
    /// A member's replica differs from the others, and will be repaired.
    #[non_exhaustive]
    Diverged { node: String },
    /// Acks were dropped, since their messages had already been requeued.
    #[non_exhaustive]
    StaleAcks { count: u64 },
    /// Events were left out: this many because the plugin fell behind, or an unknown number while a replica restarted.
    #[non_exhaustive]
    Missed { count: Option<u64> },
}

impl EventKind {
    pub(crate) fn of(change: Change) -> Self {
        let resource = |destination| match destination {
            Destination::Queue(name) => super::Resource::Queue(name.to_text()),
            Destination::Exchange(name) => super::Resource::Exchange(name.to_text()),
        };
        match change {
            Change::QueueDeclared(name) => Self::QueueDeclared { name: name.to_text() },
            Change::QueueDeleted(name) => Self::QueueDeleted { name: name.to_text() },
            Change::ExchangeDeclared { name, kind } => {
                Self::ExchangeDeclared { name: name.to_text(), kind: kind.to_text() }
            }
            Change::ExchangeDeleted(name) => Self::ExchangeDeleted { name: name.to_text() },
            Change::Bound(it) => {
                let (source, key) = (it.source.to_text(), it.key.to_text());
                Self::Bound { source, destination: resource(it.destination), key }
            }
            Change::Unbound(it) => {
                let (source, key) = (it.source.to_text(), it.key.to_text());
                Self::Unbound { source, destination: resource(it.destination), key }
            }
        }
    }
}

/// The events that one hook has yet to hear.
pub(crate) struct Feed {
    slot: Arc<PluginSlot>,
    waiting: Mutex<VecDeque<(Option<GroupId>, EventKind)>>,
}

impl Feed {
    pub fn new(slot: Arc<PluginSlot>) -> Self {
        Self { slot, waiting: Mutex::default() }
    }

    pub fn push(&self, group: Option<GroupId>, kind: EventKind) {
        let mut waiting = self.waiting.lock();
        match (waiting.len(), waiting.back_mut()) {
            (..WAITING_MAX, _) => waiting.push_back((group, kind)),
            (_, Some((_, EventKind::Missed { count: Some(count) }))) => *count += 1,
            _ => waiting.push_back((None, EventKind::Missed { count: Some(1) })),
        }
        if waiting.len() == 1 {
            self.slot.wake();
        }
    }

    pub fn take(&self, metadata: Option<Arc<Metadata>>) -> Option<Vec<Event>> {
        let name_of = |group| metadata.as_ref()?.name_of(group).map(Name::to_text);
        let mut waiting = self.waiting.lock();
        let events = std::iter::from_fn(|| waiting.pop_front_if(|(group, _)| group.is_none() || metadata.is_some()));
        let events = events.map(|(group, kind)| Event { virtual_host: group.and_then(name_of), kind });
        Some(events.take(BATCH_MAX).collect::<Vec<_>>()).filter(|events| !events.is_empty())
    }
}
