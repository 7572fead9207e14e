//! A message, as an application builds and reads it.

use super::error::Error;
use super::validation::validate_message;
use super::value::Value;
use super::{fields_of, parse, short};
use bytes::Bytes;
use lockstep_protocol::log::put_publish;
use lockstep_protocol::message as stored;
use lockstep_protocol::message::{Past, Properties, Property, Table, parse_expiration};
use lockstep_protocol::wire::amqp10::put_changed;
use std::time::Duration;

/// The limit on a message's properties. AMQP sends them in one frame, and every client takes a frame of this size.
const PROPERTY_BYTES_MAX: usize = 127 << 10;

/// A body with its properties. Strings, byte vectors and [`Bytes`] convert into one. Cloning it is cheap.
///
/// A property that is too long is reported when the message is published. A message that came by AMQP 1.0 keeps all its
/// sections when it is published again, unless it has been given another body, type or app-id.
#[derive(Clone, Debug)]
pub struct Message {
    properties: Bytes,
    body: Bytes,
    /// The stored message that this was read from, if that came by AMQP 1.0.
    source: Option<Bytes>,
    is_mandatory: bool,
    mistake: Option<Box<Error>>,
}

macro_rules! text_properties {
    ($($property:ident $text:literal $get:ident $set:ident;)*) => {$(
        #[doc = concat!("The `", $text, "` property, if it is there and is UTF-8.")]
        pub fn $get(&self) -> Option<&str> {
            std::str::from_utf8(self.parsed().get(Property::$property)?).ok()
        }

        #[doc = concat!("Sets the `", $text, "` property, which holds up to 255 bytes.")]
        #[must_use]
        pub fn $set(self, text: &str) -> Self {
            self.with(Property::$property, short($text, text))
        }
    )*};
}

impl Message {
    /// A message with no properties.
    pub fn new(body: impl Into<Bytes>) -> Self {
        Self {
            properties: Bytes::from_static(&[0, 0]),
            body: body.into(),
            source: None,
            is_mandatory: false,
            mistake: None,
        }
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// Replaces the body, and keeps the properties.
    #[must_use]
    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Makes the message's confirm fail with [`Error::Unroutable`] if no queue takes it. A transaction ignores this.
    #[must_use]
    pub fn mandatory(self) -> Self {
        Self { is_mandatory: true, ..self }
    }

    /// The header of this name, if there is one.
    pub fn header(&self, name: &str) -> Option<Value> {
        self.parsed().headers().get(name).map(Value::read)
    }

    /// All the headers, in order.
    pub fn headers(&self) -> Vec<(String, Value)> {
        fields_of(self.parsed().headers())
    }

    /// Sets a header.
    #[must_use]
    pub fn with_header(self, name: &str, value: impl Into<Value>) -> Self {
        let headers = value.into().set_in(self.parsed().headers(), name);
        self.with(Property::Headers, headers.as_ref().map(|headers| headers.view().as_bytes()).map_err(Error::clone))
    }

    /// Removes a header.
    #[must_use]
    pub fn without_header(self, name: &str) -> Self {
        let others: Table = self.parsed().headers().iter().filter(|(other, _)| *other != name.as_bytes()).collect();
        self.with(Property::Headers, Ok(others.view().as_bytes()))
    }

    /// The priority, which is zero if there is none.
    pub fn priority(&self) -> u8 {
        self.parsed().get(Property::Priority).map_or(0, |priority| priority[0])
    }

    /// Sets the priority.
    #[must_use]
    pub fn with_priority(self, priority: u8) -> Self {
        self.with(Property::Priority, Ok(&[priority]))
    }

    /// Sets how long the message may wait in a queue: its `expiration`.
    #[must_use]
    pub fn with_ttl(self, ttl: Duration) -> Self {
        self.with(Property::Expiration, Ok(ttl.as_millis().to_string().as_bytes()))
    }

    /// How long the message may wait in a queue.
    pub fn ttl(&self) -> Option<Duration> {
        parse_expiration(self.parsed().get(Property::Expiration)?).map(Duration::from_millis)
    }

    /// Keeps the message from being delivered for this long: its `x-delay` header.
    #[must_use]
    pub fn with_delay(self, delay: Duration) -> Self {
        self.with_header(stored::DELAY_HEADER, i64::try_from(delay.as_nanos().div_ceil(1_000_000)).unwrap_or(i64::MAX))
    }

    /// Sets the `x-group-id` header. The messages of one message group are delivered in order, and one at a time.
    #[must_use]
    pub fn with_group(self, id: &str) -> Self {
        self.with_header(stored::GROUP_HEADER, id)
    }

    /// The `timestamp` property, in seconds since 1970.
    pub fn timestamp(&self) -> Option<u64> {
        self.parsed().get(Property::Timestamp)?.try_into().ok().map(u64::from_be_bytes)
    }

    /// Sets the `timestamp` property.
    #[must_use]
    pub fn with_timestamp(self, seconds: u64) -> Self {
        self.with(Property::Timestamp, Ok(&seconds.to_be_bytes()))
    }

    text_properties! {
        ContentType "content-type" content_type with_content_type;
        ContentEncoding "content-encoding" content_encoding with_content_encoding;
        CorrelationId "correlation-id" correlation_id with_correlation_id;
        ReplyTo "reply-to" reply_to with_reply_to;
        MessageId "message-id" message_id with_message_id;
        Kind "type" kind with_kind;
        UserId "user-id" user_id with_user_id;
        AppId "app-id" app_id with_app_id;
    }

    fn parsed(&self) -> Properties<'_> {
        Properties::parse(&self.properties).unwrap_or_default()
    }

