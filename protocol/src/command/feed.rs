//! What the two ends of a feed between Lockstep clusters ask of their machines, and the events that pass between them.
//!
//! The source keeps a **feed** for each shovel or mirror: numbered events, each kept until it is acknowledged. The
//! destination counts how many it has taken, in the same entries as the messages. So nothing is taken twice.

use crate::archive::{Cursor, Malformed, put_long_with};
use crate::ids::FeedId;
use crate::kinds::kinds;
use crate::message::MessageRef;
use crate::{ConsumerId, Name};
use rkyv::{Archive, Deserialize, Serialize};

kinds! {
    /// A channel is one end of at most one feed.
    #[derive(Clone, Debug, PartialEq)]
    pub enum FeedCommand {
        /// Makes the channel the feed's reader, in place of any other.
        Attach(Attachment) = 1,
        /// The destination has the events up to this number.
        Acknowledge(u64) = 2,
        /// Whether the feed may take further messages.
        Flow(bool) = 3,
        /// Asks how much has yet to be acknowledged.
        Count = 4,
        /// Ends the feed, and returns the messages that it has taken.
        Release = 5,
        /// Makes the channel the feed's writer, in place of any other. Each of its publishes is then the next event.
        Resume { feed_id: FeedId, acknowledged: u64 } = 6,
        /// Like `Resume`, for a feed that keeps a queue equal to its source.
        ResumeCopy { feed_id: FeedId, acknowledged: u64, copy: CopyDefinition } = 7,
        /// An event of a copy's feed: these messages have left the source.
        Remove(Vec<Serial>) = 8,
        /// Asks that a feed which watches its queue also carry the queue's deduplication ids.
        WatchIds = 9,
        /// An event of a copy's feed: the source has seen these ids.
        Remember(Vec<AgedId>) = 10,
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Attachment {
    pub queue: Name,
    pub feed: Name,
    /// The id to use if the feed is new.
    pub feed_id: FeedId,
    /// How many events may be unacknowledged.
    pub window: u16,
    /// Absent for a feed that only watches the queue.
    pub taking: Option<Taking>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Taking {
    pub consumer: ConsumerId,
    pub priority: i64,
    pub is_flowing: bool,
    /// The quota is counted from the first attachment with this revision.
    pub quota: Quota,
    pub revision: u64,
}

/// How many messages a feed takes in all.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub enum Quota {
    Unlimited,
    QueueLength,
    Count(u64),
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct CopyDefinition {
    pub queue: Name,
    /// The component and the name of the runtime parameter that owns the copy.
    pub owner: (Name, Name),
    /// The source's cluster.
    pub origin: Name,
}

/// Names a message in its source, and orders it among the others: it is where the message lies in the source's log.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial {
    index: u64,
    offset: u32,
}

/// The hash of a message's id. It has 128 bits, so that no two ids are taken for one. A `u128` would be padded.
pub type IdHash = [u64; 2];

/// An id with the milliseconds since it was first seen, since each log has a clock of its own.
pub type AgedId = (u64, IdHash);

/// An event on the wire: a length, its number, a kind, and then a serial with a stored message, or serials, or ids.
#[derive(Clone, Debug, PartialEq)]
pub enum Event<'a> {
    Message(Serial, &'a [u8]),
    Removed(Vec<Serial>),
    Ids(Vec<AgedId>),
}

const MESSAGE: u8 = 1;
const REMOVED: u8 = 2;
const IDS: u8 = 3;

impl Quota {
    pub fn to_wire(self) -> i64 {
        match self {
            Self::Unlimited => -1,
            Self::QueueLength => -2,
            Self::Count(count) => count.try_into().unwrap_or(i64::MAX),
        }
    }

    pub fn from_wire(number: i64) -> Self {
        u64::try_from(number).map_or(if number == -2 { Self::QueueLength } else { Self::Unlimited }, Self::Count)
    }
}

/// A message's id in the HTTP API.
impl std::fmt::Display for Serial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.index, self.offset)
    }
}

