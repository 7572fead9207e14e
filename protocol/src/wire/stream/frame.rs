//! Frames: a length, a key, a version, and fields.

use super::{Code, RESPONSE};
use crate::archive::{Cursor, Malformed, put_long, put_long_with};
use crate::reading::Start;
use crate::{Cause, Fault};

pub const HEARTBEAT_FRAME: &[u8] = &[0, 0, 0, 4, 0, 0x17, 0, 1];

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub key: u16,
    pub version: u16,
    pub fields: Fields<'a>,
}

#[derive(Clone, Copy, Debug)]
pub struct Fields<'a>(pub Cursor<'a>);

impl<'a> Frame<'a> {
    /// Returns the frame at the start of the input, once all of it is there.
    pub fn parse(input: &'a [u8], bytes_max: usize) -> Result<Option<Self>, Fault> {
        let mut input = Cursor(input);
        let Ok(len) = input.u32() else { return Ok(None) };
        if len as usize > bytes_max {
            return Err(Cause::FrameError.because(format!("a frame of {len} bytes is over the limit of {bytes_max}")));
        }
        let Ok(mut fields) = input.take(len as usize).map(Cursor) else { return Ok(None) };
        Ok(Some(Self { key: fields.u16()?, version: fields.u16()?, fields: Fields(fields) }))
    }

    pub fn wire_len(&self) -> usize {
        8 + self.fields.0.0.len()
    }
}

impl<'a> Fields<'a> {
    /// A string. One that is null is empty.
    #[inline]
    pub fn string(&mut self) -> Result<&'a [u8], Malformed> {
        let len = (self.0.u16()? as i16).max(0);
        self.0.take(len as usize)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let len = (self.0.u32()? as i32).max(0);
        self.0.take(len as usize)
    }

    /// An array of at most 10,000 items, since each may become a command.
    pub fn array<T>(&mut self, item: impl Fn(&mut Self) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
        match self.0.u32()? {
            count @ ..=10_000 => (0..count).map(|_| item(self)).collect(),
            _ => Err(Malformed("array: it has more than 10,000 items")),
        }
    }
}

pub struct Writer<'a>(pub &'a mut Vec<u8>);

impl Writer<'_> {
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u8(&mut self, number: u8) -> &mut Self {
        self.raw(&[number])
    }

    pub fn u16(&mut self, number: u16) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    pub fn u32(&mut self, number: u32) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    #[inline]
    pub fn u64(&mut self, number: u64) -> &mut Self {
        self.raw(&number.to_be_bytes())
    }

    /// Writes a string, cut to the longest that there can be.
    pub fn string(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        let text = &text.as_ref()[..text.as_ref().len().min(i16::MAX as usize)];
        self.u16(text.len() as u16).raw(text)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        put_long(self.0, bytes);
        self
    }

    #[inline]
    pub fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        put: impl Fn(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let start = self.u32(0).0.len();
        let count = items.into_iter().map(|item| _ = put(self, item)).count() as u32;
        self.0[start - 4..start].copy_from_slice(&count.to_be_bytes());
        self
    }

    /// Where a subscription starts. The protocol has no ages, so one stands for the first message.
    pub fn start(&mut self, start: Start) -> &mut Self {
        match start {
            Start::First | Start::Age(_) => self.u16(1),
            Start::Last => self.u16(2),
            Start::Next => self.u16(3),
            Start::Offset(offset) => self.u16(4).u64(offset),
            Start::Time(time) => self.u16(5).u64(time),
        }
    }

    pub fn pairs<K: AsRef<[u8]>, V: AsRef<[u8]>>(&mut self, pairs: impl IntoIterator<Item = (K, V)>) -> &mut Self {
        self.array(pairs, |it, (key, value)| it.string(key).string(value))
    }
}

/// Writes a frame of version 1.
pub fn put_frame(out: &mut Vec<u8>, key: u16, fill: impl FnOnce(&mut Writer)) {
    put_long_with(out, |out| fill(Writer(out).u16(key).u16(1)));
}

pub fn put_response(out: &mut Vec<u8>, (key, id): (u16, u32), code: Code, fill: impl FnOnce(&mut Writer)) {
    put_frame(out, key | RESPONSE, |fields| fill(fields.u32(id).u16(code as u16)));
}
