//! A channel's records, taken apart for the hooks and put together again.

use crate::shared::content::parse;
use bytes::Bytes;
use lockstep_protocol::limits::TRANSACTION_BYTES_MAX;
use lockstep_protocol::log::{
    Append, ChannelCommand, Command, Record, Records, Sender, Serial, put_command, put_copy, put_publish,
    put_routed_publish, put_sender, put_transaction,
};
use lockstep_protocol::message::{Message, Property};
use lockstep_protocol::{Cause, Name};

/// The size of the batches into which the hooks' output is cut, so that even enlarged messages fit in an entry.
const BATCH_BYTES: usize = 256 << 10;

pub(super) struct Item {
    pub content: Content,
    pub refusal: Option<Box<Refusal>>,
}

pub(super) enum Content {
    Sender(Sender),
    Publish {
        mandatory: bool,
        stored: Bytes,
        queues: Option<Vec<Name>>,
    },
    /// The record of an append to a stream.
    Append(Bytes),
    Command(Box<ChannelCommand>),
    /// A message of a mirror copy. No hook sees it, since the copy has to stay equal to its source.
    Copy(Serial, Bytes),
    /// The record of a message that an operator moves or a consumer annotates, which the hooks saw when it was published.
    Moved(Bytes),
    /// The place of a direct reply, which does not go into the log.
    Replied,
    /// This many of the following items are one transaction.
    Transaction(usize),
}

#[derive(Clone)]
pub(super) enum Refusal {
    /// The user lacks permission. As in RabbitMQ, that closes the channel even if it takes confirms.
    Denied(String),
    Refused(String),
    Unanswered(String),
}

impl Item {
    /// The stored message of a publish that has not been refused.
    pub fn stored(&self) -> Option<&Bytes> {
        match (&self.content, &self.refusal) {
            (Content::Publish { stored, .. }, None) => Some(stored),
            _ => None,
        }
    }

    pub fn message(&self) -> Option<Message<'_>> {
        self.stored().map(|stored| parse(stored))
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        self.refusal.get_or_insert(refusal.into());
    }

    pub fn changes_routes(&self) -> bool {
        use ChannelCommand::*;
        let Content::Command(command) = &self.content else { return false };
        matches!(**command, DeclareExchange { .. } | DeleteExchange { .. } | DeleteQueue { .. } | Bind(_) | Unbind(_))
            || matches!(**command, DeclareSubscription { .. })
    }

    fn write(&self, out: &mut Vec<u8>) {
        match &self.content {
            Content::Publish { mandatory, stored, queues: None } => put_publish(out, *mandatory, &parse(stored)),
            Content::Publish { mandatory, stored, queues: Some(queues) } => {
                put_routed_publish(out, *mandatory, queues, stored)
            }
            Content::Command(command) => put_command(out, ChannelCommand::clone(command)),
            Content::Copy(serial, stored) => put_copy(out, *serial, &parse(stored)),
            Content::Append(record) | Content::Moved(record) => out.extend_from_slice(record),
            Content::Sender(sender) => put_sender(out, *sender),
            Content::Replied | Content::Transaction(_) => {}
        }
    }
}

impl Refusal {
    fn command(&self, sender: Sender, publishing: bool) -> ChannelCommand {
        let (code, cause) = match (self, sender.outlives_errors) {
            (Self::Denied(cause), _) | (Self::Refused(cause), true) => (Cause::AccessRefused, cause),
            (Self::Unanswered(cause), true) => (Cause::ResourceError, cause),
            (Self::Refused(cause) | Self::Unanswered(cause), false) if publishing && sender.confirms => {
                tracing::debug!("nacking a publish: {cause}");
                return ChannelCommand::Nack;
            }
            (Self::Refused(cause) | Self::Unanswered(cause), false) => (Cause::PreconditionFailed, cause),
        };
        // The text is cut because it goes into the log, and a plugin may say any amount.
        ChannelCommand::Refuse { fault: code.because(&cause[..cause.floor_char_boundary(1024)]), publishing }
    }
}

pub(super) fn read(parts: Vec<Vec<u8>>) -> Vec<Item> {
    let mut items = Vec::new();
    parts.into_iter().map(Bytes::from).for_each(|part| read_records(&part, Records::new(&part), &mut items));
    items
}

pub(super) fn append_in(record: &[u8]) -> Append<'_> {
    let Some(Ok(Record::Append(append))) = Records::new(record).next() else { unreachable!("it was read as one") };
    append
}

fn read_records(part: &Bytes, mut records: Records, items: &mut Vec<Item>) {
    while let Some((record, bytes)) = records.next_with_bytes() {
        let content = match record.expect("the channel wrote them") {
            Record::Sender(sender) => Content::Sender(sender),
            Record::Publish(it) => {
                Content::Publish { mandatory: it.mandatory, stored: part.slice_ref(it.stored), queues: None }
            }
            Record::Command(Command::Channel(command)) => Content::Command(command.into()),
            Record::Append(_) => Content::Append(part.slice_ref(bytes)),
            Record::Copy(serial, it) => Content::Copy(serial, part.slice_ref(it.stored)),
            Record::Transaction(records) => {
                items.push(Item { content: Content::Transaction(records.clone().count()), refusal: None });
                read_records(part, records, items);
                continue;
            }
            Record::Enqueue(_) | Record::Amendment(_) => Content::Moved(part.slice_ref(bytes)),
            Record::Command(_) | Record::DeadLetter(_) | Record::Own(_) | Record::Rewrite(_) | Record::Restore(_) => {
                unreachable!("a channel writes only its own records")
            }
        };
        items.push(Item { content, refusal: None });
    }
}

/// Returns the items' records in batches, each of which names its sender.
pub(super) fn write(mut items: &[Item], sender: &mut Sender) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let mut out = Vec::new();
        items.first()?;
        put_sender(&mut out, *sender);
        while out.len() < BATCH_BYTES
            && let Some(item) = items.split_off_first()
        {
            match (&item.content, &item.refusal) {
                (Content::Sender(same), _) if same == sender => {}
                (Content::Sender(new), _) => {
                    *sender = *new;
                    item.write(&mut out);
                }
                (Content::Transaction(count), _) => match transaction(items.split_off(..*count)?) {
                    Ok(records) => put_transaction(&mut out, &records),
                    Err(refusal) => put_command(&mut out, refusal.command(*sender, false)),
                },
                (Content::Replied, _) if sender.confirms => put_command(&mut out, ChannelCommand::Confirm),
                (content, Some(refusal)) => {
                    if let Content::Publish { stored, .. } = content {
                        let id = || parse(stored).parsed_properties().get(Property::MessageId).map(Name::from);
                        tracing::trace!(target: crate::OUTCOMES, message_id = %id().unwrap_or_default(), "refused");
                    }
                    put_command(
                        &mut out,
                        refusal.command(*sender, matches!(content, Content::Publish { .. } | Content::Append(_))),
                    );
                }
                (_, None) => item.write(&mut out),
            }
        }
        Some(out)
    })
}

fn transaction(items: &[Item]) -> Result<Vec<u8>, Refusal> {
    let mut records = Vec::new();
    for item in items {
        if let Some(refusal) = &item.refusal {
            return Err(Refusal::clone(refusal));
        }
        item.write(&mut records);
        if records.len() > TRANSACTION_BYTES_MAX {
            let cause = format!("plugins made the transaction larger than the limit of {TRANSACTION_BYTES_MAX} bytes");
            return Err(Refusal::Refused(cause));
        }
    }
    Ok(records)
}
