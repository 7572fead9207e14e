//! Choices that are read from a fuzzer's bytes. They come from small sets, so that commands meet each other.

use crate::message::{Table, Value};
use crate::{Epoch, Name};

/// Once the bytes have run out, every choice is the first.
pub struct Dice<'a>(pub &'a [u8]);

impl Dice<'_> {
    pub fn below(&mut self, count: usize) -> usize {
        self.0.split_off_first().map_or(0, |byte| usize::from(*byte) % count)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn flag(&mut self) -> bool {
        self.one_in(2)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        (!self.one_in(4)).then(|| make(self))
    }

    pub fn several<T, C: FromIterator<T>>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> C {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    /// A number that is mostly small, and now and then at the edge of a type.
    pub fn number(&mut self) -> u64 {
        match self.below(64) {
            small @ ..56 => small as u64 % 7,
            56..60 => self.pick(&[20, 100, 1000, 65_535]),
            _ => self.pick(&[u32::MAX.into(), i64::MAX as u64, u64::MAX - 1, u64::MAX]),
        }
    }

    pub fn id(&mut self) -> u64 {
        1 + self.below(3) as u64
    }

    pub fn epoch(&mut self) -> Epoch {
        Epoch(uuid::Uuid::from_u128(self.id().into()))
    }

    pub fn word(&mut self) -> &'static str {
        self.pick(&["a", "b", "c", "d"])
    }

    pub fn name(&mut self) -> Name {
        self.word().into()
    }

    pub fn exchange(&mut self) -> &'static str {
        self.pick(&["", "", "", "a", "b", "c", "amq.topic", "amq.fanout"])
    }

    pub fn key(&mut self) -> &'static str {
        if self.one_in(6) { self.pick(&["", "1", "3", "a.b", "*.b", "#", "a.#.*"]) } else { self.word() }
    }

    pub fn selector(&mut self) -> &'static str {
        self.pick(&["h = 'a'", "h IN ('a', 'b')", "h IS NULL", "JMSPriority < 4", "TRUE", "TRUE", "h ="])
    }

    /// A queue's arguments, or with no prefix a policy's definition.
    pub fn settings(&mut self, prefix: &str) -> Table {
        (0..self.below(6)).fold(Table::default(), |table, _| {
            let named = |name| format!("{prefix}{name}");
            let (name, choices): (_, &[_]) = match self.below(20) {
                0 => ("overflow", &["drop-head", "reject-publish", "reject-publish-dlx"]),
                1..=3 => ("dead-letter-exchange", &["", "a", "amq.fanout"]),
                4 => ("dead-letter-routing-key", &["a", "b"]),
                5 => ("dead-letter-strategy", &["at-least-once"]),
                6 => ("queue-type", &["quorum"]),
                7 => ("group-header", &["h"]),
                8 => ("delayed-retry-type", &["all", "failed", "returned"]),
                9 => return table.with_bool(&named("single-active-consumer"), true),
                _ => return table.with_integer(&named(self.pick(NUMERIC_SETTINGS)), self.number() as i64),
            };
            table.with_string(&named(name), self.pick(choices))
        })
    }

    /// A message's headers, or the arguments of a binding or an exchange.
    pub fn fields(&mut self) -> Table {
        (0..self.below(3)).fold(Table::default(), |table, _| match self.below(9) {
            8 => table.with_string("x-selector", self.selector()),
            0 => table.with_integer("x-delay", self.number() as i64),
            1 => table.with_string("x-group-id", self.word()),
            2 => table.with_array(self.pick(&["CC", "BCC"]), [Value::string(self.key().as_bytes())]),
            3 => table.with_string("x-match", self.pick(&["any", "all", "any-with-x"])),
            4 => table.with_string("alternate-exchange", self.exchange()),
            5 => table.with_string("hash-header", "h"),
            _ => table.with_string("h", self.word()),
        })
    }
}

const NUMERIC_SETTINGS: &[&str] = &[
    "message-ttl",
    "expires",
    "max-length",
    "max-length-bytes",
    "delivery-limit",
    "max-priority",
    "default-delay",
    "deduplication-window",
    "deduplication-max-ids",
    "delayed-retry-min",
    "delayed-retry-max",
    "consumer-timeout",
];
