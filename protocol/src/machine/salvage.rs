//! What `lockstep repair` may do to a state, beside applying entries.

use super::{Effects, Machine, Metadata, State, Step, VirtualHost};
use crate::log::{Configuration, Entry};
use crate::message::MessageRef;
use crate::{Incarnation, NodeId, Unreadable};

impl Machine {
    /// Applies the safe records of an entry that comes after a hole in the log.
    pub fn salvage(&mut self, entry: &Entry) -> Result<(), Unreadable> {
        let Some((origin, records)) = self.enter(entry)? else { return Ok(()) };
        records.clone().check(self.version)?;
        let effects = &mut Effects::new(NodeId(0), Incarnation(0));
        let step = &mut Step::unbounded(self.version, entry.index, self.time, effects);
        step.node = origin.node;

        match &mut self.state {
            State::Metadata(metadata) => metadata.apply(records, true, step)?,
            State::Host(host) => host.salvage(records, &mut None, step),
        }
        Ok(())
    }

    /// Keeps a message or a stream's chunk whose queue is no longer known.
    pub fn adopt_orphan(&mut self, found: MessageRef, bytes: &[u8]) {
        let effects = &mut Effects::new(NodeId(0), Incarnation(0));
        let step = &Step::unbounded(self.version, found.index, self.time, effects);
        if let Some(host) = self.host_mut()
            && !host.adopt_chunk(found, bytes, step)
        {
            host.adopt_orphan(found);
        }
    }

    /// Takes back all that any channel or feed holds.
    pub fn release_all(&mut self) {
        let effects = &mut Effects::new(NodeId(0), Incarnation(0));
        let step = &mut Step::unbounded(self.version, self.position.index, self.time, effects);
        let State::Host(host) = &mut self.state else { return };
        self.proposers.keys().for_each(|node| host.forget_node(*node, false, step));
        host.end_feeds(step);
    }

    /// Moves past lost entries, so that their indexes are not used again.
    pub fn skip_to(&mut self, index: u64) {
        self.position.index = self.position.index.max(index);
        self.position.term = self.position.term.max(self.position.index.min(1));
    }

    /// Makes the node the only member of the Raft group.
    pub fn give_to(&mut self, node: NodeId) {
        self.configuration = Configuration::of([node]);
        self.proposers.clear();
    }

    pub fn metadata_mut(&mut self) -> Option<&mut Metadata> {
        if let State::Metadata(metadata) = &mut self.state { Some(metadata) } else { None }
    }

    pub fn host_mut(&mut self) -> Option<&mut VirtualHost> {
        if let State::Host(host) = &mut self.state { Some(host) } else { None }
    }
}
