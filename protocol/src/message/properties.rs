//! A message's properties, read in place.

use super::{Table, TableRef, Value};
use crate::archive::{Cursor, Malformed, put_long, put_short};

/// The properties that are read by name, numbered in wire order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    ContentType = 0,
    ContentEncoding = 1,
    Headers = 2,
    DeliveryMode = 3,
    Priority = 4,
    CorrelationId = 5,
    ReplyTo = 6,
    Expiration = 7,
    MessageId = 8,
    Timestamp = 9,
    Kind = 10,
    UserId = 11,
    AppId = 12,
}

#[derive(Clone, Copy)]
enum Shape {
    Short,
    Table,
    Fixed(usize),
}

const SHAPES: [Shape; 14] = {
    use Shape::*;
    [Short, Short, Table, Fixed(1), Fixed(1), Short, Short, Short, Short, Fixed(8), Short, Short, Short, Short]
};

/// Each property's bytes, without a length in front.
#[derive(Clone, Copy, Debug, Default)]
pub struct Properties<'a>([Option<&'a [u8]>; 14]);

impl<'a> Properties<'a> {
    /// Splits the properties up, without looking into the headers.
    #[inline]
    pub fn parse(raw: &'a [u8]) -> Result<Self, Malformed> {
        let mut input = Cursor(raw);
        let mut flags = input.u16()?;
        if flags & 0b11 != 0 {
            return Err(Malformed("properties: unknown property flags"));
        }
        let mut properties = Self::default();
        while flags != 0 {
            let number = flags.leading_zeros() as usize;
            flags &= !(0x8000 >> number);
            properties.0[number] = Some(match SHAPES[number] {
                Shape::Short => input.short()?,
                Shape::Table => input.long()?,
                Shape::Fixed(length) => input.take(length)?,
            });
        }
        if input.0.is_empty() { Ok(properties) } else { Err(Malformed("properties: stray bytes at the end")) }
    }

    /// Like [`Self::parse`], for what a client sent: the headers are checked too.
    #[inline]
    pub fn checked(raw: &'a [u8]) -> Result<Self, Malformed> {
        let properties = Self::parse(raw)?;
        if let Some(headers) = properties.get(Property::Headers) {
            TableRef::checked(headers)?;
        }
        Ok(properties)
    }

    #[inline]
    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.0[property as usize]
    }

    #[inline]
    pub fn with(mut self, property: Property, value: Option<&'a [u8]>) -> Self {
        self.0[property as usize] = value;
        self
    }

    #[inline]
    pub fn headers(&self) -> TableRef<'a> {
        TableRef(self.get(Property::Headers).unwrap_or_default())
    }

    /// The properties by RabbitMQ's names for them, as the firehose shows them.
    pub fn to_table(&self) -> Table {
        let names = "content_type content_encoding headers delivery_mode priority correlation_id reply_to expiration \
                     message_id timestamp type user_id app_id cluster_id";
        let present = names.split(' ').zip(SHAPES).zip(self.0).filter_map(|(it, value)| Some((it, value?)));
        present.fold(Table::default(), |table, ((name, shape), value)| match shape {
            Shape::Short => table.with_string(name, value),
            Shape::Table => table.with(name, Value::of(b'F', value)),
            Shape::Fixed(_) => table.with_integer(name, value.iter().fold(0, |sum, byte| sum << 8 | i64::from(*byte))),
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(&mut out);
        out
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        let (start, mut flags) = (out.len(), 0u16);
        out.extend_from_slice(&[0, 0]);
        for (number, value) in self.0.iter().enumerate() {
            let Some(value) = value else { continue };
            flags |= 0x8000 >> number;
            match SHAPES[number] {
                Shape::Short => put_short(out, value),
                Shape::Table => put_long(out, value),
                Shape::Fixed(_) => out.extend_from_slice(value),
            }
        }
        out[start..start + 2].copy_from_slice(&flags.to_be_bytes());
    }
}

/// The milliseconds in an `expiration` property, if it is a number that is allowed there.
pub fn parse_expiration(text: &[u8]) -> Option<u64> {
    std::str::from_utf8(text).ok()?.parse().ok().filter(|millis| *millis <= crate::limits::TTL_MILLIS_MAX)
}
