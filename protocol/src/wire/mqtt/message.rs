//! MQTT's messages as stored ones, and back. What RabbitMQ converts has the same place here.

use super::packet::Publish;
use super::properties::{PropertyValue, is_string, property::*};
use super::writer::Writer;
use super::{Failure, Reason};
use crate::Fault;
use crate::archive::put_long_with;
use crate::limits::TTL_MILLIS_MAX;
use crate::log::PublishDraft;
use crate::message::{Message, Properties, Property, Table, Value, parse_expiration};
use crate::topic::{QOS_HEADER, RETAIN_HEADER, TOPIC_EXCHANGE, is_topic, key_of, topic_of};

const REPLY_TOPIC_HEADER: &str = "x-opt-reply-to-topic";
/// These hold what does not fit the property or the header that it would otherwise be.
const CORRELATION_HEADER: &str = "x-correlation-id";
const CONTENT_TYPE_HEADER: &str = "x-mqtt-content-type";
const USER_PROPERTY_HEADER: &str = "x-mqtt-user-property";
const FORMAT_HEADER: &str = "x-mqtt-payload-format";
/// When the message expires, in milliseconds since 1970, since a receiver is told how much time is left.
const EXPIRES_HEADER: &str = "x-mqtt-expires-at";
/// The publisher's client id, which is there only if one of its subscriptions leaves out its own messages.
const CLIENT_HEADER: &str = "x-mqtt-client-id";

/// The headers have to fit in a frame of AMQP 0-9-1, with a dead letter's history.
const HEADER_BYTES_MAX: usize = crate::limits::SECTION_BYTES_MAX;

/// Whether a header of this name is the broker's, or changes where the message goes.
fn is_reserved(name: &[u8]) -> bool {
    name.starts_with(b"x-mqtt-")
        || [REPLY_TOPIC_HEADER, CORRELATION_HEADER, "CC", "BCC"].iter().any(|it| it.as_bytes() == name)
}

/// What is stored with a message that its PUBLISH does not say.
#[derive(Clone, Copy, Default)]
pub struct Origin<'a> {
    pub client: Option<&'a [u8]>,
    /// The time of publishing, which a will does not have yet.
    pub wall_millis: Option<u64>,
}

impl Publish<'_> {
    /// Writes the publish record, unless `validate` refuses the message.
    #[inline]
    pub fn put_record(
        &self,
        out: &mut Vec<u8>,
        origin: Origin,
        validate: impl FnOnce(&Properties, u64) -> Result<(), Fault>,
    ) -> Result<(), Failure> {
        if !is_topic(self.topic) {
            return Err(Reason::INVALID_TOPIC.because("a topic has 1 to 255 bytes, and no wildcard"));
        }
        let (mode, mut expiration) = ([if self.qos == 0 { 1 } else { 2 }], None);
        let (mut properties, mut headers) = (Properties::default(), Table::default());
        let fits = |bytes: &[u8]| bytes.len() <= u8::MAX.into() && str::from_utf8(bytes).is_ok();
        for property in self.properties.iter() {
            use PropertyValue::*;
            match property {
                (PAYLOAD_FORMAT, Number(format)) => headers = headers.with_integer(FORMAT_HEADER, format.into()),
                (MESSAGE_EXPIRY, Number(seconds)) => expiration = Some(TTL_MILLIS_MAX.min(1000 * u64::from(seconds))),
                (CONTENT_TYPE, Bytes(text)) if fits(text) => {
                    properties = properties.with(Property::ContentType, Some(text))
                }
                (CONTENT_TYPE, Bytes(text)) => headers = headers.with_string(CONTENT_TYPE_HEADER, text),
                (CORRELATION_DATA, Bytes(id)) if fits(id) => {
                    properties = properties.with(Property::CorrelationId, Some(id))
                }
                (CORRELATION_DATA, Bytes(id)) => headers = headers.with(CORRELATION_HEADER, Value::of(b'x', id)),
                (RESPONSE_TOPIC, Bytes(topic)) if is_topic(topic) => {
                    headers = headers.with_string(REPLY_TOPIC_HEADER, key_of(topic))
                }
                (RESPONSE_TOPIC, _) => {
                    return Err(Reason::PROTOCOL_ERROR.because("a response topic has 1 to 255 bytes, and no wildcard"));
                }
                (_, Pair(name, value)) if fits(name) && !is_reserved(name) => {
                    headers = headers.with(name, Value::string(value))
                }
                (_, Pair(name, value)) => {
                    headers = headers.with_array(USER_PROPERTY_HEADER, [name, value].map(Value::string))
                }
                _ => {}
            }
        }
        if self.qos == 2 {
            headers = headers.with_integer(QOS_HEADER, 2);
        }
        if self.retain {
            headers = headers.with_bool(RETAIN_HEADER, true);
        }
        if let Some(client) = origin.client {
            headers = headers.with_string(CLIENT_HEADER, client);
        }
        if let Some((millis, now)) = expiration.zip(origin.wall_millis) {
            headers = headers.with_integer(EXPIRES_HEADER, (now + millis) as i64);
        }
        let (expiration, headers) = (expiration.map(|millis| millis.to_string()), headers.view().as_bytes());
        if headers.len() > HEADER_BYTES_MAX {
            return Err(
                Reason::TOO_LARGE.because(format!("its properties come to over {HEADER_BYTES_MAX} bytes as headers"))
            );
        }
        let properties = properties
            .with(Property::DeliveryMode, Some(&mode))
            .with(Property::Expiration, expiration.as_ref().map(String::as_bytes))
            .with(Property::Headers, Some(headers).filter(|it| !it.is_empty()));
        validate(&properties, self.payload.len() as u64)
            .map_err(|it| Reason::IMPLEMENTATION_SPECIFIC.because(it.text))?;
        let draft = PublishDraft::begin(out, false, TOPIC_EXCHANGE.as_bytes(), &key_of(self.topic));
        put_long_with(out, |out| properties.write(out));
        out.extend_from_slice(self.payload);
        draft.finish(out);
        Ok(())
    }
}

