//! Leases, which make a service the only one of its name in the cluster.
//!
//! A channel holds the lease, and fails when its node is lost. What it asks after that is ignored, which is the fence.

use super::VirtualHost;
use crate::ChannelKey;
use crate::Name;
use crate::machine::{Answer, Notice, Step};
use std::collections::BTreeSet;

#[derive(Clone, Debug, Default)]
pub(super) struct Leases {
    pub held: BTreeSet<Name>,
    pub last_epoch: u64,
}

impl Leases {
    pub fn give_up(&mut self, names: &[Name], step: &mut Step) {
        for name in names {
            self.held.remove(name);
            step.effects.announce(Notice::Vacancy);
        }
    }
}

impl VirtualHost {
    pub(super) fn claim(&mut self, channel: ChannelKey, name: Name) -> Answer {
        if !self.leases.held.insert(name.clone()) {
            return Answer::Lease(None);
        }
        self.channels.get_or_default(channel).leases.push(name);
        self.leases.last_epoch += 1;
        Answer::Lease(Some(self.leases.last_epoch))
    }
}
