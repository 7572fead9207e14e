//! What a link's destination remembers: how far a stream has come, and a mirror's copy.

use super::arrival::Arrival;
use super::roster::{Listed, Roster};
use crate::log::{MessageRef, Serial};
use crate::machine::saving::stored_as;
use crate::name::Name;
use crate::{ChannelKey, Epoch, LogTime};

#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    pub writer: Option<ChannelKey>,
    pub taken: u64,
    pub resumed: LogTime,
}

stored_as!(Progress, crate::checkpoint::Progress, { writer, taken, resumed });

/// What a queue holds while it is the copy of another.
#[derive(Clone, Debug, Default)]
pub(super) struct Standby {
    pub stream: Epoch,
    pub progress: Progress,
    pub owner: (Name, Name),
    pub origin: Name,
    pub messages: Roster<Copied>,
    /// Of the bodies.
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Copied(pub Serial, pub Arrival);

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
