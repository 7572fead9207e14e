//! A consumer as its client knows it: its subscription, its allowance, and what becomes of it at a timeout.

use super::scanner::Scanner;
use super::{ConsumerHandle, Outlet, Reader};
use lockstep_protocol::log::{ChannelCommand, Subscription};
use lockstep_protocol::peer::ConsumerReport;
use lockstep_protocol::reading::Form;
use lockstep_protocol::selector::Condition;
use lockstep_protocol::{Epoch, Name, QueueId};
use std::collections::VecDeque;
use std::sync::Arc;

pub(crate) struct Subscriber {
    /// The subscription. Its allowance counts what has gone to the client, which is where a restored consumer goes on.
    pub subscription: Subscription,
    /// The ends of the allowances that are being drained.
    drains: VecDeque<u64>,
    /// The queue's id, once the machine has answered.
    pub queue: Option<QueueId>,
    pub queue_name: Name,
    pub handle: ConsumerHandle,
    /// Present if the queue is a stream. The machine then knows nothing of the consumer.
    pub reader: Option<Box<Reader>>,
    pub selector: Option<Arc<Condition>>,
    pub scanner: Option<Box<Scanner>>,
}

impl Subscriber {
    pub fn new(
        outlet: &Arc<Outlet>,
        queue_name: Name,
        subscription: Subscription,
        selector: Option<Arc<Condition>>,
    ) -> Self {
        let handle = ConsumerHandle::new(outlet, Some(subscription.consumer));
        Self {
            subscription,
            drains: VecDeque::new(),
            queue: None,
            queue_name,
            handle,
            reader: None,
            selector,
            scanner: None,
        }
    }

    /// The command that starts the consumer, unless it is known to read a stream.
    pub fn opening(&self, epoch: Epoch) -> ChannelCommand {
        let (queue, subscription) = (self.queue_name.clone(), self.subscription.clone().into());
        match self.selector.as_ref().map(|it| it.source.clone().into()) {
            Some(selector) => ChannelCommand::ConsumeSelected { queue, epoch, subscription, selector },
            None => ChannelCommand::Consume { queue, epoch, subscription },
        }
    }

    /// Starts the scan that the machine has asked for, in place of any earlier one.
    pub fn scan(&mut self, outlet: &Arc<Outlet>, scan: u64) {
        self.scanner =
            self.selector.clone().map(|it| Scanner::start(outlet, self.subscription.consumer, scan, it).into());
    }

    pub fn allow(&mut self, through: u64, drain: bool) {
        self.subscription.allowance.iter_mut().for_each(|allowance| allowance.through = through);
        match &self.reader {
            Some(reader) => reader.drain(drain.then_some(through)),
            None => self.drains.extend(drain.then_some(through)),
        }
    }

    /// How far the allowance is used up by the drains that the machine has been asked for.
    pub fn drained_through(&self) -> u64 {
        self.drains.iter().copied().max().unwrap_or(0)
    }

    /// Whether this only watches for the deletion of a producer's stream.
    pub fn is_watcher(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.reading.form == Form::Nothing)
    }

    pub fn count_deliveries(&mut self, count: usize) {
        self.subscription.allowance.iter_mut().for_each(|allowance| allowance.used += count as u64);
    }

    pub fn end_drain(&mut self, through: Option<u64>) {
        self.drains.pop_front();
        self.subscription.allowance.iter_mut().for_each(|it| it.used = it.used.max(through.unwrap_or(0)));
    }

    /// The command that brings the consumer back after its epoch was retired.
    pub fn restoration(&self, epoch: Epoch) -> Option<ChannelCommand> {
        let mut subscription = Box::new(self.subscription.clone());
        // A drain that is on its way will find no consumer.
        subscription.allowance.iter_mut().for_each(|it| it.used = self.drains.iter().copied().fold(it.used, u64::max));
        Some(match (self.queue?, self.selector.as_ref().map(|it| it.source.clone().into())) {
            (queue, Some(selector)) => ChannelCommand::RestoreSelected { queue, epoch, subscription, selector },
            (queue, None) => ChannelCommand::Restore { queue, epoch, subscription },
        })
    }

    /// Describes a consumer timeout. The machine measures it, so that every replica requeues at the same entry.
    pub fn timeout_cause(&self, millis: u64) -> String {
        let tag = &self.subscription.tag;
        format!("consumer '{tag}' held a message for over {millis} ms, its queue's consumer timeout")
    }

    pub fn describe(&self) -> ConsumerReport {
        let Subscription { consumer: id, tag, no_ack, prefetch, exclusive, priority, .. } = self.subscription.clone();
        let reader = self.reader.as_ref().map(|reader| reader.describe());
        let selector = self.selector.as_ref().map(|it| it.source.text.clone());
        ConsumerReport {
            id,
            tag,
            reader,
            selector,
            queue: self.queue_name.clone(),
            no_ack,
            exclusive,
            prefetch,
            priority,
            unacked: 0,
            unacked_since: None,
        }
    }
}
