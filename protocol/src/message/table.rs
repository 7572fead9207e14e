//! Field tables, kept as the bytes in which they came.

use crate::archive::{Cursor, Malformed, put_long, put_short};
use crate::{Name, limits::TABLE_DEPTH_MAX};
use rkyv::{Archive, Deserialize, Serialize};
use std::fmt;

/// One field's value. `bytes` leaves out the length that strings, arrays and tables have on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value<'a> {
    kind: u8,
    bytes: &'a [u8],
}

impl<'a> Value<'a> {
    pub fn string(bytes: &'a [u8]) -> Self {
        Self { kind: b'S', bytes }
    }

    /// `bytes` have to be right for the field type.
    pub fn of(kind: u8, bytes: &'a [u8]) -> Self {
        Self { kind, bytes }
    }

    pub fn kind(self) -> u8 {
        self.kind
    }

    fn read(input: &mut Cursor<'a>) -> Result<Self, Malformed> {
        let kind = input.u8()?;
        let bytes = match kind {
            b'V' => &[][..],
            b't' | b'b' | b'B' => input.take(1)?,
            b's' | b'u' => input.take(2)?,
            b'I' | b'i' | b'f' => input.take(4)?,
            b'D' => input.take(5)?,
            b'l' | b'L' | b'd' | b'T' => input.take(8)?,
            b'S' | b'x' | b'A' | b'F' => input.long()?,
            _ => return Err(Malformed("table: unknown field type")),
        };
        Ok(Self { kind, bytes })
    }

    pub fn write(self, out: &mut Vec<u8>) {
        out.push(self.kind);
        match self.kind {
            b'S' | b'x' | b'A' | b'F' => put_long(out, self.bytes),
            _ => out.extend_from_slice(self.bytes),
        }
    }

    fn check(self, depth: usize) -> Result<(), Malformed> {
        if !matches!(self.kind, b'A' | b'F') {
            return Ok(());
        }
        if depth == TABLE_DEPTH_MAX {
            return Err(Malformed("table: nested more than 100 deep"));
        }
        let mut input = Cursor(self.bytes);
        while !input.0.is_empty() {
            if self.kind == b'F' {
                input.short()?;
            }
            Self::read(&mut input)?.check(depth + 1)?;
        }
        Ok(())
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// An integer of any width.
    pub fn as_integer(self) -> Option<i64> {
        let unsigned = || self.bytes.iter().fold(0, |value, byte| value << 8 | i64::from(*byte));
        match self.kind {
            b'B' | b'u' | b'i' => Some(unsigned()),
            b'b' | b's' | b'I' | b'l' | b'L' => {
                let spare_bits = 64 - 8 * self.bytes.len();
                Some(unsigned() << spare_bits >> spare_bits)
            }
            _ => None,
        }
    }

    /// Like `as_integer`, but also takes text or a whole floating-point number, which some clients send.
    pub fn as_number(self) -> Option<i64> {
        match (self.kind, self.as_float()) {
            (b'S', _) => std::str::from_utf8(self.bytes).ok()?.trim().parse().ok(),
            (_, Some(float)) => (float.fract() == 0.0).then_some(float as i64),
            _ => self.as_integer(),
        }
    }

    pub fn as_float(self) -> Option<f64> {
        match self.kind {
            b'd' => Some(f64::from_be_bytes(self.bytes.try_into().ok()?)),
            b'f' => Some(f32::from_be_bytes(self.bytes.try_into().ok()?).into()),
            _ => None,
        }
    }

    pub fn as_bool(self) -> Option<bool> {
        (self.kind == b't').then(|| self.bytes != [0])
    }

    pub fn as_string(self) -> Option<&'a [u8]> {
        (self.kind == b'S').then_some(self.bytes)
    }

    pub fn as_table(self) -> Option<TableRef<'a>> {
        (self.kind == b'F').then_some(TableRef(self.bytes))
    }

    pub fn as_array(self) -> Option<impl Iterator<Item = Value<'a>>> {
        let mut input = Cursor(self.bytes);
        (self.kind == b'A').then(|| std::iter::from_fn(move || Self::read(&mut input).ok()))
    }

    pub fn is_void(self) -> bool {
        self.kind == b'V'
    }

    /// Equality that disregards the width of an integer, which differs between client libraries.
    pub fn equivalent(self, other: Value) -> bool {
        match (self.as_integer(), other.as_integer()) {
            (Some(left), Some(right)) => left == right,
            _ => self.kind == other.kind && self.bytes == other.bytes,
        }
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.as_integer(), self.as_bool(), self.as_string()) {
            (Some(integer), ..) => write!(f, "{integer}"),
            (_, Some(boolean), _) => write!(f, "{boolean}"),
            (.., Some(string)) => write!(f, "'{}'", Name::from(string)),
            _ => f.write_str(match self.kind {
                b'A' => "an array",
                b'D' => "a decimal",
                b'F' => "a table",
                b'T' => "a timestamp",
                b'V' => "no value",
                b'x' => "a byte array",
                _ => "a floating-point number",
            }),
        }
    }
}

