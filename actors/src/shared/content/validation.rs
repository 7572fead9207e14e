//! Validates a message before it enters the log.

use lockstep_protocol::limits::TTL_MILLIS_MAX;
use lockstep_protocol::message::{Properties, Property, check_scheduling, parse_expiration};
use lockstep_protocol::{Cause, Fault, Name};

#[inline]
pub(crate) fn validate_sender(
    properties: &Properties,
    own: &Name,
    may_impersonate: impl Fn() -> bool,
) -> Result<(), Fault> {
    match properties.get(Property::UserId).filter(|user| **user != **own && !may_impersonate()).map(Name::from) {
        Some(user) => refuse(format!("user_id property set to '{user}' but authenticated user was '{own}'")),
        None => Ok(()),
    }
}

#[inline]
pub(crate) fn validate_message(body_bytes_max: usize, properties: &Properties, body_len: u64) -> Result<(), Fault> {
    validate_content(body_bytes_max, properties, body_len)?;
    check_scheduling(properties.headers())?;
    let mut copy_keys = properties.headers().iter().filter(|(name, _)| matches!(*name, b"CC" | b"BCC"));
    let Some((name, value)) = copy_keys.find(|(_, value)| value.as_array().is_none()) else { return Ok(()) };
    refuse(format!("invalid message: header '{}' must be an array, not {value}", Name::from(name)))
}

#[inline]
pub(crate) fn validate_content(body_bytes_max: usize, properties: &Properties, body_len: u64) -> Result<(), Fault> {
    if body_len > body_bytes_max as u64 {
        return refuse(format!("message size {body_len} is larger than configured max size {body_bytes_max}"));
    }
    if let Some(text) = properties.get(Property::Expiration).filter(|text| parse_expiration(text).is_none()) {
        let text = Name::from(text);
        return refuse(format!("invalid expiration '{text}': expected milliseconds, from 0 to {TTL_MILLIS_MAX}"));
    }
    Ok(())
}

fn refuse(cause: String) -> Result<(), Fault> {
    Err(Cause::PreconditionFailed.because(cause))
}
