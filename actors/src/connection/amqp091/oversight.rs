//! What operators do to a connection: change its rights, and look at it.

use super::Connection;
use super::frames::Slot;
use crate::channel::ChannelHandle;
use crate::mailboxes::Description;
use lockstep_protocol::peer::ConnectionReport;
use lockstep_protocol::{Code, Fault};

impl Connection {
    pub(super) fn review(&self) -> Result<(), Fault> {
        self.client.renew_rights().map_err(|cause| Code::ConnectionForced.because(cause))?;
        self.open_channels().for_each(ChannelHandle::review);
        Ok(())
    }

    pub(super) fn describe(&self, with_channels: bool) -> Description {
        let report = ConnectionReport {
            facts: *self.facts.clone(),
            is_blocked: self.is_told_blocked,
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
