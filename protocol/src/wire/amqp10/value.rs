//! Reading values. Nothing here recurses but [`Value::check`], which counts its depth.

use super::Descriptor;
use crate::archive::{Cursor, Malformed};
use crate::limits::TABLE_DEPTH_MAX;

pub(super) mod code {
    pub const DESCRIBED: u8 = 0x00;
    pub const NULL: u8 = 0x40;
    pub const TRUE: u8 = 0x41;
    pub const FALSE: u8 = 0x42;
    pub const UINT_0: u8 = 0x43;
    pub const ULONG_0: u8 = 0x44;
    pub const LIST_0: u8 = 0x45;
    pub const UBYTE: u8 = 0x50;
    pub const BYTE: u8 = 0x51;
    pub const UINT_8: u8 = 0x52;
    pub const ULONG_8: u8 = 0x53;
    pub const INT_8: u8 = 0x54;
    pub const LONG_8: u8 = 0x55;
    pub const BOOLEAN: u8 = 0x56;
    pub const USHORT: u8 = 0x60;
    pub const SHORT: u8 = 0x61;
    pub const UINT: u8 = 0x70;
    pub const INT: u8 = 0x71;
    pub const FLOAT: u8 = 0x72;
    pub const ULONG: u8 = 0x80;
    pub const LONG: u8 = 0x81;
    pub const DOUBLE: u8 = 0x82;
    pub const TIMESTAMP: u8 = 0x83;
    pub const UUID: u8 = 0x98;
    /// Each of these has a twin, with this bit set, whose size takes four bytes and not one.
    pub const WIDE: u8 = 0x10;
    pub const BINARY: u8 = 0xa0;
    pub const STRING: u8 = 0xa1;
    pub const SYMBOL: u8 = 0xa3;
    pub const LIST: u8 = 0xc0;
    pub const MAP: u8 = 0xc1;
    pub const ARRAY: u8 = 0xe0;
}

use code::*;

/// An array of a type that takes no room could otherwise claim billions of items in ten bytes.
const WEIGHTLESS_ITEMS_MAX: usize = 255;

const WRONG_TYPE: Malformed = Malformed("field: it has the wrong type");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    /// The descriptors as they were encoded, the outermost first.
    pub(super) descriptors: &'a [u8],
    pub(super) code: u8,
    /// The value's bytes, without their size.
    pub(super) data: &'a [u8],
}

#[derive(Clone)]
pub struct Items<'a> {
    input: Cursor<'a>,
    left: usize,
    /// An array's items share this one's descriptors and code.
    pattern: Option<Value<'a>>,
}

/// The type of a performative's field.
pub trait Field<'a>: Sized {
    fn of(value: Value<'a>) -> Option<Self>;
}

#[inline]
fn read_data<'a>(code: u8, input: &mut Cursor<'a>) -> Result<&'a [u8], Malformed> {
    match code {
        0x40..=0x45 => Ok(&[]),
        0x50..=0x56 => input.take(1),
        0x60 | 0x61 => input.take(2),
        0x70..=0x74 => input.take(4),
        0x80..=0x84 => input.take(8),
        0x94 | UUID => input.take(16),
        BINARY | STRING | SYMBOL | LIST | MAP | ARRAY => input.short(),
        0xb0 | 0xb1 | 0xb3 | 0xd0 | 0xd1 | 0xf0 => input.long(),
        _ => Err(Malformed("value: unknown type code")),
    }
}

impl<'a> Value<'a> {
    pub const NULL: Self = Self { descriptors: &[], code: NULL, data: &[] };

    /// Reads a value, without looking into lists, maps and arrays.
    #[inline]
    pub fn read(input: &mut Cursor<'a>) -> Result<Self, Malformed> {
        let value = Self::read_constructor(input)?;
        Ok(Self { data: read_data(value.code, input)?, ..value })
    }

    #[inline]
    fn read_constructor(input: &mut Cursor<'a>) -> Result<Self, Malformed> {
        let start = input.0;
        loop {
            match input.u8()? {
                DESCRIBED => _ = read_data(input.u8()?, input)?,
                code => return Ok(Self { descriptors: &start[..start.len() - input.0.len() - 1], code, data: &[] }),
            }
        }
    }

    /// Checks that all nested values are well formed, and within the limit on nesting.
    #[inline]
    pub fn check(self) -> Result<(), Malformed> {
        self.check_at(0)
    }

