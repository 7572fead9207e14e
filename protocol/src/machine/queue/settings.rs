//! A queue's settings, as its arguments and policies determine them.

use crate::limits::{REMEMBERED_IDS_MAX, TTL_MILLIS_MAX};
use crate::log::QueueDefinition;
use crate::machine::arguments;
use crate::machine::arguments::Shape;
use crate::machine::stream::{Retention, STREAM_ARGUMENTS};
use crate::message::{Reason, Table, Value};
use crate::{Fault, Name};

/// The default delivery limit of a `quorum` queue, as in RabbitMQ 4.
pub const DELIVERY_LIMIT_DEFAULT: u32 = 20;
/// Past that limit, a message that has no dead-letter exchange to go to waits a second longer each time.
const SLOWED: Retry = Retry { only: None, min: 1000, max: 30_000 };
const REMEMBERED_IDS_OF_VERSION_1: u64 = 1_000_000;

/// The arguments that a redeclaration has to repeat. Those that mean nothing here are checked as in RabbitMQ.
pub const COMPARED: &[(&str, Shape)] = &[
    ("x-message-ttl", Shape::Integer(0, TTL_MILLIS_MAX as i64)),
    ("x-expires", Shape::Integer(1, TTL_MILLIS_MAX as i64)),
    ("x-max-length", Shape::Integer(0, i64::MAX)),
    ("x-max-length-bytes", Shape::Integer(0, i64::MAX)),
    ("x-overflow", Shape::OneOf(&["drop-head", "reject-publish", "reject-publish-dlx"])),
    ("x-dead-letter-exchange", Shape::Name),
    ("x-dead-letter-routing-key", Shape::Name),
    ("x-dead-letter-strategy", Shape::OneOf(&["at-most-once", "at-least-once"])),
    ("x-delivery-limit", Shape::AnyInteger),
    ("x-max-priority", Shape::Integer(0, 255)),
    ("x-single-active-consumer", Shape::Boolean),
    ("x-default-delay", Shape::Number(0, TTL_MILLIS_MAX)),
    ("x-deduplication-window", Shape::Number(1, TTL_MILLIS_MAX)),
    ("x-deduplication-max-ids", Shape::Number(1, REMEMBERED_IDS_MAX)),
    ("x-group-header", Shape::Name),
    ("x-delayed-retry-type", Shape::OneOf(&["disabled", "all", "failed", "returned"])),
    ("x-delayed-retry-min", Shape::Number(1, TTL_MILLIS_MAX)),
    ("x-delayed-retry-max", Shape::Number(1, TTL_MILLIS_MAX)),
    ("x-queue-mode", Shape::OneOf(&["default", "lazy"])),
    ("x-queue-version", Shape::Integer(1, 2)),
    ("x-queue-leader-locator", Shape::OneOf(&["client-local", "balanced", "random", "least-leaders"])),
    ("x-quorum-initial-group-size", Shape::Integer(1, i64::MAX)),
    ("x-max-in-memory-length", Shape::Integer(0, i64::MAX)),
    ("x-max-in-memory-bytes", Shape::Integer(0, i64::MAX)),
];

pub const UNCOMPARED: &[(&str, Shape)] = &[
    ("x-queue-type", Shape::OneOf(&["classic", "quorum"])),
    ("x-consumer-timeout", Shape::Integer(1, i64::MAX)),
    ("x-max-age", Shape::OfStreams),
    ("x-stream-max-segment-size-bytes", Shape::OfStreams),
];

/// RabbitMQ has these arguments on only the other queue type, and ignores them in a redeclaration.
const NOT_OF_CLASSIC: [&str; 5] = [
    "x-delivery-limit",
    "x-dead-letter-strategy",
    "x-quorum-initial-group-size",
    "x-max-in-memory-length",
    "x-max-in-memory-bytes",
];
const NOT_OF_QUORUM: [&str; 3] = ["x-max-priority", "x-queue-mode", "x-queue-version"];

