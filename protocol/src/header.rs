//! The header with which every stored file begins.

use crate::Version;
use crate::archive::{Cursor, put_short};

const MAGIC: &[u8; 8] = b"LOCKSTEP";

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
