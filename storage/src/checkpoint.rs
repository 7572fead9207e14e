//! A machine's state in a file: the machine in rkyv, then the 128-bit XXH3 of that, which is the digest that replicas compare.

use crate::error::At;
use crate::pace::Pace;
use crate::{Disk, Error, File, Result};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::{Digest, archive::Decode, peer::CheckpointInfo};
use rkyv::{Archive, Deserialize, Serialize, rancor, ser::writer::IoWriter};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Checkpoint {
    pub(crate) file: u64,
    pub info: CheckpointInfo,
}

/// Streams to the file, so that a large state is never in memory twice.
struct Sink<'a> {
    file: &'a dyn File,
    len: u64,
    pace: Pace<'a>,
    hasher: Xxh3,
    /// rkyv would hide the error's kind.
    failure: Option<io::Error>,
}

impl Write for Sink<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            self.failure = self.file.write(self.len, data).err();
        }
        if self.failure.is_none() && self.len % self.pace.step_bytes + data.len() as u64 >= self.pace.step_bytes {
            self.failure = self.file.sync().err();
            self.pace.rest();
        }
        self.hasher.update(data);
        self.len += data.len() as u64;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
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
            let mut sink = Sink { file: &*file, len: 0, pace, hasher: Xxh3::new(), failure: None };
            let writer = IoWriter::new(BufWriter::with_capacity(256 << 10, &mut sink));
            let writer = rkyv::api::high::to_bytes_in::<_, rancor::Error>(machine, writer).map_err(io::Error::other)?;
            writer.into_inner().flush()?;
            let digest = Digest(sink.hasher.digest128());
            sink.write_all(&digest.0.to_be_bytes())?;
            sink.failure.map_or_else(|| file.sync(), Err)?;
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

pub(crate) fn read(disk: &dyn Disk, path: &Path) -> Result<(Machine, Digest)> {
    let bytes = disk.open(path).and_then(|file| file.read_all()).expected_at(path)?;
    let whole = bytes.split_last_chunk().filter(|(state, digest)| xxh3_128(state) == u128::from_be_bytes(**digest));
    let (state, digest) = whole.ok_or_else(|| Error::damaged(path, "its digest is wrong"))?;
    let machine = Machine::decode(state).map_err(|error| Error::damaged(path, error))?;
    Ok((machine, Digest(u128::from_be_bytes(*digest))))
}
