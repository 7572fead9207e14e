//! Having a queue remember ids: of its publishes, of a backup, or of a mirror's source.

use super::Queue;
use super::seen_ids::{ByAge, Seen};
use super::settings::Deduplication;
use crate::LogTime;
use crate::checkpoint::chunks;
use crate::log::{AgedId, HostCommand};

impl Queue {
    /// Returns whether the id is new.
    pub fn remember(&mut self, id: ByAge, deduplication: Deduplication, now: LogTime) -> bool {
        let ids = &mut self.held_back.get_or_insert_default().ids;
        let is_new = ids.insert(id, deduplication, now);
        if is_new {
            self.feeds.note_id(id, ids.by_age.first());
        }
        is_new
    }

    /// The commands that give another queue of this name the same ids.
    pub fn remembered_ids(&self, now: LogTime) -> impl Iterator<Item = HostCommand> {
        let ids = self.held_back.iter().flat_map(|held_back| held_back.ids.by_age.iter());
        chunks(ids.map(move |id| id.aged(now))).map(|ids| HostCommand::Remember { queue: self.name.clone(), ids })
    }

    /// Takes the ids of a backup, or of a mirror's source.
    pub fn remember_all(&mut self, ids: &[AgedId], now: LogTime) {
        let Some(deduplication) = self.settings.deduplication else { return };
        for &(age, hash) in ids.iter().filter(|(age, _)| *age <= deduplication.window) {
            self.remember(ByAge((now.0 as Seen).saturating_sub_unsigned(age), hash), deduplication, now);
        }
    }
}
