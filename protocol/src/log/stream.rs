//! The two records that only streams have, and reading a stream's messages out of the records of a chunk.

use super::record::{APPEND, REWRITE, Record, Records, put_record};
use crate::archive::{Cursor, Decode, Encode, Malformed, put_long, put_long_with, put_short};
use crate::command::Chunk;
use crate::message::{BLOCK_BYTES, FILTER_HEADER, Message, MessageRef};
use crate::{Name, QueueId, Unreadable};
use rkyv::{Archive, Deserialize, Serialize};
use std::ops::Range;

/// One AMQP 1.0 message behind its length, or a sub-batch of them, as the stream protocol sends and delivers it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Payload<'a>(&'a [u8]);

/// Messages that their producer has packed together, and perhaps compressed.
#[derive(Clone, Copy, Debug)]
pub struct SubBatch<'a> {
    pub compression: u8,
    pub count: u16,
    pub unpacked_len: u32,
    pub data: &'a [u8],
}

const SUB_BATCH: u8 = 0x80;

impl<'a> Payload<'a> {
    #[inline]
    pub fn read(input: &mut Cursor<'a>) -> Result<Self, Malformed> {
        let mut rest = *input;
        if input.0.first().is_some_and(|first| first & SUB_BATCH != 0) {
            rest.take(7)?;
        }
        rest.long()?;
        input.take(input.0.len() - rest.0.len()).map(Self)
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    /// Returns the message, or else the sub-batch.
    #[inline]
    pub fn open(self) -> Result<&'a [u8], SubBatch<'a>> {
        match *self.0 {
            [kind @ SUB_BATCH..=u8::MAX, a, b, c, d, e, f, _, _, _, _, ref data @ ..] => Err(SubBatch {
                compression: kind >> 4 & 7,
                count: u16::from_be_bytes([a, b]),
                unpacked_len: u32::from_be_bytes([c, d, e, f]),
                data,
            }),
            _ => Ok(&self.0[4..]),
        }
    }

    #[inline]
    pub fn count(self) -> u32 {
        self.open().map_or_else(|batch| batch.count.into(), |_| 1)
    }

    /// The most bytes that a rewrite adds by unpacking this, when each message gets the filter value.
    #[inline]
    fn growth(self, filter: &[u8]) -> u32 {
        let Err(SubBatch { unpacked_len, count, .. }) = self.open() else { return 0 };
        unpacked_len.saturating_add(u32::from(count) * (ITEM_HEAD_BYTES_MAX + filter.len() as u32))
    }
}

/// Payloads that go straight into one stream.
#[derive(Clone, Copy, Debug)]
pub struct Append<'a> {
    pub stream: &'a [u8],
    /// The producer's name, or nothing if its payloads are not deduplicated.
    pub producer: &'a [u8],
    pub messages: u32,
    pub growth: u32,
    /// Each payload's publishing id if the producer has a name. They never go down, so duplicates come first.
    ids: &'a [u8],
    /// Each payload's filter value behind a short length, or nothing if none has one.
    filters: &'a [u8],
    pub payloads: &'a [u8],
}

/// Gathers the payloads of an [`Append`]. It keeps its memory from one to the next.
#[derive(Default)]
pub struct AppendDraft {
    messages: u32,
    growth: u32,
    ids: Vec<u8>,
    filters: Vec<u8>,
    has_filters: bool,
    payloads: Vec<u8>,
}

impl<'a> Append<'a> {
    pub(super) fn read(mut fields: Cursor<'a>) -> Result<Self, Malformed> {
        let (stream, producer, messages, growth) = (fields.short()?, fields.short()?, fields.u32()?, fields.u32()?);
        Ok(Self {
            stream,
            producer,
            messages,
            growth,
            ids: fields.long()?,
            filters: fields.long()?,
            payloads: fields.0,
        })
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = u64> + use<'a> {
        self.ids.as_chunks().0.iter().map(|id| u64::from_be_bytes(*id))
    }

    /// Each payload, with its filter value.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Payload<'a>, &'a [u8])> + use<'a> {
        let (mut payloads, mut filters) = (Cursor(self.payloads), Cursor(self.filters));
        std::iter::from_fn(move || Some((Payload::read(&mut payloads).ok()?, filters.short().unwrap_or_default())))
    }
}

