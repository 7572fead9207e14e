//! What a checkpoint holds: a header, and then records, each behind a length.
//!
//! The records say what a machine's state is, and nothing of how it lies in memory. The digest that replicas compare is
//! over their bytes, so these rules keep it equal between releases:
//!
//! - A released record never changes. New state is a new kind, written only where it differs from the default.
//! - Records come in an order, and lists are cut at places, that depend on the content alone.
//! - Indexes, sums and a queue's settings are left out, and are worked out again when a checkpoint is read.

mod host;
mod metadata;
mod mqtt;
mod queue;
mod stream;

pub use host::*;
pub use metadata::*;
pub use mqtt::*;
pub use queue::*;
pub use stream::*;

use crate::archive::{Decode, Malformed};
use crate::command::Configuration;
use crate::kinds::kinds;
use crate::{ConnectionId, Incarnation, LogTime, NodeId, Position, Unreadable};
use std::collections::BTreeSet;
use std::io::Read;

/// A long list is written in records of this many items, counted from its head.
pub const CHUNK_LEN: usize = 1024;

/// The error for a record that decodes, but does not fit those before it.
pub const MISPLACED: Malformed = Malformed("checkpoint: a record does not fit those before it");

kinds! {
    #[derive(Clone, Debug)]
    #[expect(clippy::large_enum_variant, reason = "records are handled one at a time")]
    pub enum Record {
        /// The first record.
        Group { is_metadata: bool, version: u32, position: Position, time: LogTime, configuration: Configuration } = 1,
        Proposer {
            node: NodeId,
            incarnation: Incarnation,
            applied: u64,
            allowance: u32,
            deferred: BTreeSet<ConnectionId>,
        } = 2,
        Metadata(MetadataRecord) = 3,
        Host(HostRecord) = 4,
    }
}

/// Cuts a list into the parts that each take one record.
pub fn chunks<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter();
    std::iter::from_fn(move || Some(Vec::from_iter(items.by_ref().take(CHUNK_LEN))).filter(|chunk| !chunk.is_empty()))
}

/// Reads the next record, if there is one. `buffer` grows only as bytes arrive, whatever a damaged length says.
pub fn read_record(input: &mut impl Read, buffer: &mut Vec<u8>) -> Result<Option<Record>, Unreadable> {
    if read_up_to(input, 4, buffer)? == 0 {
        return Ok(None);
    }
    let length = u32::from_be_bytes(buffer[..].try_into().map_err(|_| CUT_SHORT)?).into();
    if read_up_to(input, length, buffer)? < length { Err(CUT_SHORT.into()) } else { Record::decode(buffer).map(Some) }
}

const CUT_SHORT: Malformed = Malformed("checkpoint: it is cut short");

/// Replaces the buffer's content, and returns its new length. The owner of `input` knows why a read failed.
pub fn read_up_to(input: &mut impl Read, length: u64, buffer: &mut Vec<u8>) -> Result<u64, Malformed> {
    buffer.clear();
    input.take(length).read_to_end(buffer).map(|count| count as u64).map_err(|_| CUT_SHORT)
}

/// How much of a state is saved.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Whole,
    /// Counts stand for all that grows with the number of messages.
    TopologySummary,
}

/// Converts between a struct of the machine and the stored struct that has the same fields. When the machine's gains a
/// field this stops compiling, and the new field needs a record of its own.
macro_rules! stored_as {
    ($own:ident, $stored:path, { $($field:ident),* }) => {
        impl From<$own> for $stored {
            fn from($own { $($field),* }: $own) -> Self {
                Self { $($field: $field.into()),* }
            }
        }

        impl From<$stored> for $own {
            fn from(stored: $stored) -> Self {
                Self { $($field: stored.$field.into()),* }
            }
        }
    };
}

pub(crate) use stored_as;
