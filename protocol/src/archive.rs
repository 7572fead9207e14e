//! Turning values into bytes and back: rkyv, always with validation, fields behind lengths, and the header of a file.

pub use crate::version::Malformed;

use crate::{Unreadable, Version};
use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::Error;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::{Archive, Deserialize, Serialize};

const MAGIC: &[u8; 8] = b"LOCKSTEP";

pub trait Encode {
    /// Appends the value. Its bytes are the same wherever they stand, since nothing is aligned.
    fn encode_into(&self, out: &mut Vec<u8>);

    /// The first format version in which the value may be written.
    fn version(&self) -> u32 {
        crate::BASE_VERSION
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.encode_into(&mut out);
        out
    }
}

impl<T: for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, Error>>> Encode for T {
    fn encode_into(&self, out: &mut Vec<u8>) {
        *out = rkyv::api::high::to_bytes_in(self, std::mem::take(out)).expect("a bounded value serialises into memory");
    }
}

pub trait Decode: Sized {
    fn decode(bytes: &[u8]) -> Result<Self, Unreadable>;
}

impl<T: Archive> Decode for T
where
    T::Archived: for<'a> CheckBytes<HighValidator<'a, Error>> + Deserialize<T, HighDeserializer<Error>>,
{
    fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        rkyv::from_bytes::<T, Error>(bytes).map_err(|_| Malformed(std::any::type_name::<T>()).into())
    }
}

/// Takes fields off the front of a slice.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed("field: it runs past the end"))
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        Ok(self.take(N)?.try_into().expect("take gives the length asked for"))
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    /// Bytes behind a one-byte length.
    #[inline]
    pub fn short(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u8()?;
        self.take(length.into())
    }

    /// Bytes behind a four-byte length.
    #[inline]
    pub fn long(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u32()?;
        self.take(length as usize)
    }
}

/// Writes what [`Cursor::short`] reads. Whoever takes the bytes in has to refuse more than 255.
#[inline]
pub fn put_short(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(u8::try_from(bytes.len()).expect("a short string that was cut would name something else"));
    out.extend_from_slice(bytes);
}

/// Writes what [`Cursor::long`] reads.
#[inline]
pub fn put_long(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

/// Like [`put_long`], for bytes that `fill` appends.
#[inline]
pub fn put_long_with(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    fill(out);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

impl Version {
    /// Begins a file. The header is the same in all later versions, so that any release can say what a file needs.
    pub fn put_header(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(MAGIC);
        out.extend_from_slice(&self.number.to_be_bytes());
        if self.number > 1 {
            put_short(out, self.release.as_bytes());
        }
    }

    /// Takes a file's header, if it has one. The header of version 1 names no release.
    pub fn take_header(input: &mut Cursor) -> Option<Self> {
        let mut rest = Cursor(input.0.strip_prefix(MAGIC)?);
        let version = match rest.u32().ok()? {
            1 => Self::of(1),
            number => Self { number, release: String::from_utf8_lossy(rest.short().ok()?).into() },
        };
        *input = rest;
        Some(version)
    }
}
