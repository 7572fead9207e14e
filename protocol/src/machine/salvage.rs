//! What `lockstep repair` may do to a state, beside applying entries.

use super::{Effects, Machine, Registry, State, Step, VirtualHost};
use crate::log::{Entry, Origin, Seats};
use crate::{Incarnation, NodeId};

impl Machine {
    /// Applies what is safe to of an entry that comes after a hole in the log.
    pub fn salvage(&mut self, entry: &Entry) {
        self.pass_over(entry);
        let Ok((origin, records)) = Origin::parse(&entry.data) else { return };
        let effects = &mut Effects::new(NodeId(0), Incarnation(0));
        match &mut self.state {
            State::Registry(registry) => registry.apply(records, true),
            State::Host(host) => {
                host.salvage(records, &mut None, &mut Step::new(entry.index, self.time, origin.node, effects))
            }
        }
    }

    /// Takes back all that any channel or link holds.
    pub fn release_all(&mut self) {
        let State::Host(host) = &mut self.state else { return };
        let effects = &mut Effects::new(NodeId(0), Incarnation(0));
        for &node in self.proposers.keys() {
            host.forget_node(node, false, &mut Step::new(self.position.index, self.time, node, effects));
        }
        host.end_links(&mut Step::new(self.position.index, self.time, NodeId(0), effects));
    }

    /// Moves past lost entries, so that their indexes are not used again.
    pub fn skip_to(&mut self, index: u64) {
        self.position.index = self.position.index.max(index);
        self.position.term = self.position.term.max(self.position.index.min(1));
    }

    /// Makes it a group of one.
    pub fn give_to(&mut self, node: NodeId) {
        self.seats = Seats::of([node]);
        self.proposers.clear();
    }

    pub fn registry_mut(&mut self) -> Option<&mut Registry> {
        if let State::Registry(registry) = &mut self.state { Some(registry) } else { None }
    }

    pub fn host_mut(&mut self) -> Option<&mut VirtualHost> {
        if let State::Host(host) = &mut self.state { Some(host) } else { None }
    }
}
