//! A virtual host as the records of a checkpoint, and back. The order of the parts belongs to the format.

use super::VirtualHost;
use crate::LogTime;
use crate::checkpoint::{Detail, HostRecord};
use crate::machine::dead_letters::DeadLetters;
use crate::machine::queue::{Owner, Queue};

impl VirtualHost {
    pub(in crate::machine) fn save(&self, detail: Detail, out: &mut dyn FnMut(HostRecord)) {
        let Self {
            topology,
            queues,
            sessions,
            dead_letters,
            incoming_feeds,
            mqtt_sessions,
            retained,
            unroutable,
            wall_clock_lead,
            doubting_term,
            entry_times,
        } = self;
        let ((last_queue, of_deleted_queues), (last_lease, stale_settlements)) = (queues.history(), sessions.totals());
        out(HostRecord::Totals {
            last_queue,
            topology_version: topology.version(),
            last_letter_id_moved: dead_letters.last_moved(),
            last_lease,
            stale_settlements,
            unroutable: *unroutable,
            of_deleted_queues: of_deleted_queues.into(),
        });
        if *wall_clock_lead != 0 {
            out(HostRecord::WallClock(*wall_clock_lead));
        }
        if *doubting_term != 0 {
            out(HostRecord::DoubtingTerm(*doubting_term));
        }
        if !entry_times.0.is_empty() {
            out(HostRecord::EntryTimes(entry_times.0.to_vec()));
        }
        topology.save_exchanges(out);
        for (id, queue) in queues.iter() {
            out(queue.declaration(id));
            queue.save(detail, &mut |record| out(HostRecord::OfQueue { id, record }));
        }
        topology.save_bindings(detail, out);
        mqtt_sessions.save(out);
        retained.save(out);
        if detail == Detail::TopologySummary {
            return;
        }
        dead_letters.save(out);
        let channels = sessions.save(out);
        incoming_feeds.save(out);
        if !queues.changed().is_empty() || !channels.is_empty() {
            out(HostRecord::Pending { queues: queues.changed().into(), channels });
        }
    }

    /// Returns `None` if the record refers to something that is not there.
    pub(in crate::machine) fn restore(&mut self, record: HostRecord) -> Option<()> {
        match record {
            HostRecord::Totals { last_queue, last_letter_id_moved, unroutable, of_deleted_queues, .. } => {
                self.queues.restore_history(last_queue, of_deleted_queues.into());
                self.sessions.restore(record.clone())?;
                (self.dead_letters, self.unroutable) = (DeadLetters::after(last_letter_id_moved), unroutable);
                self.topology.restore(&self.queues, record)?;
            }
            HostRecord::Queue { id, name, definition, owner, last_used } => {
                let owner = owner.map(|(node, connection)| Owner { node, connection });
                let settings = self.topology.settings_for(id, &name, &definition);
                self.queues.insert(id, Queue::new(name, definition, owner, settings, last_used));
            }
            HostRecord::MqttSession { client, session } => self.mqtt_sessions.insert(client, session),
            HostRecord::Retained(messages) => self.retained.restore(messages),
            HostRecord::WallClock(lead) => self.wall_clock_lead = lead,
            HostRecord::DoubtingTerm(term) => self.doubting_term = term,
            HostRecord::EntryTimes(samples) => self.entry_times.0 = samples.into(),
            HostRecord::OfQueue { id, record } => self.queues.get_mut(id)?.restore(record)?,
            HostRecord::Parked { death, messages } => self.dead_letters.restore(death, messages),
            HostRecord::Restored { name, restore } => self.incoming_feeds.note_restored(&name, restore),
            HostRecord::FeedProgress { feed_id, progress } => self.incoming_feeds.restore(feed_id, progress),
            HostRecord::OfChannel { .. } | HostRecord::ReplyAddress(_) => self.sessions.restore(record)?,
            HostRecord::Pending { ref queues, .. } => {
                self.queues.restore_changed(queues.clone());
                self.sessions.restore(record)?;
            }
            record => self.topology.restore(&self.queues, record)?,
        }
        Some(())
    }

    /// Builds the indexes that no record holds.
    pub(in crate::machine) fn finish_restoring(&mut self) {
        self.queues.finish_restoring();
        self.sessions.finish_restoring(&self.queues);
        for (id, queue) in self.queues.iter() {
            if let Some(owner) = queue.copy_owner() {
                self.incoming_feeds.set_copy(owner, Some(id));
            }
        }
    }

    /// Sets every queue's settings to those of this version, as reading a checkpoint does.
    pub(in crate::machine) fn set_version(&mut self, version: u32, now: LogTime) {
        self.topology.set_version(&mut self.queues, version, now);
    }
}
