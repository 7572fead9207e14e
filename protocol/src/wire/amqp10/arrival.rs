//! A 1.0 message on its way into the log.
//!
//! It is stored as it was sent, behind the 0-9-1 properties that RabbitMQ would convert it to. The machine routes and
//! schedules by those, and every reader but a 1.0 receiver is given them.

use super::value::code::*;
use super::{Address, Condition, Descriptor, ENCODED_BODY, Failure, NUMBERS, NodeKind, Sections, Value};
use crate::archive::{Malformed, put_long_with, put_short};
use crate::limits::{MESSAGE_BYTES_MAX, SECTION_BYTES_MAX, TTL_MILLIS_MAX};
use crate::log::PublishDraft;
use crate::message;
use crate::message::{
    DELAY_HEADER, GROUP_HEADER, Original, OriginalBody, Properties, Property, Table, TableRef, parse_delay,
};
use std::borrow::Cow;

const DELIVERY_DELAY: &str = "x-opt-delivery-delay";
const DELIVERY_TIME: &str = "x-opt-delivery-time";
/// Artemis's application property for the same.
const SCHEDULED_DELIVERY: &str = "_AMQ_SCHED_DELIVERY";

/// A message to a topic has its sender's container id in this header, for subscriptions with `noLocal`.
pub const CONTAINER_HEADER: &str = "x-container-id";

pub struct Arrival<'a> {
    payload: &'a [u8],
    sections: Sections<'a>,
    properties: [Value<'a>; 11],
    section_bytes_max: usize,
}

/// A time of arrival at which no delay is too long.
pub const TIMELESS: u64 = u64::MAX >> 1;

/// The message's `absolute-expiry-time`.
pub fn expiry_time(original: Original) -> Option<u64> {
    let [.., time] = Sections::parse(original.payload()).ok()?.properties.fields::<9>().ok()?;
    time.as_integer().filter(|time| *time > 0).map(|time| time as u64)
}

/// The TTL with which a message that arrives `now` expires at `time`. A TTL counts from the end of a delay.
pub fn ttl_until(time: u64, now: u64, headers: TableRef) -> u64 {
    let delay = headers.get(DELAY_HEADER).and_then(|delay| parse_delay(delay, crate::VERSION));
    time.saturating_sub(now + delay.unwrap_or(0)).min(TTL_MILLIS_MAX)
}

impl<'a> Arrival<'a> {
    #[inline]
    pub fn checked(payload: &'a [u8]) -> Result<Self, Failure> {
        Self::within(payload, SECTION_BYTES_MAX)
    }

    /// Like `checked`, for a message that brokers have added annotations to on its way.
    pub fn passed_on(payload: &'a [u8]) -> Result<Self, Failure> {
        Self::within(payload, 2 * SECTION_BYTES_MAX)
    }

    #[inline]
    fn within(payload: &'a [u8], section_bytes_max: usize) -> Result<Self, Failure> {
        let sections = Sections::checked(payload)?;
        check_size(payload.len() - sections.encoded_body.len(), section_bytes_max)?;
        Ok(Self { payload, sections, properties: sections.properties.fields()?, section_bytes_max })
    }

    /// The address to which the anonymous relay is to send the message, and its kind if a JMS client has sent it.
    pub fn to(&self) -> Result<(Address, Option<NodeKind>), Failure> {
        let missing = || Condition::INVALID_FIELD.because("a message on a link without an address needs a 'to'");
        let kind = self.sections.annotations.entry("x-opt-jms-dest").as_integer();
        let kind = kind.map(|kind| if kind & 1 == 1 { NodeKind::Topic } else { NodeKind::Queue });
        Ok((Address::parse_as(self.properties[2].optional()?.ok_or_else(missing)?, kind)?, kind))
    }

