//! The messages of one entry, or of some of its blocks.

use bytes::Bytes;
use lockstep_protocol::LogTime;
use lockstep_protocol::archive::{Cursor, put_long};
use lockstep_protocol::log::Entry;
use lockstep_protocol::message::{BLOCK_BYTES, MessageRef, Span};

#[derive(Clone, Debug)]
pub struct Bodies {
    span: Span,
    content: Content,
}

#[derive(Clone, Debug)]
enum Content {
    /// The entry's data from the start of the first block.
    Whole(Bytes),
    /// The messages left in a thinned entry, in order, each with its original offset.
    Thin(std::sync::Arc<[(u32, Bytes)]>),
}

impl Bodies {
    #[inline]
    pub fn of_entry(entry: &Entry) -> Self {
        Self::new(Span::whole(entry.index), entry.data.clone(), false)
    }

    #[inline]
    pub(crate) fn new(span: Span, data: Bytes, is_thin: bool) -> Self {
        let thin = || thin_messages(&data).map(|(offset, message)| (offset, data.slice_ref(message))).collect();
        Self { span, content: if is_thin { Content::Thin(thin()) } else { Content::Whole(data) } }
    }

    /// Returns the blocks that were read, which may be more than were asked for.
    pub fn span(&self) -> Span {
        self.span
    }

    /// Whether the messages of this span are here, except those that have been collected.
    #[inline]
    pub fn covers(&self, span: Span) -> bool {
        let last = if matches!(self.content, Content::Thin(_)) { span.first_block } else { span.last_block };
        self.span.index == span.index && self.span.first_block <= span.first_block && last <= self.span.last_block
    }

    /// Returns a message, or `None` if it has been collected.
    #[inline]
    pub fn get(&self, message: MessageRef) -> Option<Bytes> {
        match &self.content {
            Content::Whole(data) => {
                let start = message.offset.checked_sub(self.span.first_block * BLOCK_BYTES)? as usize;
                let end = start + message.len as usize;
                (end <= data.len()).then(|| data.slice(start..end))
            }
            Content::Thin(messages) => {
                // The chunks of two streams may begin at the same place, and differ in length.
                let sought = (message.offset, message.len as usize);
                let position = messages.binary_search_by_key(&sought, |(offset, it)| (*offset, it.len())).ok()?;
                Some(messages[position].1.clone())
            }
        }
    }

    pub(crate) fn thinned(&self) -> Option<&[(u32, Bytes)]> {
        if let Content::Thin(messages) = &self.content { Some(messages) } else { None }
    }

    pub fn weight(&self) -> usize {
        128 + match &self.content {
            Content::Whole(data) => data.len(),
            Content::Thin(messages) => messages.iter().map(|(_, message)| message.len() + 48).sum(),
        }
    }
}

fn thin_messages(data: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    let mut input = Cursor(data);
    std::iter::from_fn(move || Some((input.u32().ok()?, input.long().ok()?)))
}

/// Returns where each block of a thin entry but the last ends. A message stays in the block where it first began.
pub(crate) fn thin_block_ends(data: &[u8]) -> Vec<usize> {
    let (mut ends, mut position) = (Vec::new(), 0);
    for (offset, message) in thin_messages(data) {
        ends.resize((offset / BLOCK_BYTES) as usize, position);
        position += 8 + message.len();
    }
    ends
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

/// Returns the references in order, each once.
pub(crate) fn sorted(references: impl Iterator<Item = MessageRef>) -> Vec<MessageRef> {
    let mut references = Vec::from_iter(references);
    references.sort_unstable();
    references.dedup();
    references
}
