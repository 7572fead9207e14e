//! Files that hold one value: a magic word, the format version, the value in rkyv, and a CRC of all that.

use crate::error::At;
use crate::{Disk, Error, FORMAT_VERSION, Result};
use lockstep_protocol::archive::{Cursor, Decode, Encode};
use std::path::Path;

const MAGIC: &[u8; 8] = b"LOCKSTEP";

pub fn encode(value: &impl Encode) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &FORMAT_VERSION.to_be_bytes(), &value.encode()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

pub fn read<T: Decode>(disk: &dyn Disk, path: &Path) -> Result<T> {
    let bytes = disk.open(path).and_then(|file| file.read_all()).expected_at(path)?;
    let whole = bytes.split_last_chunk().filter(|(rest, crc)| crc32fast::hash(rest) == u32::from_be_bytes(**crc));
    let rest = whole.and_then(|(rest, _)| rest.strip_prefix(MAGIC));
    let mut input = Cursor(rest.ok_or_else(|| Error::damaged(path, "its CRC is wrong"))?);
    match input.u32() {
        Ok(found) if found > FORMAT_VERSION => Err(Error::Newer { path: path.into(), found }),
        _ => T::decode(input.0).map_err(|error| Error::damaged(path, error)),
    }
}

/// Replaces the file, durably and all at once. This also makes the directory's other new names durable.
pub fn replace(disk: &dyn Disk, path: &Path, value: &impl Encode) -> Result<()> {
    let (draft, directory) = (path.with_extension("new"), path.parent().unwrap_or(Path::new(".")));
    let file = disk.create(&draft).at(&draft)?;
    file.write(0, &encode(value)).and_then(|()| file.sync()).at(&draft)?;
    disk.rename(&draft, path).at(path)?;
    disk.sync_directory(directory).at(directory)
}
