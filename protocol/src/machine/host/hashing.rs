//! The exchange type `x-consistent-hash`.

use super::arguments;
use super::arguments::Shape;
use super::target::Target;
use crate::amqp091::{Property, Table};
use crate::log::Message;
use crate::{Code, Fault, Name};
use xxhash_rust::xxh3::xxh3_64;

const WEIGHT_MAX: u32 = 1_000_000;

#[derive(Clone, Debug)]
pub(super) struct Buckets {
    hashed: Hashed,
    /// In the order of their first bindings, each with as many buckets as that binding's key says.
    pub targets: Vec<(Target, u32)>,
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
        Ok(Self { hashed, targets: Vec::new() })
    }

    pub fn reads_properties(&self) -> bool {
        self.hashed != Hashed::RoutingKey
    }

    pub fn add(&mut self, target: &Target, key: &Name) -> Result<(), Fault> {
        let weight = key.to_text().parse().ok().filter(|weight| (1..=WEIGHT_MAX).contains(weight));
        let weight = weight.ok_or_else(|| {
            Code::PreconditionFailed
                .because(format!("the binding key must be an integer from 1 to {WEIGHT_MAX}, not '{key}'"))
        })?;
        if self.targets.iter().all(|(known, _)| known != target) {
            self.targets.push((target.clone(), weight));
        }
        Ok(())
    }

    pub fn remove(&mut self, target: &Target) {
        self.targets.retain(|(known, _)| known != target);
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
        let total = self.targets.iter().map(|(_, weight)| u64::from(*weight)).sum();
        let (bucket, mut end) = (jump(xxh3_64(hashed.unwrap_or_default()), total), 0);
        let owner = self.targets.iter().find(|(_, weight)| {
            end += u64::from(*weight);
            bucket < end
        });
        owner.map(|(target, _)| target)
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
