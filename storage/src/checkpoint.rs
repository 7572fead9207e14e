//! A machine's state in a file: its records, and then their 128-bit XXH3, which is the digest that replicas compare.
//!
//! The file is written and read as a stream, so that a large state is never in memory twice.

use crate::error::At;
use crate::pace::Pace;
use crate::{Disk, Error, File, Result};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::{Digest, peer::CheckpointInfo};
use rkyv::{Archive, Deserialize, Serialize};
use std::io::{self, BufReader, Read};
use std::path::Path;
use xxhash_rust::xxh3::Xxh3;

const BUFFER_BYTES: usize = 256 << 10;
const DIGEST_BYTES: usize = 16;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Checkpoint {
    pub(crate) file: u64,
    pub info: CheckpointInfo,
}

struct Sink<'a> {
    file: &'a dyn File,
    buffer: Vec<u8>,
    len: u64,
    pace: Pace<'a>,
}

impl Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() < BUFFER_BYTES {
            return Ok(());
        }
        let ends_step = self.len % self.pace.step_bytes + self.buffer.len() as u64 >= self.pace.step_bytes;
        self.flush()?;
        if ends_step {
            self.file.sync()?;
            self.pace.rest();
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write(self.len, &self.buffer)?;
        self.len += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}

/// Reads a file up to its digest, and hashes what it reads.
struct Source<'a> {
    file: &'a dyn File,
    offset: u64,
    end: u64,
    hasher: Xxh3,
    /// The I/O error, which is kept here because the machine's reader only reports that a read failed.
    failure: Option<io::Error>,
}

impl Read for Source<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = (self.end - self.offset).min(out.len() as u64) as usize;
        if let Err(error) = self.file.read(self.offset, &mut out[..count]) {
            return Err(self.failure.insert(error).kind().into());
        }
        self.hasher.update(&out[..count]);
        self.offset += count as u64;
        Ok(count)
    }
}

impl Checkpoint {
    pub(crate) fn name(&self) -> String {
        Self::name_of(self.file)
    }

    pub(crate) fn name_of(file: u64) -> String {
        format!("{file:010}.checkpoint")
    }

    pub(crate) fn write(disk: &dyn Disk, directory: &Path, number: u64, machine: &Machine, pace: Pace) -> Result<Self> {
        let path = directory.join(Self::name_of(number));
        let write = || {
            let file = disk.create(&path)?;
            let mut sink = Sink { file: &*file, buffer: Vec::new(), len: 0, pace };
            let (mut hasher, mut result) = (Xxh3::new(), Ok(()));
            machine.write(|bytes| {
                hasher.update(bytes);
                if result.is_ok() {
                    result = sink.write(bytes);
                }
            });
            result?;
            let digest = Digest(hasher.digest128());
            sink.buffer.extend_from_slice(&digest.0.to_be_bytes());
            sink.flush().and_then(|()| file.sync())?;
            Ok(CheckpointInfo { position: machine.position(), time: machine.time(), digest, len: sink.len })
        };
        Ok(Self { file: number, info: write().at(&path)? })
    }

    pub(crate) fn load(&self, disk: &dyn Disk, directory: &Path) -> Result<Machine> {
        let path = directory.join(self.name());
        match read(disk, &path)? {
            (machine, digest) if digest == self.info.digest => Ok(machine),
            _ => Err(Error::damaged(&path, "it is another checkpoint")),
        }
    }
}

/// Reads a checkpoint. One with a correct digest is never called damaged, so that a later release's is not discarded.
pub(crate) fn read(disk: &dyn Disk, path: &Path) -> Result<(Machine, Digest)> {
    let read = || {
        let (file, mut stored) = (disk.open(path)?, [0; DIGEST_BYTES]);
        let end = file.size()?.saturating_sub(DIGEST_BYTES as u64);
        let mut source = Source { file: &*file, offset: 0, end, hasher: Xxh3::new(), failure: None };
        let machine = Machine::read(BufReader::with_capacity(BUFFER_BYTES, &mut source));
        let rest = io::copy(&mut source, &mut io::sink());
        source.failure.map_or(rest, Err)?;
        file.read(end, &mut stored)?;
        Ok((machine, source.hasher.digest128(), u128::from_be_bytes(stored)))
    };
    match read().expected_at(path)? {
        (_, found, stored) if found != stored => Err(Error::damaged(path, "its digest is wrong")),
        (Err(cause), ..) => Err(Error::Unreadable { path: path.into(), cause }),
        (Ok(machine), digest, _) => Ok((machine, Digest(digest))),
    }
}
