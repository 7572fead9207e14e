//! What the code that applies one entry needs to know, and how much it may still do.

use super::{Effect, Effects};
use crate::log::{Entry, Record, Records};
use crate::message::MessageRef;
use crate::{ChannelKey, LogTime, NodeId, Unreadable};

/// How many messages an entry may expire, drop or return, beyond what it brings. A tick goes on from there.
const WORK_PER_ENTRY: u32 = 4096;
/// How much of that a client's entry does unasked. Several are applied in a row, so none may be slowed by another.
const UNASKED_WORK: u32 = 128;
const WORK_IN_VERSION_1: u32 = 20_000;
const DELIVERIES_PER_ENTRY: usize = 64 << 10;
/// The work and deliveries that each queue still gets when others have used them up, so that no flood starves it.
pub(super) const WORK_PER_QUEUE: u32 = 16;

pub struct Step<'a> {
    /// The format version in which the entry runs. A stored log has to replay as it first ran, so a changed behaviour
    /// is an `if` on this.
    pub version: u32,
    pub index: u64,
    pub now: LogTime,
    /// How many milliseconds the wall clock is ahead of `now`.
    pub wall_clock_lead: i64,
    /// The proposer.
    pub node: NodeId,
    pub effects: &'a mut Effects,
    /// Whether work may be left for later entries. Version 1 left only expiries, and a repair has no later entry.
    pub is_bounded: bool,
    /// What the entry's records have been charged.
    pub cost: u64,
    pub deliveries_left: usize,
    work_left: u32,
    /// The work that the entry's records may still ask for.
    work_in_reserve: u32,
}

impl<'a> Step<'a> {
    pub fn of_entry(version: u32, entry: &Entry, now: LogTime, node: NodeId, effects: &'a mut Effects) -> Self {
        let (step, bytes) = (Self::unbounded(version, entry.index, now, effects), entry.data.len() as u32);
        match version {
            ..2 => Self { node, work_left: WORK_IN_VERSION_1 + bytes, ..step },
            _ => Self {
                node,
                is_bounded: true,
                deliveries_left: DELIVERIES_PER_ENTRY,
                work_left: UNASKED_WORK,
                work_in_reserve: WORK_PER_ENTRY - UNASKED_WORK,
                ..step
            },
        }
    }

    pub fn unbounded(version: u32, index: u64, now: LogTime, effects: &'a mut Effects) -> Self {
        let (node, is_bounded, cost) = (NodeId(0), false, 0);
        let (deliveries_left, work_left, work_in_reserve) = (usize::MAX, WORK_IN_VERSION_1, 0);
        Self {
            version,
            index,
            now,
            wall_clock_lead: 0,
            node,
            effects,
            is_bounded,
            cost,
            deliveries_left,
            work_left,
            work_in_reserve,
        }
    }

    /// Draws on the reserve, for a job that a record of this entry begins or waits for.
    pub fn ask_for_work(&mut self, work: u64) {
        let granted = work.min(self.work_in_reserve.into()) as u32;
        self.work_left = self.work_left.saturating_add(granted);
        self.work_in_reserve -= granted;
    }

    pub fn ask_for_all_work(&mut self) {
        self.ask_for_work(u64::MAX);
    }

    #[inline]
    pub fn wall_millis(&self) -> u64 {
        self.now.0.saturating_add_signed(self.wall_clock_lead)
    }

    pub fn work_left(&self) -> u32 {
        self.work_left
    }

    /// Where the record lies that has just been read.
    #[inline]
    pub fn place_of(&self, records: &Records, record: &[u8]) -> MessageRef {
        MessageRef { index: self.index, offset: (records.offset() - record.len()) as u32, len: record.len() as u32 }
    }

    /// Takes a record as it was read, unless any of it is unknown in this step's version.
    #[inline]
    pub fn accept<'r>(&self, record: Result<Record<'r>, Unreadable>) -> Result<Record<'r>, Unreadable> {
        record.and_then(|record| record.check(self.version).map(|()| record))
    }

    pub fn send(&mut self, channel: ChannelKey, effect: Effect) {
        self.effects.send(channel.node, channel.id, effect);
    }

    pub fn has_work(&self) -> bool {
        self.work_left > 0
    }

    /// Spends one unit of work, and returns whether there was one.
    pub fn spend(&mut self) -> bool {
        let had_work = self.has_work();
        self.work_left -= u32::from(had_work);
        had_work
    }

    /// Spends work on something that version 1 did all at once. Returns whether there is more to spend.
    pub fn goes_on_after(&mut self, work: u64) -> bool {
        if self.is_bounded {
            self.work_left = self.work_left.saturating_sub(work.try_into().unwrap_or(u32::MAX));
        }
        !self.is_bounded || self.has_work()
    }

    /// A message that enters a queue pays for its own delivery, and for the one that it pushes out.
    #[inline]
    pub fn enqueued(&mut self, count: u64) {
        self.cost += count;
        if self.is_bounded {
            self.work_left = self.work_left.saturating_add(count as u32);
            self.deliveries_left += count as usize;
        }
    }

    pub fn delivered(&mut self, count: u64) {
        self.cost += count / 2;
        self.deliveries_left -= count as usize;
    }

    pub fn begin_turn(&mut self) {
        if self.is_bounded {
            self.work_left = self.work_left.max(WORK_PER_QUEUE);
            self.deliveries_left = self.deliveries_left.max(WORK_PER_QUEUE as usize);
        }
    }
}

/// A count as it is sent, in 32 bits.
pub fn wire_count(count: u64) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
