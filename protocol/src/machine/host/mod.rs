//! One virtual host: its parts, and the commands that concern more than one of them.
//!
//! Each part owns its state. The code here only calls their methods, in the order that a command requires.

mod admission;
mod contents;
mod dispatch;
mod feeds;
mod inspect;
mod mqtt;
mod publish;
mod queues;
mod records;
mod release;
mod routing;
mod salvage;
mod streams;
mod subscriptions;

pub(super) use admission::Admission;
pub use inspect::{Subject, Summary};
pub use routing::{Hop, PluginExchange};
pub use salvage::SALVAGE_QUEUE;
pub use streams::{PARTITION_ORDER, SALVAGE_STREAM, StreamView};

use super::dead_letters::DeadLetters;
use super::entry_times::EntryTimes;
use super::incoming_feeds::IncomingFeeds;
use super::mqtt::{MqttSessions, Retained};
use super::queue::{Offer, Owner, Queues};
use super::session::Sessions;
use super::step::Step;
use super::topology::{Route, Topology};
use super::{Answer, Effect};
use crate::ids::FeedId;
use crate::log::{
    Binding, ChannelCommand, Command, Destination, HostCommand, Record, Records, Selector, Sender, Subscription,
};
use crate::message::{MessageRef, REPLY_QUEUE, is_reply_address};
use crate::{Cause, ChannelKey, Epoch, Fault, NodeId, QueueId, Unreadable};
use release::Release;

/// The work that any command is charged. A unit of work takes about 50 ns.
const COMMAND_COST: u64 = 16;
/// The work that is charged for each queue that has to be processed when the entry ends.
const PROCESSING_COST: u64 = 8;

#[derive(Clone, Debug, Default)]
pub struct VirtualHost {
    topology: Topology,
    queues: Queues,
    sessions: Sessions,
    dead_letters: DeadLetters,
    incoming_feeds: IncomingFeeds,
    mqtt_sessions: MqttSessions,
    retained: Retained,
    /// How many publishes have found no queue.
    unroutable: u64,
    /// How many milliseconds the wall clock is ahead of the log's.
    wall_clock_lead: i64,
    /// The last term whose leader has said that deliveries of earlier terms may have been lost.
    doubting_term: u64,
    entry_times: EntryTimes,
}

/// The channel whose record is being applied.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    channel: ChannelKey,
    owner: Owner,
    confirms: bool,
    outlives_errors: bool,
    /// The feed that the channel writes, if it is a destination.
    feed_id: Option<FeedId>,
}

impl VirtualHost {
    pub fn fresh() -> Self {
        Self { topology: Topology::standard(), ..Self::default() }
    }

    /// A fresh one as it is once this format version has been switched on.
    pub fn fresh_at(version: u32) -> Self {
        let mut host = Self::fresh();
        host.set_version(version, crate::LogTime(0));
        host
    }

    pub(super) fn set_wall_clock(&mut self, lead: i64) {
        self.wall_clock_lead = lead;
    }