    /// Adds the publish record if `validate` accepts the properties. Unless it goes to a topic it is mandatory, since a
    /// sender hears of no route.
    #[inline]
    pub fn put_publish(
        &self,
        out: &mut Vec<u8>,
        address: &Address,
        container_id: &[u8],
        wall_millis: impl Fn() -> u64,
        validate: impl FnOnce(&Properties) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let [durable, priority, ttl] = self.sections.header.fields()?;
        let [message_id, user_id, _, _, reply_to, correlation_id, content_type, encoding, expiry, created, group] =
            self.properties;
        let mut headers = self.headers(group, &wall_millis)?;
        if address.is_topic() {
            let others = headers.view().iter().filter(|(name, _)| *name != CONTAINER_HEADER.as_bytes());
            headers = Table::from_iter(others).with_string(CONTAINER_HEADER, container_id);
        }
        let message_id = id(message_id, "x-message-id", &mut headers)?;
        let correlation_id = id(correlation_id, "x-correlation-id", &mut headers)?;
        let reply_to = reply_to.optional::<&[u8]>()?.map(|text| match Address::parse(text) {
            Ok(address) if address.queue().is_some() => Cow::Owned(address.key.to_vec()),
            _ => Cow::Borrowed(text),
        });
        let mode = durable.optional::<bool>()?.map(|durable| [1 + u8::from(durable)]);
        let priority = priority.optional::<u8>()?.map(|priority| [priority]);
        // A clock of zero is for a stream, where nothing expires.
        let left = expiry.as_integer().filter(|time| *time > 0).map(|time| (time as u64, wall_millis()));
        let left = left.filter(|(_, now)| *now > 0).map(|(time, now)| ttl_until(time, now, headers.view()));
        let expiration = ttl.optional::<u32>()?.map(u64::from).into_iter().chain(left).min().map(|it| it.to_string());
        let timestamp = created.as_integer().map(|millis| (millis.max(0) / 1000).to_be_bytes());
        let (body, kind) = body_of(self.payload, &self.sections);
        if matches!(&body, OriginalBody::Joined(joined) if self.payload.len() + joined.len() > MESSAGE_BYTES_MAX) {
            let max = MESSAGE_BYTES_MAX / 2;
            let cause = format!("a message of several data sections is stored twice, and so is at most {max} bytes");
            return Err(Condition::MESSAGE_SIZE_EXCEEDED.because(cause));
        }
        let headers = headers.view().as_bytes();
        check_size(headers.len(), self.section_bytes_max)?;
        let user_id = user_id.optional::<&[u8]>()?.filter(|user| !user.is_empty());
        if short(user_id) != user_id {
            return Err(Condition::INVALID_FIELD.because("the user-id is longer than the limit of 255 bytes"));
        }
        let app_id = self.sections.annotations.entry("x-basic-app-id").as_text().or(group.optional()?);
        let properties = Properties::default()
            .with(Property::ContentType, short(content_type.optional()?))
            .with(Property::ContentEncoding, short(encoding.optional()?))
            .with(Property::Headers, Some(headers).filter(|headers| !headers.is_empty()))
            .with(Property::DeliveryMode, mode.as_ref().map(|byte| &byte[..]))
            .with(Property::Priority, priority.as_ref().map(|byte| &byte[..]))
            .with(Property::CorrelationId, correlation_id.as_deref())
            .with(Property::ReplyTo, short(reply_to.as_deref()))
            .with(Property::Expiration, expiration.as_ref().map(String::as_bytes))
            .with(Property::MessageId, message_id.as_deref())
            .with(Property::Timestamp, timestamp.as_ref().map(|bytes| &bytes[..]))
            .with(Property::Kind, short(kind))
            .with(Property::UserId, user_id)
            .with(Property::AppId, short(app_id));
        validate(&properties)?;
        let draft = PublishDraft::begin_original(out, !address.is_topic(), &address.exchange, &address.key);
        put_long_with(out, |out| properties.write(out));
        Original::write(out, self.payload, body);
        draft.finish(out);
        Ok(())
    }

    pub(super) fn check_annotations(&self) -> Result<(), Failure> {
        check_size(self.sections.annotations.data.len(), SECTION_BYTES_MAX)?;
        self.headers(Value::NULL, || TIMELESS).map(drop)
    }

    #[inline]
    fn headers(&self, group: Value, wall_millis: impl Fn() -> u64) -> Result<Table, Failure> {
        let (annotations, mut headers) = (self.sections.annotations, Table::default());
        for (name, value) in annotations.named_entries() {
            match name {
                b"x-cc" => put_field(&mut headers, b"CC", value),
                // `x-basic-*` become properties. The others are what a receiver was told, and is passing on.
                _ if name.starts_with(b"x-basic-")
                    || matches!(name, b"x-exchange" | b"x-routing-key" | b"x-opt-deaths") => {}
                _ if name.starts_with(b"x-") => put_field(&mut headers, name, value),
                _ => {}
            }
        }
        self.sections.application_properties.named_entries().for_each(|(name, it)| put_field(&mut headers, name, it));
        let millis = |section: Value, name| match section.entry(name) {
            value if value.is_null() => Ok(None),
            value => value
                .as_integer()
                .or_else(|| headers.get(name)?.as_number())
                .map(Some)
                .ok_or_else(|| Condition::INVALID_FIELD.because(format!("'{name}' has to be whole milliseconds"))),
        };
        if !headers.view().as_bytes().is_empty() && headers.get(DELAY_HEADER).is_none() {
            let time = millis(annotations, DELIVERY_TIME)?;
            let time = time.or(millis(self.sections.application_properties, SCHEDULED_DELIVERY)?);
            let until = time.map(|time| time.saturating_sub(wall_millis() as i64));
            let delay = until.or(millis(annotations, DELIVERY_DELAY)?).map(|delay| delay.max(0));
            if delay > Some(TTL_MILLIS_MAX as i64) {
                return Err(Condition::INVALID_FIELD.because(format!("a delay is at most {TTL_MILLIS_MAX} ms")));
            }
            headers = delay.into_iter().fold(headers, |all, delay| all.with_integer(DELAY_HEADER, delay));
        }
        let group = group.as_text().filter(|_| headers.get(GROUP_HEADER).is_none());
        Ok(group.into_iter().fold(headers, |headers, group| headers.with_string(GROUP_HEADER, group)))
    }
}

