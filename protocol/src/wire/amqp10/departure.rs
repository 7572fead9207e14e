//! A stored message on its way to a 1.0 receiver. One that came by 0-9-1 is converted as RabbitMQ converts it.

use super::value::code::*;
use super::{Address, Descriptor, ENCODED_BODY, NUMBERS, Sections, Value, Writer};
use crate::message;
use crate::message::{
    DELIVERY_COUNT_HEADER, GROUP_HEADER, Message, OFFSET_HEADER, Past, Properties, Property, TableRef, parse_expiration,
};

/// Writes the start of the payload, and returns the rest, which lies in the message.
#[inline]
pub fn put_departure<'a>(out: &mut Vec<u8>, message: &Message<'a>, is_redelivered: bool) -> &'a [u8] {
    let (properties, mut writer) = (message.parsed_properties(), Writer::new(out));
    let original = message.original.and_then(|original| Sections::parse(original.payload()).ok());
    let failures = is_redelivered.then(|| properties.headers().get(DELIVERY_COUNT_HEADER)?.as_integer());
    let failures = failures.map(|count| count.unwrap_or(0) as u32);
    put_header(&mut writer, &properties, failures);
    writer.describe(Descriptor::MessageAnnotations).map(|entries| {
        put_annotations(entries, message, &properties, original.as_ref().map(|sections| sections.annotations));
        // In RabbitMQ this counts releases too, and only the last of those is known here.
        if let Some(failures) = failures {
            entries.symbol(DELIVERY_COUNT_HEADER).ulong(failures.max(1).into());
        }
    });
    if let Some(original) = original {
        return original.bare;
    }
    put_properties(&mut writer, &properties);
    let is_plain =
        |(name, value): &(&[u8], message::Value)| !name.starts_with(b"x-") && !matches!(value.kind(), b'A' | b'F');
    if properties.headers().iter().any(|header| is_plain(&header)) {
        let plain = properties.headers().iter().filter(is_plain);
        let put_all = |entries: &mut Writer| plain.for_each(|(name, value)| put_converted(entries.string(name), value));
        writer.describe(Descriptor::ApplicationProperties).map(put_all);
    }
    let is_body = |sections: Sections| sections.body_sections > 0 && sections.encoded_body.len() == message.body.len();
    if properties.get(Property::Kind) != Some(ENCODED_BODY) || !Sections::checked(message.body).is_ok_and(is_body) {
        writer.describe(Descriptor::Data).fixed(BINARY | WIDE, &(message.body.len() as u32).to_be_bytes());
    }
    message.body
}

/// The body for a protocol that has no types: the string or the bytes in a 1.0 message's value, or else the stored body.
pub fn plain_body<'a>(message: &Message<'a>) -> &'a [u8] {
    let sections = message.original.and_then(|original| Sections::parse(original.payload()).ok());
    let value = sections.map(|it| it.body).filter(|body| body.descriptor() == Some(Descriptor::Value));
    value.and_then(|body| body.described().as_text().or(body.described().as_binary())).unwrap_or(message.body)
}

/// The header section is the broker's, so it is made afresh from the properties that the machine goes by.
#[inline]
fn put_header(writer: &mut Writer, properties: &Properties, failures: Option<u32>) {
    let ttl = properties.get(Property::Expiration).and_then(parse_expiration);
    writer.describe(Descriptor::Header).list(|fields| {
        fields
            .bool(properties.get(Property::DeliveryMode) == Some(&[2]))
            .maybe(properties.get(Property::Priority).and_then(<[u8]>::first).copied(), Writer::ubyte)
            .maybe(ttl.map(|millis| u32::try_from(millis).unwrap_or(u32::MAX)), Writer::uint)
            .bool(failures.is_none())
            .uint(failures.unwrap_or(0));
    });
}

#[inline]
fn put_annotations(entries: &mut Writer, message: &Message, properties: &Properties, original: Option<Value>) {
    let is_dead = message.past != Past::None;
    let is_of_death =
        |name: &[u8]| is_dead && (name.starts_with(b"x-first-death-") || name.starts_with(b"x-last-death-"));
    let is_replaced = |name: &[u8]| {
        matches!(name, b"x-exchange" | b"x-routing-key" | b"x-stream-offset" | b"x-delivery-count")
            || is_dead && matches!(name, b"x-opt-deaths" | b"x-death")
    };
    for (key, value) in original.into_iter().flat_map(Value::pairs) {
        if !key.as_text().is_some_and(|name| is_replaced(name) || is_of_death(name)) {
            entries.copy(key).copy(value);
        }
    }
    for (name, value) in properties.headers().iter().take_while(|_| is_dead || original.is_none()) {
        match name {
            b"x-death" if is_dead => put_deaths(entries.symbol("x-opt-deaths"), value),
            _ if is_replaced(name) => {}
            _ if original.is_some() && !is_of_death(name) => {}
            b"CC" => put_converted(entries.symbol("x-cc"), value),
            _ if name.starts_with(b"x-") => put_converted(entries.symbol(name), value),
            _ => {}
        }
    }
    if let Some(offset) = properties.headers().get(OFFSET_HEADER) {
        put_converted(entries.symbol(OFFSET_HEADER), offset);
    }
    // RabbitMQ makes the app-id a group-id, which would order all of an application's messages if they were sent on.
    for (property, name) in [(Property::Kind, "x-basic-type"), (Property::AppId, "x-basic-app-id")] {
        if let Some(text) = properties.get(property).filter(|_| original.is_none()) {
            entries.symbol(name).string(text);
        }
    }
    entries.symbol("x-exchange").string(message.exchange).symbol("x-routing-key").string(message.routing_key);
}

