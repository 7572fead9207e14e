//! The replication supervisor, with a [`group`] for each Raft group and the links to the peers.

mod applier;
mod cache;
mod courier;
mod group;
mod keeper;
mod orphans;
mod raft;
mod registry;
mod replica;
mod source;
mod transfer;
mod unsynced;
mod verdict;
mod writer;

pub(crate) use orphans::promote_orphans;
pub(crate) use replica::{Batch, PeerEvent, Replica};

use crate::Acceptor;
use crate::context::Context;
use crate::peers::{self, LaneKind};
use crate::runtime::{Address, Behaviour, Exit, kill_tree, spawn, spawn_listener, spawn_task};
use crate::supervision::{RESTART_DELAY, Siblings, Supervisors};
use lockstep_protocol::{GroupId, NodeId};
use ractor::ActorCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Child {
    Group(GroupId),
    Lane(NodeId, LaneKind),
    PeerListener,
    RegistryFollower,
    UsageReporter,
    OrphanWatch,
}

pub(crate) enum Order {
    /// Unless it is running.
    Start(Child),
    /// For good, since its virtual host has been deleted.
    Stop(GroupId),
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
        let lanes: Vec<_> = context.peers.lanes().map(|(peer, kind)| Child::Lane(peer, kind)).collect();
        let supervisor = spawn(Some(parent), move |myself| Self {
            context,
            myself,
            siblings,
            supervisors,
            acceptor,
            children: BTreeMap::new(),
            stopped: BTreeSet::new(),
        });
        let others = [
            Child::Group(GroupId::REGISTRY),
            Child::RegistryFollower,
            Child::PeerListener,
            Child::UsageReporter,
            Child::OrphanWatch,
        ];
        others.into_iter().chain(lanes).for_each(|child| supervisor.send(Order::Start(child)));
        ActorCell::clone(&supervisor)
    }
}

impl Behaviour for ReplicationSupervisor {
    type Message = Order;

    async fn handle(&mut self, order: Order) {
        let child = match order {
            Order::Start(child) if self.children.contains_key(&child) || self.stopped.contains(&child) => return,
            Order::Start(child) => child,
            Order::Stop(group) => {
                self.context.replica(group).iter().for_each(|it| it.dismiss_clients("its virtual host is deleted"));
                self.stopped.insert(Child::Group(group));
                return self.children.remove(&Child::Group(group)).iter().for_each(kill_tree);
            }
        };
        let (context, myself) = (self.context.clone(), &self.myself);
        let actor = match child {
            Child::Group(group) => group::start(myself, context, self.supervisors.clone(), group),
            Child::Lane(peer, kind) => spawn_task(myself, peers::keep_lane(context, peer, kind)),
            Child::RegistryFollower => spawn_task(myself, registry::follow(context, myself.clone())),
            Child::UsageReporter if context.is_alone() => return,
            Child::UsageReporter => spawn_task(myself, crate::census::report_usage(context)),
            Child::OrphanWatch => spawn_task(myself, orphans::watch(context)),
            Child::PeerListener => {
                let Some(acceptor) = self.acceptor.clone() else { return };
                spawn_listener(myself, acceptor, move |socket| peers::receive(context.clone(), socket))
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
            self.myself.send_after(RESTART_DELAY, Order::Start(child));
        }
    }
}
