//! The sessions as the records of a checkpoint, and back.

use super::Sessions;
use crate::ChannelKey;
use crate::checkpoint::HostRecord;
use crate::machine::queue::Queues;

impl Sessions {
    /// The last fencing token that was given out, and the number of stale settlements.
    pub fn totals(&self) -> (u64, u64) {
        (self.last_fencing_token, self.stale_settlements)
    }

    pub fn restore_totals(&mut self, last_fencing_token: u64, stale_settlements: u64) {
        (self.last_fencing_token, self.stale_settlements) = (last_fencing_token, stale_settlements);
    }

    /// Saves the sessions, and returns the channels that the next entry has to look at, for the `Pending` record.
    pub fn save(&self, out: &mut dyn FnMut(HostRecord)) -> Vec<ChannelKey> {
        let Self { channels, reply_addresses, with_room, leases: _, last_fencing_token: _, stale_settlements: _ } =
            self;
        for (&key, channel) in channels.0.iter() {
            channel.save(&mut |record| out(HostRecord::OfChannel { key, record }));
        }
        reply_addresses.keys().for_each(|address| out(HostRecord::ReplyAddress(address.clone())));
        with_room.clone()
    }

    /// Returns `None` if the record does not fit those before it, or is none of the sessions'.
    pub fn restore(&mut self, record: HostRecord) -> Option<()> {
        match record {
            HostRecord::OfChannel { key, record } => self.channels.get_or_default(key).restore(record)?,
            HostRecord::ReplyAddress(address) => _ = self.reply_addresses.add(address),
            HostRecord::Pending { channels, .. } => self.with_room = channels,
            _ => return None,
        }
        Some(())
    }

    /// Builds the indexes that no record holds.
    pub fn finish_restoring(&mut self, queues: &Queues) {
        for (id, (key, consumer)) in queues.iter().flat_map(|(id, queue)| queue.consumers().map(move |it| (id, it))) {
            self.channels.get_mut(key).into_iter().for_each(|it| _ = it.consumers.insert(consumer, id));
        }
        self.leases.extend(self.channels.0.values().flat_map(|channel| channel.leases.iter().cloned()));
    }
}
