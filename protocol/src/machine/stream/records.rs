//! One stream as the records of a checkpoint, and back.

use super::Stream;
use crate::checkpoint::{Detail, StreamRecord, chunks};
use crate::command::Compaction;
use crate::{Name, command::Chunk};

impl Stream {
    pub(in crate::machine) fn save(&self, detail: Detail, out: &mut dyn FnMut(StreamRecord)) {
        let Self { totals, chunks: all, compaction, offsets, sequences, groups } = self;
        out(StreamRecord::Totals(*totals));
        if *compaction != Compaction::default() {
            out(StreamRecord::Compaction(compaction.clone()));
        }
        if detail == Detail::Whole {
            chunks(all.iter().copied()).map(StreamRecord::Chunks).for_each(&mut *out);
        }
        let owned = |(name, number): (&Name, &u64)| (name.clone(), *number);
        chunks(offsets.iter().map(owned)).map(StreamRecord::Offsets).for_each(&mut *out);
        chunks(sequences.iter().map(owned)).map(StreamRecord::Sequences).for_each(&mut *out);
        groups
            .iter()
            .for_each(|(name, group)| out(StreamRecord::ReaderGroup { name: name.clone(), group: group.clone() }));
    }

    pub(in crate::machine) fn restore(&mut self, record: StreamRecord) {
        match record {
            StreamRecord::Totals(totals) => self.totals = totals,
            StreamRecord::Compaction(compaction) => self.compaction = compaction,
            StreamRecord::Chunks(chunks) => self.chunks.append(chunks.into_iter()),
            StreamRecord::Offsets(offsets) => self.offsets.append(offsets.into_iter()),
            StreamRecord::Sequences(sequences) => self.sequences.append(sequences.into_iter()),
            StreamRecord::ReaderGroup { name, group } => _ = self.groups.insert(name, group),
        }
    }

    /// What is counted, the counter, and what it should be.
    pub(in crate::machine) fn checks(&self) -> [(&'static str, u64, u64); 3] {
        let sum = |of: fn(&Chunk) -> u32| self.chunks.iter().map(|chunk| u64::from(of(chunk))).sum();
        let starts = self.chunks.iter().map(|chunk| chunk.first).skip(1).chain([self.totals.next]);
        let in_order = self.chunks.iter().zip(starts).filter(|(chunk, next)| chunk.end <= *next).count();
        [
            ("retained messages", self.totals.messages, sum(|chunk| chunk.messages)),
            ("retained bytes", self.totals.bytes, sum(|chunk| chunk.records.len)),
            ("chunks in order", self.chunks.len(), in_order as u64),
        ]
    }
}