impl AppendDraft {
    /// Whether sub-batches have been pushed that unpack to as much as one chunk should.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.growth >= BLOCK_BYTES
    }
    #[inline]
    pub fn push(&mut self, id: Option<u64>, filter: &[u8], payload: Payload) {
        self.messages += payload.count();
        self.growth = self.growth.saturating_add(payload.growth(filter));
        self.ids.extend(id.iter().flat_map(|id| id.to_be_bytes()));
        put_short(&mut self.filters, filter);
        self.has_filters |= !filter.is_empty();
        self.payloads.extend_from_slice(payload.0);
    }

    /// Writes the record, and leaves the draft empty.
    pub fn finish(&mut self, out: &mut Vec<u8>, stream: &[u8], producer: &[u8]) {
        put_record(out, APPEND, |out| {
            put_short(out, stream);
            put_short(out, producer);
            out.extend_from_slice(&std::mem::take(&mut self.messages).to_be_bytes());
            out.extend_from_slice(&std::mem::take(&mut self.growth).to_be_bytes());
            put_long(out, &self.ids);
            put_long(out, if std::mem::take(&mut self.has_filters) { &self.filters } else { &[] });
            out.extend_from_slice(&self.payloads);
        });
        [&mut self.ids, &mut self.filters, &mut self.payloads].into_iter().for_each(Vec::clear);
    }
}

/// Messages that already have their offsets and times: from several chunks, from a compacted one, or from a backup.
#[derive(Clone, Debug)]
pub struct Rewrite<'a> {
    pub head: Box<RewriteHead>,
    pub items: &'a [u8],
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub struct RewriteHead {
    pub stream: Name,
    /// The chunks that give way. Without any, the messages go to the end of the stream.
    pub replaces: Option<Replaced>,
    pub offsets: Range<u64>,
    pub messages: u32,
    pub growth: u32,
    pub first_time: u64,
    pub last_time: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug)]
pub struct Replaced {
    pub stream: QueueId,
    pub offsets: Range<u64>,
    /// The stream's revision before and after. They keep out a worker that has not seen another's rewrite.
    pub revision: u64,
    pub next_revision: u64,
}

/// An item of a rewrite begins with these flags. A gap in the offsets and a new time follow, if it has them.
const IS_PAYLOAD: u8 = 1;
const HAS_GAP: u8 = 2;
const HAS_TIME: u8 = 4;

/// The flags, the gap, the time, and the length of the filter value.
const ITEM_HEAD_BYTES_MAX: u32 = 1 + 8 + 8 + 1;

#[derive(Default)]
pub struct RewriteDraft {
    pub head: RewriteHead,
    items: Vec<u8>,
}

impl<'a> Rewrite<'a> {
    pub(super) fn read(mut fields: Cursor<'a>) -> Result<Self, Unreadable> {
        Ok(Self { head: RewriteHead::decode(fields.long()?)?.into(), items: fields.0 })
    }
}

impl RewriteHead {
    /// The chunk that the record is, but for its time on the log's clock.
    pub fn chunk(&self, records: MessageRef) -> Chunk {
        let Self { offsets: Range { start: first, end }, messages, growth, first_time: time, .. } = *self;
        Chunk { records, first, end, messages, growth, skipped: 0, time, appended: 0 }
    }
}

impl RewriteDraft {
    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn push(&mut self, item @ Item { offset, time, content }: Item) {
        let Self { head, items } = self;
        if items.is_empty() {
            (head.offsets, head.first_time, head.last_time) = (offset..offset, time, time);
        }
        let changes =
            [(HAS_GAP, offset.saturating_sub(head.offsets.end)), (HAS_TIME, time.wrapping_sub(head.last_time))];
        let changes = changes.iter().filter(|(_, change)| *change > 0);
        let kind = if matches!(content, Content::Payload { .. }) { IS_PAYLOAD } else { 0 };
        items.push(changes.clone().fold(kind, |flags, (flag, _)| flags | flag));
        items.extend(changes.flat_map(|(_, change)| change.to_be_bytes()));
        match content {
            Content::Stored(stored) => put_long(items, stored),
            Content::Payload { payload, filter } => {
                put_short(items, filter);
                items.extend_from_slice(payload.0);
            }
        }
        (head.offsets.end, head.last_time) = (item.end(), time);
        head.messages += content.count();
        head.growth = head.growth.saturating_add(content.growth());
    }