    fn with(self, property: Property, value: Result<&[u8], Error>) -> Self {
        match value {
            Ok(value) => Self { properties: self.parsed().with(property, Some(value)).to_bytes().into(), ..self },
            Err(mistake) => Self { mistake: Some(mistake.into()), ..self },
        }
    }

    pub(crate) fn stored_in(stored: &Bytes, parsed: &stored::Message) -> Self {
        let source = parsed.original.map(|_| stored.clone());
        Self { properties: stored.slice_ref(parsed.properties), source, ..Self::new(stored.slice_ref(parsed.body)) }
    }

    /// Validates the message, and returns a function that writes its publish record.
    pub(crate) fn record<'a>(
        &'a self,
        body_bytes_max: usize,
        exchange: &'a str,
        key: &'a str,
        may_return: bool,
    ) -> Result<impl FnOnce(&mut Vec<u8>) + use<'a>, Error> {
        let message = self.addressed(body_bytes_max, exchange.as_bytes(), key.as_bytes())?;
        Ok(move |out: &mut Vec<u8>| {
            let whole = self.source.is_some().then(|| self.stored(&message));
            put_publish(out, self.is_mandatory && may_return, &whole.as_deref().map_or(message, parse))
        })
    }

    /// The bytes of what [`Self::addressed`] has returned, with what is kept of an AMQP 1.0 message.
    pub(crate) fn stored(&self, addressed: &stored::Message) -> Vec<u8> {
        let mut out = Vec::new();
        put_changed(&mut out, &self.source.as_deref().map_or(*addressed, parse), addressed);
        out
    }

    /// Validates the message as if it had come over a socket, and returns it in its stored form.
    pub(crate) fn addressed<'a>(
        &'a self,
        body_bytes_max: usize,
        exchange: &'a [u8],
        key: &'a [u8],
    ) -> Result<stored::Message<'a>, Error> {
        if let Some(mistake) = &self.mistake {
            return Err(Error::clone(mistake));
        }
        if self.properties.len() > PROPERTY_BYTES_MAX {
            let cause = format!("the properties are larger than the limit of {PROPERTY_BYTES_MAX} bytes");
            return Err(Error::Invalid(cause));
        }
        // The application is trusted with any user-id, so that it can pass a client's message on.
        validate_message(body_bytes_max, &self.parsed(), self.body.len() as u64).map_err(Error::of)?;
        let (exchange, routing_key) = (short("the exchange's name", exchange)?, short("the routing key", key)?);
        let (properties, body) = (&self.properties, &self.body);
        Ok(stored::Message { past: Past::None, exchange, routing_key, properties, body, original: None })
    }
}

macro_rules! bodies {
    ($($type:ty),*) => {$(
        impl From<$type> for Message {
            fn from(body: $type) -> Self {
                Self::new(body)
            }
        }
    )*};
}

bodies!(Bytes, String, Vec<u8>);

impl From<&[u8]> for Message {
    fn from(body: &[u8]) -> Self {
        Self::new(Bytes::copy_from_slice(body))
    }
}

impl From<&str> for Message {
    fn from(body: &str) -> Self {
        body.as_bytes().into()
    }
}
