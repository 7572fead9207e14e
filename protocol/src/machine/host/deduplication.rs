//! Having a queue remember ids: of its publishes, of a backup, or of a mirror's source.

use super::seen_ids::{ByAge, Seen};
use super::settings::Deduplication;
use super::{VirtualHost, queue::Queue};
use crate::checkpoint::chunks;
use crate::log::{AgedId, HostCommand};
use crate::{LogTime, Name, machine::Step};

impl Queue {
    /// Whether the id is new.
    pub fn remember(&mut self, id: ByAge, deduplication: Deduplication, now: LogTime) -> bool {
        let ids = &mut self.sidings.get_or_insert_default().ids;
        let is_new = ids.insert(id, deduplication, now);
        if is_new {
            self.feeds.note_id(id, ids.by_age.first());
        }
        is_new
    }

    /// Takes the ids of a backup, or of a mirror's source.
    pub fn remember_all(&mut self, ids: &[AgedId], now: LogTime) {
        let Some(deduplication) = self.settings.deduplication else { return };
        for &(age, hash) in ids.iter().filter(|(age, _)| *age <= deduplication.window) {
            self.remember(ByAge((now.0 as Seen).saturating_sub_unsigned(age), hash), deduplication, now);
        }
    }
}

impl VirtualHost {
    /// The commands that give another virtual host the ids of this one's queues. Exclusive queues are left out.
    pub fn remembered_ids(&self, now: LogTime) -> impl Iterator<Item = HostCommand> {
        self.queues.0.values().filter(|queue| queue.owner.is_none()).flat_map(move |queue| {
            let ids = queue.sidings.iter().flat_map(|sidings| sidings.ids.by_age.iter());
            chunks(ids.map(move |id| id.aged(now))).map(|ids| HostCommand::Remember { queue: queue.name.clone(), ids })
        })
    }

    pub(super) fn remember(&mut self, queue: &Name, ids: &[AgedId], step: &mut Step) {
        if let Some(&id) = self.queue_ids.get(queue)
            && let Some(queue) = self.queues.get_mut(id)
        {
            queue.remember_all(ids, step.now);
            queue.stir(id, &mut self.stirred);
        }
    }
}
