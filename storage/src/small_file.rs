//! Files that hold one value: a header with the format version, the value in rkyv, and a CRC of all that.

use crate::error::At;
use crate::{Disk, Error, Result};
use lockstep_protocol::archive::{Cursor, Decode, Encode};
use lockstep_protocol::{BASE_VERSION, READABLE_VERSION, Version};
use std::path::Path;

pub fn encode(value: &impl Encode, version: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    Version::of(version).put_header(&mut bytes);
    value.encode_into(&mut bytes);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

pub fn read<T: Decode>(disk: &dyn Disk, path: &Path) -> Result<T> {
    read_with_version(disk, path).map(|(value, _)| value)
}

pub fn read_with_version<T: Decode>(disk: &dyn Disk, path: &Path) -> Result<(T, u32)> {
    let bytes = disk.open(path).and_then(|file| file.read_all()).expected_at(path)?;
    let whole = bytes.split_last_chunk().filter(|(rest, crc)| crc32fast::hash(rest) == u32::from_be_bytes(**crc));
    let mut input = Cursor(whole.map_or(&[], |(rest, _)| rest));
    let version = Version::take_header(&mut input).ok_or_else(|| Error::damaged(path, "its CRC is wrong"))?;
    let read = version.check(READABLE_VERSION).and_then(|version| Ok((T::decode(input.0)?, version.number)));
    read.map_err(|cause| Error::Unreadable { path: path.into(), cause })
}

/// Replaces the file, durably and all at once. This also makes the directory's other new names durable.
pub fn replace(disk: &dyn Disk, path: &Path, value: &impl Encode) -> Result<()> {
    replace_with_version(disk, path, value, BASE_VERSION)
}

/// Like [`replace`], but a release that lacks this version then refuses the file.
pub fn replace_with_version(disk: &dyn Disk, path: &Path, value: &impl Encode, version: u32) -> Result<()> {
    let (draft, directory) = (path.with_extension("new"), path.parent().unwrap_or(Path::new(".")));
    let file = disk.create(&draft).at(&draft)?;
    file.write(0, &encode(value, version)).and_then(|()| file.sync()).at(&draft)?;
    disk.rename(&draft, path).at(path)?;
    disk.sync_directory(directory).at(directory)
}
