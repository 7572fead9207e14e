//! Headers and arguments, as an application sees them.

use super::error::Error;
use super::short;
use lockstep_protocol::limits::TABLE_DEPTH_MAX;
use lockstep_protocol::message as stored;
use lockstep_protocol::message::{Table, TableRef};

/// The value of a header or an argument. It converts from `bool`, integers, `f64` and strings.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// AMQP's void.
    Null,
    /// True or false.
    Bool(bool),
    /// An integer of any width.
    Integer(i64),
    /// A floating-point number of either width.
    Float(f64),
    /// `digits` divided by ten to the power of `scale`.
    #[allow(missing_docs)]
    Decimal { scale: u8, digits: i32 },
    /// Seconds since 1970.
    Timestamp(u64),
    /// A string.
    Text(String),
    /// A byte array, or a string that is not UTF-8.
    Bytes(Vec<u8>),
    /// A list.
    Array(Vec<Value>),
    /// Named values, in order.
    Table(Vec<(String, Value)>),
}

macro_rules! conversions {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

conversions! {
    Bool: bool;
    Integer: u8, u16, i32, u32, i64;
    Float: f64;
    Text: &str, String;
}

impl Value {
    pub(crate) fn read(value: stored::Value) -> Self {
        let bytes = value.as_bytes();
        let unsigned = |bytes: &[u8]| bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
        match (value.kind(), value.as_integer()) {
            (_, Some(integer)) => Self::Integer(integer),
            (b'V', _) => Self::Null,
            (b't', _) => Self::Bool(bytes != [0]),
            (b'f', _) => Self::Float(f32::from_bits(unsigned(bytes) as u32).into()),
            (b'd', _) => Self::Float(f64::from_bits(unsigned(bytes))),
            (b'D', _) => Self::Decimal { scale: bytes[0], digits: unsigned(&bytes[1..]) as i32 },
            (b'T', _) => Self::Timestamp(unsigned(bytes)),
            (b'S', _) => {
                String::from_utf8(bytes.into()).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
            }
            (b'A', _) => Self::Array(value.as_array().into_iter().flatten().map(Self::read).collect()),
            (b'F', _) => Self::Table(fields_of(value.as_table().unwrap_or_default())),
            _ => Self::Bytes(bytes.into()),
        }
    }

    /// The table with this value under the name, in place of any that it had.
    pub(crate) fn set_in(&self, table: TableRef, name: &str) -> Result<Table, Error> {
        let (name, (kind, bytes)) = (short("a field's name", name)?, self.encode(1)?);
        let others: Table = table.iter().filter(|(other, _)| *other != name).collect();
        Ok(others.with(name, stored::Value::of(kind, &bytes)))
    }

    fn encode(&self, depth: usize) -> Result<(u8, Vec<u8>), Error> {
        let nested = |name: Option<&str>, value: &Self, out: &mut Vec<u8>| {
            if let Some(name) = name {
                lockstep_protocol::archive::put_short(out, short("a field's name", name)?);
            }
            value.encode(depth + 1).map(|(kind, bytes)| stored::Value::of(kind, &bytes).write(out))
        };
        let mut out = Vec::new();
        Ok(match self {
            Self::Array(_) | Self::Table(_) if depth == TABLE_DEPTH_MAX => {
                return Err(Error::Invalid(format!("a value is nested more than {TABLE_DEPTH_MAX} deep")));
            }
            Self::Null => (b'V', out),
            Self::Bool(value) => (b't', vec![(*value).into()]),
            Self::Integer(value) => (b'l', value.to_be_bytes().into()),
            Self::Float(value) => (b'd', value.to_be_bytes().into()),
            Self::Decimal { scale, digits } => (b'D', [&[*scale][..], &digits.to_be_bytes()].concat()),
            Self::Timestamp(value) => (b'T', value.to_be_bytes().into()),
            Self::Text(value) => (b'S', value.as_bytes().into()),
            Self::Bytes(value) => (b'x', value.clone()),
            Self::Array(values) => {
                values.iter().try_for_each(|value| nested(None, value, &mut out)).map(|()| (b'A', out))?
            }
            Self::Table(fields) => {
                fields.iter().try_for_each(|(name, value)| nested(Some(name), value, &mut out)).map(|()| (b'F', out))?
            }
        })
    }
}

pub fn fields_of(table: TableRef) -> Vec<(String, Value)> {
    table.iter().map(|(name, value)| (String::from_utf8_lossy(name).into(), Value::read(value))).collect()
}

/// Encodes fields as a table. No name may come twice.
pub fn table_of(fields: Vec<(String, Value)>) -> Result<Table, Error> {
    let (_, bytes) = Value::Table(fields).encode(0)?;
    TableRef::checked(&bytes).map(Table::from).map_err(|error| Error::Invalid(error.to_string()))
}
