//! Changing a stored 1.0 message. Each section that the change does not concern stays as it is, byte for byte.

use super::arrival::{body_of, check_size};
use super::departure::{put_converted, put_properties};
use super::{Arrival, Descriptor, Failure, Sections, Value, Writer, put_field};
use crate::archive::Cursor;
use crate::limits::SECTION_BYTES_MAX;
use crate::message::{self, Message, Original, Properties, Property, Table, TableRef, check_scheduling};
use std::collections::BTreeMap;

/// The properties of 0-9-1 that have a field in the properties section, each with that field's position.
const FIELDS: [(Property, usize); 7] = [
    (Property::MessageId, 0),
    (Property::UserId, 1),
    (Property::ReplyTo, 4),
    (Property::CorrelationId, 5),
    (Property::ContentType, 6),
    (Property::ContentEncoding, 7),
    (Property::Timestamp, 9),
];

/// The new entries of a map, encoded. `None` removes one.
type Entries<'a> = BTreeMap<&'a [u8], Option<Vec<u8>>>;

#[derive(Default)]
struct Changes<'a> {
    annotations: Entries<'a>,
    /// A whole new properties section.
    properties: Option<Vec<u8>>,
    application_properties: Entries<'a>,
}

fn encoded(write: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut Writer::new(&mut out));
    out
}

fn decoded(bytes: &[u8]) -> Value<'_> {
    Value::read(&mut Cursor(bytes)).unwrap_or(Value::NULL)
}

/// Writes `after`, which is `before` with a changed address, properties or body, in its stored form.
///
/// The same changes are made in the 1.0 message of `before`. With another body, type or app-id there is none any more.
pub fn put_changed(out: &mut Vec<u8>, before: &Message, after: &Message) {
    let (old, new) = (before.parsed_properties(), after.parsed_properties());
    let is_kept = [Property::Kind, Property::AppId].iter().all(|it| old.get(*it) == new.get(*it));
    let original = before.original.filter(|_| is_kept && before.body == after.body);
    match original.and_then(|original| Sections::parse(original.payload()).ok()) {
        Some(sections) => Changes::between(&sections, &old, &new).write(out, &sections, after),
        None => Message { original: None, ..*after }.write(out),
    }
}

/// The stored form of a message without its `user-id`, if either of its forms has one. The two need not agree.
pub fn without_user(message: &Message) -> Option<Vec<u8>> {
    let (properties, mut out) = (message.parsed_properties(), Vec::new());
    let sections = message.original.and_then(|original| Sections::parse(original.payload()).ok());
    let is_in_original = sections.and_then(|it| it.properties.fields().ok()).is_some_and(|[_, user]| !user.is_null());
    (is_in_original || properties.get(Property::UserId).is_some()).then(|| {
        let [before, after] = [Some(&b"any"[..]), None].map(|user| properties.with(Property::UserId, user).to_bytes());
        put_changed(
            &mut out,
            &Message { properties: &before, ..*message },
            &Message { properties: &after, ..*message },
        );
        out
    })
}

/// The stored form of a message that has been given these annotations, if it could have been published with them.
/// Only names that begin with `x-` count, since the specification reserves the others. Its deaths are the broker's to write.
pub fn annotated(message: &Message, annotations: Value) -> Result<Vec<u8>, Failure> {
    let is_own = |name: &[u8]| {
        ["x-death", "x-opt-deaths", "x-first-death-", "x-last-death-"]
            .iter()
            .any(|own| name.starts_with(own.as_bytes()))
    };
    let named = annotations.pairs().filter_map(|(name, value)| Some((name.as_text()?, value)));
    let added = BTreeMap::from_iter(
        named.filter(|(name, _)| name.starts_with(b"x-") && name.len() <= u8::MAX.into() && !is_own(name)),
    );
    let properties = message.parsed_properties();
    let mut headers = Table::from_iter(properties.headers().iter().filter(|(name, _)| !added.contains_key(name)));
    added.iter().for_each(|(name, value)| put_field(&mut headers, name, *value));
    check_scheduling(headers.view())?;
    let properties = properties.with(Property::Headers, Some(headers.view().as_bytes())).to_bytes();
    let (after, mut out) = (Message { properties: &properties, ..*message }, Vec::new());
    match message.original.and_then(|original| Sections::parse(original.payload()).ok()) {
        Some(sections) => {
            let annotations =
                added.iter().map(|(name, value)| (*name, Some(encoded(|it| _ = it.copy(*value))))).collect();
            Changes { annotations, ..Changes::default() }.write(&mut out, &sections, &after);
        }
        None => after.write(&mut out),
    }
    check_size(properties.len(), SECTION_BYTES_MAX)?;
    if let Some(original) = Message::parse(&out)?.original {
        Arrival::passed_on(original.payload())?.check_annotations()?;
    }
    Ok(out)
}

