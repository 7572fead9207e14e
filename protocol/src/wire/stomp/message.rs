//! A SEND as a stored message, and a stored message as a MESSAGE. The headers have RabbitMQ's names.

use super::destination::{Destination, destination_of, reply_destination};
use super::frame::{Frame, Writer};
use crate::archive::put_long_with;
use crate::log::PublishDraft;
use crate::message::{Message, Properties, Property, Table, Value};
use crate::{Cause, Fault};

const TEXT_PROPERTIES: [(&str, Property); 8] = [
    ("content-type", Property::ContentType),
    ("content-encoding", Property::ContentEncoding),
    ("correlation-id", Property::CorrelationId),
    ("expiration", Property::Expiration),
    ("amqp-message-id", Property::MessageId),
    ("type", Property::Kind),
    ("user-id", Property::UserId),
    ("app-id", Property::AppId),
];

/// The headers that are about a frame, or are properties that are not plain text.
const OWN_HEADERS: [&str; 12] = [
    "destination",
    "content-length",
    "receipt",
    "transaction",
    "message-id",
    "subscription",
    "ack",
    "redelivered",
    "persistent",
    "priority",
    "timestamp",
    "reply-to",
];

fn is_users(name: &[u8]) -> bool {
    !OWN_HEADERS.iter().chain(TEXT_PROPERTIES.iter().map(|(name, _)| name)).any(|own| own.as_bytes() == name)
}

/// Writes the publish record of a SEND, unless `validate` refuses the message.
pub fn put_send(
    out: &mut Vec<u8>,
    frame: &Frame,
    (destination, reply_to): (&Destination, Option<&[u8]>),
    validate: impl FnOnce(&Properties, u64) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if frame.headers().any(|(name, _)| name.len() > u8::MAX.into()) {
        return Err(Cause::SyntaxError.because("the name of a header has more than 255 bytes"));
    }
    let headers: Table =
        frame.headers().filter(|(name, _)| is_users(name)).map(|(name, it)| (name, Value::string(it))).collect();
    let (priority, timestamp) =
        (frame.number("priority")?.map(u8::to_be_bytes), frame.number("timestamp")?.map(u64::to_be_bytes));
    let mut properties = Properties::default()
        .with(Property::Headers, Some(headers.view().as_bytes()).filter(|it| !it.is_empty()))
        .with(Property::DeliveryMode, (frame.flag("persistent")? == Some(true)).then_some(&[2]))
        .with(Property::Priority, priority.as_ref().map(|it| &it[..]))
        .with(Property::Timestamp, timestamp.as_ref().map(|it| &it[..]))
        .with(Property::ReplyTo, reply_to);
    for (name, property) in TEXT_PROPERTIES {
        properties = properties.with(property, frame.short(name)?);
    }
    validate(&properties, frame.body.len() as u64)?;
    let (exchange, key) = destination.address();
    // A connection declares such a queue only once, and has to learn if it has been deleted since.
    let draft = PublishDraft::begin(out, matches!(destination, Destination::Queue(_)), exchange, key);
    put_long_with(out, |out| properties.write(out));
    out.extend_from_slice(frame.body);
    draft.finish(out);
    Ok(())
}

impl Writer<'_> {
    /// Writes a stored message's headers and body, and ends the frame. A table or an array has no form here.
    pub fn finish_message(&mut self, message: &Message) {
        let properties = message.parsed_properties();
        self.header("destination", destination_of(message.exchange, message.routing_key));
        for (name, value) in TEXT_PROPERTIES.iter().filter_map(|(name, it)| Some((name, properties.get(*it)?))) {
            self.header(name, value);
        }
        for (name, property) in [("priority", Property::Priority), ("timestamp", Property::Timestamp)] {
            if let Some(bytes) = properties.get(property) {
                self.header(name, bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)).to_string());
            }
        }
        if properties.get(Property::DeliveryMode) == Some(&[2]) {
            self.header("persistent", "true");
        }
        if let Some(reply_to) = properties.get(Property::ReplyTo) {
            self.header("reply-to", reply_destination(reply_to));
        }
        for (name, value) in properties.headers().iter().filter(|(name, _)| is_users(name)) {
            if let Some(text) = value.as_string() {
                self.header(name, text);
            } else if value.as_integer().is_some() || value.as_bool().is_some() {
                self.header(name, value.to_string());
            }
        }
        self.finish(crate::wire::amqp10::plain_body(message));
    }
}
