//! What is checked of one client's messages.

use super::Client;
use crate::content::{vet_content, vet_message, vet_sender};
use lockstep_protocol::Fault;
use lockstep_protocol::amqp091::Properties;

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
