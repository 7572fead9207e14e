//! Descriptions of queues, exchanges and consumers.

use super::name;
use crate::shared::content::{Error, Value};
use lockstep_protocol::Name;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{ExchangeDefinition, QueueDefinition, Selector};
use lockstep_protocol::message::Table;
use lockstep_protocol::reading::{Reading, Start};
use lockstep_protocol::selector::SELECTOR_ARGUMENT;

/// A queue to declare. A plain name converts into a durable queue.
#[derive(Clone, Debug)]
#[must_use]
pub struct Queue {
    name: String,
    is_exclusive: bool,
    is_auto_delete: bool,
    arguments: Result<Table, Error>,
}

/// A durable exchange to declare.
#[derive(Clone, Debug)]
#[must_use]
pub struct Exchange {
    name: String,
    kind: String,
    is_internal: bool,
    is_auto_delete: bool,
    arguments: Result<Table, Error>,
}

/// The options of a consumer. A queue's name converts into this, with the default options.
#[derive(Clone, Debug)]
#[must_use]
pub struct Subscribe {
    queue: String,
    prefetch: u16,
    priority: i32,
    is_exclusive: bool,
    /// The arguments for a stream, as a 0-9-1 consumer would give them.
    arguments: Result<Table, Error>,
    start: Option<Start>,
}

/// Where a consumer of a stream starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Offset {
    /// At the first message that is retained.
    First,
    /// At the messages that were appended together last.
    Last,
    /// At the next message that is appended.
    Next,
    /// At this offset, or at the first if retention has passed it.
    At(u64),
    /// At the first message that was appended at this time or later.
    Time(std::time::SystemTime),
}

/// The counts of a queue's messages and consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// Messages that wait for a consumer.
    pub ready: u64,
    /// Messages that wait for their delay to end, or for a retry.
    pub delayed: u64,
    /// Messages that have been delivered and not settled.
    pub unacked: u64,
    /// Consumers, on all nodes.
    pub consumers: u64,
}

fn set(arguments: Result<Table, Error>, name: &str, value: Value) -> Result<Table, Error> {
    value.set_in(arguments?.view(), name)
}

impl Queue {
    /// A durable queue.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), is_exclusive: false, is_auto_delete: false, arguments: Ok(Table::default()) }
    }

    /// A queue with a generated name, which belongs to its channel and is deleted when that closes.
    pub fn temporary() -> Self {
        Self { is_exclusive: true, ..Self::named("") }
    }

    /// A stream, which keeps its messages for any number of consumers to read.
    pub fn stream(name: impl Into<String>) -> Self {
        Self::named(name).with_argument("x-queue-type", "stream")
    }

    /// Deletes the queue when its last consumer leaves.
    pub fn auto_delete(self) -> Self {
        Self { is_auto_delete: true, ..self }
    }

    /// Sets an argument, such as `x-message-ttl` or `x-dead-letter-exchange`.
    pub fn with_argument(self, name: &str, value: impl Into<Value>) -> Self {
        Self { arguments: set(self.arguments, name, value.into()), ..self }
    }

    pub(super) fn declaration(self) -> Result<Request, Error> {
        let Self { name: queue, is_exclusive: exclusive, is_auto_delete: auto_delete, arguments } = self;
        let (name, arguments) = (name(&queue)?, arguments?);
        Ok(Request::declare_queue(name, QueueDefinition { durable: !exclusive, exclusive, auto_delete, arguments }))
    }
}

impl Exchange {
    /// An exchange that routes by the whole routing key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self::of_kind(name, "direct")
    }

    /// An exchange that routes to everything that is bound to it.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self::of_kind(name, "fanout")
    }

    /// An exchange that routes by patterns, in which `*` is one word and `#` any number of words.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::of_kind(name, "topic")
    }

    /// An exchange of any type, such as `headers` or `x-consistent-hash`.
    pub fn of_kind(name: impl Into<String>, kind: impl Into<String>) -> Self {
        let (name, kind) = (name.into(), kind.into());
        Self { name, kind, is_internal: false, is_auto_delete: false, arguments: Ok(Table::default()) }
    }

    /// Lets only other exchanges publish to this one.
    pub fn internal(self) -> Self {
        Self { is_internal: true, ..self }
    }

    /// Deletes the exchange when its last binding is removed.
    pub fn auto_delete(self) -> Self {
        Self { is_auto_delete: true, ..self }
    }

    /// Sets an argument, such as `alternate-exchange`.
    pub fn with_argument(self, name: &str, value: impl Into<Value>) -> Self {
        Self { arguments: set(self.arguments, name, value.into()), ..self }
    }

    pub(super) fn declaration(self) -> Result<Request, Error> {
        let Self { name: exchange, kind, is_internal: internal, is_auto_delete: auto_delete, arguments } = self;
        let (name, kind, arguments) = (name(&exchange)?, name(&kind)?, arguments?);
        let definition = ExchangeDefinition { kind, durable: true, auto_delete, internal, arguments };
        Ok(Request::DeclareExchange { name, definition })
    }
}

