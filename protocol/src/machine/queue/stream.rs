//! A queue of the type `stream`, which keeps its messages in a [`Stream`] and never has one ready.

use super::settings::{COMPARED, UNCOMPARED};
use super::{Offer, Queue};
use crate::command::QueueDefinition;
use crate::log::Append;
use crate::machine::arguments::{self, invalid};
use crate::machine::step::Step;
use crate::machine::stream::{STREAM_ARGUMENTS, Stream};
use crate::message::MessageRef;
use crate::{Cause, Fault};

impl QueueDefinition {
    pub fn is_stream(&self) -> bool {
        self.kind() == b"stream"
    }

    pub(super) fn check_stream(&self, what: &str) -> Result<(), Fault> {
        let properties =
            [("non-durable", !self.durable), ("exclusive", self.exclusive), ("auto-delete", self.auto_delete)];
        if let Some((property, _)) = properties.into_iter().find(|(_, has_it)| *has_it) {
            let cause = format!("invalid property '{property}' for {what}, which is a stream");
            return Err(Cause::PreconditionFailed.because(cause));
        }
        let is_own = |name: &str| name == "x-queue-type" || STREAM_ARGUMENTS.iter().any(|(own, _)| *own == name);
        match COMPARED.iter().chain(UNCOMPARED).find(|(name, _)| !is_own(name) && self.arguments.get(name).is_some()) {
            Some((name, _)) => Err(invalid(what, name, "a stream does not have it")),
            None => arguments::check(what, &self.arguments, STREAM_ARGUMENTS),
        }
    }
}

impl Queue {
    #[inline]
    pub fn stream(&self) -> Option<&Stream> {
        self.stream.as_deref()
    }

    pub fn stream_mut(&mut self) -> Option<&mut Stream> {
        self.stream.as_deref_mut()
    }

    /// Appends a routed message if the queue is a stream, and returns whether it is.
    #[inline]
    pub(super) fn append_routed(&mut self, offer: &Offer, step: &Step) -> bool {
        let Some(stream) = &mut self.stream else { return false };
        stream.push(offer.record(), [offer.content.properties, offer.content.body], step);
        self.counters.enqueued += 1;
        true
    }

    pub fn append(&mut self, record: MessageRef, append: &Append, step: &mut Step) -> Result<(), Fault> {
        step.enqueued(1);
        let messages = self.stream.as_mut().map_or(Ok(0), |stream| stream.append(record, append, step))?;
        self.counters.enqueued += u64::from(messages);
        Ok(())
    }
}
