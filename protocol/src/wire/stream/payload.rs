//! Unpacking sub-batches, and converting between payloads and stored messages.

use crate::Name;
use crate::archive::{Cursor, Malformed, put_long_with};
use crate::log::{Content, Item, Payload, Record, Records, SubBatch};
use crate::message::{Message, Past};
use crate::wire::amqp10::{Address, Arrival, put_departure};
use std::borrow::Cow;
use std::io::Read;

/// Returns a sub-batch's messages, each behind its length. No more is unpacked than its header announces.
pub fn unpack<'a>(batch: &SubBatch<'a>) -> Result<Cow<'a, [u8]>, Malformed> {
    const DAMAGED: Malformed = Malformed("sub-batch: it does not unpack to what its header says");
    let read_all = |decoder: &mut dyn Read| {
        let mut out = Vec::new();
        decoder.take(u64::from(batch.unpacked_len) + 1).read_to_end(&mut out).map_err(|_| DAMAGED)?;
        Ok(Cow::Owned(out))
    };
    let unpacked = match batch.compression {
        0 => Cow::Borrowed(batch.data),
        1 => read_all(&mut flate2::bufread::GzDecoder::new(batch.data))?,
        2 => read_all(&mut snap::read::FrameDecoder::new(batch.data))?,
        3 => read_all(&mut lz4_flex::frame::FrameDecoder::new(batch.data))?,
        4 => zstd::bulk::decompress(batch.data, batch.unpacked_len as usize).map_err(|_| DAMAGED)?.into(),
        _ => return Err(Malformed("sub-batch: unknown compression")),
    };
    let mut input = Cursor(&unpacked);
    let is_whole = (0..batch.count).all(|_| Payload::read(&mut input).is_ok_and(|it| it.open().is_ok()));
    if is_whole && input.0.is_empty() && batch.count > 0 { Ok(unpacked) } else { Err(DAMAGED) }
}

/// Calls `take` with the item, or with each message of a sub-batch.
#[inline]
pub fn for_each_message(item: Item, mut take: impl FnMut(Item)) {
    let Content::Payload { payload, filter } = item.content else { return take(item) };
    let Err(batch) = payload.open() else { return take(item) };
    let unpacked = unpack(&batch).unwrap_or_default();
    let mut input = Cursor(&unpacked);
    for (offset, payload) in (item.offset..).zip(std::iter::from_fn(|| Payload::read(&mut input).ok())) {
        take(Item { offset, content: Content::Payload { payload, filter }, ..item });
    }
}

/// Returns one message as if it had been routed to the stream. A payload that is not AMQP 1.0 becomes a bare body.
pub fn stored_of<'a>(content: Content<'a>, stream: &Name) -> Cow<'a, [u8]> {
    let body = match content {
        Content::Stored(stored) => return stored.into(),
        Content::Payload { payload, .. } => payload.open().unwrap_or_default(),
    };
    let (address, mut out) =
        (Address { exchange: Name::default(), key: stream.clone(), is_bare: false, topic: None }, Vec::new());
    let converted = Arrival::checked(body).and_then(|it| it.put_publish(&mut out, &address, b"", || 0, |_| Ok(())));
    match (converted, Records::new(&out).next()) {
        (Ok(()), Some(Ok(Record::Publish(publish)))) => drop(out.drain(..publish.offset as usize)),
        _ => {
            Message { past: Past::None, exchange: b"", routing_key: stream, properties: &[0, 0], body, original: None }
                .write(&mut out)
        }
    }
    out.into()
}

/// Writes a stored message as a payload.
pub fn put_payload(out: &mut Vec<u8>, stored: &[u8]) {
    put_long_with(out, |out| {
        if let Ok(message) = Message::parse(stored) {
            let rest = put_departure(out, &message, false);
            out.extend_from_slice(rest);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::RewriteDraft;
    use crate::wire::stream::Writer;
    use std::io::Write;

    fn pack(compression: u8, bytes: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        match compression {
            0 => out.write_all(bytes),
            1 => flate2::write::GzEncoder::new(&mut out, Default::default()).write_all(bytes),
            2 => snap::write::FrameEncoder::new(&mut out).write_all(bytes),
            3 => lz4_flex::frame::FrameEncoder::new(&mut out).auto_finish().write_all(bytes),
            _ => zstd::stream::copy_encode(bytes, &mut out, 1),
        }
        .unwrap();
        out
    }

    #[test]
    fn each_compression_unpacks_no_more_than_it_announces_and_a_rewrite_grows_no_more_than_was_reckoned() {
        let content = b"\0\0\0\x01m".repeat(1000);
        for compression in 0..5 {
            let (data, mut payload) = (pack(compression, &content), Vec::new());
            let too_small = SubBatch { compression, count: 1000, unpacked_len: 100, data: &data };
            assert_eq!(unpack(&too_small).is_err(), compression > 0);

            Writer(&mut payload).u8(0x80 | compression << 4).u16(1000).u32(content.len() as u32).bytes(&data);
            let content = Content::Payload { payload: Payload::read(&mut Cursor(&payload)).unwrap(), filter: b"red" };
            let mut draft = RewriteDraft::default();
            for_each_message(Item { offset: 0, time: 0, content }, |it| {
                draft.push(Item { offset: 2 * it.offset, time: it.offset, ..it })
            });
            assert_eq!(draft.head.messages, 1000);
            assert!(draft.len() <= payload.len() + content.growth() as usize);
        }
    }
}
