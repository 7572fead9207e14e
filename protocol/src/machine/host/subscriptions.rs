//! JMS's subscriptions, each of which is a queue and its binding, and the questions that clients ask about such things.

use super::VirtualHost;
use crate::limits::{LISTED_BINDING_BYTES_MAX, LISTED_BINDINGS_MAX};
use crate::log::{Binding, Destination, QueueDefinition, QueueDescription};
use crate::machine::Answer;
use crate::machine::queue::{Owner, no_queue};
use crate::machine::step::Step;
use crate::message::is_reply_address;
use crate::{Cause, Fault, Name};

impl VirtualHost {
    /// As in JMS, a subscription with another topic or selector is a new one, and has none of the old one's messages.
    pub(super) fn declare_subscription(
        &mut self,
        asker: Owner,
        binding: Binding,
        (definition, queues_max): (QueueDefinition, Option<u64>),
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        let Destination::Queue(name) = &binding.destination else {
            return Err(Cause::CommandInvalid.because("a subscription is a queue"));
        };
        self.topology.check_binding(&binding)?;
        if let Some(queue) = self.queues.named(name) {
            let (id, wanted) = (self.queues.consumable(asker, name)?, binding.arguments.sorted());
            let bound = self.bindings_between(&binding.source, &binding.destination, None, step)?;
            if bound.iter().any(|it| (&it.key, &it.arguments) == (&binding.key, &wanted)) {
                return Ok(Answer::Done);
            } else if !bound.is_empty() && queue.totals().consumers > 0 {
                let cause = format!("the subscription '{name}' is in use with another topic or selector");
                return Err(Cause::ResourceLocked.because(cause));
            } else if !bound.is_empty() {
                self.remove_queue(id, step);
            }
        }
        if self.queues.id_of(name).is_none() {
            self.check_room_for_queue(name, queues_max)?;
            self.declare_queue(asker, name.clone(), definition, false, step)?;
        }
        self.bind(asker, binding, step)
    }

    pub(super) fn describe_queue(&self, name: Name) -> Result<Answer, Fault> {
        let description = if is_reply_address(&name) {
            self.sessions.check_reply_address(name)?;
            let definition = QueueDefinition { exclusive: true, auto_delete: true, ..Default::default() };
            QueueDescription { definition, kind: "rabbit_volatile_queue".into(), messages: 0, consumers: 1 }
        } else {
            let queue = self.queues.named(&name).ok_or_else(|| no_queue(&name))?;
            let (definition, totals) = (queue.definition().clone(), queue.totals());
            QueueDescription {
                kind: definition.kind().into(),
                definition,
                messages: totals.ready,
                consumers: totals.consumers,
            }
        };
        Ok(Answer::Described(description.into()))
    }

    pub(super) fn list_bindings(
        &self,
        source: &Name,
        destination: &Destination,
        key: Option<Name>,
        step: &mut Step,
    ) -> Result<Answer, Fault> {
        self.bindings_between(source, destination, key.as_ref(), step).map(Answer::Bindings)
    }

    fn bindings_between(
        &self,
        source: &Name,
        destination: &Destination,
        key: Option<&Name>,
        step: &mut Step,
    ) -> Result<Vec<Binding>, Fault> {
        let (mut found, mut bytes) = (Vec::new(), 0);
        for binding in self.bindings_to(destination) {
            let argument_bytes = binding.arguments.view().as_bytes().len();
            step.cost += 2 + argument_bytes as u64 / 256;
            if binding.source == *source && key.is_none_or(|key| binding.key == *key) {
                bytes += argument_bytes;
                found.push(binding);
            }
            if found.len() > LISTED_BINDINGS_MAX || bytes > LISTED_BINDING_BYTES_MAX {
                return Err(Cause::ResourceError.because(format!(
                    "such bindings are more than {LISTED_BINDINGS_MAX}, or their arguments more than {LISTED_BINDING_BYTES_MAX} bytes"
                )));
            }
        }
        Ok(found)
    }
}
