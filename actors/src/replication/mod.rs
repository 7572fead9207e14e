//! The replication supervisor, with a [`group`] for each Raft group and the links to the peers.

mod applier;
mod cache;
mod courier;
mod group;
mod keeper;
mod raft;
mod registry;
mod replica;
mod source;
mod transfer;
mod verdict;
mod writer;

pub use replica::Status;
pub(crate) use replica::{Batch, PeerEvent, Replica};

use crate::Acceptor;
use crate::context::Context;
use crate::peers::{self, LaneKind};
use crate::runtime::{Address, Behaviour, Exit, spawn, spawn_listener, spawn_task};
use crate::supervision::{RESTART_DELAY, Siblings, Supervisors};
use lockstep_protocol::{GroupId, NodeId};
use ractor::ActorCell;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Child {
    Group(GroupId),
    Lane(NodeId, LaneKind),
    PeerListener,
    RegistryFollower,
}

pub(crate) struct ReplicationSupervisor {
    context: Arc<Context>,
    myself: Address<Child>,
    siblings: Siblings,
    supervisors: Supervisors,
    acceptor: Option<Arc<dyn Acceptor>>,
    children: BTreeMap<Child, ActorCell>,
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
        });
        let others = [Child::Group(GroupId::REGISTRY), Child::RegistryFollower, Child::PeerListener];
        others.into_iter().chain(lanes).for_each(|child| supervisor.send(child));
        ActorCell::clone(&supervisor)
    }
}

impl Behaviour for ReplicationSupervisor {
    /// A child to start, unless it is running.
    type Message = Child;

    async fn handle(&mut self, child: Child) {
        if self.children.contains_key(&child) {
            return;
        }
        let (context, myself) = (self.context.clone(), &self.myself);
        let actor = match child {
            Child::Group(group) => group::start(myself, context, self.supervisors.clone(), group),
            Child::Lane(peer, kind) => spawn_task(myself, peers::keep_lane(context, peer, kind)),
            Child::RegistryFollower => spawn_task(myself, registry::follow(context, myself.clone())),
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
            self.myself.send_after(RESTART_DELAY, child);
        }
    }
}
