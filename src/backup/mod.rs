//! The format of a backup: a preamble, and then parts, each a kind byte, a length, a payload and a CRC of those three.

mod selection;

pub(crate) use selection::Selection;

use lockstep_protocol::Name;
use lockstep_protocol::archive::{Cursor, put_long};
use lockstep_protocol::limits::ENTRY_BYTES_MAX;
use lockstep_protocol::log::{Destination, Record, Records};

/// The last byte is the format's version. Version 1 is the same, but has fewer kinds of record.
pub(crate) const PREAMBLE: &[u8; 8] = b"LOCKBAK\x02";

const HEAD_BYTES: usize = 5;

pub(crate) enum Part {
    /// The first part: roughly how many messages follow, and the definitions in JSON.
    Definitions { messages: u64, json: Vec<u8> },
    /// The virtual host of the messages that follow.
    Host(Name),
    /// Records that put `count` messages into queues.
    Messages { count: u64, records: Vec<u8> },
    /// The last part, whose absence shows that a file was cut short.
    End,
}

/// Takes a backup apart as its bytes arrive.
#[derive(Default)]
pub(crate) struct Reader {
    buffer: Vec<u8>,
    offset: u64,
    has_ended: bool,
}

/// Each queue or exchange that the records put messages into, with their number and their size.
pub(crate) fn contents_of(records: &[u8]) -> impl Iterator<Item = (Destination, u64, u64)> {
    let mut records = Records::new(records);
    std::iter::from_fn(move || records.next_with_bytes()).flat_map(|(record, bytes)| match record {
        Ok(Record::Enqueue(it)) => Vec::from_iter(it.placements.map(|status| {
            let kind = if status.is_exchange { Destination::Exchange } else { Destination::Queue };
            (kind(status.queue.into()), 1, it.publish.message.body.len() as u64)
        })),
        Ok(Record::Rewrite(it)) => {
            vec![(Destination::Queue(it.head.stream.clone()), it.head.messages.into(), bytes.len() as u64)]
        }
        _ => Vec::new(),
    })
}

pub(crate) fn count_messages(records: &[u8]) -> u64 {
    contents_of(records).map(|(_, count, _)| count).sum()
}

impl Part {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, payload) = match self {
            Self::Definitions { messages, json } => (1, [&messages.to_be_bytes(), &json[..]].concat()),
            Self::Host(name) => (2, name.to_vec()),
            Self::Messages { count, records } => (3, [&count.to_be_bytes(), &records[..]].concat()),
            Self::End => (4, Vec::new()),
        };
        let mut out = vec![kind];
        put_long(&mut out, &payload);
        out.extend(crc32fast::hash(&out).to_be_bytes());
        out
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (checked, crc) = bytes.split_last_chunk()?;
        let mut input = Cursor(checked);
        let (kind, mut payload) = (input.u8().ok()?, Cursor(input.long().ok()?));
        Some(match kind {
            _ if crc32fast::hash(checked) != u32::from_be_bytes(*crc) => return None,
            1 => Self::Definitions { messages: payload.u64().ok()?, json: payload.0.into() },
            2 => Self::Host(payload.0.into()),
            3 => Self::Messages { count: payload.u64().ok()?, records: payload.0.into() },
            4 => Self::End,
            _ => return None,
        })
    }
}

impl Reader {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Returns the next part, or `None` until more has been fed.
    pub fn next(&mut self) -> Result<Option<Part>, String> {
        if self.offset == 0 {
            match self.buffer.first_chunk() {
                None => return Ok(None),
                Some(PREAMBLE | b"LOCKBAK\x01") => self.take(PREAMBLE.len()),
                Some([name @ .., version]) if PREAMBLE.starts_with(name) => {
                    return Err(format!("the backup has format version {version}; upgrade Lockstep"));
                }
                Some(_) => return Err("it is not a Lockstep backup".into()),
            }
        }
        let Some(&[_, length @ ..]) = self.buffer.first_chunk::<HEAD_BYTES>() else { return Ok(None) };
        let (length, damaged) =
            (u32::from_be_bytes(length) as usize, format!("the backup is damaged after byte {}", self.offset));
        // A batch of messages becomes an entry, beside whatever else is waiting.
        if length > ENTRY_BYTES_MAX - (16 << 20) || self.has_ended {
            return Err(damaged);
        }
        let Some(bytes) = self.buffer.get(..HEAD_BYTES + length + 4) else { return Ok(None) };
        let part = Part::decode(bytes).ok_or(damaged)?;
        self.take(bytes.len());
        self.has_ended = matches!(part, Part::End);
        Ok(Some(part))
    }

    /// Checks that the backup was complete, once there is no more to feed.
    pub fn finish(&self) -> Result<(), String> {
        match self.has_ended && self.buffer.is_empty() {
            true => Ok(()),
            false => Err(format!("the backup is cut short or damaged after byte {}", self.offset)),
        }
    }

    fn take(&mut self, count: usize) {
        self.buffer.drain(..count);
        self.offset += count as u64;
    }
}
