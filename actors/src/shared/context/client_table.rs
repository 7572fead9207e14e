//! This node's connections, and how many connections and channels each user and virtual host has in the cluster.
//!
//! Connecting writes nothing to any log. Nodes tell each other their counts instead, so clients that arrive at several
//! nodes in the same moment can pass a limit together.

use super::Context;
use crate::runtime::{Budget, PendingHandshakes, Permit};
use crate::shared::mailboxes::{Inbox, ToClient};
use lockstep_protocol::log::{Counted, Holder, Limit};
use lockstep_protocol::machine::Metadata;
use lockstep_protocol::peer::{Activity, Head};
use lockstep_protocol::{Cause, Fault, GroupId, Name, NodeId};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

/// How often a node repeats its counts, since a report may be lost.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

const PENDING_HANDSHAKES_MAX: usize = 16_384;

/// This many handshakes are let in beyond the limit on connections, so that clients can be told of it.
const SURPLUS_HANDSHAKES: usize = 64;

pub(crate) struct ClientTable {
    pub handshakes: PendingHandshakes,
    /// The file descriptors of the clients that have been admitted.
    descriptors: Budget,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    connections: BTreeMap<u64, Listed>,
    last_number: u64,
    own: BTreeMap<Limit, u64>,
    of_peers: BTreeMap<NodeId, BTreeMap<Limit, u64>>,
}

#[derive(Clone)]
pub(crate) struct Listed {
    pub name: String,
    pub user: Name,
    pub group: GroupId,
    pub inbox: Inbox,
}

/// A connection is listed while this lives.
pub(crate) struct Listing(Arc<Context>, u64);

/// A connection or channel is counted while this lives.
pub(crate) struct Place(Arc<Context>, Box<[Limit; 2]>);

impl ClientTable {
    pub fn new(descriptors_max: usize) -> Self {
        let (handshakes, state, changed) = Default::default();
        Self { handshakes, descriptors: Budget::new(descriptors_max), state, changed }
    }

    pub fn is_crowded(&self) -> bool {
        self.handshakes.count()
            >= self.descriptors.room().saturating_add(SURPLUS_HANDSHAKES).min(PENDING_HANDSHAKES_MAX)
    }

    pub fn take_descriptors(&self, count: usize) -> Result<Permit, Fault> {
        match self.descriptors.room() {
            room if room >= count => Ok(self.descriptors.take(count)),
            room => Err(Cause::NotAllowed.because(format!(
                "the node's connection limit ({}) is reached; raise its limit on open files",
                room + self.descriptors.used()
            ))),
        }
    }

    pub fn connections(&self) -> Vec<Listed> {
        self.state.lock().connections.values().cloned().collect()
    }

    /// Counts the connections or channels on this node.
    pub fn count(&self, counted: Counted) -> u64 {
        let state = self.state.lock();
        let by_user = state.own.iter().filter(|(it, _)| it.counted == counted && matches!(it.holder, Holder::User(_)));
        by_user.map(|(_, count)| count).sum()
    }

    /// Has the connections of users who have changed check their rights again.
    pub fn review(&self, old: &Metadata, new: &Metadata) {
        for Listed { user, inbox, .. } in self.state.lock().connections.values() {
            if old.users.get(user).map(Arc::as_ptr) != new.users.get(user).map(Arc::as_ptr) {
                let _ = inbox.send(ToClient::Review);
            }
        }
        self.changed.notify_one();
    }

    /// Has a virtual host's connections check whether its replica has a majority.
    pub fn review_group(&self, group: GroupId) {
        let state = self.state.lock();
        state.connections.values().filter(|it| it.group == group).for_each(|it| _ = it.inbox.send(ToClient::Review));
    }

    pub fn announce_alarm(&self) {
        self.state.lock().connections.values().for_each(|it| _ = it.inbox.send(ToClient::Alarm));
    }

    pub fn hear(&self, peer: NodeId, usage: Vec<(Limit, u64)>) {
        self.state.lock().of_peers.insert(peer, usage.into_iter().collect());
    }
}

impl Listing {
    pub fn new(context: Arc<Context>, connection: Listed) -> Self {
        let mut state = context.client_table.state.lock();
        state.last_number += 1;
        let number = state.last_number;
        state.connections.insert(number, connection);
        drop(state);
        Self(context, number)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.client_table.state.lock().connections.remove(&self.1);
    }
}

impl Place {
    pub fn take(context: &Arc<Context>, user: &Name, virtual_host: &Name, counted: Counted) -> Result<Self, Fault> {
        let holders = [Holder::User(user.clone()), Holder::VirtualHost(virtual_host.clone())];
        let limits = holders.map(|holder| Limit { holder, counted });
        let maxima = limits.each_ref().map(|limit| context.limit(limit));
        let mut state = context.client_table.state.lock();
        for (limit, max) in limits.iter().zip(maxima) {
            let used: u64 = state.of_peers.values().chain([&state.own]).filter_map(|counts| counts.get(limit)).sum();
            if let Some(max) = max.filter(|max| used >= *max) {
                let what = if counted == Counted::Channels { "channel" } else { "connection" };
                let whose = match &limit.holder {
                    Holder::User(name) => format!("user '{name}'"),
                    Holder::VirtualHost(name) => format!("vhost '{name}'"),
                };
                return Err(Cause::NotAllowed.because(format!("the {what} limit ({max}) of {whose} is reached")));
            }
        }
        limits.iter().for_each(|limit| *state.own.entry(limit.clone()).or_default() += 1);
        context.client_table.changed.notify_one();
        let is_channel = counted == Counted::Channels;
        context.meters.count(if is_channel { Activity::ChannelOpened } else { Activity::ConnectionOpened }, 1);
        Ok(Self(context.clone(), limits.into()))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let is_channel = self.1[0].counted == Counted::Channels;
        self.0.meters.count(if is_channel { Activity::ChannelClosed } else { Activity::ConnectionClosed }, 1);
        let mut state = self.0.client_table.state.lock();
        for limit in &*self.1 {
            match state.own.get_mut(limit) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(state.own.remove(limit)),
            }
        }
        self.0.client_table.changed.notify_one();
    }
}

/// Tells the peers this node's counts of whatever is limited.
pub(crate) async fn report_usage(context: Arc<Context>) {
    loop {
        let metadata = context.metadata().await;
        if metadata.limits.is_empty() {
            context.client_table.changed.notified().await;
            continue;
        }
        let usage: Vec<_> = {
            let state = context.client_table.state.lock();
            metadata.limits.keys().filter_map(|limit| Some((limit.clone(), *state.own.get(limit)?))).collect()
        };
        for peer in context.peer_ids() {
            context.peers.send(peer, Head::Usage(usage.clone()));
        }
        let _ = tokio::time::timeout(REPORT_INTERVAL, context.client_table.changed.notified()).await;
    }
}
