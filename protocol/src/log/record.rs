//! The records of a proposal: a kind byte, a length, and a payload.
//!
//! Publishes have a layout of their own, so that they are assembled straight from frames and applied in place.
//! Everything else is a [`Command`] of a numbered kind.

use super::{Append, Rewrite};
use crate::archive::{Cursor, Decode, Encode, Malformed, put_long_with, put_short};
use crate::command::{Command, Serial};
use crate::message::{FORMAT_AMQP_10, FORMAT_AMQP_091, Message, MessageRef, Past};
use crate::{ChannelId, ConnectionId, Epoch, Name, Unreadable, Version, version1};

const SENDER: u8 = 1;
const PUBLISH: u8 = 2;
const VERSION_1_COMMAND: u8 = 3;
const TRANSACTION: u8 = 4;
const DEAD_LETTER: u8 = 5;
const ROUTED_PUBLISH: u8 = 6;
const ENQUEUE: u8 = 7;
const COPY: u8 = 8;
const COMMAND: u8 = 9;
const OWN: u8 = 10;
pub(super) const APPEND: u8 = 11;
pub(super) const REWRITE: u8 = 12;
const AMENDMENT: u8 = 13;
const ROUTED_DEAD_LETTER: u8 = 14;
const RESTORE: u8 = 15;

const HEADER_LEN: usize = 5;

/// The channel to which the following records belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender {
    pub channel: ChannelId,
    pub connection: ConnectionId,
    /// Whether the channel wants to hear the outcome of each publish.
    pub confirms: bool,
    /// Whether an error only declines the request, where AMQP has it close the channel.
    pub outlives_errors: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Publish<'a> {
    pub mandatory: bool,
    pub message: Message<'a>,
    /// The message's encoding, and where that begins in the proposal.
    pub stored: &'a [u8],
    pub offset: u32,
    /// Where the record around the message begins.
    pub record_offset: u32,
    /// The message's queues, if they were chosen outside the machine because a plugin has a say in them.
    pub chosen: Option<QueueNames<'a>>,
}

#[derive(Clone, Copy, Debug)]
pub struct QueueNames<'a>(Cursor<'a>);

impl<'a> Iterator for QueueNames<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        self.0.short().ok()
    }
}

impl Publish<'_> {
    /// Where the message is, given the index of its entry.
    pub fn reference(&self, index: u64) -> MessageRef {
        MessageRef { index, offset: self.offset, len: self.stored.len() as u32 }
    }
}

/// The rewritten form of the message that was parked under `letter_id`.
#[derive(Clone, Copy, Debug)]
pub struct DeadLetter<'a> {
    pub letter_id: u64,
    pub letter: Publish<'a>,
}

/// A message that takes the place of a delivery which the channel holds.
#[derive(Clone, Copy, Debug)]
pub struct Amendment<'a> {
    pub epoch: Epoch,
    pub number: u64,
    pub publish: Publish<'a>,
}

/// A message that is put straight into queues, past their limits.
#[derive(Clone, Copy, Debug)]
pub struct Enqueue<'a> {
    pub placements: MessageStatuses<'a>,
    pub publish: Publish<'a>,
}

/// Records from a backup. Only the next number of a restore is applied, so one that was interrupted can go on.
#[derive(Clone, Debug)]
pub struct RestoreBatch<'a> {
    pub restore: Epoch,
    /// Counts from 1. Zero forgets the restore.
    pub number: u64,
    pub records: Records<'a>,
}

/// What one queue knows of a message, or the exchange in which it waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageStatus<'a> {
    pub queue: &'a [u8],
    pub returns: u32,
    /// The rest of the TTL, in milliseconds. `u64::MAX` is for ever.
    pub time_left: u64,
    /// The rest of the delay, in milliseconds.
    pub delay: u64,
    pub is_exchange: bool,
    /// Whether the message has been delivered, even if that is not among its returns.
    pub is_released: bool,
    /// The exchange keeps the message for its MQTT topic, and has routed it already.
    pub is_retained: bool,
}

impl<'a> MessageStatus<'a> {
    /// The status of a message that has just come to this queue.
    pub fn in_queue(queue: &'a [u8]) -> Self {
        let [is_exchange, is_released, is_retained] = [false; 3];
        Self { queue, returns: 0, time_left: u64::MAX, delay: 0, is_exchange, is_released, is_retained }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MessageStatuses<'a>(Cursor<'a>);

impl<'a> Iterator for MessageStatuses<'a> {
    type Item = MessageStatus<'a>;

