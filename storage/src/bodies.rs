//! The messages of one entry.

use bytes::Bytes;
use lockstep_protocol::LogTime;
use lockstep_protocol::archive::{Cursor, put_long};
use lockstep_protocol::log::{Entry, MessageRef};

/// A whole entry, or what is left of one that has been thinned out.
#[derive(Clone, Debug)]
pub enum Bodies {
    Whole(Bytes),
    /// Each surviving message with the offset that it had, in order.
    Thin(std::sync::Arc<[(u32, Bytes)]>),
}

impl Bodies {
    /// `None` for a message that has been collected.
    #[inline]
    pub fn get(&self, message: MessageRef) -> Option<Bytes> {
        let range = message.offset as usize..message.offset as usize + message.len as usize;
        match self {
            Self::Whole(data) => (range.end <= data.len()).then(|| data.slice(range)),
            Self::Thin(messages) => {
                let position = messages.binary_search_by_key(&message.offset, |(offset, _)| *offset).ok()?;
                Some(messages[position].1.clone())
            }
        }
    }

    pub fn weight(&self) -> usize {
        128 + match self {
            Self::Whole(data) => data.len(),
            Self::Thin(messages) => messages.iter().map(|(_, message)| message.len() + 48).sum(),
        }
    }

    pub(crate) fn from_thin(data: &Bytes) -> Self {
        let mut input = Cursor(data);
        Self::Thin(std::iter::from_fn(|| Some((input.u32().ok()?, data.slice_ref(input.long().ok()?)))).collect())
    }
}

/// Packs messages, sorted by reference, into one thin entry for each index.
pub(crate) fn thin_entries(messages: &[(MessageRef, Bytes)]) -> Vec<Entry> {
    let pack = |messages: &[(MessageRef, Bytes)]| {
        let mut data = Vec::new();
        for (reference, message) in messages {
            data.extend_from_slice(&reference.offset.to_be_bytes());
            put_long(&mut data, message);
        }
        Entry { index: messages[0].0.index, term: 0, time: LogTime(0), data: data.into() }
    };
    messages.chunk_by(|left, right| left.0.index == right.0.index).map(pack).collect()
}
