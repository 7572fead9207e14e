//! The chunks in which a stream's messages are delivered: a header, and payloads with consecutive offsets and one time.

use super::{Writer, put_payload};
use crate::archive::{Cursor, Malformed};
use crate::log::{Content, Item};

const HEADER_LEN: usize = 48;
const MAGIC_AND_VERSION: u8 = 0x50;

#[derive(Clone, Copy, Debug, Default)]
pub struct ChunkHeader {
    pub payloads: u16,
    pub messages: u32,
    pub time: u64,
    pub first: u64,
}

pub struct ChunkDraft {
    header: ChunkHeader,
    bytes: Vec<u8>,
}

impl ChunkHeader {
    pub fn messages_in(chunk: &[u8]) -> usize {
        Cursor(chunk.get(4..).unwrap_or_default()).u32().unwrap_or(0) as usize
    }

    /// Takes a chunk's header, and checks the CRC of the payloads that follow it.
    pub fn read(input: &mut Cursor) -> Result<Self, Malformed> {
        let (_kind, payloads, messages, time) = (input.u16()?, input.u16()?, input.u32()?, input.u64()?);
        let (_epoch, first, crc, len, _rest) = (input.u64()?, input.u64()?, input.u32()?, input.u32()?, input.u64()?);
        let is_whole = crc32fast::hash({ *input }.take(len as usize)?) == crc;
        is_whole.then_some(Self { payloads, messages, time, first }).ok_or(Malformed("chunk: wrong CRC"))
    }
}

impl ChunkDraft {
    pub fn beginning_with(item: &Item, capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(HEADER_LEN + capacity);
        bytes.resize(HEADER_LEN, 0);
        Self { header: ChunkHeader { time: item.time, first: item.offset, ..ChunkHeader::default() }, bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn end(&self) -> u64 {
        self.header.first + u64::from(self.header.messages)
    }

    /// Whether the item can be the chunk's next.
    #[inline]
    pub fn takes(&self, item: &Item) -> bool {
        (item.offset, item.time) == (self.end(), self.header.time) && self.header.payloads < u16::MAX
    }

    #[inline]
    pub fn push(&mut self, content: Content) {
        self.header.payloads += 1;
        self.header.messages += content.count();
        match content {
            Content::Payload { payload, .. } => self.bytes.extend_from_slice(payload.as_bytes()),
            Content::Stored(stored) => put_payload(&mut self.bytes, stored),
        }
    }

    /// Returns the chunk. It has no trailer and no Bloom filter, and its epoch is always 1.
    pub fn finish(mut self) -> Vec<u8> {
        let (ChunkHeader { payloads, messages, time, first }, mut header) =
            (self.header, Vec::with_capacity(HEADER_LEN));
        let (front, data) = self.bytes.split_at_mut(HEADER_LEN);
        let mut writer = Writer(&mut header);
        writer.u8(MAGIC_AND_VERSION).u8(0).u16(payloads).u32(messages).u64(time).u64(1).u64(first);
        writer.u32(crc32fast::hash(data)).u32(data.len() as u32).u64(0);
        front.copy_from_slice(&header);
        self.bytes
    }
}