/// A queue's settings. Times are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The format version in which the queue runs.
    pub version: u32,
    pub message_ttl: Option<u64>,
    pub expires: Option<u64>,
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    pub overflow: Overflow,
    pub dead_letter_exchange: Option<Name>,
    pub dead_letter_routing_key: Option<Name>,
    /// Whether a dead letter that nothing takes is kept, and tried again.
    pub keeps_dead_letters: bool,
    /// How often a message may come back.
    pub delivery_limit: Option<u64>,
    /// Whether nobody has chosen the delivery limit, in which case it must cost no message.
    pub has_default_limit: bool,
    pub shows_delivery_count: bool,
    pub priorities: Priorities,
    pub consumer_timeout: Option<u64>,
    /// The delay of a message that has none of its own.
    pub default_delay: Option<u64>,
    pub deduplication: Option<Deduplication>,
    /// The header that names a message's group, ahead of `x-group-id`.
    pub group_header: Option<Name>,
    pub retry: Option<Retry>,
    /// A stream has this, and none of the other settings.
    pub retention: Option<Box<Retention>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deduplication {
    pub window: u64,
    pub ids_max: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    /// The kind of return that waits, or `None` if both do.
    only: Option<Return>,
    min: u64,
    max: u64,
}

/// How a message came back, as RabbitMQ 4.3 tells them apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Return {
    /// By `basic.nack` or `basic.recover`.
    Given,
    /// By `basic.reject`, a timeout, or the end of its channel.
    Failed,
}

