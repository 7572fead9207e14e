//! Writing values.

use super::value::code::*;
use super::{Descriptor, Value};
use crate::archive::{put_long, put_long_with, put_short};

/// Adds values to a buffer, and counts them for the list, map or array that they are in.
pub struct Writer<'a> {
    out: &'a mut Vec<u8>,
    count: u32,
    /// Whether this is in an array, whose items have no codes of their own and are all of the wide form.
    is_bare: bool,
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        Self { out, count: 0, is_bare: false }
    }

    #[inline]
    pub(super) fn fixed(&mut self, code: u8, data: &[u8]) -> &mut Self {
        self.count += 1;
        if !self.is_bare {
            self.out.push(code);
        }
        self.out.extend_from_slice(data);
        self
    }

    #[inline]
    fn variable(&mut self, code: u8, data: &[u8]) -> &mut Self {
        match data.len() <= u8::MAX.into() && !self.is_bare {
            true => put_short(self.fixed(code, &[]).out, data),
            false => put_long(self.fixed(code | WIDE, &[]).out, data),
        }
        self
    }

    /// `of` is the type of an array's items.
    #[inline]
    fn compound(&mut self, code: u8, of: Option<u8>, fill: impl FnOnce(&mut Writer)) -> &mut Self {
        put_long_with(self.fixed(code | WIDE, &[]).out, |out| {
            let start = out.len();
            out.extend_from_slice(&[0; 4]);
            out.extend(of.map(|code| code | WIDE));
            let mut items = Writer { out, count: 0, is_bare: of.is_some() };
            fill(&mut items);
            items.out[start..start + 4].copy_from_slice(&items.count.to_be_bytes());
        });
        self
    }

    #[inline]
    pub fn null(&mut self) -> &mut Self {
        self.fixed(NULL, &[])
    }

    #[inline]
    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.fixed(if value { TRUE } else { FALSE }, &[])
    }

    /// RabbitMQ's JavaScript client reads a queue's flags only in this form.
    pub fn bool_in_a_byte(&mut self, value: bool) -> &mut Self {
        self.fixed(BOOLEAN, &[value.into()])
    }

    #[inline]
    pub fn ubyte(&mut self, value: u8) -> &mut Self {
        self.fixed(UBYTE, &[value])
    }

    pub fn ushort(&mut self, value: u16) -> &mut Self {
        self.fixed(USHORT, &value.to_be_bytes())
    }

    #[inline]
    pub fn uint(&mut self, value: u32) -> &mut Self {
        if value == 0 { self.fixed(UINT_0, &[]) } else { self.fixed(UINT, &value.to_be_bytes()) }
    }

    pub fn ulong(&mut self, value: u64) -> &mut Self {
        self.fixed(ULONG, &value.to_be_bytes())
    }

    pub fn timestamp(&mut self, unix_millis: u64) -> &mut Self {
        self.fixed(TIMESTAMP, &unix_millis.to_be_bytes())
    }

    #[inline]
    pub fn binary(&mut self, bytes: &[u8]) -> &mut Self {
        self.variable(BINARY, bytes)
    }

    /// What is not UTF-8 is replaced, since a client would refuse the whole frame.
    #[inline]
    pub fn string(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.text(STRING, text.as_ref())
    }

    #[inline]
    pub fn symbol(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        self.text(SYMBOL, text.as_ref())
    }

    #[inline]
    fn text(&mut self, code: u8, text: &[u8]) -> &mut Self {
        match text.is_ascii() {
            true => self.variable(code, text),
            false => self.variable(code, String::from_utf8_lossy(text).as_bytes()),
        }
    }

    /// Writes the value, or null if there is none.
    #[inline]
    pub fn maybe<T>(&mut self, value: Option<T>, write: impl FnOnce(&mut Self, T) -> &mut Self) -> &mut Self {
        match value {
            Some(value) => write(self, value),
            None => self.null(),
        }
    }

    /// Writes a value as it was read.
    pub fn copy(&mut self, Value { descriptors, code, data }: Value) -> &mut Self {
        self.out.extend_from_slice(descriptors);
        match code {
            ..BINARY => _ = self.fixed(code, data),
            _ if code & WIDE == 0 => put_short(self.fixed(code, &[]).out, data),
            _ => put_long(self.fixed(code, &[]).out, data),
        }
        self
    }

    /// Writes the descriptor of the value that comes next.
    #[inline]
    pub fn describe(&mut self, descriptor: Descriptor) -> &mut Self {
        self.out.extend_from_slice(&[DESCRIBED, ULONG_8, descriptor as u8]);
        self
    }

    #[inline]
    pub fn list(&mut self, fill: impl FnOnce(&mut Writer)) -> &mut Self {
        self.compound(LIST, None, fill)
    }

    #[inline]
    pub fn map(&mut self, fill: impl FnOnce(&mut Writer)) -> &mut Self {
        self.compound(MAP, None, fill)
    }

    pub(super) fn array(&mut self, of: u8, fill: impl FnOnce(&mut Writer)) -> &mut Self {
        self.compound(ARRAY, Some(of), fill)
    }

    /// Writes a descriptor that is not among those of the core specification.
    pub fn describe_as(&mut self, symbol: &str) -> &mut Self {
        self.out.extend_from_slice(&[DESCRIBED, SYMBOL]);
        put_short(self.out, symbol.as_bytes());
        self
    }

    pub fn strings(&mut self, strings: &[String]) -> &mut Self {
        self.array(STRING, |items| strings.iter().for_each(|string| _ = items.string(string)))
    }

    pub fn symbols(&mut self, symbols: &[&str]) -> &mut Self {
        self.array(SYMBOL, |items| symbols.iter().for_each(|symbol| _ = items.symbol(symbol)))
    }
}
