//! A channel's consumers and browsers by name, from their start until their last delivery has left.

use super::outbox::{Item, Recipient};
use super::requests::Expected;
use super::{Channel, State, readers};
use crate::consumer::{Browser, ConsumerHandle, PAGES_MAX, Reader, Subscriber};
use crate::runtime::{Budget, Guard};
use crate::shared::hooks::Need;
use crate::shared::mailboxes::ToChannel;
use lockstep_protocol::channel::{Event, Label};
use lockstep_protocol::log::{ChannelCommand, Prefetch, Selector, Subscription, Withdrawal, put_command};
use lockstep_protocol::message::REPLY_QUEUE;
use lockstep_protocol::reading::Reading;
use lockstep_protocol::selector::Condition;
use lockstep_protocol::{Cause, ConsumerId, Fault, Name};
use ractor::ActorId;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Consumers {
    /// They are boxed, since a node has room for eleven and most channels have one.
    pub by_id: BTreeMap<ConsumerId, Box<Subscriber>>,
    /// The consumers that have not been cancelled.
    by_tag: BTreeMap<Name, ConsumerId>,
    /// The consumer that delivers the channel's gets and feed events.
    pub unnamed: Option<ConsumerHandle>,
    browsers: BTreeMap<Name, Browser>,
    /// Counts the browsers' pages that are being read or written.
    pages: Option<Budget>,
    /// The prefetch limit for each consumer that is yet to start.
    pub prefetch: u16,
    pub shared_prefetch: u16,
    /// The lowest prefetch limit that was ever set.
    tightest_prefetch: Option<u16>,
}

impl Consumers {
    /// How many acks the machine may be unaware of, with every consumer still under half of its limit.
    pub fn spare_prefetch(&self, unacked: usize) -> usize {
        self.tightest_prefetch.map_or(usize::MAX, |limit| usize::from(limit / 2).saturating_sub(unacked))
    }

    pub fn count(&self) -> usize {
        self.by_tag.len()
    }

    pub fn id_of(&self, tag: &Name) -> Option<ConsumerId> {
        self.by_tag.get(tag).copied()
    }

    pub fn all_active(&self) -> impl Iterator<Item = &Subscriber> {
        self.by_tag.values().filter_map(|id| Some(&**self.by_id.get(id)?))
    }

    /// The rights that the consumers and browsers need.
    pub fn needs(&self) -> impl Iterator<Item = Need> {
        let need = |it: &Subscriber| {
            if it.is_watcher() { Need::to_append(&it.queue_name) } else { Need::to_consume(&it.queue_name) }
        };
        self.all_active().map(need).chain(self.browsers.values().map(|it| Need::to_consume(&it.queue)))
    }

    pub fn known(&mut self, id: ConsumerId) -> &mut Subscriber {
        self.by_id.get_mut(&id).expect("a consumer is forgotten only after its last effect")
    }

    pub fn active(&self, id: ConsumerId) -> Option<&Subscriber> {
        self.by_id.get(&id).map(Box::as_ref).filter(|consumer| self.by_tag.get(&consumer.subscription.tag) == Some(&id))
    }
}

impl Channel {
    pub(super) fn set_prefetch(&mut self, count: u16, is_shared: bool, resizes_consumers: bool) -> Expected {
        let consumers = &mut self.consumers;
        consumers.tightest_prefetch = consumers.tightest_prefetch.into_iter().chain((count > 0).then_some(count)).min();
        // As in RabbitMQ, a limit for each consumer lifts the shared one.
        let shared = if is_shared { count } else { 0 };
        let each = (!is_shared && resizes_consumers && !consumers.by_id.is_empty()).then_some(count);
        if !is_shared {
            consumers.prefetch = count;
        }
        if let Some(count) = each {
            consumers.by_id.values_mut().for_each(|consumer| consumer.subscription.prefetch = count);
        }
        if std::mem::replace(&mut consumers.shared_prefetch, shared) != shared || each.is_some() {
            self.is_known_to_machine = true;
            self.submission.command(ChannelCommand::Prefetch(Prefetch { shared, each }));
        }
        Expected::Nothing
    }

    pub(super) fn check_unused(&self, tag: &Name) -> Result<(), Fault> {
        let is_used = self.consumers.by_tag.contains_key(tag)
            || self.consumers.browsers.contains_key(tag)
            || self.reply_consumers.has(tag);
        if is_used { Err(Cause::NotAllowed.because(format!("attempt to reuse consumer tag '{tag}'"))) } else { Ok(()) }
    }

    pub(super) fn subscribe(
        &mut self,
        queue: Name,
        subscription: Subscription,
        reading: Option<Box<Reading>>,
        selector: Option<Box<Selector>>,
    ) -> Result<Expected, Fault> {
        let (id, tag) = (subscription.consumer, subscription.tag.clone());
        self.check_unused(&tag)?;
        if *queue == *REPLY_QUEUE {
            return self.consume_replies(tag, subscription.no_ack);
        }
        let mut subscriber = Subscriber::new(&self.outlet, queue.clone(), subscription, parsed(selector)?);
        let command = match &reading {
            Some(reading) => readers::opening(queue, id, reading),
            None => subscriber.opening(self.mint_epoch()),
        };
        subscriber.reader = reading.map(|reading| Reader::new(*reading).into());
        self.consumers.by_tag.insert(tag, id);
        self.consumers.by_id.insert(id, subscriber.into());
        self.is_known_to_machine = true;
        self.ask(command)?;
        Ok(Expected::Subscribed(id))
    }

