//! What is changed of a stored message on its way to a client.

use crate::content::parse;
use bytes::Bytes;
use lockstep_protocol::Name;
use lockstep_protocol::amqp091::Table;
use lockstep_protocol::log::DELIVERY_COUNT_HEADER as COUNT;

/// Without its `BCC`, and with the count if there is one to show.
#[inline]
pub(crate) fn present(stored: Bytes, count: Option<u32>) -> Bytes {
    let message = parse(&stored);
    if count.is_none() && !message.has_copies() {
        return stored;
    }
    let is_shown = |name: &[u8]| name != b"BCC" && (count.is_none() || name != COUNT.as_bytes());
    let headers: Table = message.parsed_properties().headers().iter().filter(|(name, _)| is_shown(name)).collect();
    message
        .with_headers(&count.into_iter().fold(headers, |headers, count| headers.with_integer(COUNT, count.into())))
        .into()
}

/// The exchange and the routing key.
pub(super) fn address(stored: &[u8]) -> (Name, Name) {
    let message = parse(stored);
    (message.exchange.into(), message.routing_key.into())
}
