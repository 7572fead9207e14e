//! What the channel of an MQTT connection asks of its session.

use crate::Name;
use crate::kinds::kinds;
use crate::topic::is_shared;
use rkyv::{Archive, Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The expiry interval of a session that never expires.
pub const NEVER_EXPIRES: u32 = u32::MAX;

kinds! {
    /// Those before `Completed` get exactly one answer, and the last three are only for transactions. Times are in seconds.
    #[derive(Clone, Debug, PartialEq)]
    pub enum MqttCommand {
        /// Gives the channel the client's session, and fails the channel that had it.
        Connect {
            client: Name,
            user: Name,
            is_clean: bool,
            expiry: u32,
            /// Ends another user's session, or takes up a queue that has none. It needs the right to delete that queue.
            may_replace: bool,
        } = 1,
        /// Also puts the first of the retained messages that match into the session's queue.
        Subscribe { client: Name, filter: Name, options: SubscriptionOptions, queues_max: Option<u64> } = 2,
        Unsubscribe(Name) = 3,
        /// Goes on with a subscription's retained messages, from where the last answer left off.
        Replay { filter: Name, from: Name } = 4,
        /// The client has released this packet id of its own, so it may stand for a new message.
        Released(u16) = 5,
        /// The client has completed the delivery that had this packet id.
        Completed(u16) = 6,
        Disconnect { keeps_will: bool, expiry: Option<u32> } = 7,
        /// Begins a transaction whose one publish is kept as the will.
        Will { delay: u32 } = 8,
        /// In the transaction of a publish at QoS 2, notes its packet id.
        Received(u16) = 9,
        /// In the transaction that acks a delivery at QoS 2, notes that its packet id has yet to be released.
        Releasing(u16) = 10,
    }
}

impl From<MqttCommand> for super::ChannelCommand {
    fn from(command: MqttCommand) -> Self {
        Self::Mqtt(command.into())
    }
}

impl MqttCommand {
    pub fn is_answered(&self) -> bool {
        !matches!(self, Self::Completed(_) | Self::Disconnect { .. })
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct SubscriptionOptions {
    pub qos: u8,
    pub no_local: bool,
    pub retain_as_published: bool,
    pub retain_handling: RetainHandling,
    pub id: Option<u32>,
}

/// When a subscription gets the retained messages that match it.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub enum RetainHandling {
    #[default]
    Always,
    IfNew,
    Never,
}

/// What a client that resumes its session has to find again, beside the messages in its queue.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct SessionState {
    pub subscriptions: BTreeMap<Name, SubscriptionOptions>,
    /// The ids of the client's publishes at QoS 2 that it has not released.
    pub received: BTreeSet<u16>,
    /// The ids of the deliveries at QoS 2 that the client has received and not completed.
    pub releasing: BTreeSet<u16>,
    /// The highest QoS of a subscription that has been ended or lowered. A delivery may have begun at that QoS.
    pub withdrawn_qos: u8,
}

impl SessionState {
    /// Sets a subscription, or with `None` ends it. Returns what it was.
    pub fn change(&mut self, filter: &Name, options: Option<SubscriptionOptions>) -> Option<SubscriptionOptions> {
        let old = match options {
            Some(options) => self.subscriptions.insert(filter.clone(), options),
            None => self.subscriptions.remove(filter),
        };
        if let Some(old) = old.filter(|old| !is_shared(filter) && options.is_none_or(|new| new.qos < old.qos)) {
            self.withdrawn_qos = self.withdrawn_qos.max(old.qos);
        }
        old
    }
}
