//! The effects of entries that were applied ahead of their syncs, held in log order until a majority has synced them.

use crate::shared::replica::Applied;
use lockstep_protocol::ChannelId;
use lockstep_protocol::machine::{Effect, Effects, Notice};
use std::collections::{BTreeMap, VecDeque};

pub(super) type ByChannel = BTreeMap<ChannelId, Vec<Effect>>;

#[derive(Default)]
pub(super) struct Unsynced(VecDeque<Outcome>);

pub(super) struct Outcome {
    pub channels: ByChannel,
    pub notices: Vec<Notice>,
    pub applied: Applied,
    needs_sync: bool,
}

impl Unsynced {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Holds an entry's effects, and returns those that need not wait and have none ahead of them that does.
    pub fn hold(&mut self, effects: &mut Effects, applied: Applied) -> ByChannel {
        let (mut channels, mut early) = (std::mem::take(&mut effects.channels), ByChannel::new());
        let needs_sync = std::mem::take(&mut effects.needs_sync);
        if !needs_sync && !self.0.iter().any(|outcome| outcome.needs_sync) {
            channels.retain(|id, effects| {
                let count = effects.iter().take_while(|effect| effect.may_precede_sync()).count();
                if count > 0 && !self.0.iter().any(|outcome| outcome.channels.contains_key(id)) {
                    early.insert(*id, effects.drain(..count).collect());
                }
                !effects.is_empty()
            });
        }
        self.0.push_back(Outcome { channels, notices: std::mem::take(&mut effects.notices), applied, needs_sync });
        early
    }

    pub fn release_through(&mut self, index: u64) -> Option<Outcome> {
        self.0.pop_front_if(|outcome| outcome.applied.position.index <= index)
    }
}
