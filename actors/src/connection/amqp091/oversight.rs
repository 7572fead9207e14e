//! What happens to a connection from outside: its rights change, it is blocked, and operators look at it.

use super::Connection;
use super::frames::Slot;
use crate::channel::ChannelHandle;
use crate::mailboxes::Description;
use crate::replica::{Majority, NO_MAJORITY};
use lockstep_protocol::amqp091::Method;
use lockstep_protocol::peer::ConnectionReport;
use lockstep_protocol::{Code, Fault};

impl Connection {
    pub(super) fn review(&mut self) -> Result<(), Fault> {
        let majority = *self.client.replica.majority.lock();
        if majority == Majority::Lost {
            return Err(Code::ConnectionForced.because(NO_MAJORITY));
        }
        self.note_blocks(self.alarm, majority == Majority::Missing);
        self.client.renew_rights().map_err(|cause| Code::ConnectionForced.because(cause))?;
        self.open_channels().for_each(ChannelHandle::review);
        Ok(())
    }

    /// Tells the client if that blocks or unblocks it.
    pub(super) fn note_blocks(&mut self, alarm: Option<&'static str>, is_cut_off: bool) {
        let was_blocked = self.why_blocked().is_some();
        (self.alarm, self.is_cut_off) = (alarm, is_cut_off);
        if self.why_blocked().is_some() != was_blocked && self.client.login.hears_blocks {
            let blocked = self.why_blocked().map(|reason| Method::ConnectionBlocked { reason: reason.into() });
            self.outgoing.put(0, &blocked.unwrap_or(Method::ConnectionUnblocked));
        }
    }

    fn why_blocked(&self) -> Option<&'static str> {
        self.is_cut_off.then_some(NO_MAJORITY).or(self.alarm)
    }

    pub(super) fn describe(&self, with_channels: bool) -> Description {
        let report = ConnectionReport {
            facts: *self.facts.clone(),
            is_blocked: self.why_blocked().is_some(),
            bytes_received: self.incoming.total_bytes,
            bytes_sent: self.outgoing.total_bytes,
            channel_count: self.open_channels().count() as u64,
            channels: Vec::new(),
            sessions: Vec::new(),
        };
        (report, self.open_channels().filter(|_| with_channels).map(ChannelHandle::describe).collect())
    }

    fn open_channels(&self) -> impl Iterator<Item = &ChannelHandle> {
        self.channels.values().filter_map(|slot| if let Slot::Open(handle, ..) = slot { Some(handle) } else { None })
    }
}
