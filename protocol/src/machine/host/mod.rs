//! One virtual host: its exchanges, queues, channels, consumers and deliveries.

mod admission;
mod arguments;
mod arrival;
mod audit;
mod bindings;
mod browse;
mod channel;
mod chunks;
mod consume;
mod consumers;
mod contents;
mod dead_lettering;
mod dead_letters;
mod declare_exchange;
mod declare_queue;
mod deduplication;
mod define;
mod dispatch;
mod exchange;
mod fates;
mod feed;
mod groups;
mod hashing;
mod headers;
mod hold_ups;
mod inspect;
mod lane;
mod leases;
mod link_destination;
mod link_source;
mod links;
mod outcomes;
mod overdue;
mod plugin_exchanges;
mod policies;
mod postponed;
mod publish;
mod queue;
mod queue_records;
mod ready;
mod records;
mod release;
mod renewal;
mod roster;
mod route;
mod salvage;
mod scheduling;
mod seen_ids;
mod settings;
mod settle;
mod settling;
mod shared_map;
mod sidings;
mod standby;
mod steps;
mod subject;
mod target;
mod timeouts;
mod timetable;
mod topic;

pub(super) use admission::Admission;
pub use browse::{Browsed, MessageState};
pub use exchange::BUILT_IN_EXCHANGE_TYPES;
pub use inspect::{Counters, QueueInfo, Summary, Totals};
pub use plugin_exchanges::{PluginExchange, Router};
pub use salvage::SALVAGE_QUEUE;
pub use subject::Subject;

use super::{Answer, Change, Effect, Notice, Step};
use crate::amqp091::{REPLY_QUEUE, is_reply_address};
use crate::log::{ChannelCommand, Command, HostCommand, MessageRef, Record, Records, Sender};
use crate::{ChannelKey, Code, ConnectionId, Epoch, Fault, LogTime, Name, NodeId, QueueId, Unreadable};
use channel::Channel;
use exchange::Exchange;
use queue::Queue;
use shared_map::{Shared, SharedMap, SharedSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What any command is charged, and each change to the topology. A unit of work takes about 50 ns.
const COMMAND_COST: u64 = 16;
const CHANGE_COST: u64 = 64;
/// Of a queue that has to be looked at when the entry ends.
const STIRRING_COST: u64 = 8;
/// Of a binding that goes with its queue or its exchange.
const UNBINDING_COST: u64 = 16;

#[derive(Clone, Debug, Default)]
pub struct VirtualHost {
    exchanges: SharedMap<Name, Arc<Exchange>>,
    queues: Shared<QueueId, Queue>,
    queue_ids: SharedMap<Name, QueueId>,
    last_queue: QueueId,
    exclusive_queues: SharedSet<(Owner, QueueId)>,
    /// Only channels that consume, get or have failed are here.
    channels: Shared<ChannelKey, Channel>,
    dead_letters: dead_letters::DeadLetters,
    postponed: postponed::Postponed,
    stale_settlements: u64,
    unroutable: u64,
    /// What the queues that are gone had counted.
    deleted_counters: Counters,
    policies: policies::Policies,
    renewal: Option<renewal::Renewal>,
    reply_addresses: SharedSet<Name>,
    deadlines: SharedSet<(LogTime, QueueId)>,
    leases: leases::Leases,
    /// How far the streams of links have been taken, and the queues that are copies, by their owners.
    streams: SharedMap<Epoch, standby::Progress>,
    copies: BTreeMap<(Name, Name), QueueId>,
    /// Counts the changes to queues, exchanges, bindings and policies. The last of the first three are announced at the end of the entry.
    topology_version: u64,
    changes: Vec<Change>,
    /// Of the record that is being applied.
    unbinding_cost: u64,
    /// Queues that have changed, and channels that may have room under their shared limits. Empty between entries.
    stirred: Vec<QueueId>,
    ungated: Vec<ChannelKey>,
}

/// The connection to which an exclusive queue belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    node: NodeId,
    connection: ConnectionId,
}