impl<'a> Changes<'a> {
    fn between(sections: &Sections<'a>, old: &Properties<'a>, new: &Properties<'a>) -> Self {
        let by_name = |headers: TableRef<'a>| BTreeMap::from_iter(Vec::from_iter(headers.iter()).into_iter().rev());
        let (before, after, mut changes) = (by_name(old.headers()), by_name(new.headers()), Self::default());
        let sent = BTreeMap::from_iter(sections.application_properties.pairs().map(|(name, it)| (name.as_text(), it)));
        for &name in before.keys().chain(after.keys()).filter(|name| before.get(**name) != after.get(**name)) {
            let value = after.get(name).copied();
            let converted = value.map(|value| encoded(|writer| put_converted(writer, value)));
            // An application property has to be of a simple type.
            let is_simple = |value: message::Value| !matches!(value.kind(), b'A' | b'F');
            match name {
                _ if sent.contains_key(&Some(name)) => changes.application_properties.insert(name, converted),
                b"CC" => changes.annotations.insert(b"x-cc", converted),
                _ if name.starts_with(b"x-") => changes.annotations.insert(name, converted),
                _ if value.is_some_and(is_simple) => changes.application_properties.insert(name, converted),
                _ => None,
            };
        }
        let changed = Vec::from_iter(FIELDS.iter().filter(|(it, _)| old.get(*it) != new.get(*it)).map(|(_, at)| *at));
        changes.properties = (!changed.is_empty()).then(|| {
            let converted = encoded(|writer| put_properties(writer, new));
            let [mut fields, converted] =
                [sections.properties, decoded(&converted)].map(|it| it.fields().unwrap_or([Value::NULL; 13]));
            changed.iter().for_each(|at| fields[*at] = converted[*at]);
            encoded(|writer| {
                _ = writer
                    .describe(Descriptor::Properties)
                    .list(|it| fields.iter().for_each(|field| _ = it.copy(*field)))
            })
        });
        changes
    }

    fn write(&self, out: &mut Vec<u8>, sections: &Sections, message: &Message) {
        let mut payload = encoded(|writer| {
            if !sections.header.is_null() {
                writer.describe(Descriptor::Header).copy(sections.header);
            }
            put_map(writer, Descriptor::MessageAnnotations, sections.annotations, &self.annotations);
        });
        let mut rest = Cursor(sections.bare);
        let mut take = |kind| {
            let (all, mut ahead) = (rest.0, rest);
            if Value::read(&mut ahead).is_ok_and(|section| section.descriptor() == Some(kind)) {
                rest = ahead;
            }
            &all[..all.len() - rest.0.len()]
        };
        let [properties, application_properties] =
            [Descriptor::Properties, Descriptor::ApplicationProperties].map(&mut take);
        payload.extend_from_slice(self.properties.as_deref().unwrap_or(properties));
        if self.application_properties.is_empty() {
            payload.extend_from_slice(application_properties);
        } else {
            let (writer, old) = (&mut Writer::new(&mut payload), sections.application_properties);
            put_map(writer, Descriptor::ApplicationProperties, old, &self.application_properties);
        }
        payload.extend_from_slice(rest.0);
        let (mut original, sections) = (Vec::new(), Sections::parse(&payload));
        sections.iter().for_each(|sections| Original::write(&mut original, &payload, body_of(&payload, sections).0));
        Message { original: sections.is_ok().then(|| Original::of(&original)), ..*message }.write(out);
    }
}

fn put_map(writer: &mut Writer, section: Descriptor, old: Value, changes: &Entries) {
    if old.is_null() && changes.is_empty() {
        return;
    }
    writer.describe(section).map(|entries| {
        for (name, value) in old.pairs().filter(|(name, _)| name.as_text().is_none_or(|it| !changes.contains_key(it))) {
            entries.copy(name).copy(value);
        }
        for (name, value) in changes.iter().filter_map(|(name, value)| Some((name, decoded(value.as_ref()?)))) {
            if section == Descriptor::MessageAnnotations { entries.symbol(name) } else { entries.string(name) }
                .copy(value);
        }
    });
}
