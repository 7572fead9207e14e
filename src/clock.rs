//! The wall clock.

use std::time::SystemTime;

/// The milliseconds since 1970.
pub(crate) fn wall_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
