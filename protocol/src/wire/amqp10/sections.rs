//! A message's sections.

use super::{Descriptor, Value};
use crate::archive::{Cursor, Malformed};

/// A message's sections. Those that it leaves out are null.
#[derive(Clone, Copy, Debug)]
pub struct Sections<'a> {
    pub header: Value<'a>,
    pub annotations: Value<'a>,
    pub properties: Value<'a>,
    pub application_properties: Value<'a>,
    /// The first section of the body.
    pub body: Value<'a>,
    pub body_sections: usize,
    /// The bare message and the footer, as they were sent, and the part of that from the body on.
    pub bare: &'a [u8],
    pub encoded_body: &'a [u8],
}

impl<'a> Sections<'a> {
    /// Like `parse`, for what a client sent: every nested value is checked.
    #[inline]
    pub fn checked(payload: &'a [u8]) -> Result<Self, Malformed> {
        Self::read(payload, Value::check)
    }

    #[inline]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        Self::read(payload, |_| Ok(()))
    }

    #[inline]
    fn read(payload: &'a [u8], check: impl Fn(Value<'a>) -> Result<(), Malformed>) -> Result<Self, Malformed> {
        use Descriptor::{ApplicationProperties, Data, Header, MessageAnnotations, Properties, Sequence};
        let [header, annotations, properties, application_properties, body] = [Value::NULL; 5];
        let (body_sections, bare, encoded_body) = Default::default();
        let mut sections =
            Self { header, annotations, properties, application_properties, body, body_sections, bare, encoded_body };
        let (mut input, mut last) = (Cursor(payload), None);
        while let rest @ [_, ..] = input.0 {
            let section = Value::read(&mut input)?;
            let kind =
                section.descriptor().filter(|kind| *kind >= Header).ok_or(Malformed("message: unknown section"))?;
            let (is_body, content) = ((Data..=Descriptor::Value).contains(&kind), section.described());
            let is_in_order = match is_body && sections.body_sections > 0 {
                true => last == Some(kind) && kind != Descriptor::Value,
                false => last < Some(kind),
            };
            let has_its_type = match kind {
                Header | Properties | Sequence => content.is_list(),
                Data => content.as_binary().is_some(),
                Descriptor::Value => true,
                _ => content.is_map() || content.is_null(),
            };
            if !is_in_order || !has_its_type {
                return Err(Malformed("message: a section is out of order, or of the wrong type"));
            }
            check(content)?;
            match kind {
                Header => sections.header = content,
                MessageAnnotations => sections.annotations = content,
                Properties => sections.properties = content,
                ApplicationProperties => sections.application_properties = content,
                _ if is_body && sections.body_sections == 0 => (sections.body, sections.encoded_body) = (section, rest),
                _ => {}
            }
            if kind >= Properties && sections.bare.is_empty() {
                sections.bare = rest;
            }
            (last, sections.body_sections) = (Some(kind), sections.body_sections + usize::from(is_body));
        }
        Ok(sections)
    }

    /// The content of each `data` section.
    pub fn data(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut input = Cursor(self.encoded_body);
        std::iter::from_fn(move || Value::read(&mut input).ok()?.as_binary())
    }
}
