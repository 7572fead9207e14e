//! Matching a message's headers against a binding's.

use crate::amqp091::TableRef;
use crate::{Code, Fault};

/// A headers binding's `x-match`.
pub(super) struct HeadersMode {
    any: bool,
    with_x: bool,
}

impl HeadersMode {
    pub fn of(arguments: TableRef) -> Result<Self, Fault> {
        let Some(value) = arguments.get("x-match") else { return Ok(Self { any: false, with_x: false }) };
        match value.as_string() {
            Some(mode @ (b"all" | b"any" | b"all-with-x" | b"any-with-x")) => {
                Ok(Self { any: mode.starts_with(b"any"), with_x: mode.ends_with(b"x") })
            }
            _ => Err(Code::PreconditionFailed
                .because(format!("invalid x-match {value}; expected all, any, all-with-x or any-with-x"))),
        }
    }
}

pub(super) fn headers_match(wanted: TableRef, headers: TableRef) -> bool {
    let Ok(mode) = HeadersMode::of(wanted) else { return false };
    let mut results = wanted
        .iter()
        .filter(|(name, _)| *name != b"x-match" && (mode.with_x || !name.starts_with(b"x-")))
        .map(|(name, value)| headers.get(name).is_some_and(|found| value.is_void() || value.equivalent(found)));
    if mode.any { results.any(|matched| matched) } else { results.all(|matched| matched) }
}
