//! What the queue of an MQTT subscription does that others do not.

use super::{Item, Offer, Queue};
use crate::checkpoint::RetainedMessage;
use crate::machine::Step;
use crate::message::{Fate, Property, Reason};
use crate::topic::{QOS_HEADER, is_subscription_queue};

/// The priority level of the retained messages in a session's queue, which tells them from the others and sends them first.
pub const RETAINED_LEVEL: u8 = u8::MAX;

/// The backlog past which a message at QoS 0 is dropped, without a consumer and with one.
const OFFLINE_BACKLOG_MAX: u64 = 1000;
const ONLINE_BACKLOG_MAX: u64 = 100_000;

impl Queue {
    /// Adds a retained message for a new subscription.
    pub fn push_retained(&mut self, RetainedMessage { message, body_len, expires }: RetainedMessage) {
        self.note_arrival(message);
        self.ready.push(Item::fresh(message, body_len, expires, RETAINED_LEVEL, None));
    }

    pub fn retained_count(&self) -> usize {
        self.ready.len_of(RETAINED_LEVEL)
    }

    /// Returns whether the message is dropped, so that a subscriber that has gone cannot fill the disk with QoS 0.
    #[inline]
    pub(super) fn drops_at_qos_0(&mut self, offer: &Offer, step: &Step) -> bool {
        let is_at_qos_0 = || {
            let properties = offer.content.parsed_properties();
            properties.get(Property::DeliveryMode) != Some(&[2]) && properties.headers().get(QOS_HEADER).is_none()
        };
        let backlog_max = if self.consumers.len() == 0 { OFFLINE_BACKLOG_MAX } else { ONLINE_BACKLOG_MAX };
        // Retained messages have a limit of their own, and must not crowd out the updates that follow them.
        let drops = is_subscription_queue(&self.name)
            && self.ready.len() >= backlog_max + self.retained_count() as u64
            && offer.is_new
            && step.version >= 2
            && is_at_qos_0();
        if drops {
            self.count(Fate::Dropped(Reason::MaxLength));
        }
        drops
    }
}