    fn next(&mut self) -> Option<MessageStatus<'a>> {
        let (queue, returns, time_left) = (self.0.short().ok()?, self.0.u32().ok()?, self.0.u64().ok()?);
        let (delay, flags) = (self.0.u64().ok()?, self.0.u8().ok()?);
        let [is_exchange, is_released, is_retained] = [1, 2, 4].map(|bit| flags & bit != 0);
        Some(MessageStatus { queue, returns, time_left, delay, is_exchange, is_released, is_retained })
    }
}

#[derive(Clone, Debug)]
pub enum Record<'a> {
    Sender(Sender),
    Publish(Publish<'a>),
    Command(Command),
    /// Publishes and settlements that take effect together or not at all.
    Transaction(Records<'a>),
    DeadLetter(DeadLetter<'a>),
    Enqueue(Enqueue<'a>),
    /// A message for the copy that the channel writes.
    Copy(Serial, Publish<'a>),
    /// A message that the broker itself publishes: an event, or a copy for the firehose.
    Own(Publish<'a>),
    Append(Append<'a>),
    Rewrite(Rewrite<'a>),
    Amendment(Amendment<'a>),
    Restore(RestoreBatch<'a>),
}

impl<'a> Record<'a> {
    /// The message with which the record ends, if it is of a kind that can put one into a stream.
    pub fn message(&self) -> Option<&Publish<'a>> {
        match self {
            Self::Publish(publish) | Self::Own(publish) => Some(publish),
            Self::DeadLetter(DeadLetter { letter: publish, .. }) | Self::Enqueue(Enqueue { publish, .. }) => {
                Some(publish)
            }
            _ => None,
        }
    }
    /// Fails unless all of the record can be read, and may stand in a log that runs this version.
    #[inline]
    pub fn check(&self, version: u32) -> Result<(), Unreadable> {
        match self {
            Self::Command(command) if command.version() > version.max(crate::BASE_VERSION) => {
                Err(Unreadable::TooNew(Version::of(command.version())))
            }
            Self::Transaction(records) | Self::Restore(RestoreBatch { records, .. }) => {
                records.clone().check_members(version)
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Records<'a> {
    input: Cursor<'a>,
    offset: usize,
}

impl<'a> Records<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::at(bytes, 0)
    }

    pub(super) fn at(bytes: &'a [u8], offset: usize) -> Self {
        Self { input: Cursor(bytes), offset }
    }

    /// Checks each of the records, as [`Record::check`] does.
    pub fn check(mut self, version: u32) -> Result<(), Unreadable> {
        self.try_for_each(|record| record?.check(version))
    }

    /// Records within records within records are never read, so no nesting can exhaust the stack.
    fn check_members(mut self, version: u32) -> Result<(), Unreadable> {
        self.try_for_each(|record| match record? {
            Record::Transaction(_) | Record::Restore(_) => Ok(()),
            record => record.check(version),
        })
    }

    /// The next record, with its encoding.
    #[inline]
    pub fn next_with_bytes(&mut self) -> Option<(Result<Record<'a>, Unreadable>, &'a [u8])> {
        let before = self.input.0;
        self.next().map(|record| (record, &before[..before.len() - self.input.0.len()]))
    }

    /// Where the next record begins.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The message with which the record that has just been read ends.
    #[inline]
    fn ending_in(&self, record_offset: u32, stored: &'a [u8]) -> Result<Publish<'a>, Malformed> {
        let offset = (self.offset - stored.len()) as u32;
        Ok(Publish { mandatory: false, message: Message::parse(stored)?, stored, offset, record_offset, chosen: None })
    }

    #[inline]
    fn read(&mut self) -> Result<Record<'a>, Unreadable> {
        let (kind, payload) = (self.input.u8()?, self.input.long()?);
        let (record_offset, start) = (self.offset as u32, self.offset + HEADER_LEN);
        self.offset = start + payload.len();
        let mut fields = Cursor(payload);
        Ok(match kind {
            PUBLISH | ROUTED_PUBLISH => {
                let mandatory = fields.u8()? != 0;
                let chosen = if kind == PUBLISH { None } else { Some(QueueNames(Cursor(fields.long()?))) };
                Record::Publish(Publish { mandatory, chosen, ..self.ending_in(record_offset, fields.0)? })
            }
            SENDER => Record::Sender(Sender {
                channel: ChannelId(fields.u64()?),
                connection: ConnectionId(fields.u64()?),
                confirms: fields.u8()? != 0,
                outlives_errors: fields.u8()? != 0,
            }),
            COMMAND => Record::Command(Command::decode(payload)?),
            VERSION_1_COMMAND => Record::Command(version1::read_command(payload)?),
            TRANSACTION => Record::Transaction(Self::at(payload, start)),
            DEAD_LETTER | ROUTED_DEAD_LETTER => {
                let letter_id = fields.u64()?;
                let chosen = if kind == DEAD_LETTER { None } else { Some(QueueNames(Cursor(fields.long()?))) };
                let letter = Publish { chosen, ..self.ending_in(record_offset, fields.0)? };
                Record::DeadLetter(DeadLetter { letter_id, letter })
            }
            RESTORE => Record::Restore(RestoreBatch {
                restore: Epoch(uuid::Uuid::from_u64_pair(fields.u64()?, fields.u64()?)),
                number: fields.u64()?,
                records: Self::at(fields.0, self.offset - fields.0.len()),
            }),
            ENQUEUE => {
                let placements = MessageStatuses(Cursor(fields.long()?));
                Record::Enqueue(Enqueue { placements, publish: self.ending_in(record_offset, fields.0)? })
            }
            OWN => Record::Own(self.ending_in(record_offset, payload)?),
            APPEND => Record::Append(Append::read(fields)?),
            REWRITE => Record::Rewrite(Rewrite::read(fields)?),
            AMENDMENT => Record::Amendment(Amendment {
                epoch: Epoch(uuid::Uuid::from_u64_pair(fields.u64()?, fields.u64()?)),
                number: fields.u64()?,
                publish: self.ending_in(record_offset, fields.0)?,
            }),
            COPY => Record::Copy(Serial::read(&mut fields)?, self.ending_in(record_offset, fields.0)?),
            _ => return Err(Unreadable::UnknownKind { of: "log record", kind }),
        })
    }
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, Unreadable>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.input.0.is_empty() {
            return None;
        }
        Some(self.read().inspect_err(|_| self.input = Cursor(&[])))
    }
}

/// What a record is, as far as its first bytes say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordKind {
    Sender,
    /// A command, or a transaction that begins with one and so publishes nothing.
    Command,
    Messages,
}

/// The encoding of each record that is there whole. Nothing in them is checked.
pub fn split_records(bytes: &[u8]) -> impl Iterator<Item = (&[u8], RecordKind)> {
    let mut input = Cursor(bytes);
    std::iter::from_fn(move || {
        let before = input.0;
        let (kind, payload) = (input.u8().ok()?, input.long().ok()?);
        let kind = match (kind, payload.first()) {
            (SENDER, _) => RecordKind::Sender,
            (COMMAND, _) | (TRANSACTION, Some(&COMMAND) | None) => RecordKind::Command,
            _ => RecordKind::Messages,
        };
        Some((&before[..HEADER_LEN + payload.len()], kind))
    })
}

pub(super) fn put_record(out: &mut Vec<u8>, kind: u8, fill: impl FnOnce(&mut Vec<u8>)) {
    out.push(kind);
    put_long_with(out, fill);
}

pub fn put_sender(out: &mut Vec<u8>, sender: Sender) {
    put_record(out, SENDER, |out| {
        out.extend_from_slice(&sender.channel.0.to_be_bytes());
        out.extend_from_slice(&sender.connection.0.to_be_bytes());
        out.extend([sender.confirms, sender.outlives_errors].map(u8::from));
    });
}

pub fn put_command(out: &mut Vec<u8>, command: impl Into<Command>) {
    put_record(out, COMMAND, |out| command.into().encode_into(out));
}

pub fn put_transaction(out: &mut Vec<u8>, records: &[u8]) {
    put_record(out, TRANSACTION, |out| out.extend_from_slice(records));
}

pub fn put_dead_letter(out: &mut Vec<u8>, letter_id: u64, write_letter: impl FnOnce(&mut Vec<u8>)) {
    put_record(out, DEAD_LETTER, |out| {
        out.extend_from_slice(&letter_id.to_be_bytes());
        write_letter(out);
    });
}

pub fn put_routed_dead_letter(out: &mut Vec<u8>, letter_id: u64, queues: &[Name], stored: &[u8]) {
    put_record(out, ROUTED_DEAD_LETTER, |out| {
        out.extend_from_slice(&letter_id.to_be_bytes());
        put_long_with(out, |out| queues.iter().for_each(|queue| put_short(out, queue)));
        out.extend_from_slice(stored);
    });
}

pub fn put_restore_batch(out: &mut Vec<u8>, restore: Epoch, number: u64, records: &[u8]) {
    put_record(out, RESTORE, |out| {
        out.extend_from_slice(restore.0.as_bytes());
        out.extend_from_slice(&number.to_be_bytes());
        out.extend_from_slice(records);
    });
}

pub fn put_amendment(out: &mut Vec<u8>, epoch: Epoch, number: u64, stored: &[u8]) {
    put_record(out, AMENDMENT, |out| {
        out.extend_from_slice(epoch.0.as_bytes());
        out.extend_from_slice(&number.to_be_bytes());
        out.extend_from_slice(stored);
    });
}

pub fn put_publish(out: &mut Vec<u8>, mandatory: bool, message: &Message) {
    let draft = PublishDraft::open(out, mandatory);
    Message { past: Past::None, ..*message }.write(out);
    draft.finish(out);
}

pub fn put_routed_publish(out: &mut Vec<u8>, mandatory: bool, queues: &[Name], stored: &[u8]) {
    put_record(out, ROUTED_PUBLISH, |out| {
        out.push(mandatory.into());
        put_long_with(out, |out| queues.iter().for_each(|queue| put_short(out, queue)));
        out.extend_from_slice(stored);
    });
}

pub fn put_own(out: &mut Vec<u8>, message: &Message) {
    put_record(out, OWN, |out| message.write(out));
}

pub fn put_copy(out: &mut Vec<u8>, serial: Serial, message: &Message) {
    put_record(out, COPY, |out| {
        serial.write(out);
        message.write(out);
    });
}

pub fn put_enqueue<'a>(out: &mut Vec<u8>, placements: impl Iterator<Item = MessageStatus<'a>>, stored: &[u8]) {
    put_record(out, ENQUEUE, |out| {
        put_long_with(out, |out| {
            for MessageStatus { queue, returns, time_left, delay, is_exchange, is_released, is_retained } in placements
            {
                put_short(out, queue);
                out.extend_from_slice(&returns.to_be_bytes());
                out.extend_from_slice(&time_left.to_be_bytes());
                out.extend_from_slice(&delay.to_be_bytes());
                out.push(u8::from(is_exchange) | u8::from(is_released) << 1 | u8::from(is_retained) << 2);
            }
        });
        out.extend_from_slice(stored);
    });
}

/// A publish record that is written as its frames arrive: the properties follow by `put_long`, and then the body.
#[derive(Clone, Copy, Debug)]
pub struct PublishDraft {
    pub start: usize,
}

impl PublishDraft {
    #[inline]
    pub fn begin(out: &mut Vec<u8>, mandatory: bool, exchange: &[u8], routing_key: &[u8]) -> Self {
        let draft = Self::open(out, mandatory);
        Message::write_address(out, FORMAT_AMQP_091, exchange, routing_key);
        draft
    }

    /// Like `begin`, but an [`Original`](crate::message::Original) follows in place of the body.
    #[inline]
    pub(crate) fn begin_original(out: &mut Vec<u8>, mandatory: bool, exchange: &[u8], routing_key: &[u8]) -> Self {
        let draft = Self::open(out, mandatory);
        Message::write_address(out, FORMAT_AMQP_10, exchange, routing_key);
        draft
    }

    #[inline]
    fn open(out: &mut Vec<u8>, mandatory: bool) -> Self {
        let start = out.len();
        out.extend_from_slice(&[PUBLISH, 0, 0, 0, 0, mandatory.into()]);
        Self { start }
    }

    #[inline]
    pub fn finish(self, out: &mut [u8]) {
        let length = (out.len() - self.start - HEADER_LEN) as u32;
        out[self.start + 1..self.start + HEADER_LEN].copy_from_slice(&length.to_be_bytes());
    }
}