impl Subscribe {
    /// A consumer with a prefetch of 256.
    pub fn to(queue: impl Into<String>) -> Self {
        Self {
            queue: queue.into(),
            prefetch: 256,
            priority: 0,
            is_exclusive: false,
            arguments: Ok(Table::default()),
            start: None,
        }
    }

    /// Sets how many deliveries may be unsettled at once. Zero is no limit.
    pub fn with_prefetch(self, prefetch: u16) -> Self {
        Self { prefetch, ..self }
    }

    /// Sets the consumer's priority. It is served before consumers of a lower one. The default is zero.
    pub fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Keeps all other consumers off the queue.
    pub fn exclusive(self) -> Self {
        Self { is_exclusive: true, ..self }
    }

    /// Takes only the messages that match this JMS selector, such as `region = 'eu' AND total > 100`.
    pub fn with_selector(self, selector: &str) -> Self {
        Self { arguments: set(self.arguments, SELECTOR_ARGUMENT, selector.into()), ..self }
    }

    /// Reads a stream from here. The default is [`Offset::Next`].
    pub fn starting_at(self, offset: Offset) -> Self {
        let start = match offset {
            Offset::First => Start::First,
            Offset::Last => Start::Last,
            Offset::Next => Start::Next,
            Offset::At(offset) => Start::Offset(offset),
            Offset::Time(time) => {
                Start::Time(time.duration_since(std::time::UNIX_EPOCH).map_or(0, |it| it.as_millis() as u64))
            }
        };
        Self { start: Some(start), ..self }
    }

    /// Has a stream store the offset of the acked messages under this name, and goes on after it if there is one.
    pub fn with_reader_name(self, name: &str) -> Self {
        Self { arguments: set(self.arguments, "x-stream-reader-name", name.into()), ..self }
    }

    /// Reads only those of a stream's messages whose header `x-stream-filter-value` is one of these.
    pub fn with_filter<S: Into<String>>(self, values: impl IntoIterator<Item = S>) -> Self {
        let values = Vec::from_iter(values.into_iter().map(|value| Value::from(value.into())));
        Self { arguments: set(self.arguments, "x-stream-filter", Value::Array(values)), ..self }
    }

    /// Makes "next" mean this offset, so that a later subscription passes over nothing.
    pub(super) fn fix_next(&mut self, next: u64) {
        if self.start.is_none_or(|start| start == Start::Next) {
            self.start = Some(Start::Offset(next));
        }
    }

    /// Has a later subscription go on after this offset. A named reader's acks say where it goes on.
    pub(super) fn go_on_after(&mut self, offset: u64) {
        if self.arguments.as_ref().is_ok_and(|arguments| arguments.get("x-stream-reader-name").is_none()) {
            self.start = Some(Start::Offset(offset + 1));
        }
    }

    pub(super) fn requests(&self, consumer: Name) -> Result<[Request; 2], Error> {
        let (queue, exclusive, priority) = (super::queue_name(&self.queue)?, self.is_exclusive, self.priority.into());
        if *queue == *lockstep_protocol::message::REPLY_QUEUE {
            return Err(Error::Invalid("a handle takes its replies from a temporary queue".into()));
        }
        let invalid = |(name, cause)| Error::Invalid(format!("{name}: {cause}"));
        let reading = match (Reading::of(self.arguments.clone()?.view()).map_err(invalid)?, self.start) {
            (reading, Some(start)) => Some(Reading { start, ..reading.unwrap_or_default() }.into()),
            (reading, None) => reading.map(Box::new),
        };
        let selector = Selector::of_consumer(self.arguments.clone()?.view()).map_err(|it| Error::Invalid(it.text))?;
        Ok([
            Request::Prefetch { count: self.prefetch, is_shared: false, resizes_consumers: false },
            Request::Subscribe {
                queue,
                consumer,
                no_ack: false,
                exclusive,
                priority,
                has_allowance: false,
                reading,
                selector,
            },
        ])
    }
}

macro_rules! from_names {
    ($($type:ident::$new:ident),*) => {$(
        impl From<&str> for $type {
            fn from(name: &str) -> Self {
                Self::$new(name)
            }
        }

        impl From<&String> for $type {
            fn from(name: &String) -> Self {
                Self::$new(name)
            }
        }

        impl From<String> for $type {
            fn from(name: String) -> Self {
                Self::$new(name)
            }
        }
    )*};
}

from_names!(Queue::named, Subscribe::to);