/// The body and the `type` property that a 0-9-1 client gets.
#[inline]
pub(super) fn body_of<'a>(payload: &[u8], sections: &Sections<'a>) -> (OriginalBody, Option<&'a [u8]>) {
    let Sections { body, body_sections, encoded_body, annotations, .. } = *sections;
    let within = |part: &[u8]| OriginalBody::Within(part.as_ptr().addr() - payload.as_ptr().addr(), part.len());
    let kind = || annotations.entry("x-basic-type").as_text();
    match (body.descriptor(), body_sections) {
        (None, _) => (OriginalBody::Within(0, 0), kind()),
        (Some(Descriptor::Data), 1) => (within(body.data), kind()),
        (Some(Descriptor::Data), _) => (OriginalBody::Joined(sections.data().flatten().copied().collect()), kind()),
        _ => (within(encoded_body), Some(ENCODED_BODY)),
    }
}

impl<'a> Value<'a> {
    /// A map's entries whose keys fit a short string.
    fn named_entries(self) -> impl Iterator<Item = (&'a [u8], Self)> {
        self.pairs().filter_map(|(key, value)| Some((short(key.as_text())?, value)))
    }

    pub fn to_table(self) -> Table {
        let mut table = Table::default();
        self.named_entries().for_each(|(name, value)| put_field(&mut table, name, value));
        table
    }
}

pub(super) fn check_size(bytes: usize, limit: usize) -> Result<(), Failure> {
    let cause = || format!("the message's annotations and properties come to more than {limit} bytes");
    if bytes <= limit { Ok(()) } else { Err(Condition::MESSAGE_SIZE_EXCEEDED.because(cause())) }
}

fn short(text: Option<&[u8]>) -> Option<&[u8]> {
    text.filter(|text| text.len() <= u8::MAX.into())
}

/// Converts a message or correlation id. One that no short string can stand for goes into a header.
#[inline]
fn id<'a>(id: Value<'a>, header: &str, headers: &mut Table) -> Result<Option<Cow<'a, [u8]>>, Malformed> {
    Ok(match (id.code, id.as_unsigned(), short(id.as_text())) {
        (NULL, ..) => None,
        (UUID, ..) => Some(uuid_urn(id.data).into_bytes().into()),
        (_, Some(number), _) => Some(number.to_string().into_bytes().into()),
        (.., Some(text)) => Some(text.into()),
        _ => id.required::<&[u8]>().map(|_| put_field(headers, header.as_bytes(), id)).map(|()| None)?,
    })
}

fn uuid_urn(bytes: &[u8]) -> String {
    uuid::Uuid::from_slice(bytes).unwrap_or_default().urn().to_string()
}

pub fn put_field(table: &mut Table, name: &[u8], value: Value) {
    table.push_with(name, |out| put_converted(out, value, 1));
}

/// A type that 0-9-1 lacks becomes void, as does what would be too deep or too large for a table.
fn put_converted(out: &mut Vec<u8>, value: Value, depth: usize) {
    let has_room = depth < crate::limits::TABLE_DEPTH_MAX && out.len() <= SECTION_BYTES_MAX;
    let mut put = |kind, bytes: &[u8]| message::Value::of(kind, bytes).write(out);
    let number = value.as_integer().unwrap_or(0);
    match (value.code, NUMBERS.iter().find(|(_, code)| *code == value.code)) {
        (_, Some((kind, _))) => put(*kind, value.data),
        (TRUE | FALSE | BOOLEAN, _) => put(b't', &[(value.as_bool() == Some(true)).into()]),
        (UINT_0 | UINT_8, _) => put(b'i', &(number as u32).to_be_bytes()),
        (INT_8, _) => put(b'I', &(number as i32).to_be_bytes()),
        (ULONG, _) => put(b'l', value.data),
        (ULONG_0 | ULONG_8 | LONG_8, _) => put(b'l', &number.to_be_bytes()),
        (TIMESTAMP, _) => put(b'T', &(number.max(0) / 1000).to_be_bytes()),
        (UUID, _) => put(b'S', uuid_urn(value.data).as_bytes()),
        _ if value.as_text().is_some() => put(b'S', value.data),
        _ if value.as_binary().is_some() => put(b'x', value.data),
        _ if has_room && value.is_map() => {
            out.push(b'F');
            put_long_with(out, |out| {
                for (name, value) in value.named_entries() {
                    put_short(out, name);
                    put_converted(out, value, depth + 1);
                }
            });
        }
        _ if has_room && (value.is_list() || value.is_array()) => {
            out.push(b'A');
            put_long_with(out, |out| value.items().for_each(|item| put_converted(out, item, depth + 1)));
        }
        _ => put(b'V', &[]),
    }
}
