//! The exchange type `x-consistent-hash`.

use crate::checkpoint::Target;
use crate::machine::arguments;
use crate::machine::arguments::Shape;
use crate::machine::collections::{Chunks, SharedMap};
use crate::message::{Message, Property, Table};
use crate::{Cause, Fault, Name};
use std::mem::replace;
use xxhash_rust::xxh3::xxh3_64;

const WEIGHT_MAX: u32 = 1_000_000;

#[derive(Clone, Debug)]
pub(super) struct Buckets {
    hashed: Hashed,
    /// The targets in the order of their first bindings, each with the number at which its buckets end.
    /// A target has as many buckets as the key of its first binding says.
    pub targets: Chunks<(Target, u64), 1024>,
    pub binding_counts: SharedMap<Target, u32>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hashed {
    RoutingKey,
    Header(Name),
    CorrelationId,
    MessageId,
    Timestamp,
}

impl Buckets {
    pub fn new(what: &str, arguments: &Table) -> Result<Self, Fault> {
        let properties = Shape::OneOf(&["correlation_id", "message_id", "timestamp"]);
        arguments::check(what, arguments, &[("hash-header", Shape::Name), ("hash-property", properties)])?;
        let hashed = match ["hash-header", "hash-property"].map(|name| arguments.get(name)?.as_string()) {
            [None, None] => Hashed::RoutingKey,
            [Some(header), None] => Hashed::Header(header.into()),
            [None, Some(b"correlation_id")] => Hashed::CorrelationId,
            [None, Some(b"message_id")] => Hashed::MessageId,
            [None, Some(_)] => Hashed::Timestamp,
            [Some(_), Some(_)] => {
                return Err(arguments::invalid(what, "hash-property", "it cannot go with hash-header"));
            }
        };
        Ok(Self { hashed, targets: Chunks::default(), binding_counts: SharedMap::default() })
    }

    pub fn reads_properties(&self) -> bool {
        self.hashed != Hashed::RoutingKey
    }

    pub fn add(&mut self, target: &Target, key: &Name) -> Result<(), Fault> {
        let weight = key.to_text().parse().ok().filter(|weight| (1..=WEIGHT_MAX).contains(weight));
        let cause = || format!("the binding key must be an integer from 1 to {WEIGHT_MAX}, not '{key}'");
        let weight = weight.ok_or_else(|| Cause::PreconditionFailed.because(cause()))?;
        if !self.binding_counts.contains_key(target) {
            self.push(target.clone(), weight);
        }
        Ok(())
    }

    pub fn push(&mut self, target: Target, weight: u32) {
        self.targets.push((target, self.total() + u64::from(weight)));
    }

    pub fn weights(&self) -> impl Iterator<Item = (&Target, u32)> {
        self.targets.iter().scan(0, |start, (target, end)| Some((target, (end - replace(start, *end)) as u32)))
    }

    /// A target's buckets go with its last binding, and the later ones move up.
    pub fn forget_binding(&mut self, target: &Target) {
        let is_last = self.binding_counts.count_out(target);
        let Some((_, weight)) = self.weights().take_while(|_| is_last).find(|(known, _)| *known == target) else {
            return;
        };
        let mut later = self.targets.iter_mut().skip_while(|(known, _)| known != target);
        let end = later.next().map_or(0, |(_, end)| *end);
        later.for_each(|(_, end)| *end -= u64::from(weight));
        // The target is still the first that ends after its own start.
        let start = end - u64::from(weight);
        self.targets.remove_at(self.targets.seek(|(_, end)| *end <= start));
    }

    fn total(&self) -> u64 {
        self.targets.last().map_or(0, |(_, end)| *end)
    }

    pub fn pick(&self, message: &Message) -> Option<&Target> {
        let property = |property| message.parsed_properties().get(property);
        let hashed = match &self.hashed {
            Hashed::RoutingKey => Some(message.routing_key),
            Hashed::Header(name) => message.parsed_properties().headers().get(&**name).map(|value| value.as_bytes()),
            Hashed::CorrelationId => property(Property::CorrelationId),
            Hashed::MessageId => property(Property::MessageId),
            Hashed::Timestamp => property(Property::Timestamp),
        };
        let bucket = jump(xxh3_64(hashed.unwrap_or_default()), self.total());
        self.targets.at(self.targets.seek(|(_, end)| *end <= bucket)).map(|(target, _)| target)
    }
}

/// Jump consistent hashing, in integers: adding buckets moves keys only into the new ones.
fn jump(mut state: u64, buckets: u64) -> u64 {
    let mut bucket = 0;
    loop {
        state = xxh3_64(&state.to_le_bytes());
        let next = (u128::from(bucket + 1) << 32) / u128::from((state >> 32) + 1);
        match u64::try_from(next) {
            Ok(next) if next < buckets => bucket = next,
            _ => return bucket,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_spread_evenly_and_move_only_into_a_new_bucket() {
        let mut counts = [0; 10];
        for key in 0..20_000 {
            let (before, after) = (jump(key, 10), jump(key, 11));
            assert!(after == before || after == 10);
            counts[before as usize] += 1;
        }
        assert!(counts.iter().all(|count| (1800..2200).contains(count)), "{counts:?}");
    }
}
