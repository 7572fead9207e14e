//! A queue as a mirror's copy: it holds what its source holds, and delivers nothing until it is promoted.

use super::arrival::Arrival;
use super::{Offer, Queue};
use crate::command::CopyDefinition;
use crate::log::{MessageRef, Serial};
use crate::machine::collections::{Listed, Roster};
use crate::machine::links::Progress;
use crate::machine::step::Step;
use crate::name::Name;
use crate::{ChannelKey, Code, Epoch, Fault, LogTime};

/// What a queue holds while it is the copy of another.
#[derive(Clone, Debug, Default)]
pub struct Standby {
    pub stream: Epoch,
    pub progress: Progress,
    pub owner: (Name, Name),
    pub origin: Name,
    pub messages: Roster<Copied>,
    /// Of the bodies.
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Copied(pub Serial, pub Arrival);

impl Listed for Copied {
    type Key = Serial;

    fn key(&self) -> Serial {
        self.0
    }
}

impl Standby {
    /// Whether the message was not there already.
    pub fn insert(&mut self, serial: Serial, arrival: Arrival) -> bool {
        let is_new = self.messages.insert(Copied(serial, arrival));
        self.bytes += if is_new { arrival.body_len.into() } else { 0 };
        is_new
    }

    pub fn len(&self) -> u64 {
        self.messages.len()
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.messages.iter().map(|Copied(_, arrival)| arrival.message)
    }
}

impl Queue {
    /// The component and the name of the parameter whose copy it is.
    pub fn copy_owner(&self) -> Option<&(Name, Name)> {
        self.standby.as_ref().map(|standby| &standby.owner)
    }

    pub fn copy_writer(&self) -> Option<ChannelKey> {
        self.standby.as_ref()?.progress.writer
    }

    /// Gives how many events of this feed it has taken, unless it cannot be this copy.
    pub fn check_copy(&self, feed: Epoch, CopyDefinition { owner, origin, .. }: &CopyDefinition) -> Result<u64, Fault> {
        let obstacle = match &self.standby {
            None if self.waiting() + self.delayed() + self.unacked + self.undelivered.len() > 0 => {
                "holds messages of its own; choose another dest-queue, or delete the mirror"
            }
            None if self.consumers.len() > 0 || !self.feeds.0.is_empty() => "is in use; choose another dest-queue",
            Some(standby) if standby.owner != *owner => {
                "is the copy that another mirror keeps; choose another dest-queue"
            }
            Some(standby) if standby.origin != *origin && standby.len() > 0 => {
                "is a copy from another cluster, and may be the last; promote it"
            }
            known => return Ok(known.as_ref().filter(|it| it.stream == feed).map_or(0, |it| it.progress.taken)),
        };
        Err(Code::PreconditionFailed.because(format!("queue '{}' {obstacle}", self.name)))
    }

    pub fn resume_copy(&mut self, writer: ChannelKey, stream: Epoch, copy: CopyDefinition, step: &Step) {
        // A copy that begins afresh lacks its messages, so their ids must not turn a publisher's retry away.
        if self.standby.take_if(|standby| standby.stream != stream).is_some() && step.version >= 2 {
            self.sidings.iter_mut().for_each(|sidings| sidings.ids = Default::default());
        }
        let fresh = || Standby { stream, owner: copy.owner, origin: copy.origin, ..Standby::default() }.into();
        self.standby.get_or_insert_with(fresh).progress.writer = Some(writer);
    }

    pub fn forget_copy_writer(&mut self) {
        self.standby.iter_mut().for_each(|standby| standby.progress.writer = None);
    }

    /// Takes one event of its feed, which may bring a message and remove others. Gives whether it is still a copy.
    pub fn take_copy_event(&mut self, added: Option<(Serial, &Offer)>, removed: &[Serial], now: LogTime) -> bool {
        let Some(standby) = &mut self.standby else { return false };
        if let Some((serial, offer)) = added {
            self.counters.enqueued += u64::from(standby.insert(serial, offer.arrival_under(&self.settings, now)));
        }
        for Copied(_, arrival) in removed.iter().filter_map(|serial| standby.messages.remove(*serial)) {
            standby.bytes -= u64::from(arrival.body_len);
            self.counters.acked += 1;
        }
        standby.progress.taken += 1;
        true
    }

    /// The source may have delivered any of the messages, so they count as redelivered. Their TTLs begin now.
    pub fn promote(&mut self, step: &mut Step) {
        let (Some(standby), counters) = (self.standby.take(), self.counters) else { return };
        step.enqueued(standby.len());
        standby.messages.iter().for_each(|Copied(_, arrival)| self.push(arrival, step.now));
        (self.counters, self.doubted_through, self.last_used) = (counters, step.index, step.now);
    }
}
