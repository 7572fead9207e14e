//! What is checked of a message before it enters the log.

use super::Client;
use crate::Settings;
use lockstep_protocol::amqp091::{Properties, Property, parse_expiration};
use lockstep_protocol::limits::TTL_MILLIS_MAX;
use lockstep_protocol::{Code, Fault, Name, log::check_scheduling};

impl Client {
    /// Only a connection from within the node has no user.
    pub(super) fn may_impersonate(&self) -> bool {
        self.rights().map_or(self.login.user.is_empty(), |rights| rights.may_impersonate())
    }

    #[inline]
    pub fn vet(&self, properties: &Properties, body_len: u64) -> Result<(), Fault> {
        // A link cannot mend what another broker has let in, and the machine ignores a header that it cannot read.
        let vet = if self.login.is_link { vet_content } else { vet_message };
        vet(&self.context.settings, properties, body_len)?;
        vet_sender(properties, &self.login.user, || self.may_impersonate())
    }
}

#[inline]
pub(crate) fn vet_sender(properties: &Properties, own: &Name, may_impersonate: impl Fn() -> bool) -> Result<(), Fault> {
    match properties.get(Property::UserId).filter(|user| **user != **own && !may_impersonate()).map(Name::from) {
        Some(user) => refuse(format!("user_id property set to '{user}' but authenticated user was '{own}'")),
        None => Ok(()),
    }
}

#[inline]
pub(crate) fn vet_message(settings: &Settings, properties: &Properties, body_len: u64) -> Result<(), Fault> {
    vet_content(settings, properties, body_len)?;
    check_scheduling(properties.headers())?;
    match properties
        .headers()
        .iter()
        .find(|(name, value)| matches!(*name, b"CC" | b"BCC") && value.as_array().is_none())
    {
        Some((name, value)) => {
            refuse(format!("invalid message: header '{}' must be an array, not {value}", Name::from(name)))
        }
        None => Ok(()),
    }
}

#[inline]
fn vet_content(settings: &Settings, properties: &Properties, body_len: u64) -> Result<(), Fault> {
    let limit = settings.message_bytes_max;
    if body_len > limit as u64 {
        return refuse(format!("message size {body_len} is larger than configured max size {limit}"));
    }
    if let Some(text) = properties.get(Property::Expiration).filter(|text| parse_expiration(text).is_none()) {
        return refuse(format!(
            "invalid expiration '{}': expected milliseconds, from 0 to {TTL_MILLIS_MAX}",
            Name::from(text)
        ));
    }
    Ok(())
}

fn refuse(cause: String) -> Result<(), Fault> {
    Err(Code::PreconditionFailed.because(cause))
}