    pub(super) fn browse(
        &mut self,
        queue: Name,
        tag: Name,
        selector: Option<Box<Selector>>,
    ) -> Result<Expected, Fault> {
        self.check_unused(&tag)?;
        let id = ConsumerId(self.client.replica.new_id());
        self.consumers.browsers.insert(tag, Browser::new(id, queue.clone(), parsed(selector)?));
        // Withdrawing nothing shows whether the queue is there, and whether the plugins let the user read it.
        let (mut records, (messages, destinations)) = (Vec::new(), Default::default());
        put_command(&mut records, ChannelCommand::Withdraw(Withdrawal { queue, messages, destinations }.into()));
        self.commit_at_once(records, Vec::new()).and(Ok(Expected::Browsing(id)))
    }

    pub(super) fn start_browser(&mut self, id: ConsumerId) {
        let Consumers { browsers, pages, .. } = &mut self.consumers;
        if let Some((tag, browser)) = browsers.iter_mut().find(|(_, browser)| browser.id == id) {
            let pages = pages.get_or_insert_with(|| Budget::new(PAGES_MAX)).clone();
            browser.start(tag.clone(), &self.outlet, pages);
        }
    }

    pub(super) fn take_browsed(&mut self, id: ConsumerId, event: Event, guard: Option<Guard>) {
        if self.state == State::Open && self.consumers.browsers.values().any(|browser| browser.id == id) {
            self.outbox.push(Item::Event(event, guard));
        }
    }

    pub(super) fn cancel(&mut self, tag: &Name) -> Result<Expected, Fault> {
        self.cancel_replies(tag);
        self.consumers.browsers.remove(tag);
        let Some(id) = self.consumers.by_tag.remove(tag) else { return Ok(Expected::Nothing) };
        self.consumers.known(id).reader.iter_mut().for_each(|reader| reader.stop());
        self.ask(ChannelCommand::Cancel(id)).and(Ok(Expected::Cancelled(id)))
    }

    pub(super) fn allow(&mut self, tag: &Name, through: u64, drain: bool) -> Option<Expected> {
        self.consumers.browsers.get(tag).inspect(|browser| browser.allow(through, drain));
        let id = *self.consumers.by_tag.get(tag)?;
        self.consumers.known(id).allow(through, drain);
        if self.consumers.known(id).reader.is_some() {
            self.renew_credit(id);
            return None;
        }
        self.submission.command(ChannelCommand::Allow { consumer: id, through });
        drain.then(|| {
            self.submission.question(ChannelCommand::Drain(id));
            Expected::Drained(id, through)
        })
    }

    /// Tells the client that the broker has ended a consumer, unless the client has cancelled it itself.
    pub(super) fn end_consumer(&mut self, id: ConsumerId) {
        let Some(consumer) = self.consumers.active(id).map(|it| it.subscription.tag.clone()) else { return };
        self.consumers.by_tag.remove(&consumer);
        self.consumers.known(id).reader.iter_mut().for_each(|reader| reader.stop());
        if self.client.login.hears_cancels {
            self.outbox.push(Event::Cancelled { consumer, fault: None });
        }
        self.outbox.push(Item::Forget(id));
    }

    pub(super) fn time_out(&mut self, id: ConsumerId, millis: u64) {
        self.take_back(|recipient| recipient == Recipient::Consumer(id));
        let Some(consumer) = self.consumers.active(id).filter(|_| self.state == State::Open) else { return };
        let cause = consumer.timeout_cause(millis);
        if self.client.login.hears_cancels {
            tracing::warn!("{cause}; it is cancelled, and belongs to {}", self.client.describe());
            self.end_consumer(id);
        } else {
            // The client would otherwise wait for ever.
            self.fail(Cause::PreconditionFailed.because(cause), Label::default());
        }
    }

    /// Registers the prefetch, reply address and consumers again, after the machine dropped them in a partition.
    pub(super) fn restore(&mut self, removed: &[ConsumerId]) {
        if self.state != State::Open {
            return;
        }
        if let shared @ 1.. = self.consumers.shared_prefetch {
            self.submission.command(ChannelCommand::Prefetch(Prefetch { shared, each: None }));
        }
        for address in self.reply_consumers.addresses() {
            self.submission.command(ChannelCommand::ReplyAddress(Some(address.clone())));
        }
        for id in removed {
            if let Some(command) = self.consumers.active(*id).and_then(|it| it.restoration(self.mint_epoch())) {
                self.submission.command(command);
            }
        }
    }

    /// Handles a child's death. A consumer or a reader goes on where it was, a scan begins again, and a browser is cancelled.
    pub(super) fn recover_from(&mut self, dead: ActorId) {
        let Consumers { by_id, unnamed, browsers, .. } = &mut self.consumers;
        by_id.values_mut().map(|it| &mut it.handle).chain(unnamed).for_each(|handle| handle.recover_from(dead));
        for (consumer, _) in
            browsers.extract_if(.., |_, it| it.actor.as_ref().is_some_and(|it| it.cell.get_id() == dead))
        {
            let fault = Some(Cause::InternalError.because("the browser crashed"));
            self.outbox.push(Event::Cancelled { consumer, fault });
        }
        for consumer in by_id.values_mut() {
            let lost = consumer.scanner.as_ref().filter(|it| it.has_actor(dead) && self.outlet.replica.is_serving());
            lost.map(|it| it.scan).into_iter().for_each(|scan| consumer.scan(&self.outlet, scan));
        }
        let lost = by_id.values().find(|it| it.reader.as_ref().is_some_and(|reader| reader.has_actor(dead)));
        if let Some(id) = lost.map(|it| it.subscription.consumer) {
            self.start_reader(id);
        }
        self.outlet.channel.send(ToChannel::Resume);
    }
}

fn parsed(selector: Option<Box<Selector>>) -> Result<Option<Arc<Condition>>, Fault> {
    selector.map(|selector| Condition::parse(&selector).map(Arc::new)).transpose()
}