/// A borrowed table.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableRef<'a>(pub(super) &'a [u8]);

impl<'a> TableRef<'a> {
    pub fn checked(bytes: &'a [u8]) -> Result<Self, Malformed> {
        Value { kind: b'F', bytes }.check(0).map(|()| Self(bytes))
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn iter(self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> {
        let mut input = Cursor(self.0);
        std::iter::from_fn(move || Some((input.short().ok()?, Value::read(&mut input).ok()?)))
    }

    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        self.iter().find(|(key, _)| *key == name.as_ref()).map(|(_, value)| value)
    }
}

/// An owned table, which also builds new ones.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub struct Table(Vec<u8>);

impl From<TableRef<'_>> for Table {
    fn from(table: TableRef) -> Self {
        Self(table.0.to_vec())
    }
}

impl<'a> FromIterator<(&'a [u8], Value<'a>)> for Table {
    fn from_iter<I: IntoIterator<Item = (&'a [u8], Value<'a>)>>(fields: I) -> Self {
        fields.into_iter().fold(Self::default(), |table, (name, value)| table.with(name, value))
    }
}

impl Table {
    pub fn view(&self) -> TableRef<'_> {
        TableRef(&self.0)
    }

    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<Value<'_>> {
        self.view().get(name)
    }

    pub fn as_value(&self) -> Value<'_> {
        Value { kind: b'F', bytes: &self.0 }
    }

    /// The same fields in name order, so that tables compare equal however a client ordered them.
    pub fn sorted(&self) -> Self {
        let mut fields: Vec<_> = self.view().iter().collect();
        fields.sort();
        fields.into_iter().collect()
    }

    pub fn with(mut self, name: impl AsRef<[u8]>, value: Value) -> Self {
        put_short(&mut self.0, name.as_ref());
        value.write(&mut self.0);
        self
    }

    /// `write` adds the value, with its field type.
    pub(crate) fn push_with(&mut self, name: &[u8], write: impl FnOnce(&mut Vec<u8>)) {
        put_short(&mut self.0, name);
        write(&mut self.0);
    }

    pub fn with_string(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.with(name, Value::string(value.as_ref()))
    }

    pub fn with_bool(self, name: &str, value: bool) -> Self {
        self.with(name, Value { kind: b't', bytes: &[value.into()] })
    }

    pub fn with_integer(self, name: &str, value: i64) -> Self {
        self.with(name, Value { kind: b'l', bytes: &value.to_be_bytes() })
    }

    pub fn with_timestamp(self, name: &str, unix_seconds: u64) -> Self {
        self.with(name, Value { kind: b'T', bytes: &unix_seconds.to_be_bytes() })
    }

    pub fn with_array<'a>(self, name: &str, values: impl IntoIterator<Item = Value<'a>>) -> Self {
        let mut bytes = Vec::new();
        for value in values {
            value.write(&mut bytes);
        }
        self.with(name, Value { kind: b'A', bytes: &bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_of_every_width_keep_their_sign() {
        let table = TableRef::checked(b"\x01ab\xfe\x01bB\xfe\x01cs\xff\xfe\x01di\xff\xff\xff\xfe").unwrap();
        let values: Vec<_> = table.iter().filter_map(|(_, value)| value.as_integer()).collect();
        assert_eq!(values, [-2, 254, -2, 0xffff_fffe]);
    }

    #[test]
    fn nesting_is_refused_just_past_the_limit() {
        let nested = |depth| (1..depth).fold(Table::default(), |inner, _| Table::default().with("k", inner.as_value()));
        assert!(TableRef::checked(&nested(TABLE_DEPTH_MAX).0).is_ok());
        assert!(TableRef::checked(&nested(TABLE_DEPTH_MAX + 1).0).is_err());
    }
}