    pub fn finish(self, out: &mut Vec<u8>) {
        put_record(out, REWRITE, |out| {
            put_long_with(out, |out| self.head.encode_into(out));
            out.extend_from_slice(&self.items);
        });
    }
}

/// A stream's message, or a sub-batch with the offset of its first.
#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    pub offset: u64,
    /// When it was appended, in milliseconds since 1970.
    pub time: u64,
    pub content: Content<'a>,
}

#[derive(Clone, Copy, Debug)]
pub enum Content<'a> {
    /// A message that was routed to the stream, in the form in which queues have it.
    Stored(&'a [u8]),
    Payload {
        payload: Payload<'a>,
        filter: &'a [u8],
    },
}

impl Item<'_> {
    #[inline]
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.content.count().into())
    }
}

impl<'a> Content<'a> {
    #[inline]
    pub fn count(self) -> u32 {
        if let Self::Payload { payload, .. } = self { payload.count() } else { 1 }
    }

    pub fn growth(self) -> u32 {
        if let Self::Payload { payload, filter } = self { payload.growth(filter) } else { 0 }
    }

    pub fn filter_value(self) -> Option<&'a [u8]> {
        match self {
            Self::Stored(stored) => {
                Message::parse(stored).ok()?.parsed_properties().headers().get(FILTER_HEADER)?.as_string()
            }
            Self::Payload { filter, .. } => Some(filter).filter(|filter| !filter.is_empty()),
        }
    }
}

/// Iterates over the items in a chunk's records.
pub struct Items<'a> {
    records: Records<'a>,
    /// What is left of the record that is being read, if it has several items.
    payloads: Cursor<'a>,
    filters: Cursor<'a>,
    rewritten: Cursor<'a>,
    offset: u64,
    time: u64,
}

impl Chunk {
    /// About the most bytes that the chunk comes to once its sub-batches are unpacked.
    pub fn unpacked_bytes(&self) -> usize {
        self.records.len as usize + self.growth as usize
    }

    /// The chunk that a repair has found in these records. Its offsets begin at zero.
    pub fn found(records: MessageRef, bytes: &[u8], time: u64) -> Self {
        let empty = Self { records, first: 0, end: 0, messages: 0, growth: 0, skipped: 0, time, appended: 0 };
        empty.items(bytes).fold(empty, |chunk, item| Self {
            end: item.end(),
            messages: chunk.messages.saturating_add(item.content.count()),
            growth: chunk.growth.saturating_add(item.content.growth()),
            ..chunk
        })
    }
    pub fn items<'a>(&self, records: &'a [u8]) -> Items<'a> {
        let (records, [payloads, filters, rewritten]) = (Records::new(records), [Cursor(&[]); 3]);
        let mut items = Items { records, payloads, filters, rewritten, offset: self.first, time: self.time };
        for _ in 0..self.skipped {
            items.next_content();
        }
        items
    }
}

impl<'a> Items<'a> {
    #[inline]
    fn next_content(&mut self) -> Option<Content<'a>> {
        loop {
            if !self.payloads.0.is_empty() {
                let payload = Payload::read(&mut self.payloads).ok()?;
                return Some(Content::Payload { payload, filter: self.filters.short().unwrap_or_default() });
            } else if !self.rewritten.0.is_empty() {
                return self.next_rewritten().ok();
            }
            match self.records.next()?.ok()? {
                Record::Append(append) => {
                    (self.payloads, self.filters) = (Cursor(append.payloads), Cursor(append.filters))
                }
                Record::Rewrite(rewrite) => self.rewritten = Cursor(rewrite.items),
                record => return record.message().map(|publish| Content::Stored(publish.stored)),
            }
        }
    }

    fn next_rewritten(&mut self) -> Result<Content<'a>, Malformed> {
        let (flags, input) = (self.rewritten.u8()?, &mut self.rewritten);
        for (flag, value) in [(HAS_GAP, &mut self.offset), (HAS_TIME, &mut self.time)] {
            *value = value.wrapping_add(if flags & flag == 0 { 0 } else { input.u64()? });
        }
        Ok(match flags & IS_PAYLOAD {
            0 => Content::Stored(input.long()?),
            _ => Content::Payload { filter: input.short()?, payload: Payload::read(input)? },
        })
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = Item<'a>;

    #[inline]
    fn next(&mut self) -> Option<Item<'a>> {
        let content = self.next_content()?;
        let item = Item { offset: self.offset, time: self.time, content };
        self.offset = item.end();
        Some(item)
    }
}
