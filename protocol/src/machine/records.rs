//! A machine as the records of a checkpoint, and back. Each part of the state saves and restores its own.

use super::{Machine, Metadata, Proposer, State, Subject, VirtualHost};
use crate::archive::{Cursor, Encode};
use crate::checkpoint::{Detail, MISPLACED, Record, read_record, read_up_to};
use crate::kinds::put_field;
use crate::sequence::Sequence;
use crate::{BASE_VERSION, READABLE_VERSION, Unreadable, Version, version1};
use std::io::Read;

/// The longest header: a magic word, a version and a release behind a short length.
const HEADER_BYTES_MAX: u64 = 8 + 4 + 1 + 255;

impl Machine {
    /// Passes the bytes of a checkpoint to `write`, a record at a time. Equal states give equal bytes.
    pub fn write(&self, write: impl FnMut(&[u8])) {
        self.write_in(Detail::Whole, write);
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(|bytes| out.extend_from_slice(bytes));
        out
    }

    /// Encodes a part of the state for a node that has no replica. It has the counts of messages, but no messages.
    pub fn topology_summary(&self, subject: &Subject) -> Vec<u8> {
        let (mut part, mut out) = (self.clone(), Vec::new());
        if let Some(host) = part.host_mut() {
            *host = host.narrowed_to(subject);
        }
        part.write_in(Detail::TopologySummary, |bytes| out.extend_from_slice(bytes));
        out
    }

    /// Reads a checkpoint of any version up to this build's, or a topology summary, to the end of `input`.
    pub fn read(mut input: impl Read) -> Result<Self, Unreadable> {
        let (mut start, mut buffer, mut machine) = (Vec::new(), Vec::new(), None);
        read_up_to(&mut input, HEADER_BYTES_MAX, &mut start)?;
        let mut after_header = Cursor(&start);
        let header = Version::take_header(&mut after_header);
        let mut input = after_header.0.chain(input);
        if let Some(version) = header {
            let version = version.check(READABLE_VERSION)?.number;
            while let Some(record) = read_record(&mut input, &mut buffer)? {
                if record.version() > version {
                    return Err(Unreadable::TooNew(Version::of(record.version())));
                }
                Self::restore(&mut machine, record)?;
            }
        } else {
            // A checkpoint of version 1 has no header, and can only be read whole.
            read_up_to(&mut input, u64::MAX, &mut buffer)?;
            let mut result = Ok(());
            version1::read_checkpoint(buffer, |record| {
                result = result.clone().and_then(|()| Self::restore(&mut machine, record));
            })?;
            result?;
        }
        let mut machine = machine.ok_or(MISPLACED)?;
        machine.host_mut().into_iter().for_each(VirtualHost::finish_restoring);
        Ok(machine)
    }

    fn write_in(&self, detail: Detail, mut write: impl FnMut(&[u8])) {
        let mut bytes = Vec::new();
        Version::of(self.version.max(BASE_VERSION)).put_header(&mut bytes);
        self.save(detail, &mut |record| {
            put_field(&mut bytes, &record);
            write(&bytes);
            bytes.clear();
        });
    }

    fn save(&self, detail: Detail, out: &mut dyn FnMut(Record)) {
        let &Self { version, position, time, ref configuration, ref proposers, ref state } = self;
        let is_metadata = self.metadata().is_some();
        out(Record::Group { is_metadata, version, position, time, configuration: configuration.clone() });
        for (&node, &Proposer { incarnation, applied, allowance, ref deferred }) in proposers {
            out(Record::Proposer { node, incarnation, applied: applied.last(), allowance, deferred: deferred.clone() });
        }
        match state {
            State::Metadata(metadata) => metadata.save(&mut |record| out(Record::Metadata(record))),
            State::Host(host) => host.save(detail, &mut |record| out(Record::Host(record))),
        }
    }

    fn restore(machine: &mut Option<Self>, record: Record) -> Result<(), Unreadable> {
        match (record, machine) {
            (Record::Group { is_metadata, version, position, time, configuration }, machine @ None) => {
                let version = Version::of(version).check(READABLE_VERSION)?.number;
                let state =
                    if is_metadata { State::Metadata(Metadata::default()) } else { State::Host(Box::default()) };
                let restored = Self { version: 1, position, time, configuration, proposers: [].into(), state };
                machine.insert(restored).raise_version(version);
            }
            (Record::Proposer { node, incarnation, applied, allowance, deferred }, Some(machine)) => {
                let applied = Sequence::after(applied);
                machine.proposers.insert(node, Proposer { incarnation, applied, allowance, deferred });
            }
            (Record::Metadata(record), Some(Self { state: State::Metadata(metadata), .. })) => {
                metadata.restore(record).ok_or(MISPLACED)?;
            }
            (Record::Host(record), Some(Self { state: State::Host(host), .. })) => {
                host.restore(record).ok_or(MISPLACED)?;
            }
            _ => return Err(MISPLACED.into()),
        }
        Ok(())
    }
}
