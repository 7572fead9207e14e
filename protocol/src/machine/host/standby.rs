//! What a link's destination remembers: how far a stream has come, and a mirror's copy.

use super::arrival::Arrival;
use super::channel::ChannelKey;
use super::roster::{Listed, Roster};
use crate::log::{MessageRef, Serial};
use crate::name::Name;
use crate::{Epoch, LogTime};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Progress {
    pub writer: Option<ChannelKey>,
    pub taken: u64,
    pub resumed: LogTime,
}

/// What a queue holds while it is the copy of another.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub(super) struct Standby {
    pub stream: Epoch,
    pub progress: Progress,
    pub owner: (Name, Name),
    pub origin: Name,
    pub messages: Roster<Copied>,
    /// Of the bodies.
    pub bytes: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub(super) struct Copied(pub Serial, pub Arrival);

impl Listed for Copied {
    type Key = Serial;

    fn key(&self) -> Serial {
        self.0
    }
}

impl Standby {
    pub fn hollow(&mut self) {
        self.messages.hollow();
    }

    pub fn len(&self) -> u64 {
        self.messages.len()
    }

    pub fn messages(&self) -> impl Iterator<Item = MessageRef> {
        self.messages.iter().map(|Copied(_, arrival)| arrival.message)
    }
}
