//! A publish, as a plugin sees it.

use super::access::Principal;
use super::hook_queue::Item;
use crate::shared::content::{Error, Message, parse};
use bytes::Bytes;
use std::borrow::Cow;
use std::sync::Arc;

/// A message on its way to the log. The methods of its [`Message`] can be called on it too.
#[derive(Debug)]
pub struct Publish {
    principal: Arc<Principal>,
    stored: Bytes,
    message: Message,
    /// The exchange and the key, if they have been changed.
    address: Option<(String, String)>,
    is_changed: bool,
    refusal: Option<String>,
    place: usize,
}

impl Publish {
    pub(crate) fn new(principal: Arc<Principal>, stored: Bytes) -> Self {
        let message = Message::stored_in(&stored, &parse(&stored));
        Self { principal, stored, message, address: None, is_changed: false, refusal: None, place: 0 }
    }

    /// Fails with what to tell the publisher, if the plugin has refused the message.
    pub(crate) fn verdict(&self, plugin: &str) -> Result<(), String> {
        let cause = |reason: &str| {
            format!("the plugin '{plugin}' refused the message: {}", lockstep_protocol::Name::from(reason))
        };
        self.refusal.as_deref().map_or(Ok(()), |reason| Err(cause(reason)))
    }

    /// The name under which the client logged in. The embedding application and plugins have none.
    pub fn user(&self) -> Option<&str> {
        self.remote().map(|_| &*self.principal.user)
    }

    /// Where the client connected from, as in its [`Login`](super::Login).
    pub fn remote(&self) -> Option<std::net::SocketAddr> {
        self.principal.remote
    }

    /// The virtual host to which the message is published.
    pub fn virtual_host(&self) -> &str {
        &self.principal.virtual_host
    }

    /// The exchange to which the message is published.
    pub fn exchange(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.address().0)
    }

    /// The routing key with which the message is published.
    pub fn routing_key(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.address().1)
    }

    /// The body and the properties.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Replaces the message: `publish.change(|message| message.with_header("seen", true))`.
    ///
    /// If the result is past one of the broker's limits, the publish is refused.
    pub fn change(&mut self, change: impl FnOnce(Message) -> Message) {
        (self.message, self.is_changed) = (change(self.message.clone()), true);
    }

    /// Changes the message's exchange and key. The user needs no permission for these, but the exchange has to exist.
    pub fn redirect(&mut self, exchange: impl Into<String>, routing_key: impl Into<String>) {
        self.address = Some((exchange.into(), routing_key.into()));
    }

    /// Refuses the message. It is nacked or, if its channel takes no confirms, the channel is closed with the reason.
    pub fn refuse(&mut self, reason: impl Into<String>) {
        self.refusal = Some(reason.into());
    }

    /// The message as it is now to be stored.
    pub(crate) fn into_stored(self, body_bytes_max: usize) -> Result<Bytes, Error> {
        if !self.is_changed && self.address.is_none() {
            return Ok(self.stored);
        }
        let (exchange, routing_key) = self.address();
        Ok(self.message.stored(&self.message.addressed(body_bytes_max, exchange, routing_key)?).into())
    }

    fn address(&self) -> (&[u8], &[u8]) {
        match &self.address {
            Some((exchange, key)) => (exchange.as_bytes(), key.as_bytes()),
            None => (parse(&self.stored).exchange, parse(&self.stored).routing_key),
        }
    }
}

impl std::ops::Deref for Publish {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl Item for Publish {
    fn place(&mut self) -> &mut usize {
        &mut self.place
    }
}
