//! What a channel or a node has counted of its clients' work. None of it is in any log.

use rkyv::{Archive, Deserialize, Serialize};
use std::ops::{Index, IndexMut};

/// The kinds of event that are counted. Their order is part of the format of [`Traffic`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Published,
    PublishedToConfirm,
    Confirmed,
    Returned,
    Delivered,
    DeliveredNoAck,
    Got,
    GotNoAck,
    GotNothing,
    Redelivered,
    Acked,
    QueueDeclared,
    /// A message went to a queue. This and the later kinds are counted only for a node.
    Routed,
    /// A message that was not mandatory found no queue.
    Dropped,
    QueueCreated,
    QueueDeleted,
    ConnectionOpened,
    ConnectionClosed,
    ChannelOpened,
    ChannelClosed,
}

/// A count for each [`Activity`].
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic(pub [u64; 20]);

impl Traffic {
    pub const KINDS: usize = Activity::ChannelClosed as usize + 1;

    /// Deliveries and gets, with and without acks.
    pub fn all_delivered(&self) -> u64 {
        [Activity::Delivered, Activity::DeliveredNoAck, Activity::Got, Activity::GotNoAck]
            .map(|it| self[it])
            .iter()
            .sum()
    }
}

impl Index<Activity> for Traffic {
    type Output = u64;

    fn index(&self, activity: Activity) -> &u64 {
        &self.0[activity as usize]
    }
}

impl IndexMut<Activity> for Traffic {
    fn index_mut(&mut self, activity: Activity) -> &mut u64 {
        &mut self.0[activity as usize]
    }
}