impl std::str::FromStr for Serial {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (index, offset) = text.split_once('-').ok_or(())?;
        Ok(Self { index: index.parse().map_err(drop)?, offset: offset.parse().map_err(drop)? })
    }
}

impl From<MessageRef> for Serial {
    fn from(MessageRef { index, offset, .. }: MessageRef) -> Self {
        Self { index, offset }
    }
}

impl Serial {
    pub(crate) fn read(input: &mut Cursor) -> Result<Self, Malformed> {
        Ok(Self { index: input.u64()?, offset: input.u32()? })
    }

    pub(crate) fn write(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.index.to_be_bytes());
        out.extend_from_slice(&self.offset.to_be_bytes());
    }
}

impl<'a> Event<'a> {
    pub fn write(&self, number: u64, out: &mut Vec<u8>) {
        put_long_with(out, |out| {
            out.extend_from_slice(&number.to_be_bytes());
            match self {
                Self::Message(serial, stored) => {
                    out.push(MESSAGE);
                    serial.write(out);
                    out.extend_from_slice(stored);
                }
                Self::Removed(serials) => {
                    out.push(REMOVED);
                    serials.iter().for_each(|serial| serial.write(out));
                }
                Self::Ids(ids) => {
                    out.push(IDS);
                    out.extend(ids.iter().flat_map(|&(age, [high, low])| [age, high, low]).flat_map(u64::to_be_bytes));
                }
            }
        });
    }

    fn parse(mut input: Cursor<'a>) -> Result<(u64, Self), Malformed> {
        let (number, mut serials, mut ids) = (input.u64()?, Vec::new(), Vec::new());
        let event = match input.u8()? {
            MESSAGE => Self::Message(Serial::read(&mut input)?, input.0),
            REMOVED => {
                while !input.0.is_empty() {
                    serials.push(Serial::read(&mut input)?);
                }
                Self::Removed(serials)
            }
            IDS => {
                while !input.0.is_empty() {
                    ids.push((input.u64()?, [input.u64()?, input.u64()?]));
                }
                Self::Ids(ids)
            }
            _ => return Err(Malformed("link event: unknown kind")),
        };
        Ok((number, event))
    }
}

/// Puts events together again, since frames cut them anywhere.
#[derive(Default)]
pub struct EventReader {
    bytes: Vec<u8>,
    taken: usize,
}

impl EventReader {
    pub fn feed(&mut self, bytes: Vec<u8>) {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        if self.bytes.is_empty() { self.bytes = bytes } else { self.bytes.extend_from_slice(&bytes) }
    }

    /// What has been fed and not yet taken.
    pub fn pending_bytes(&self) -> usize {
        self.bytes.len() - self.taken
    }

    /// The next whole event, with its number.
    pub fn take(&mut self) -> Result<Option<(u64, Event<'_>)>, Malformed> {
        let rest = &self.bytes[self.taken..];
        if Cursor(rest).u32().is_ok_and(|length| length as usize > crate::limits::TRANSACTION_BYTES_MAX) {
            return Err(Malformed("link event: larger than any message"));
        }
        let Ok(event) = Cursor(rest).long() else { return Ok(None) };
        self.taken += 4 + event.len();
        Event::parse(Cursor(event)).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_come_out_whole_wherever_they_are_cut() {
        let serial = |index| Serial { index, offset: 7 };
        let events = [
            Event::Message(serial(1), b"stored"),
            Event::Removed(vec![serial(1), serial(2)]),
            Event::Ids(vec![(3, [4, 5])]),
        ];
        let mut wire = Vec::new();
        events.iter().zip(5..).for_each(|(event, number)| event.write(number, &mut wire));
        for size in 1..=wire.len() {
            let (mut reader, mut expected) = (EventReader::default(), (5..).zip(events.clone()));
            for piece in wire.chunks(size) {
                reader.feed(piece.into());
                while let Some(event) = reader.take().unwrap() {
                    assert_eq!(Some(event), expected.next());
                }
            }
            assert_eq!((expected.next(), reader.pending_bytes()), (None, 0));
        }
    }
}
