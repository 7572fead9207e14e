//! What a selector can name in a message. One that came by AMQP 1.0 is read as it was sent.

use super::Dialect;
use crate::Name;
use crate::message::{self, GROUP_HEADER, Message, Properties, Property};
use crate::wire::amqp10::{DEFAULT_PRIORITY, Sections, Value};
use std::cell::OnceCell;
use xxhash_rust::xxh3::xxh3_64;

/// The fields of AMQP 1.0's properties section, in order.
pub const PROPERTY_NAMES: [&str; 13] = [
    "message_id",
    "user_id",
    "to",
    "subject",
    "reply_to",
    "correlation_id",
    "content_type",
    "content_encoding",
    "absolute_expiry_time",
    "creation_time",
    "group_id",
    "group_sequence",
    "reply_to_group_id",
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    /// An application property, a header or an annotation.
    Named(Name),
    /// One of [`PROPERTY_NAMES`], by its position.
    Property(usize),
    Priority,
    DeliveryMode,
    /// The ids as JMS shows them, which is as text.
    JmsMessageId,
    JmsCorrelationId,
    JmsType,
}

#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    /// A string, or bytes.
    Text(&'a [u8]),
    /// A value that equals nothing, such as a list.
    Other,
}

/// A message that has been read once, for any number of selectors.
pub struct Fields<'a> {
    pub wall_millis: u64,
    properties: Properties<'a>,
    /// The properties section, if the message came by AMQP 1.0.
    section: Option<[Value<'a>; 13]>,
    /// In the order of their names.
    named: Vec<(&'a [u8], Operand<'a>)>,
    jms_ids: [OnceCell<Option<String>>; 2],
}

impl Field {
    pub(super) fn of(word: &str, dialect: Dialect) -> Result<Self, String> {
        let property = |name| PROPERTY_NAMES.iter().position(|known| *known == name).map(Self::Property);
        let field = match (dialect, word.split_once('.')) {
            (Dialect::Sql, Some(("properties" | "p", name))) => property(name),
            (Dialect::Sql, Some(("header" | "h", "priority"))) => Some(Self::Priority),
            (Dialect::Sql, Some(("application_properties" | "a", name))) => Some(Self::Named(name.into())),
            (Dialect::Sql, Some(_)) => None,
            (Dialect::Sql, None) => Some(Self::Named(word.into())),
            (Dialect::Jms, _) => match word {
                "JMSDeliveryMode" => Some(Self::DeliveryMode),
                "JMSPriority" => Some(Self::Priority),
                "JMSMessageID" => Some(Self::JmsMessageId),
                "JMSCorrelationID" => Some(Self::JmsCorrelationId),
                "JMSType" => Some(Self::JmsType),
                "JMSTimestamp" => property("creation_time"),
                "JMSExpiration" => property("absolute_expiry_time"),
                "JMSXUserID" => property("user_id"),
                "JMSXGroupID" => property("group_id"),
                "JMSXGroupSeq" => property("group_sequence"),
                // A message is judged once, and these would change.
                "JMSRedelivered" | "JMSXDeliveryCount" => None,
                _ => Some(Self::Named(word.into())),
            },
        };
        field.ok_or_else(|| format!("a selector cannot name '{word}'"))
    }
}

impl<'a> Operand<'a> {
    /// Reads a value of AMQP 1.0. A timestamp is its milliseconds, and a UUID is its bytes.
    pub fn of(value: Value<'a>) -> Self {
        let bytes = value.as_text().or(value.as_binary()).or(value.as_uuid());
        let float = || value.as_float().or(value.as_unsigned().map(|large| large as f64)).map(Self::Float);
        let simple = bytes.map(Self::Text).or_else(|| value.as_integer().map(Self::Integer)).or_else(float);
        simple.or(value.as_bool().map(Self::Bool)).unwrap_or(if value.is_null() { Self::Null } else { Self::Other })
    }

    fn of_header(value: message::Value<'a>) -> Self {
        let number = || value.as_integer().map(Self::Integer).or(value.as_float().map(Self::Float));
        match value.kind() {
            b'V' => Self::Null,
            b'S' | b'x' => Self::Text(value.as_bytes()),
            b'D' if let [scale, digits @ ..] = value.as_bytes() => Self::Float(
                format!("{}e-{scale}", digits.try_into().map_or(0, i32::from_be_bytes)).parse().unwrap_or(0.0),
            ),
            b'T' => Self::of_seconds(value.as_bytes()),
            _ => number().or(value.as_bool().map(Self::Bool)).unwrap_or(Self::Other),
        }
    }

