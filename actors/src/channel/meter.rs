//! Counts a channel's traffic, for its own report and for the node's meters.

use super::Channel;
use crate::shared::meters::Sizes;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{Outcome, Record, Records};
use lockstep_protocol::machine::{Answer, Effect};
use lockstep_protocol::peer::{Activity, Traffic};
use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Meter {
    pub traffic: Traffic,
    /// What the channel has added to the node's gauges.
    consumers: u64,
    publishers: u64,
    /// How many messages each unconfirmed append has. A channel that appends does not publish.
    appends: VecDeque<u32>,
}

impl Channel {
    pub(super) fn count(&mut self, activity: Activity, count: usize) {
        if count > 0 {
            self.meter.traffic[activity] += count as u64;
            self.client.context.meters.count(activity, count as u64);
        }
    }

    /// Counts a request before it is carried out. Returns whether the deliveries that it settles are acks.
    pub(super) fn count_request(&mut self, request: &Request) -> bool {
        match request {
            Request::Publish { records, .. } => self.count_publishes(records),
            Request::Transaction { records, settled } => {
                self.count_publishes(records);
                self.count(Activity::Acked, settled.iter().filter(|(_, outcome)| *outcome == Outcome::Ack).count());
            }
            Request::DeclareQueue { .. } | Request::CheckQueue(_) => self.count(Activity::QueueDeclared, 1),
            Request::Settle { outcome, .. } | Request::SettleThrough { outcome, .. } => {
                return *outcome == Outcome::Ack;
            }
            _ => {}
        }
        false
    }

    pub(super) fn count_effect(&mut self, effect: &Effect) {
        match effect {
            Effect::Confirmed(count) | Effect::Refused(count) if !self.meter.appends.is_empty() => {
                let appends = self.meter.appends.drain(..self.meter.appends.len().min(*count as usize));
                let messages = appends.map(|messages| messages as usize).sum();
                self.count(Activity::Confirmed, if matches!(effect, Effect::Confirmed(_)) { messages } else { 0 });
            }
            Effect::Confirmed(count) => self.count(Activity::Confirmed, *count as usize),
            Effect::Returned(_) => self.count(Activity::Returned, 1),
            Effect::Answered(Answer::Empty) => self.count(Activity::GotNothing, 1),
            _ => {}
        }
    }

    fn count_publishes(&mut self, records: &[u8]) {
        let (mut sizes, mut count) = (Sizes::default(), 0);
        for record in Records::new(records) {
            if let Ok(Record::Publish(publish)) = record {
                sizes.record(publish.message.body.len() as u64);
                count += 1;
            } else if let Ok(Record::Append(append)) = record {
                self.meter.appends.push_back(append.messages);
                count += append.messages as usize;
            }
        }
        self.client.context.meters.sizes.lock().add(&sizes);
        self.count(Activity::Published, count);
        self.count(Activity::PublishedToConfirm, if self.submission.confirms() { count } else { 0 });
    }

    /// Brings the node's numbers of consumers and publishers up to date with this channel.
    pub(super) fn update_gauges(&mut self, is_alive: bool) {
        let (meters, meter) = (&self.client.context.meters, &mut self.meter);
        meters.consumers.replace(&mut meter.consumers, if is_alive { self.consumers.count() as u64 } else { 0 });
        meters.publishers.replace(&mut meter.publishers, (is_alive && meter.traffic[Activity::Published] > 0).into());
    }
}