    fn check_at(self, depth: usize) -> Result<(), Malformed> {
        let depth = self.depth_within(depth + usize::from(self.code >= LIST))?;
        if self.code < LIST {
            return Ok(());
        }
        let mut items = self.open()?;
        if self.is_map() && items.left % 2 == 1 {
            return Err(Malformed("map: a key has no value"));
        }
        // What an array's items share is looked at once, so the work is bounded by the bytes.
        let depth = items.pattern.map_or(Ok(depth), |pattern| pattern.depth_within(depth))?;
        if let Some(pattern) = &mut items.pattern {
            pattern.descriptors = &[];
            items.left *= usize::from(!(NULL..=LIST_0).contains(&pattern.code));
        }
        while let Some(item) = items.try_next()? {
            if item.code >= LIST || !item.descriptors.is_empty() {
                item.check_at(depth)?;
            }
        }
        if items.input.0.is_empty() { Ok(()) } else { Err(Malformed("value: stray bytes at its end")) }
    }

    /// Each descriptor counts as a level.
    fn depth_within(mut self, mut depth: usize) -> Result<usize, Malformed> {
        while !self.descriptors.is_empty() && depth <= TABLE_DEPTH_MAX {
            (self, depth) = (self.described(), depth + 1);
        }
        if depth > TABLE_DEPTH_MAX { Err(Malformed("value: nested more than 100 deep")) } else { Ok(depth) }
    }

