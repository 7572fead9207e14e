//! A stream's arguments, and dropping the chunks that are too old or too many.

use super::Stream;
use crate::machine::arguments::Shape;
use crate::machine::step::Step;
use crate::message::{Value, parse_age};
use crate::{LogTime, Name};

/// Long enough for a reader that was down for a night to learn of a deletion.
const TOMBSTONE_AGE_DEFAULT: u64 = 24 * 60 * 60 * 1000;

/// The arguments of a stream, which a redeclaration has to repeat. The last four are only checked, as in RabbitMQ.
pub const STREAM_ARGUMENTS: &[(&str, Shape)] = &[
    ("x-max-age", Shape::Age),
    ("x-max-length-bytes", Shape::Integer(0, i64::MAX)),
    ("x-compaction-key", Shape::Name),
    ("x-tombstone-max-age", Shape::Age),
    ("x-stream-max-segment-size-bytes", Shape::Integer(0, 3_000_000_000)),
    ("x-stream-filter-size-bytes", Shape::Integer(16, 255)),
    ("x-initial-cluster-size", Shape::Integer(1, i64::MAX)),
    ("x-queue-leader-locator", Shape::OneOf(&["client-local", "balanced", "random", "least-leaders"])),
];

/// What a stream keeps. Times are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Retention {
    pub max_age: Option<u64>,
    pub max_bytes: Option<u64>,
    /// The header with a message's key, if only the last message of each key is kept.
    pub compaction_key: Option<Name>,
    pub tombstone_max_age: u64,
}

impl Retention {
    /// `values` gives all that an argument and the policies say. Where a limit is set twice, the lowest holds.
    pub(in crate::machine) fn of<'a, I: Iterator<Item = Value<'a>>>(values: impl Fn(&'static str) -> I) -> Self {
        let age = |argument| values(argument).filter_map(|value| parse_age(value.as_string()?)).min();
        Self {
            max_age: age("x-max-age"),
            max_bytes: values("x-max-length-bytes").filter_map(|value| value.as_number()?.try_into().ok()).min(),
            compaction_key: values("x-compaction-key").find_map(Value::as_string).map(Name::from),
            tombstone_max_age: age("x-tombstone-max-age").unwrap_or(TOMBSTONE_AGE_DEFAULT),
        }
    }
}

impl Stream {
    /// When the first chunk has to go. What is left is never under the limit on bytes, and has the latest chunk.
    pub(in crate::machine) fn next_expiry(&self, retention: &Retention) -> Option<LogTime> {
        let first = self.chunks.first()?;
        if retention.max_bytes.is_some_and(|max| self.totals.bytes - u64::from(first.records.len) >= max.max(1)) {
            return Some(LogTime(0));
        }
        retention.max_age.map(|age| LogTime(first.appended.saturating_add_unsigned(age).max(0) as u64))
    }

    /// Drops what has expired, for as long as the step's work lasts.
    pub(in crate::machine) fn expire(&mut self, retention: &Retention, step: &mut Step) {
        while self.next_expiry(retention).is_some_and(|time| time <= step.now)
            && step.spend()
            && let Some(chunk) = self.chunks.pop_first()
        {
            self.count_out(&chunk);
        }
        self.note_bounds();
    }
}