/// A stored message as MQTT sees it.
pub struct Departure<'a> {
    properties: Properties<'a>,
    pub qos: u8,
    pub retain: bool,
    pub publisher: Option<&'a [u8]>,
}

impl<'a> Departure<'a> {
    /// A message of another protocol has QoS 1 if it is persistent, and otherwise QoS 0.
    #[inline]
    pub fn of(message: &Message<'a>) -> Self {
        let properties = message.parsed_properties();
        let qos = u8::from(properties.get(Property::DeliveryMode) == Some(&[2]));
        let mut departure = Self { properties, qos, retain: false, publisher: None };
        for (name, value) in properties.headers().iter() {
            match str::from_utf8(name) {
                Ok(QOS_HEADER) if let Some(qos @ 0..=2) = value.as_number() => departure.qos = qos as u8,
                Ok(RETAIN_HEADER) => departure.retain = value.as_bool() == Some(true),
                Ok(CLIENT_HEADER) => departure.publisher = value.as_string(),
                _ => {}
            }
        }
        departure
    }

    /// The milliseconds until the message expires, if it does.
    pub fn time_left(&self, wall_millis: impl Fn() -> u64) -> Option<u64> {
        let millis = parse_expiration(self.properties.get(Property::Expiration)?)?;
        let end = self.properties.headers().get(EXPIRES_HEADER).and_then(Value::as_integer);
        Some(end.map_or(millis, |end| (end as u64).saturating_sub(wall_millis()).min(millis)))
    }

    /// Whether it has waited for longer than its Message Expiry Interval. One of zero allows a delivery at once.
    pub fn has_expired(&self, wall_millis: impl Fn() -> u64) -> bool {
        self.time_left(wall_millis) == Some(0) && self.properties.get(Property::Expiration) != Some(b"0")
    }

    /// Writes the properties that came with the message. A header that no property can hold is left out.
    pub fn put_properties(&self, out: &mut Writer, wall_millis: impl Fn() -> u64) {
        let (properties, headers) = (&self.properties, self.properties.headers());
        let either = |property, header| properties.get(property).or_else(|| Some(headers.get(header)?.as_bytes()));
        if let Some(left) = self.time_left(wall_millis) {
            out.u8(MESSAGE_EXPIRY).u32(left.div_ceil(1000) as u32);
        }
        if let Some(format @ 0..=1) = headers.get(FORMAT_HEADER).and_then(Value::as_integer) {
            out.u8(PAYLOAD_FORMAT).u8(format as u8);
        }
        if let Some(text) = either(Property::ContentType, CONTENT_TYPE_HEADER).filter(|it| is_string(it)) {
            out.u8(CONTENT_TYPE).bytes(text);
        }
        if let Some(id) = either(Property::CorrelationId, CORRELATION_HEADER).filter(|it| it.len() <= u16::MAX.into()) {
            out.u8(CORRELATION_DATA).bytes(id);
        }
        if let Some(topic) =
            headers.get(REPLY_TOPIC_HEADER).and_then(Value::as_string).map(topic_of).filter(|it| is_topic(it))
        {
            out.u8(RESPONSE_TOPIC).bytes(&topic);
        }
        for (name, value) in headers.iter() {
            let mut put = |name: &[u8], value: &[u8]| {
                if is_string(name) && is_string(value) {
                    out.u8(USER_PROPERTY).bytes(name).bytes(value);
                }
            };
            if name == USER_PROPERTY_HEADER.as_bytes()
                && let Some(mut pair) = value.as_array()
                && let Some((name, value)) = pair.next().zip(pair.next())
            {
                put(name.as_bytes(), value.as_bytes());
            } else if is_reserved(name) {
                continue;
            } else if let Some(text) = value.as_string() {
                put(name, text);
            } else if value.as_integer().is_some() || value.as_bool().is_some() {
                put(name, value.to_string().as_bytes());
            }
        }
    }
}
