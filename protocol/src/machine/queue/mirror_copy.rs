//! A queue as a mirror's copy: it holds what its source holds, and delivers nothing until it is promoted.

use super::arrival::Arrival;
use super::{Offer, Queue};
use crate::checkpoint::Progress;
use crate::command::CopyDefinition;
use crate::ids::FeedId;
use crate::log::Serial;
use crate::machine::collections::{Keyed, SortedSet};
use crate::machine::step::Step;
use crate::message::MessageRef;
use crate::name::Name;
use crate::{Cause, ChannelKey, Fault, LogTime};

/// What a queue holds while it is the copy of another.
#[derive(Clone, Debug, Default)]
pub struct MirrorCopy {
    pub feed_id: FeedId,
    pub progress: Progress,
    pub owner: (Name, Name),
    pub origin: Name,
    pub messages: SortedSet<Copied>,
    /// The total size of the bodies.
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Copied(pub Serial, pub Arrival);

impl Keyed for Copied {
    type Key = Serial;

    fn key(&self) -> Serial {
        self.0
    }
}

impl MirrorCopy {
    /// Returns whether the message is new.
    pub fn insert(&mut self, serial: Serial, arrival: Arrival) -> bool {
        let is_new = self.messages.insert(Copied(serial, arrival));
        self.bytes += if is_new { arrival.body_len.into() } else { 0 };
        is_new
    }

    pub fn len(&self) -> u64 {
        self.messages.len()
    }
}

impl Queue {
    /// The component and the name of the parameter whose copy the queue is.
    pub fn copy_owner(&self) -> Option<&(Name, Name)> {
        self.mirror_copy.as_ref().map(|copy| &copy.owner)
    }

    /// The messages that the queue holds as a copy.
    pub fn copied(&self) -> impl Iterator<Item = MessageRef> {
        self.mirror_copy.iter().flat_map(|copy| copy.messages.iter()).map(|Copied(_, arrival)| arrival.message)
    }

    pub fn copy_writer(&self) -> Option<ChannelKey> {
        self.mirror_copy.as_ref()?.progress.writer
    }

    /// Returns how many events of this feed the queue has taken. Fails if the queue cannot be this copy.
    pub fn check_copy(&self, feed: FeedId, wanted: &CopyDefinition) -> Result<u64, Fault> {
        let obstacle = match &self.mirror_copy {
            None if self.waiting() + self.delayed() + self.unacked + self.undelivered.len() > 0 => {
                "holds messages of its own; choose another dest-queue, or delete the mirror"
            }
            None if self.consumers.len() > 0 || !self.feeds.0.is_empty() => "is in use; choose another dest-queue",
            Some(copy) if copy.owner != wanted.owner => {
                "is the copy that another mirror keeps; choose another dest-queue"
            }
            Some(copy) if copy.origin != wanted.origin && copy.len() > 0 => {
                "is a copy from another cluster, and may be the last; promote it"
            }
            known => return Ok(known.as_ref().filter(|it| it.feed_id == feed).map_or(0, |it| it.progress.taken)),
        };
        Err(Cause::PreconditionFailed.because(format!("queue '{}' {obstacle}", self.name)))
    }

    pub fn resume_copy(&mut self, writer: ChannelKey, feed_id: FeedId, copy: CopyDefinition, step: &Step) {
        // A copy that begins afresh lacks its messages, so their ids must not turn a publisher's retry away.
        if self.mirror_copy.take_if(|copy| copy.feed_id != feed_id).is_some() && step.version >= 2 {
            self.held_back.iter_mut().for_each(|held_back| held_back.ids = Default::default());
        }
        let fresh = || MirrorCopy { feed_id, owner: copy.owner, origin: copy.origin, ..MirrorCopy::default() }.into();
        self.mirror_copy.get_or_insert_with(fresh).progress.writer = Some(writer);
    }

    pub fn forget_copy_writer(&mut self) {
        self.mirror_copy.iter_mut().for_each(|copy| copy.progress.writer = None);
    }

    /// Takes one feed event, which may bring a message and remove others. Returns whether the queue is still a copy.
    pub fn take_copy_event(&mut self, added: Option<(Serial, &Offer)>, removed: &[Serial], now: LogTime) -> bool {
        let Some(copy) = &mut self.mirror_copy else { return false };
        if let Some((serial, offer)) = added {
            self.counters.enqueued += u64::from(copy.insert(serial, offer.arrival_under(&self.settings, now)));
        }
        for Copied(_, arrival) in removed.iter().filter_map(|serial| copy.messages.remove(*serial)) {
            copy.bytes -= u64::from(arrival.body_len);
            self.counters.acked += 1;
        }
        copy.progress.taken += 1;
        true
    }

    /// The source may have delivered any of the messages, so they count as redelivered. Their TTLs begin now.
    pub fn promote(&mut self, step: &mut Step) {
        let (Some(copy), counters) = (self.mirror_copy.take(), self.counters) else { return };
        step.enqueued(copy.len());
        copy.messages.iter().for_each(|Copied(_, arrival)| self.push(arrival, step.now));
        (self.counters, self.doubted_through, self.last_used) = (counters, step.index, step.now);
    }
}
