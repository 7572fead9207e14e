//! Reading a text file in whichever Unicode encoding an editor saved it.

use super::Complaint;
use std::{io::Read, path::Path};

pub(super) fn read(path: &Path, bytes_max: u64) -> Result<String, Complaint> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(bytes_max + 1).read_to_end(&mut bytes));
    read.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > bytes_max {
        return Err(format!("{} is larger than the limit of {bytes_max} bytes", path.display()).into());
    }
    let text =
        decode(bytes).ok_or_else(|| format!("{} is not text in UTF-8 or UTF-16; save it as UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Without a byte-order mark, UTF-16 shows in the zero half of the first character.
fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}
