//! A virtual host as the records of a checkpoint, and back.

use super::exchange::Exchange;
use super::renewal::Renewal;
use super::target::Target;
use super::{Owner, VirtualHost};
use crate::checkpoint::HostRecord;
use crate::machine::saving::Detail;
use std::sync::Arc;

impl VirtualHost {
    pub(in crate::machine) fn save(&self, detail: Detail, out: &mut dyn FnMut(HostRecord)) {
        let Self {
            exchanges,
            queues,
            last_queue,
            channels,
            dead_letters,
            postponed,
            stale_settlements,
            unroutable,
            deleted_counters,
            policies,
            renewal,
            reply_addresses,
            leases,
            streams,
            topology_version,
            stirred,
            ungated,
            // Indexes of the queues.
            queue_ids: _,
            exclusive_queues: _,
            deadlines: _,
            copies: _,
            // Effects of the entry that is being applied.
            changes: _,
            unbinding_cost: _,
        } = self;
        out(HostRecord::Totals {
            last_queue: *last_queue,
            topology_version: *topology_version,
            last_ticket_moved: dead_letters.last_moved,
            last_lease: leases.last_epoch,
            stale_settlements: *stale_settlements,
            unroutable: *unroutable,
            of_deleted_queues: (*deleted_counters).into(),
        });
        policies.save(out);
        renewal.iter().for_each(|renewal| out(renewal.save()));
        for (name, exchange) in exchanges.iter() {
            let (definition, is_plugin_type) = (exchange.definition.clone(), exchange.is_plugin_type());
            out(HostRecord::Exchange { name: name.clone(), definition, is_plugin_type });
        }
        for (&id, queue) in queues.0.iter() {
            let (name, definition, last_used) = (queue.name.clone(), queue.definition.clone(), queue.last_used);
            let owner = queue.owner.map(|owner| (owner.node, owner.connection));
            out(HostRecord::Queue { id, name, definition, owner, last_used });
            queue.save(detail, &mut |record| out(HostRecord::OfQueue { id, record }));
        }
        exchanges.iter().for_each(|(name, exchange)| exchange.save_bindings(name, out));
        postponed.save(detail, out);
        if detail == Detail::Outline {
            return;
        }
        dead_letters.save(out);
        for (&key, channel) in channels.0.iter() {
            channel.save(&mut |record| out(HostRecord::OfChannel { key, record }));
        }
        reply_addresses.keys().for_each(|address| out(HostRecord::ReplyAddress(address.clone())));
        for (&stream, progress) in streams.iter() {
            out(HostRecord::LinkProgress { stream, progress: progress.clone().into() });
        }
        if !stirred.is_empty() || !ungated.is_empty() {
            out(HostRecord::Pending { queues: stirred.clone(), channels: ungated.clone() });
        }
    }

    /// `None` if the record refers to something that is not there.
    pub(in crate::machine) fn restore(&mut self, record: HostRecord) -> Option<()> {
        match record {
            HostRecord::Totals {
                last_queue,
                topology_version,
                last_ticket_moved,
                last_lease,
                stale_settlements,
                unroutable,
                of_deleted_queues,
            } => {
                (self.last_queue, self.topology_version) = (last_queue, topology_version);
                (self.dead_letters.last_moved, self.leases.last_epoch) = (last_ticket_moved, last_lease);
                (self.stale_settlements, self.unroutable) = (stale_settlements, unroutable);
                self.deleted_counters = of_deleted_queues.into();
            }
            HostRecord::Policy { kind, name, policy } => self.policies.set((kind, name), Some(policy)),
            HostRecord::PolicyChange { kind, name, before, next_exchange, next_queue } => {
                self.renewal =
                    Some(Renewal::restored(&self.policies, ((kind, name), before), next_exchange, next_queue));
            }
            HostRecord::Exchange { name, definition, is_plugin_type } => {
                let mut exchange = Exchange::restored(definition, is_plugin_type)?;
                exchange.alternate =
                    self.policies_for_exchange(&name).alternate_exchange(&name, &exchange.definition.arguments);
                self.exchanges.insert(name, Arc::new(exchange));
            }
            HostRecord::Queue { id, name, definition, owner, last_used } => {
                let owner = owner.map(|(node, connection)| Owner { node, connection });
                self.insert_queue(id, name, definition, owner, last_used);
            }
            HostRecord::OfQueue { id, record } => self.queues.get_mut(id)?.restore(record)?,
            HostRecord::Binding { source, key, target, arguments } => {
                let target = Target::from(target);
                self.inbound(&target)?.add((source.clone(), key.clone(), arguments.clone()));
                Arc::make_mut(self.exchanges.get_mut(&source)?).insert_binding(key, target, arguments);
            }
            HostRecord::HashTarget { exchange, target, weight } => {
                Arc::make_mut(self.exchanges.get_mut(&exchange)?).restore_hash_target(target.into(), weight)?;
            }
            HostRecord::Delayed { exchange, messages } => {
                messages.into_iter().for_each(|(due, message)| self.postponed.add(&exchange, due, message));
            }
            HostRecord::DelayedCount { exchange, count } => self.postponed.restore_count(exchange, count),
            HostRecord::Parked { death, messages } => self.dead_letters.restore(death, messages),
            HostRecord::OfChannel { key, record } => self.channels.get_or_default(key).restore(record)?,
            HostRecord::ReplyAddress(address) => _ = self.reply_addresses.add(address),
            HostRecord::LinkProgress { stream, progress } => _ = self.streams.insert(stream, progress.into()),
            HostRecord::Pending { queues, channels } => {
                for id in &queues {
                    self.queues.get_mut(*id).into_iter().for_each(|queue| queue.is_stirred = true);
                }
                (self.stirred, self.ungated) = (queues, channels);
            }
        }
        Some(())
    }

    /// Builds the indexes that no record holds.
    pub(in crate::machine) fn finish_restoring(&mut self) {
        for (id, queue) in self.queues.iter_mut() {
            queue.sidings.iter_mut().for_each(|sidings| sidings.finish_restoring());
            self.deadlines.extend(queue.deadline.map(|time| (time, id)));
            self.copies.extend(queue.standby.as_ref().map(|standby| (standby.owner.clone(), id)));
            for (key, consumer) in queue.consumers.keys() {
                self.channels.get_mut(key).into_iter().for_each(|it| _ = it.consumers.insert(consumer, id));
            }
        }
        self.leases.held.extend(self.channels.0.values().flat_map(|channel| channel.leases.iter().cloned()));
    }
}