    #[inline]
    fn open(self) -> Result<Items<'a>, Malformed> {
        let mut input = Cursor(self.data);
        let left = match self.code {
            NULL | LIST_0 => 0,
            LIST | MAP | ARRAY => input.u8()?.into(),
            LIST.. => input.u32()? as usize,
            _ => return Err(WRONG_TYPE),
        };
        let pattern = self.is_array().then(|| Self::read_constructor(&mut input)).transpose()?;
        if left > input.0.len() + WEIGHTLESS_ITEMS_MAX {
            return Err(Malformed("value: it counts more items than it holds"));
        }
        Ok(Items { input, left, pattern })
    }

    /// The items of a list, a map or an array, as far as they are well formed. Any other value has none.
    #[inline]
    pub fn items(self) -> Items<'a> {
        self.open().unwrap_or(Items { input: Cursor(&[]), left: 0, pattern: None })
    }

    pub fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        let mut items = self.items();
        std::iter::from_fn(move || items.next().zip(items.next()))
    }

    /// What a map has under this symbol or string, or else null.
    pub fn entry(self, name: &str) -> Self {
        self.pairs().find(|(key, _)| key.as_text() == Some(name.as_bytes())).map_or(Self::NULL, |(_, value)| value)
    }

    /// The first fields of a list. Those that it leaves out are null.
    #[inline]
    pub fn fields<const N: usize>(self) -> Result<[Self; N], Malformed> {
        if !self.is_list() && !self.is_null() {
            return Err(WRONG_TYPE);
        }
        let (mut items, mut fields) = (self.open()?, [Self::NULL; N]);
        for field in fields.iter_mut().take(items.left) {
            *field = Self::read(&mut items.input)?;
        }
        Ok(fields)
    }

    /// A field that may have several is one symbol, or an array of them.
    pub fn symbols(self) -> impl Iterator<Item = &'a [u8]> {
        std::iter::once(self).chain(self.items()).filter_map(Self::as_text)
    }

    #[inline]
    pub fn descriptor(self) -> Option<Descriptor> {
        if let [DESCRIBED, ULONG_8, code, ..] = self.descriptors {
            return Descriptor::of_code((*code).into());
        }
        let descriptor = Self::read(&mut Cursor(self.descriptors.get(1..)?)).ok()?;
        descriptor.as_unsigned().map_or_else(|| Descriptor::of_symbol(descriptor.as_text()?), Descriptor::of_code)
    }

    /// The descriptor's code, if it is a number.
    pub fn descriptor_code(self) -> Option<u64> {
        Self::read(&mut Cursor(self.descriptors.get(1..)?)).ok()?.as_unsigned()
    }

    /// The descriptor's name, if it is a symbol. Filters are known by it.
    pub fn descriptor_name(self) -> Option<&'a [u8]> {
        Self::read(&mut Cursor(self.descriptors.get(1..)?)).ok()?.as_text()
    }

    pub fn as_timestamp(self) -> Option<i64> {
        self.as_integer().filter(|_| self.code == code::TIMESTAMP)
    }

    /// The value without its outermost descriptor.
    #[inline]
    pub fn described(self) -> Self {
        let mut rest = Cursor(self.descriptors.get(1..).unwrap_or_default());
        let _ = Self::read(&mut rest);
        Self { descriptors: rest.0, ..self }
    }

    #[inline]
    pub fn optional<T: Field<'a>>(self) -> Result<Option<T>, Malformed> {
        if self.is_null() { Ok(None) } else { T::of(self).map(Some).ok_or(WRONG_TYPE) }
    }

    #[inline]
    pub fn required<T: Field<'a>>(self) -> Result<T, Malformed> {
        self.optional()?.ok_or(Malformed("field: a mandatory one is missing"))
    }

    #[inline]
    pub fn flag(self) -> Result<bool, Malformed> {
        Ok(self.optional()?.unwrap_or(false))
    }

    #[inline]
    pub fn is_null(self) -> bool {
        self.code == NULL
    }

    pub fn is_list(self) -> bool {
        self.code == LIST_0 || self.code & !WIDE == LIST
    }

    pub fn is_map(self) -> bool {
        self.code & !WIDE == MAP
    }

    pub fn is_array(self) -> bool {
        self.code & !WIDE == ARRAY
    }

    #[inline]
    pub fn as_bool(self) -> Option<bool> {
        matches!(self.code, TRUE | FALSE | BOOLEAN)
            .then(|| self.code == TRUE || self.data.iter().any(|byte| *byte != 0))
    }

    #[inline]
    pub fn as_unsigned(self) -> Option<u64> {
        matches!(self.code, UINT_0 | ULONG_0 | UBYTE | UINT_8 | ULONG_8 | USHORT | UINT | ULONG).then(|| self.bits())
    }

    /// An integer of any type, or a timestamp.
    pub fn as_integer(self) -> Option<i64> {
        let spare_bits = 64 - 8 * self.data.len().min(8);
        match self.code {
            BYTE | INT_8 | LONG_8 | SHORT | INT | LONG | TIMESTAMP => {
                Some((self.bits() as i64) << spare_bits >> spare_bits)
            }
            _ => self.as_unsigned()?.try_into().ok(),
        }
    }

    pub fn as_float(self) -> Option<f64> {
        match self.code {
            FLOAT => Some(f32::from_bits(self.bits() as u32).into()),
            DOUBLE => Some(f64::from_bits(self.bits())),
            _ => None,
        }
    }

    pub fn as_uuid(self) -> Option<&'a [u8]> {
        (self.code == UUID).then_some(self.data)
    }

    /// A string or a symbol.
    #[inline]
    pub fn as_text(self) -> Option<&'a [u8]> {
        matches!(self.code & !WIDE, STRING | SYMBOL).then_some(self.data)
    }

    #[inline]
    pub fn as_binary(self) -> Option<&'a [u8]> {
        (self.code & !WIDE == BINARY).then_some(self.data)
    }

    #[inline]
    fn bits(self) -> u64 {
        self.data.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte))
    }
}

impl<'a> Items<'a> {
    #[inline]
    fn try_next(&mut self) -> Result<Option<Value<'a>>, Malformed> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        Ok(Some(match self.pattern {
            Some(pattern) => Value { data: read_data(pattern.code, &mut self.input)?, ..pattern },
            None => Value::read(&mut self.input)?,
        }))
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = Value<'a>;

    #[inline]
    fn next(&mut self) -> Option<Value<'a>> {
        self.try_next().inspect_err(|_| self.left = 0).ok()?
    }
}

macro_rules! unsigned_fields {
    ($($type:ty),*) => {$(
        impl Field<'_> for $type {
            #[inline]
            fn of(value: Value) -> Option<Self> {
                value.as_unsigned()?.try_into().ok()
            }
        }
    )*};
}

unsigned_fields!(u8, u16, u32, u64);

impl Field<'_> for bool {
    #[inline]
    fn of(value: Value) -> Option<Self> {
        value.as_bool()
    }
}

impl<'a> Field<'a> for &'a [u8] {
    #[inline]
    fn of(value: Value<'a>) -> Option<Self> {
        value.as_text().or(value.as_binary())
    }
}
