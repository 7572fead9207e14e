//! What a client asks of a channel and hears from it, in no protocol's terms.
//!
//! Every protocol adapter, the HTTP API and the embedded handles speak these types and nothing else. A channel carries out
//! its requests in order, and its events keep that order. They can be encoded, so the channel may be on another node.

use crate::command::{MqttCommand, QueueDescription, SessionState, StreamState, StreamUse};
use crate::ids::FeedId;
use crate::kinds::kinds;
use crate::log::{Binding, Destination, ExchangeDefinition, FeedCommand, Outcome, QueueDefinition, Selector};
use crate::message::Table;
use crate::reading::{Reading, Start};
use crate::{Fault, Name};
use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

kinds! {
    /// The requests up to `Refuse` get no reply. Each of the others gets one [`Event::Reply`] or [`Event::Declined`].
    #[derive(Clone, Debug, PartialEq)]
    pub enum Request {
        Publish {
            /// Publish and append records, ready for the log.
            records: Vec<u8>,
            /// Some of the messages may be direct replies, or ask for one.
            has_replies: bool,
        } = 1,
        /// Settles the deliveries with `count` consecutive tags.
        Settle { first: u64, count: u64, outcome: Outcome } = 2,
        /// Settles every delivery up to this tag. Zero stands for all.
        SettleThrough { tag: u64, outcome: Outcome } = 3,
        /// Requeues every unsettled delivery, also in the middle of a transaction.
        Recover = 4,
        /// Sets how many messages a browser, or a consumer with an allowance, may have been given since it began.
        Allow {
            consumer: Name,
            through: u64,
            /// Asks for the allowance to be used up at once, which [`Event::Drained`] reports.
            drain: bool,
        } = 5,
        /// Bytes of the feed events that a mirror writes into its copy.
        CopyEvents(Vec<u8>) = 6,
        /// Takes the place of a message that a shovel leaves out, in the order of confirms.
        Skip = 7,
        /// Fails the channel in its turn, for a mistake that the adapter has found.
        Refuse(Fault) = 8,
        /// Adds to a delivery's message the annotations in this map of AMQP 1.0.
        Annotate { tag: u64, annotations: Bytes } = 9,

        DeclareExchange { name: Name, definition: ExchangeDefinition } = 10,
        CheckExchange(Name) = 11,
        DeleteExchange { name: Name, if_unused: bool } = 12,
        DeclareQueue {
            /// The channel generates a name in place of an empty one.
            name: Name,
            definition: QueueDefinition,
            /// The adapter has generated the name, which may therefore begin with `amq.`.
            is_generated: bool,
        } = 13,
        CheckQueue(Name) = 14,
        DeleteQueue { name: Name, if_unused: bool, if_empty: bool } = 15,
        Purge(Name) = 16,
        Bind(Box<Binding>) = 17,
        Unbind(Box<Binding>) = 18,
        /// Makes sure of the binding and of its queue. An unused queue that the source binds otherwise is replaced.
        DeclareSubscription { binding: Box<Binding>, definition: QueueDefinition } = 70,
        DescribeQueue(Name) = 71,
        /// Gets the bindings between the two: those with this key, or all.
        ListBindings { source: Name, destination: Destination, key: Option<Name> } = 72,

        /// Limits the unsettled deliveries of each later consumer. Zero is no limit.
        Prefetch {
            count: u16,
            /// The limit is for all of the channel's consumers together instead.
            is_shared: bool,
            /// The limit also applies to the consumers that are running.
            resizes_consumers: bool,
        } = 20,
        Subscribe {
            queue: Name,
            consumer: Name,
            no_ack: bool,
            exclusive: bool,
            priority: i64,
            /// The consumer gets nothing beyond what [`Request::Allow`] grants it.
            has_allowance: bool,
            /// How a stream is to be read. With this, a queue of another type is refused.
            reading: Option<Box<Reading>>,
            selector: Option<Box<Selector>>,
        } = 21,
        /// Starts a browser, which gets copies of the queue's ready messages as far as its allowance goes.
        Browse { queue: Name, consumer: Name, selector: Option<Box<Selector>> } = 22,
        /// Ends a consumer or a browser, if there is one of this name.
        Cancel(Name) = 23,
        Get { queue: Name, no_ack: bool } = 24,
        /// Starts a consumer of direct replies, which come as [`Event::Browsed`]. The reply names its address.
        ConsumeReplies(Name) = 25,

        SelectConfirms = 30,
        /// Has the channel gather publishes and settlements until each `Commit` or `RollBack`.
        SelectTransactions = 31,
        Commit = 32,
        RollBack = 33,
        /// Commits a transaction that the client has gathered: its records, and its settlements by tag.
        Transaction { records: Vec<u8>, settled: Vec<(u64, Outcome)> } = 34,

        /// Is answered once a command of its own has gone through the log.
        Barrier = 40,
        /// Is answered once all earlier requests have been applied, which may be at once.
        Flush = 41,
        /// Asks for the lease of this name.
        Claim(Name) = 42,
        /// The channel fills in the ids of an attachment. Acknowledging, pausing and watching ids get no reply.
        Feed(Box<FeedCommand>) = 43,

        /// Gets a stream's state, with the offset and the sequence number that it has under this name.
        InspectStream { stream: Name, name: Name, purpose: StreamUse } = 50,
        /// Stores an offset under a name, or with `None` forgets the name.
        StoreOffset { stream: Name, name: Name, offset: Option<u64> } = 51,
        /// Gets the streams that are bound to this exchange.
        Partitions(Name) = 52,
        /// Answers an [`Event::Turn`]. A reader that has become active starts here, and one that has not steps down.
        TakeTurn { consumer: Name, is_active: bool, start: Option<Start> } = 53,

        /// The channel fills in what depends on the user and the virtual host. Only what the machine answers gets a reply.
        Mqtt(Box<MqttCommand>) = 60,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub enum Event {
        Reply(Reply) = 1,
        /// Takes the place of a reply, for a client whose channel outlives its errors.
        Declined(Fault) = 2,
        /// The outcome of the next `count` publishes: they are safe, or a queue has refused them.
        Confirmed { count: u64, is_taken: bool } = 3,
        /// The next publish to be confirmed was mandatory and found no queue. This is its stored message.
        Returned(Bytes) = 4,
        /// The next publish to be confirmed was refused, on a channel that outlives its errors.
        PublishDeclined(Fault) = 5,
        /// Stored messages with consecutive tags, each with whether it is a redelivery.
        Delivered { consumer: Name, first_tag: u64, messages: Vec<(Bytes, bool)> } = 6,
        /// Comes just before `Delivered`, for a client that asks for it, and says where each of those messages was.
        Placed(Vec<Place>) = 13,
        /// A browser's copies or direct replies, which have no tags and need no settling.
        Browsed { consumer: Name, messages: Vec<(Bytes, bool)> } = 7,
        /// The allowance is used up to `through`. Without it, the drain has to be asked for again behind the deliveries.
        Drained { consumer: Name, through: Option<u64> } = 8,
        /// The broker has ended a consumer, or for this reason a browser.
        Cancelled { consumer: Name, fault: Option<Fault> } = 9,
        /// Bytes of the events of the feed that the channel reads.
        FeedEvents(Vec<u8>) = 10,
        /// A stream's messages, as chunks of the stream protocol.
        Chunks { consumer: Name, chunks: Vec<Bytes> } = 11,
        /// A reader has become the active one of its group, or has to give way. For a client that asks for it, this also
        /// says whether a consumer is its queue's single active one.
        Turn { consumer: Name, is_active: bool } = 12,
    }

    #[derive(Clone, Debug, PartialEq)]
    pub enum Reply {
        Done = 1,
        Queue { name: Name, messages: u32, consumers: u32 } = 2,
        /// The number of messages that a purge or a delete removed.
        Removed(u32) = 3,
        /// The message that a get took, if there was one.
        Got(Option<Got>) = 4,
        /// The lease's fencing token, unless another channel holds it.
        Lease(Option<u64>) = 5,
        /// `last` is the number at which the feed stops taking, and `arguments` are its queue's.
        Attached { feed_id: FeedId, acknowledged: u64, last: Option<u64>, arguments: Table } = 6,
        Unacknowledged(u64) = 7,
        /// How many of the feed's events have been taken, unless some are missing that the source no longer has.
        Resumed(Option<u64>) = 8,
        /// This also answers a subscription to a stream.
        Stream(StreamState) = 9,
        /// Each stream, with the key of its binding.
        Partitions(Vec<(Name, Name)>) = 10,
        /// The state of the MQTT session, unless it is a new one.
        Session(Option<Box<SessionState>>) = 11,
        /// Where the search for a subscription's retained messages goes on, unless it has ended.
        Replayed(Option<Name>) = 12,
        Described(Box<QueueDescription>) = 13,
        Bindings(Vec<Binding>) = 14,
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// Counts the messages of a queue. A message has the same number in every redelivery.
    pub number: u64,
    /// The message is a retained one that a subscription of an MQTT session has asked for.
    pub is_retained: bool,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Got {
    pub tag: u64,
    pub stored: Bytes,
    pub is_redelivered: bool,
    /// The ready messages that are left in the queue.
    pub remaining: u32,
}

/// What an adapter calls a request. If that request fails its channel, the label comes back with the fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label(pub u32);

impl Request {
    pub fn settle(tag: u64, outcome: Outcome) -> Self {
        Self::Settle { first: tag, count: 1, outcome }
    }

    /// Subscribes a reader that gets nothing beyond its allowance.
    pub fn read(queue: Name, consumer: Name, reading: Reading) -> Self {
        let (reading, selector, priority) = (Some(reading.into()), None, 0);
        Self::Subscribe {
            queue,
            consumer,
            no_ack: true,
            exclusive: false,
            priority,
            has_allowance: true,
            reading,
            selector,
        }
    }

    pub fn declare_queue(name: Name, definition: QueueDefinition) -> Self {
        Self::DeclareQueue { name, definition, is_generated: false }
    }
}
