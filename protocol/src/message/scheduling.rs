//! The headers that say when a message may be delivered.

use crate::limits::TTL_MILLIS_MAX;
use crate::message::{TableRef, Value};
use crate::{Cause, Fault};
use rkyv::{Archive, Deserialize, Serialize};
use std::num::NonZeroU64;
use xxhash_rust::xxh3::xxh3_64;

pub const DELAY_HEADER: &str = "x-delay";
pub const GROUP_HEADER: &str = "x-group-id";

/// The hash of a message group's id. Two groups that share one only take turns.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupKey(NonZeroU64);

impl GroupKey {
    /// A number is the same id as its digits. An empty id, or one of another type, is none.
    pub fn of(id: Value) -> Option<Self> {
        let hash = match id.as_string() {
            Some([]) => return None,
            Some(text) => xxh3_64(text),
            None => xxh3_64(id.as_number()?.to_string().as_bytes()),
        };
        Some(Self(NonZeroU64::new(hash).unwrap_or(NonZeroU64::MIN)))
    }
}

/// The delay in milliseconds. As with RabbitMQ's plugin, a value that is no usable delay is not an error.
///
/// That plugin hands a message on with its delay negated, which says that it has waited.
pub fn parse_delay(value: Value, version: u32) -> Option<u64> {
    let millis = match version {
        ..2 => u64::try_from(value.as_number()?).ok()?,
        _ => value.as_number().or(value.as_float().map(|millis| millis as i64))?.max(0) as u64,
    };
    Some(millis).filter(|millis| *millis <= TTL_MILLIS_MAX)
}

/// A header with no value counts as absent.
#[inline]
pub fn check_scheduling(headers: TableRef) -> Result<(), Fault> {
    let is_group = |(name, value): &(&[u8], Value)| *name == GROUP_HEADER.as_bytes() && !value.is_void();
    match headers.iter().filter(is_group).find(|(_, value)| value.as_string().is_none() && value.as_number().is_none())
    {
        Some((_, value)) => Err(Cause::PreconditionFailed
            .because(format!("invalid header '{GROUP_HEADER}': expected a string or an integer, got {value}"))),
        None => Ok(()),
    }
}

/// The milliseconds in an age such as `7D`: a number, and one of the units `Y`, `M`, `D`, `h`, `m` and `s`.
pub fn parse_age(text: &[u8]) -> Option<u64> {
    const DAY: u64 = 24 * 60 * 60;
    let units = [(b'Y', 365 * DAY), (b'M', 30 * DAY), (b'D', DAY), (b'h', 60 * 60), (b'm', 60), (b's', 1)];
    let (unit, number) = text.split_last()?;
    let (_, seconds) = units.into_iter().find(|(known, _)| known == unit)?;
    std::str::from_utf8(number).ok()?.parse::<u64>().ok()?.checked_mul(seconds * 1000)
}