    pub(super) fn apply<'a>(
        &mut self,
        mut records: Records<'a>,
        mut admission: Admission<'a>,
        step: &mut Step,
    ) -> Result<(), Unreadable> {
        let (mut caller, mut route) = (None::<Caller>, Route::new(step));
        let mut may_be_repeat = false;
        while let Some((record, bytes)) = records.next_with_bytes() {
            let record = step.accept(record)?;
            step.effects.needs_sync |= !is_plain_traffic(&record);
            if let Some(connection) = admission::connection_of(&record, caller.map(|it| it.owner.connection))
                && (!admission.admits(connection, step)
                    || step.is_bounded && self.must_wait(&record, caller, &mut route, step))
            {
                let needs_sender = admission::connection_of(&record, None).is_none();
                admission.defer(connection, bytes, needs_sender, step);
                continue;
            }
            admission.count_applied(bytes);
            match record {
                Record::Sender(sender) => {
                    let named = Caller::new(step.node, sender);
                    let feed_id = self.sessions.written_feed(named.channel);
                    step.effects.needs_sync |= feed_id.is_some();
                    caller = Some(Caller { feed_id, ..named });
                    admission.note_sender(bytes);
                }
                Record::Command(Command::Host(HostCommand::Resume(connection))) => admission.resume(connection),
                Record::Command(Command::Host(HostCommand::Resent(term))) => may_be_repeat = term < self.doubting_term,
                record => {
                    let (changed, is_publish) = (self.queues.changed().len(), matches!(record, Record::Publish(_)));
                    self.topology.take_cost();
                    self.apply_record((record, step.place_of(&records, bytes)), caller, &mut route, step);
                    let changed = self.queues.changed().get(changed..).unwrap_or_default();
                    step.cost += changed.len() as u64 * PROCESSING_COST + self.topology.take_cost() + route.take_cost();
                    if is_publish {
                        admission.count_woken(&self.queues, changed);
                        may_be_repeat.then(|| self.doubt_publish(&route.queues, step));
                    }
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn apply_record<'a>(
        &mut self,
        (record, place): (Record<'a>, MessageRef),
        caller: Option<Caller>,
        route: &mut Route<'a>,
        step: &mut Step,
    ) {
        use ChannelCommand::{Close, Dismiss, Refuse};
        let publishing = matches!(
            record,
            Record::Publish(_) | Record::Append(_) | Record::Command(Command::Channel(Refuse { publishing: true, .. }))
        );
        if matches!(record, Record::Command(_) | Record::Transaction(_)) {
            route.forget();
            step.cost += COMMAND_COST;
        }
        match record {
            Record::Command(Command::Host(command)) => return self.apply_host_command(command, step),
            Record::Own(publish) => return self.publish_own(&publish, step),
            Record::Rewrite(rewrite) => return self.rewrite(place, &rewrite, step),
            Record::Enqueue(enqueue) => return self.place(&enqueue, step),
            Record::Restore(batch) => return self.restore_batch(batch, step),
            Record::DeadLetter(letter) => return self.move_dead_letter(&letter, step),
            _ => {}
        }
        let Some(caller @ Caller { channel: key, .. }) = caller else { return };
        let result = match record {
            Record::Command(Command::Channel(Close)) => return self.close_channel(key, Release::Client, step),
            Record::Command(Command::Channel(Dismiss)) => return self.close_channel(key, Release::Broker, step),
            _ if self.sessions.has_failed(key) => return,
            Record::Publish(publish) if caller.feed_id.is_some() => self.publish_event(caller, &publish, route, step),
            Record::Publish(publish) => self.publish(caller, &publish, route, step),
            Record::Append(append) => self.append(caller, (place, &append), step),
            Record::Copy(serial, publish) => {
                return self.take_copy_event(key, Some((serial, &Offer::new(&publish, step))), &[], step);
            }
            Record::Amendment(amendment) => return self.sessions.amend(&mut self.queues, key, &amendment, step),
            Record::Transaction(records) => self.commit(caller, records, step),
            Record::Command(Command::Channel(command)) => self.apply_channel_command(caller, command, step),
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
                let key = (ChannelKey { node: step.node, id: channel }, consumer);
                self.sessions.change_consumer(&mut self.queues, key, |it| it.renew(bytes));
            }
            HostCommand::Define(definition) => _ = self.apply_definition(*definition, step),
            HostCommand::Promote(queue) => self.promote(queue, step),
            HostCommand::Remember { queue, ids } => {
                let queue = self.queues.id_of(&queue).and_then(|id| self.queues.change(id));
                if let Some(queue) = queue {
                    queue.remember_all(&ids, step.now);
                }
            }
            HostCommand::CloseConnection(connection) => {
                self.remove_exclusive_queues(Owner { node: step.node, connection }, step);
            }
            HostCommand::Stream(command) => self.apply_upkeep(*command),
            HostCommand::Matches(matches) => {
                let key = (ChannelKey { node: step.node, id: matches.channel }, matches.consumer);
                if let Some(queue) = self.sessions.queue_of(key).and_then(|id| self.queues.change(id)) {
                    queue.take_matches(key, &matches, step);
                }
            }
            HostCommand::Resume(_) | HostCommand::AwaitPolicies | HostCommand::Resent(_) => {}
        }
    }

    fn apply_channel_command(&mut self, caller: Caller, command: ChannelCommand, step: &mut Step) -> Result<(), Fault> {
        use ChannelCommand::*;
        match command {
            Settle(settlement) => self.settle(caller.channel, &settlement, step),
            Restore { queue, epoch, subscription } => {
                self.restore_consumer((caller.channel, queue, epoch), (&subscription, None), step)
            }
            RestoreSelected { queue, epoch, subscription, selector } => {
                self.restore_consumer((caller.channel, queue, epoch), (&subscription, Some(&selector)), step)
            }
            Prefetch(prefetch) => {
                self.dispatch(step);
                self.sessions.set_prefetch(&mut self.queues, caller.channel, prefetch);
            }
            Allow { consumer, through } => {
                self.sessions.change_consumer(&mut self.queues, (caller.channel, consumer), |it| it.allow(through))
            }
            ReplyAddress(address) => self.sessions.set_reply_address(caller.channel, address, step.version),
            ForgetReplyAddress(address) => self.sessions.forget_reply_address(caller.channel, &address),
            Confirm => self.confirm(caller, step),
            Nack if caller.feed_id.is_some() => {
                return Err(Cause::PreconditionFailed.because("a plugin refused a message"));
            }
            Nack => step.send(caller.channel, Effect::Refused(1)),
            Refuse { fault, .. } => return Err(fault),
            Feed(command) => self.apply_feed(caller, *command, step)?,
            Stream(command) => self.apply_stream_command(caller.channel, *command, step)?,
            Mqtt(command) => {
                self.dispatch(step);
                self.on_behalf_of(caller, |host| host.apply_mqtt(caller, *command, step))?;
            }
            DeleteQueue { name, if_unused, if_empty } => {
                self.dispatch(step);
                self.on_behalf_of(caller, |host| host.delete_queue(caller, &name, if_unused, if_empty, step))?;
            }
            question => {
                // Deliveries wait until here so that they go out in runs; an answer must not show the delay.
                self.dispatch(step);
                let answer = self.on_behalf_of(caller, |host| host.answer(caller, question, step))?;
                step.send(caller.channel, Effect::Answered(answer));
            }
        }
        Ok(())
    }

    fn restore_consumer(
        &mut self,
        pair @ (key, ..): (ChannelKey, QueueId, Epoch),
        consumer @ (subscription, _): (&Subscription, Option<&Selector>),
        step: &mut Step,
    ) {
        if self.sessions.consume(&mut self.queues, pair, consumer, step).is_err() {
            step.send(key, Effect::Cancelled(subscription.consumer));
        }
    }

    /// Attributes the changes that `command` makes to the topology.
    fn on_behalf_of<T>(&mut self, caller: Caller, command: impl FnOnce(&mut Self) -> T) -> T {
        self.topology.asker = Some(caller.owner);
        let result = command(self);
        self.topology.asker = None;
        result
    }

    fn bind(&mut self, asker: Owner, binding: Binding, step: &mut Step) -> Result<Answer, Fault> {
        let (source, destination) = (binding.source.clone(), binding.destination.clone());
        self.topology.provide(&source, step);
        if let (true, Destination::Queue(queue)) = (self.topology.bind(&self.queues, asker, binding)?, destination) {
            self.topology.replay(&source, &queue, &mut self.dead_letters, step);
        }
        Ok(Answer::Done)
    }

    fn answer(&mut self, caller: Caller, question: ChannelCommand, step: &mut Step) -> Result<Answer, Fault> {
        use ChannelCommand::*;
        match question {
            DeclareExchange { name, definition, has_plugin } => {
                self.topology.declare_exchange(name, definition, has_plugin, step)
            }
            CheckExchange(name) => {
                self.topology.provide(&name, step);
                self.topology.check_exchange(&name)
            }
            DeleteExchange { name, if_unused } => {
                let answer = self.topology.delete_exchange(name.clone(), if_unused, step);
                answer.inspect(|_| self.incoming_feeds.note_emptied(&name, step))
            }
            DeclareQueue { name, .. } | CheckQueue(name) if name == REPLY_QUEUE.into() || is_reply_address(&name) => {
                self.sessions.check_reply_address(name)
            }
            DeclareQueue { name, definition, generated, queues_max } => {
                self.check_room_for_queue(&name, queues_max)?;
                self.declare_queue(caller.owner, name, definition, generated, step)
            }
            CheckQueue(name) => {
                // The tests need an entry that every replica fails to apply.
                #[cfg(feature = "next-version")]
                assert!(step.version < 3 || *name != *b"fails-to-apply", "a planted bug");
                self.check_queue(caller.owner, &name, step.now)
            }
            Purge(name) => self.purge(caller, &name, step),
            Bind(binding) => self.bind(caller.owner, *binding, step),
            Unbind(binding) => self.topology.unbind(&self.queues, caller.owner, *binding),
            DeclareSubscription { binding, definition, queues_max } => {
                self.declare_subscription(caller.owner, *binding, (definition, queues_max), step)
            }
            DescribeQueue(name) => self.describe_queue(name),
            ListBindings { source, destination, key } => self.list_bindings(&source, &destination, key, step),
            Consume { queue, .. } | ConsumeSelected { queue, .. } if let Some(view) = self.stream_named(&queue) => {
                Ok(Answer::Stream(view.stream.state(view.id, b"")))
            }
            Consume { queue, epoch, subscription } => {
                let queue = self.queues.consumable(caller.owner, &queue)?;
                self.sessions.consume(&mut self.queues, (caller.channel, queue, epoch), (&subscription, None), step)
            }
            ConsumeSelected { queue, epoch, subscription, selector } => {
                let pair = (caller.channel, self.queues.consumable(caller.owner, &queue)?, epoch);
                self.sessions.consume(&mut self.queues, pair, (&subscription, Some(&selector)), step)
            }
            Cancel(consumer) => {
                self.cancel(caller.channel, consumer, step);
                Ok(Answer::Done)
            }
            Get { queue, epoch, no_ack } => {
                let pair = (caller.channel, self.queues.consumable(caller.owner, &queue)?, epoch);
                let got = self.sessions.get((&mut self.queues, &mut self.dead_letters), pair, no_ack, step);
                Ok(got.unwrap_or(Answer::Empty))
            }
            Drain(consumer) => self.sessions.drain(&mut self.queues, (caller.channel, consumer)),
            #[cfg(feature = "next-version")]
            CheckVolume(name) => {
                let volume =
                    self.queues.get(self.queues.accessible(caller.owner, &name)?).map_or(0, |queue| queue.volume);
                Ok(Answer::Queue { name, messages: super::step::wire_count(volume), consumers: 0 })
            }
            Barrier => Ok(Answer::Done),
            Claim(name) => Ok(self.sessions.claim(caller.channel, name)),
            // `apply_channel_command` and its callers have dealt with these.
            DeleteQueue { .. } | Settle(_) | Restore { .. } | Prefetch(_) | ReplyAddress(_) => Ok(Answer::Done),
            Stream(_) | Mqtt(_) | RestoreSelected { .. } | ForgetReplyAddress(_) => Ok(Answer::Done),
            Confirm | Close | Dismiss | Nack | Feed(_) | Withdraw(_) | Allow { .. } | Refuse { .. } => Ok(Answer::Done),
        }
    }
}

impl Caller {
    fn new(node: NodeId, Sender { channel, connection, confirms, outlives_errors }: Sender) -> Self {
        let (channel, owner) = (ChannelKey { node, id: channel }, Owner { node, connection });
        Self { channel, owner, confirms, outlives_errors, feed_id: None }
    }
}

/// Whether losing the record in a crash causes at worst a redelivery. A lost transaction, say, would be seen twice.
fn is_plain_traffic(record: &Record) -> bool {
    use ChannelCommand::{Allow, Get, Settle};
    match record {
        Record::Command(Command::Channel(command)) => matches!(command, Settle(_) | Get { .. } | Allow { .. }),
        Record::Command(Command::Host(command)) => matches!(command, HostCommand::Credit { .. }),
        _ => matches!(record, Record::Publish(_) | Record::Append(_) | Record::Own(_) | Record::Sender(_)),
    }
}
