//! The replication supervisor, with a [`group`] for each Raft group and the connections to the peers.
//!
//! A child that dies is restarted after a pause, unless it has been told to stop.

mod applier;
mod checkpointer;
mod dead_letter_worker;
mod group;
mod metadata;
mod pacing;
mod peer_port;
mod pipeline;
mod raft;
mod snapshot_receiver;
mod snapshot_sender;
mod stream_worker;
mod topology_events;
mod unsynced;
mod verdict;
mod writer;

use crate::Acceptor;
use crate::cluster::{membership_reporter, peers};
use crate::runtime::{Address, Behaviour, Exit, RESTART_DELAY, Siblings, kill_tree, spawn, spawn_task};
use crate::shared::context::{ConnectionKind, Context};
use crate::shared::replica::Supervisors;
use lockstep_protocol::{GroupId, NodeId};
use ractor::ActorCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const MOVED: &str = "its virtual host has moved off this node; connect again";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Child {
    Group(GroupId),
    PeerConnection(NodeId, ConnectionKind),
    PeerListener,
    MetadataFollower,
    MemberFollower,
    MembershipReporter,
    Balancer,
    GenerationCounter,
    UsageReporter,
    OrphanWatch,
}

pub(crate) enum Order {
    /// Starts the child, unless it is running.
    Start(Child),
    /// Starts a child that has died, unless it has been stopped since.
    Restart(Child),
    Stop(Child),
}

pub(crate) struct ReplicationSupervisor {
    context: Arc<Context>,
    myself: Address<Order>,
    siblings: Siblings,
    supervisors: Supervisors,
    acceptor: Option<Arc<dyn Acceptor>>,
    children: BTreeMap<Child, ActorCell>,
    stopped: BTreeSet<Child>,
}

impl ReplicationSupervisor {
    pub fn start(
        parent: &ActorCell,
        siblings: Siblings,
        context: Arc<Context>,
        supervisors: Supervisors,
        acceptor: Option<Arc<dyn Acceptor>>,
    ) -> ActorCell {
        let (children, stopped) = (BTreeMap::new(), BTreeSet::new());
        let build = move |myself| Self { context, myself, siblings, supervisors, acceptor, children, stopped };
        let supervisor = spawn(Some(parent), build);
        let children = [
            Child::MemberFollower,
            Child::MembershipReporter,
            Child::Balancer,
            Child::MetadataFollower,
            Child::PeerListener,
            Child::GenerationCounter,
            Child::UsageReporter,
            Child::OrphanWatch,
        ];
        for child in children {
            supervisor.send(Order::Start(child));
        }
        ActorCell::clone(&supervisor)
    }
}

impl Behaviour for ReplicationSupervisor {
    type Message = Order;

    async fn handle(&mut self, order: Order) {
        let child = match order {
            Order::Start(child) | Order::Restart(child) if self.children.contains_key(&child) => return,
            Order::Restart(child) if self.stopped.contains(&child) => return,
            Order::Start(child) | Order::Restart(child) => child,
            Order::Stop(child) => {
                self.stopped.insert(child);
                return self.children.remove(&child).iter().for_each(kill_tree);
            }
        };
        self.stopped.remove(&child);
        let (context, myself) = (self.context.clone(), &self.myself);
        let actor = match child {
            Child::Group(group) => group::start(myself, context, self.supervisors.clone(), group),
            Child::PeerConnection(peer, kind) => spawn_task(myself, peers::keep_connected(context, peer, kind)),
            Child::MetadataFollower => spawn_task(myself, metadata::follow(context, myself.clone())),
            Child::MemberFollower => spawn_task(myself, follow_members(context, myself.clone())),
            Child::MembershipReporter => spawn_task(myself, membership_reporter::report_membership(context)),
            Child::GenerationCounter | Child::UsageReporter | Child::Balancer if context.settings.cluster.is_none() => {
                return;
            }
            Child::Balancer => spawn_task(myself, crate::cluster::balancer::balance(context)),
            Child::GenerationCounter => spawn_task(myself, peers::keep_generations(context)),
            Child::UsageReporter => spawn_task(myself, crate::shared::context::report_usage(context)),
            Child::OrphanWatch => spawn_task(myself, crate::cluster::orphans::watch(context)),
            Child::PeerListener => {
                let Some(acceptor) = self.acceptor.clone() else { return };
                peer_port::listen(myself, context, acceptor)
            }
        };
        self.children.insert(child, actor);
    }

    fn on_exit(&mut self, exit: Exit) {
        if !self.siblings.report(&exit)
            && let Some((&child, _)) = self.children.iter().find(|(_, actor)| actor.get_id() == exit.actor)
        {
            tracing::error!("restarting {child:?}: {}", exit.crash.as_deref().unwrap_or("it stopped"));
            self.children.remove(&child);
            self.myself.send_after(RESTART_DELAY, Order::Restart(child));
        }
    }
}

/// Starts the metadata group's replica once this node is a member, and keeps connections to the other members.
async fn follow_members(context: Arc<Context>, supervisor: Address<Order>) {
    peers::become_member(&context).await;
    let start_metadata = async {
        peers::await_founders(&context).await;
        supervisor.send(Order::Start(Child::Group(GroupId::METADATA)));
    };
    tokio::join!(biased; start_metadata, keep_connections(&context, &supervisor));
}

async fn keep_connections(context: &Context, supervisor: &Address<Order>) {
    let connections =
        |peer| [ConnectionKind::Control, ConnectionKind::Bulk].map(|kind| Child::PeerConnection(peer, kind));
    let mut known = Vec::new();
    loop {
        let (revision, peers) = (context.members().revision, context.peer_ids());
        for gone in known.into_iter().filter(|peer| !peers.contains(peer)) {
            for connection in connections(gone) {
                supervisor.send(Order::Stop(connection));
            }
            context.peers.states.update(|states| states.remove(&gone));
        }
        peers.iter().copied().flat_map(connections).for_each(|connection| supervisor.send(Order::Start(connection)));
        known = peers;
        context.members.wait(|members| (members.revision != revision).then_some(())).await;
    }
}