    fn of_seconds(bytes: &[u8]) -> Self {
        Self::Integer(bytes.try_into().map_or(0, i64::from_be_bytes).saturating_mul(1000))
    }

    pub(super) fn as_float(self) -> Option<f64> {
        match self {
            Self::Integer(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    /// A hash that equal values share. `None` for one that equals nothing.
    pub fn key(self) -> Option<u64> {
        match self {
            Self::Bool(value) => Some(value.into()),
            Self::Text(bytes) => Some(xxh3_64(bytes)),
            // Adding zero takes the sign off a negative zero. The bits of a NaN would differ between processors.
            number => number.as_float().filter(|it| !it.is_nan()).map(|it| (it + 0.0).to_bits()),
        }
    }
}

impl<'a> Fields<'a> {
    pub fn of(message: &Message<'a>, wall_millis: u64) -> Self {
        let (properties, sections) =
            (message.parsed_properties(), message.original.map(|it| Sections::parse(it.payload())));
        let sections = sections.and_then(Result::ok);
        let sent = sections.iter().flat_map(|it| it.application_properties.pairs());
        let mut named = Vec::from_iter(sent.filter_map(|(name, value)| Some((name.as_text()?, Operand::of(value)))));
        named.extend(properties.headers().iter().map(|(name, value)| (name, Operand::of_header(value))));
        named.sort_by_key(|(name, _)| *name);
        named.dedup_by_key(|(name, _)| *name);
        let section = sections.and_then(|it| it.properties.fields().ok());
        Self { wall_millis, properties, section, named, jms_ids: Default::default() }
    }

    /// The work of reading the message, in the units of [`Condition::matches`](super::Condition::matches).
    pub fn work(&self) -> u64 {
        16 + 8 * self.named.len() as u64
    }

    pub fn get(&self, field: &Field) -> Operand<'_> {
        let first_byte = |property| self.properties.get(property).and_then(<[u8]>::first).copied();
        match field {
            Field::Named(name) => self.named(name),
            Field::Property(position) => self.property(*position),
            Field::Priority => Operand::Integer(first_byte(Property::Priority).unwrap_or(DEFAULT_PRIORITY).into()),
            Field::DeliveryMode if first_byte(Property::DeliveryMode) == Some(2) => Operand::Text(b"PERSISTENT"),
            Field::DeliveryMode => Operand::Text(b"NON_PERSISTENT"),
            Field::JmsMessageId => self.jms_id(0, &self.jms_ids[0]),
            Field::JmsCorrelationId => self.jms_id(5, &self.jms_ids[1]),
            Field::JmsType if self.section.is_some() => self.property(3),
            Field::JmsType => self.properties.get(Property::Kind).map_or(Operand::Null, Operand::Text),
        }
    }

    fn named(&self, name: &[u8]) -> Operand<'a> {
        self.named.binary_search_by_key(&name, |(name, _)| name).map_or(Operand::Null, |at| self.named[at].1)
    }

    fn property(&self, position: usize) -> Operand<'a> {
        if let Some(section) = &self.section {
            return Operand::of(section[position]);
        }
        let property = match PROPERTY_NAMES[position] {
            "message_id" => Property::MessageId,
            "user_id" => Property::UserId,
            "reply_to" => Property::ReplyTo,
            "correlation_id" => Property::CorrelationId,
            "content_type" => Property::ContentType,
            "content_encoding" => Property::ContentEncoding,
            "creation_time" => {
                return self.properties.get(Property::Timestamp).map_or(Operand::Null, Operand::of_seconds);
            }
            "group_id" => return self.named(GROUP_HEADER.as_bytes()),
            _ => return Operand::Null,
        };
        self.properties.get(property).map_or(Operand::Null, Operand::Text)
    }

    /// An id that is no string is spelt as in the mapping of JMS to AMQP.
    fn jms_id<'s>(&'s self, position: usize, spelt: &'s OnceCell<Option<String>>) -> Operand<'s> {
        let spell = || {
            let id = self.section.as_ref()?[position];
            let uuid = id.as_uuid().and_then(|it| uuid::Uuid::from_slice(it).ok());
            let digits = id.as_binary().map(|bytes| String::from_iter(bytes.iter().map(|byte| format!("{byte:02X}"))));
            (uuid.map(|uuid| format!("ID:AMQP_UUID:{uuid}")))
                .or(id.as_unsigned().map(|number| format!("ID:AMQP_ULONG:{number}")))
                .or(digits.map(|digits| format!("ID:AMQP_BINARY:{digits}")))
        };
        spelt.get_or_init(spell).as_ref().map_or_else(|| self.property(position), |it| Operand::Text(it.as_bytes()))
    }
}
