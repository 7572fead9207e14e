//! The headers that say when a message may be delivered.

use crate::amqp091::{TableRef, Value};
use crate::limits::TTL_MILLIS_MAX;
use crate::{Code, Fault};
use rkyv::{Archive, Deserialize, Serialize};
use std::num::NonZeroU64;
use xxhash_rust::xxh3::xxh3_64;

pub const DELAY_HEADER: &str = "x-delay";
pub const GROUP_HEADER: &str = "x-group-id";

/// The hash of a group's id. Two groups that share one only take turns.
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

/// In milliseconds, if it is a delay that is allowed.
pub fn parse_delay(value: Value) -> Option<u64> {
    u64::try_from(value.as_number()?).ok().filter(|millis| *millis <= TTL_MILLIS_MAX)
}

/// A header with no value counts as absent.
#[inline]
pub fn check_scheduling(headers: TableRef) -> Result<(), Fault> {
    for (name, value) in headers.iter().filter(|(_, value)| !value.is_void()) {
        let (name, expected) = if name == DELAY_HEADER.as_bytes() && parse_delay(value).is_none() {
            (DELAY_HEADER, format!("whole milliseconds, from 0 to {TTL_MILLIS_MAX}"))
        } else if name == GROUP_HEADER.as_bytes() && value.as_string().is_none() && value.as_number().is_none() {
            (GROUP_HEADER, "a string or an integer".into())
        } else {
            continue;
        };
        return Err(
            Code::PreconditionFailed.because(format!("invalid header '{name}': expected {expected}, got {value}"))
        );
    }
    Ok(())
}