/// The channel whose record is being applied.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    channel: ChannelKey,
    owner: Owner,
    confirms: bool,
    outlives_errors: bool,
    /// The one that it writes, as the destination of a link.
    stream: Option<Epoch>,
}

impl Step<'_> {
    fn send(&mut self, channel: ChannelKey, effect: Effect) {
        self.effects.send(channel.node, channel.id, effect);
    }
}

impl VirtualHost {
    pub fn fresh() -> Self {
        Self { exchanges: declare_exchange::standard_exchanges(), ..Self::default() }
    }

    pub(super) fn apply<'a>(
        &mut self,
        mut records: Records<'a>,
        mut admission: Admission<'a>,
        step: &mut Step,
    ) -> Result<(), Unreadable> {
        let (mut caller, mut route) = (None::<Caller>, route::Route::new(step));
        while let Some((record, bytes)) = records.next_with_bytes() {
            let record = step.accept(record)?;
            step.effects.needs_sync |= !is_plain_traffic(&record);
            if let Some(connection) = admission::connection_of(&record, caller.map(|it| it.owner.connection))
                && (!admission.admits(connection, step)
                    || step.is_bounded && self.holds_up(&record, caller, &mut route, step))
            {
                let is_a_channels = admission::connection_of(&record, None).is_none();
                admission.defer(connection, bytes, is_a_channels, step);
                continue;
            }
            admission.count_applied(bytes);
            match record {
                Record::Sender(sender) => {
                    let named = Caller::new(step.node, sender);
                    let stream = self.channels.get(named.channel).and_then(Channel::written_stream);
                    step.effects.needs_sync |= stream.is_some();
                    caller = Some(Caller { stream, ..named });
                    admission.note_sender(bytes);
                }
                Record::Command(Command::Host(HostCommand::Resume(connection))) => admission.resume(connection),
                record => {
                    let (stirred, changes) = (self.stirred.len(), self.changes.len());
                    self.unbinding_cost = 0;
                    self.apply_record(record, caller, &mut route, step);
                    step.cost += self.stirred.len().saturating_sub(stirred) as u64 * STIRRING_COST
                        + (self.changes.len() - changes) as u64 * CHANGE_COST
                        + self.unbinding_cost
                        + route.take_cost();
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn apply_record<'a>(
        &mut self,
        record: Record<'a>,
        caller: Option<Caller>,
        route: &mut route::Route<'a>,
        step: &mut Step,
    ) {
        let publishing = matches!(
            record,
            Record::Publish(_) | Record::Command(Command::Channel(ChannelCommand::Refuse { publishing: true, .. }))
        );
        if matches!(record, Record::Command(_) | Record::Transaction(_)) {
            route.forget();
            step.cost += COMMAND_COST;
        }
        let (caller, result) = match (record, caller) {
            (Record::Command(Command::Host(command)), _) => return self.apply_host_command(command, step),
            (Record::Enqueue(enqueue), _) => return self.place(&enqueue, step),
            (Record::DeadLetter(letter), _) => return self.move_dead_letter(&letter, step),
            (
                Record::Command(Command::Channel(end @ (ChannelCommand::Close | ChannelCommand::Dismiss))),
                Some(caller),
            ) => {
                let cause = if end == ChannelCommand::Close { release::Cause::Client } else { release::Cause::Broker };
                return self.close_channel(caller.channel, cause, step);
            }
            (_, Some(caller)) if self.channels.get(caller.channel).is_some_and(|channel| channel.failed) => return,
            (Record::Publish(publish), Some(caller)) if caller.stream.is_some() => {
                (caller, self.publish_event(caller, &publish, route, step))
            }
            (Record::Copy(serial, publish), Some(caller)) => {
                return self.copy(caller.channel, serial, &arrival::Offer::new(&publish, step), step);
            }
            (Record::Publish(publish), Some(caller)) => (caller, self.publish(caller, &publish, route, step)),
            (Record::Transaction(records), Some(caller)) => (caller, self.commit(caller, records, step)),
            (Record::Command(Command::Channel(command)), Some(caller)) => {
                (caller, self.apply_channel_command(caller, command, step))
            }
            _ => return,
        };
        let Err(fault) = result else { return };
        route.forget();
        if !caller.outlives_errors {
            return self.fail_channel(caller.channel, fault, publishing, step);
        }
        step.send(caller.channel, Effect::Declined { fault, publishing });
        if publishing && caller.confirms {
            step.send(caller.channel, Effect::Refused(1));
        }
    }

    fn apply_host_command(&mut self, command: HostCommand, step: &mut Step) {
        match command {
            HostCommand::Credit { channel, consumer, bytes } => {
                self.change_consumer(ChannelKey { node: step.node, id: channel }, consumer, |it| it.renew(bytes));
            }
            HostCommand::Define(definition) => _ = self.apply_definition(*definition, step),
            HostCommand::Promote(queue) => self.promote(queue, step),
            HostCommand::Remember { queue, ids } => self.remember(&queue, &ids, step),
            HostCommand::CloseConnection(connection) => {
                self.remove_exclusive_queues(Owner { node: step.node, connection }, step);
            }
            HostCommand::Resume(_) | HostCommand::AwaitPolicies => {}
        }
    }

    fn apply_channel_command(&mut self, caller: Caller, command: ChannelCommand, step: &mut Step) -> Result<(), Fault> {
        use ChannelCommand::*;
        match command {
            Settle(settlement) => self.settle(caller.channel, &settlement, step),
            Restore { queue, epoch, subscription } => {
                if self.consume(caller.channel, queue, epoch, &subscription, step).is_err() {
                    step.send(caller.channel, Effect::Cancelled(subscription.consumer));
                }
            }
            Prefetch(prefetch) => {
                self.dispatch(step);
                self.set_prefetch(caller.channel, prefetch);
            }
            Allow { consumer, through } => self.change_consumer(caller.channel, consumer, |it| it.allow(through)),
            ReplyAddress(address) => self.set_reply_address(caller.channel, address),
            Confirm => self.confirm(caller, step),
            Nack if caller.stream.is_some() => {
                return Err(Code::PreconditionFailed.because("a plugin refused a message"));
            }
            Nack => step.send(caller.channel, Effect::Refused(1)),
            Refuse { fault, .. } => return Err(fault),
            Link(command) => self.apply_link_command(caller, *command, step)?,
            DeleteQueue { name, if_unused, if_empty } => {
                self.dispatch(step);
                self.delete_queue(caller, &name, if_unused, if_empty, step)?;
            }
            question => {
                // Deliveries wait until here so that they go out in runs; an answer must not show the delay.
                self.dispatch(step);
                let answer = self.answer(caller, question, step)?;
                step.send(caller.channel, Effect::Answered(answer));
            }
        }
        Ok(())
    }

    fn answer(&mut self, caller: Caller, question: ChannelCommand, step: &mut Step) -> Result<Answer, Fault> {
        use ChannelCommand::*;
        match question {
            DeclareExchange { name, definition, has_plugin } => {
                self.declare_exchange(name, definition, has_plugin, step)
            }
            CheckExchange(name) => self.check_exchange(&name),
            DeleteExchange { name, if_unused } => self.delete_exchange(name, if_unused, step),
            DeclareQueue { name, .. } | CheckQueue(name) if name == REPLY_QUEUE.into() || is_reply_address(&name) => {
                self.check_reply_address(name)
            }
            DeclareQueue { name, definition, generated, queues_max } => {
                self.check_room_for_queue(&name, queues_max)?;
                self.declare_queue(caller, name, definition, generated, step)
            }
            CheckQueue(name) => self.check_queue(caller, &name, step.now),
            Purge(name) => self.purge(caller, &name, step),
            Bind(binding) => self.bind(caller, *binding),
            Unbind(binding) => self.unbind(caller, *binding),
            Consume { queue, epoch, subscription } => {
                let queue = self.consumable_queue(caller, &queue)?;
                self.consume(caller.channel, queue, epoch, &subscription, step)
            }
            Cancel(consumer) => Ok(self.cancel(caller.channel, consumer, step)),
            Get { queue, epoch, no_ack } => self.get(caller, &queue, epoch, no_ack, step),
            Drain(consumer) => self.drain(caller.channel, consumer),
            #[cfg(feature = "next-version")]
            CheckVolume(name) => {
                let volume = self.queues.get(self.accessible_queue(caller, &name)?).map_or(0, |queue| queue.volume);
                Ok(Answer::Queue { name, messages: wire_count(volume), consumers: 0 })
            }
            Barrier => Ok(Answer::Done),
            Claim(name) => Ok(self.claim(caller.channel, name)),
            // These have been dealt with.
            DeleteQueue { .. }
            | Settle(_)
            | Restore { .. }
            | Prefetch(_)
            | ReplyAddress(_)
            | Confirm
            | Close
            | Dismiss
            | Nack
            | Link(_)
            | Withdraw(_)
            | Allow { .. }
            | Refuse { .. } => Ok(Answer::Done),
        }
    }

    fn note(&mut self, change: Change) {
        self.topology_version += 1;
        self.changes.push(change);
    }

    pub(super) fn announce_changes(&mut self, step: &mut Step) {
        self.changes.drain(..).for_each(|change| step.effects.announce(Notice::Topology(change)));
    }

    pub fn topology_version(&self) -> u64 {
        self.topology_version
    }

    fn exclusive_queues_between(&self, first: Owner, last: Owner) -> impl Iterator<Item = (Owner, QueueId)> {
        let onward = self.exclusive_queues.iter_from(move |(owner, _)| *owner < first).map(|(queue, ())| *queue);
        onward.take_while(move |(owner, _)| *owner <= last)
    }

    pub(super) fn live_messages(&self) -> impl Iterator<Item = MessageRef> {
        let ready = self.queues.0.values().flat_map(|queue| {
            let copied = queue.standby.iter().flat_map(|standby| standby.messages());
            let out = queue.feeds.messages().chain(queue.settling.items().map(|(_, item)| item.message));
            queue.unheld().chain(queue.undelivered.messages()).chain(out).chain(copied)
        });
        let held = self.channels.0.values().flat_map(|channel| channel.messages());
        let postponed = self.postponed.iter().map(|(.., message)| message);
        ready.chain(held).chain(self.dead_letters.iter().map(|(_, message)| message)).chain(postponed)
    }

    /// Ready, delayed, unacked or kept as dead letters.
    pub fn message_count(&self) -> u64 {
        self.totals().messages() + self.postponed.len()
    }
}

impl Caller {
    fn new(node: NodeId, Sender { channel, connection, confirms, outlives_errors }: Sender) -> Self {
        Self {
            channel: ChannelKey { node, id: channel },
            owner: Owner { node, connection },
            confirms,
            outlives_errors,
            stream: None,
        }
    }
}

/// If a crash loses one of these, a redelivery is the worst that follows. A lost transaction, say, would be seen twice.
fn is_plain_traffic(record: &Record) -> bool {
    matches!(
        record,
        Record::Publish(_)
            | Record::Sender(_)
            | Record::Command(Command::Channel(
                ChannelCommand::Settle(_) | ChannelCommand::Get { .. } | ChannelCommand::Allow { .. }
            ))
            | Record::Command(Command::Host(HostCommand::Credit { .. }))
    )
}

/// Counts go out in 32 bits.
fn wire_count(count: u64) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
