//! What an operator declares outside any channel.

use super::{Caller, VirtualHost};
use crate::log::{Definition, Sender};
use crate::machine::{Effects, Step};
use crate::{ChannelId, ConnectionId, Fault, Incarnation, LogTime, NodeId};

impl VirtualHost {
    /// Applies a definition outside the log. Calling this on a clone shows whether the definition would be accepted.
    pub fn define(&mut self, definition: Definition, now: LogTime) -> Result<(), Fault> {
        let effects = &mut Effects::new(NodeId(0), Incarnation(0));
        self.apply_definition(definition, &mut Step::unbounded(self.topology.format_version(), 0, now, effects))
    }

    pub(super) fn apply_definition(&mut self, definition: Definition, step: &mut Step) -> Result<(), Fault> {
        let sender = Sender {
            channel: ChannelId(0),
            connection: ConnectionId::OPERATOR,
            confirms: false,
            outlives_errors: true,
        };
        // No node has this id, so it owns no exclusive queue.
        let caller = Caller::new(NodeId(0), sender);
        match definition {
            Definition::Policy { kind, name, policy } => {
                self.topology.set_policy(&mut self.queues, (kind, name), policy, step)
            }
            Definition::Exchange { name, definition, has_plugin } => {
                self.topology.declare_exchange(name, definition, has_plugin, step).map(drop)
            }
            Definition::Queue { name, definition } => {
                // A queue with a generated name can be exported like any other.
                let generated = name.starts_with(b"amq.gen-");
                self.declare_queue(caller, name, definition, generated, step).map(drop)
            }
            Definition::Binding(binding) => self.topology.bind(&self.queues, caller.owner, binding).map(drop),
            #[cfg(feature = "next-version")]
            Definition::ResetVolume(name) => {
                let id = self.queues.accessible(caller.owner, &name)?;
                self.queues.get_mut(id).into_iter().for_each(|queue| queue.volume = 0);
                Ok(())
            }
        }
    }
}