fn put_deaths(writer: &mut Writer, deaths: message::Value) {
    let put_death = |entries: &mut Writer, death: TableRef| {
        let text = |name| death.get(name).and_then(message::Value::as_string).unwrap_or_default();
        let time = death.get("time").map_or(0, |time| unix_millis(time.as_bytes()));
        let keys = death.get("routing-keys").and_then(message::Value::as_array).into_iter().flatten();
        if let Some(millis) = parse_expiration(text("original-expiration")) {
            entries.symbol("ttl").uint(u32::try_from(millis).unwrap_or(u32::MAX));
        }
        entries.symbol("queue").string(text("queue")).symbol("reason").symbol(text("reason"));
        entries.symbol("count").ulong(death.get("count").and_then(message::Value::as_integer).unwrap_or(1) as u64);
        entries.symbol("first-time").timestamp(time).symbol("exchange").string(text("exchange"));
        entries.symbol("routing-keys").array(STRING, |items| keys.for_each(|key| _ = items.string(key.as_bytes())));
    };
    writer.array(MAP, |items| {
        for death in deaths.as_array().into_iter().flatten().filter_map(message::Value::as_table) {
            items.map(|entries| put_death(entries, death));
        }
    });
}

pub(super) fn put_properties(writer: &mut Writer, properties: &Properties) {
    let get = |property| properties.get(property);
    let group =
        properties.headers().get(GROUP_HEADER).and_then(message::Value::as_string).filter(|group| is_text(group));
    writer.describe(Descriptor::Properties).list(|fields| {
        fields
            .maybe(get(Property::MessageId), put_id)
            .maybe(get(Property::UserId), Writer::binary)
            .null()
            .null()
            .maybe(get(Property::ReplyTo).map(Address::of_queue), Writer::string)
            .maybe(get(Property::CorrelationId), put_id)
            .maybe(get(Property::ContentType), Writer::symbol)
            .maybe(get(Property::ContentEncoding), Writer::symbol)
            .null()
            .maybe(get(Property::Timestamp).map(unix_millis), Writer::timestamp)
            .maybe(group, Writer::string);
    });
}

fn put_id<'a, 'b>(writer: &'a mut Writer<'b>, id: &[u8]) -> &'a mut Writer<'b> {
    match id.strip_prefix(b"urn:uuid:").and_then(|text| uuid::Uuid::try_parse_ascii(text).ok()) {
        Some(uuid) => writer.fixed(UUID, uuid.as_bytes()),
        None if is_text(id) => writer.string(id),
        None => writer.binary(id),
    }
}

fn unix_millis(seconds: &[u8]) -> u64 {
    seconds.try_into().map_or(0, u64::from_be_bytes).saturating_mul(1000).min(i64::MAX as u64)
}

fn is_text(bytes: &[u8]) -> bool {
    !bytes.contains(&0) && std::str::from_utf8(bytes).is_ok()
}

impl Writer<'_> {
    /// Writes a table as a map whose keys are strings.
    pub fn table(&mut self, table: TableRef) -> &mut Self {
        self.map(|entries| table.iter().for_each(|(name, value)| put_converted(entries.string(name), value)))
    }
}

/// The table has been checked, so its depth is bounded.
pub(super) fn put_converted(writer: &mut Writer, value: message::Value) {
    let (kind, bytes) = (value.kind(), value.as_bytes());
    match (kind, NUMBERS.iter().find(|(known, _)| *known == kind)) {
        (_, Some((_, code))) => writer.fixed(*code, bytes),
        (b'L', _) => writer.fixed(LONG, bytes),
        (b't', _) => writer.bool(bytes != [0]),
        (b'T', _) => writer.timestamp(unix_millis(bytes)),
        (b'S', _) if is_text(bytes) => writer.string(bytes),
        (b'S' | b'x', _) => writer.binary(bytes),
        (b'A', _) => {
            writer.list(|items| value.as_array().into_iter().flatten().for_each(|item| put_converted(items, item)))
        }
        (b'F', _) => writer.map(|entries| {
            let fields = value.as_table().unwrap_or_default().iter();
            fields.for_each(|(name, value)| put_converted(entries.symbol(name), value));
        }),
        _ => writer.null(),
    };
}