impl Retry {
    pub fn wait(self, how: Return, returns: u32) -> u64 {
        if self.only.is_none_or(|only| only == how) { self.min.saturating_mul(returns.into()).min(self.max) } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Overflow {
    #[default]
    DropHead,
    Refuse,
    RefuseAndDeadLetter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Priorities {
    #[default]
    Ignored,
    /// Strict priorities up to this level, the highest first.
    Strict(u8),
    /// As in RabbitMQ's quorum queues: two messages above priority 4 go for each one that is not.
    TwoToOne,
}

impl QueueDefinition {
    /// The `x-queue-type`. Classic and quorum queues differ only in their defaults.
    pub fn kind(&self) -> &[u8] {
        self.arguments.get("x-queue-type").and_then(|value| value.as_string()).unwrap_or(b"classic")
    }

    pub(in crate::machine) fn is_quorum(&self) -> bool {
        self.kind() == b"quorum"
    }

    /// The arguments in which a redeclaration must not differ from this one.
    pub(super) fn compared(&self) -> Vec<(&'static str, Shape)> {
        if self.is_stream() {
            return STREAM_ARGUMENTS.into();
        }
        let foreign = if self.is_quorum() { &NOT_OF_QUORUM[..] } else { &NOT_OF_CLASSIC };
        let is_compared = |name: &&str| !foreign.contains(name) || self.arguments.get(name).is_some();
        COMPARED.iter().copied().filter(|(name, _)| is_compared(name)).collect()
    }

    pub(super) fn check_arguments(&self, what: &str, version: u32) -> Result<(), Fault> {
        if version >= 2 {
            let of_streams = ["x-compaction-key", "x-tombstone-max-age"].map(|name| (name, Shape::OfStreams));
            arguments::check(
                what,
                &self.arguments,
                &[("x-queue-type", Shape::OneOf(&["classic", "quorum", "stream"]))],
            )?;
            arguments::check(what, &self.arguments, &of_streams)?;
        }
        [UNCOMPARED, COMPARED].iter().try_for_each(|shapes| arguments::check(what, &self.arguments, shapes))?;
        let number = |name| self.arguments.get(name).and_then(Value::as_number);
        if number("x-delayed-retry-min").zip(number("x-delayed-retry-max")).is_some_and(|(min, max)| max < min) {
            return Err(arguments::invalid(what, "x-delayed-retry-max", "it is below x-delayed-retry-min"));
        }
        let has = |name| self.arguments.get(name).is_some();
        if has("x-dead-letter-routing-key") && !has("x-dead-letter-exchange") {
            return Err(arguments::invalid(what, "x-dead-letter-routing-key", "it needs x-dead-letter-exchange"));
        }
        Ok(())
    }
}

impl Settings {
    /// Where a limit is set twice, the lowest holds. Otherwise an argument comes before a policy.
    pub fn of(definition: &QueueDefinition, policies: [Option<&Table>; 2], version: u32) -> Self {
        let values = |argument: &'static str| {
            let by_policy =
                policies.into_iter().flatten().filter_map(|policy| policy.get(argument.trim_start_matches("x-")));
            definition.arguments.get(argument).into_iter().chain(by_policy)
        };
        if definition.is_stream() {
            return Self { version, retention: Some(Retention::of(values).into()), ..Self::default() };
        }
        let lowest = |argument| values(argument).filter_map(|value| u64::try_from(value.as_number()?).ok()).min();
        let first = |argument| values(argument).find_map(|value| u64::try_from(value.as_number()?).ok());
        let word = |argument| values(argument).find_map(Value::as_string);
        let (is_quorum, has_limit) = (definition.is_quorum(), values("x-delivery-limit").next().is_some());
        let default_limit_applies = is_quorum && (version < 2 || word("x-dead-letter-exchange").is_some());
        let default_limit = default_limit_applies.then_some(DELIVERY_LIMIT_DEFAULT.into());
        let ids_max = lowest("x-deduplication-max-ids").or((version < 2).then_some(REMEMBERED_IDS_OF_VERSION_1));
        Self {
            version,
            retention: None,
            has_default_limit: is_quorum && !has_limit && version >= 2,
            message_ttl: lowest("x-message-ttl"),
            expires: lowest("x-expires"),
            max_length: lowest("x-max-length"),
            max_bytes: lowest("x-max-length-bytes"),
            overflow: match word("x-overflow") {
                Some(b"reject-publish") => Overflow::Refuse,
                Some(b"reject-publish-dlx") => Overflow::RefuseAndDeadLetter,
                _ => Overflow::DropHead,
            },
            dead_letter_exchange: word("x-dead-letter-exchange").map(Name::from),
            dead_letter_routing_key: word("x-dead-letter-routing-key").map(Name::from),
            // Under any other overflow, nothing would bound what is kept.
            keeps_dead_letters: word("x-dead-letter-strategy") == Some(b"at-least-once")
                && word("x-overflow") == Some(b"reject-publish"),
            delivery_limit: if has_limit { lowest("x-delivery-limit") } else { default_limit },
            shows_delivery_count: is_quorum || has_limit,
            priorities: match definition.arguments.get("x-max-priority").and_then(Value::as_integer) {
                Some(levels) => Priorities::Strict(levels as u8),
                None if is_quorum => Priorities::TwoToOne,
                None => Priorities::Ignored,
            },
            consumer_timeout: lowest("x-consumer-timeout"),
            default_delay: first("x-default-delay"),
            deduplication: first("x-deduplication-window")
                .map(|window| Deduplication { window, ids_max: ids_max.unwrap_or(u64::MAX) }),
            group_header: word("x-group-header").map(Name::from),
            retry: first("x-delayed-retry-min").and_then(|min| {
                let only = match word("x-delayed-retry-type") {
                    Some(b"disabled") => return None,
                    Some(b"failed") => Some(Return::Failed),
                    Some(b"returned") => Some(Return::Given),
                    _ => None,
                };
                Some(Retry { only, min, max: first("x-delayed-retry-max").unwrap_or(min) })
            }),
        }
    }

    /// Whether a dead letter that nothing takes is kept.
    pub fn keeps(&self, reason: Reason) -> bool {
        self.keeps_dead_letters || self.has_default_limit && reason == Reason::DeliveryLimit
    }

    /// How long a message waits after this many returns.
    pub fn wait(&self, how: Return, returns: u32) -> u64 {
        let excess = if self.has_default_limit { returns.saturating_sub(DELIVERY_LIMIT_DEFAULT) } else { 0 };
        SLOWED.wait(how, excess).max(self.retry.map_or(0, |retry| retry.wait(how, returns)))
    }

    pub fn is_exceeded_by(&self, length: u64, bytes: u64) -> bool {
        self.max_length.is_some_and(|max| length > max) || self.max_bytes.is_some_and(|max| bytes > max)
    }
}

impl Priorities {
    pub fn level(self, priority: u8) -> u8 {
        match self {
            Self::Ignored => 0,
            Self::Strict(highest) => priority.min(highest),
            Self::TwoToOne => u8::from(priority > 4),
        }
    }
}
