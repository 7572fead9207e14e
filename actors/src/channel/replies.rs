//! Direct reply-to. A reply goes straight to the requester's channel, on whichever node, and is never stored.

use super::outbox::Item;
use super::requests::Request;
use super::{Channel, State};
use bytes::Bytes;
use lockstep_protocol::amqp091::{Method, Property, REPLY_QUEUE};
use lockstep_protocol::log::{ChannelCommand, Message, Publish, Record, Records, put_publish};
use lockstep_protocol::peer::{Frame, Head};
use lockstep_protocol::{ChannelId, Code, Fault, Name, NodeId};

pub(super) struct ReplyConsumer {
    pub tag: Name,
    /// The node, the channel, and a random part so that it can be neither guessed nor reused.
    pub address: Name,
}

impl Channel {
    pub(super) fn consume_replies(&mut self, tag: Name, no_ack: bool) -> Result<Request, Fault> {
        if !no_ack {
            return Err(Code::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        if self.reply_consumer.is_some() {
            return Err(Code::PreconditionFailed.because("reply consumer already set"));
        }
        let address =
            self.generate_name(&format!("{}.{}.{}.", Name::from(REPLY_QUEUE), self.client.context.id, self.id));
        self.is_known_to_machine = true;
        self.submission.command(ChannelCommand::ReplyAddress(Some(address.clone())));
        self.reply_consumer = Some(ReplyConsumer { tag: tag.clone(), address });
        Ok(Request::Local(Method::BasicConsumeOk { consumer_tag: tag }))
    }

    pub(super) fn cancel_replies(&mut self, tag: &Name) {
        if self.reply_consumer.take_if(|consumer| consumer.tag == *tag).is_some() {
            self.submission.command(ChannelCommand::ReplyAddress(None));
        }
    }

    /// Publishes records that may be replies, or requests that ask for one.
    pub(super) fn publish_with_replies(&mut self, records: Vec<u8>) -> Result<(), Fault> {
        for record in Records::new(&records) {
            let Record::Publish(Publish { mandatory, mut message, .. }) = record? else { continue };
            let (properties, mut out) = (message.parsed_properties(), Vec::new());
            let addressed;
            if properties.get(Property::ReplyTo) == Some(REPLY_QUEUE) {
                let consumer = self.reply_consumer.as_ref();
                let consumer =
                    consumer.ok_or_else(|| Code::PreconditionFailed.because("fast reply consumer does not exist"))?;
                addressed = properties.with(Property::ReplyTo, Some(&consumer.address)).to_bytes();
                message.properties = &addressed;
            }
            let is_reply = is_reply(&message);
            if is_reply {
                self.publish_reply(stored(&message))?;
            }
            if !is_reply || message.has_copies() {
                put_publish(&mut out, mandatory && !is_reply, &message);
                self.publish(out)?;
            } else if self.submission.confirms() {
                self.submission.command(ChannelCommand::Confirm);
            }
        }
        Ok(())
    }

    fn publish_reply(&mut self, stored: Bytes) -> Result<(), Fault> {
        match &mut self.transaction {
            Some(transaction) => {
                transaction.permits.push(self.client.hold_unfinished(stored.len())?);
                transaction.replies.push(stored);
            }
            None => self.send_reply(stored),
        }
        Ok(())
    }

    pub(super) fn send_reply(&self, stored: Bytes) {
        let Some((node, channel)) = requester(&super::presentation::address(&stored).1) else { return };
        let (context, replica) = (&self.client.context, &self.client.replica);
        if node == context.id {
            replica.pass_reply(channel, stored);
        } else {
            context
                .peers
                .send(node, Frame { head: Head::Reply { group: replica.group, channel }, blobs: vec![stored] });
        }
    }

    pub(super) fn take_reply(&mut self, stored: Bytes) {
        let is_for =
            |consumer: &&ReplyConsumer| Message::parse(&stored).is_ok_and(|it| *it.routing_key == *consumer.address);
        if let Some(consumer) = self.reply_consumer.as_ref().filter(is_for)
            && self.state == State::Open
            && self.outbox.has_room_for_replies()
        {
            self.outbox.push(Item::Reply(consumer.tag.clone(), stored));
        }
    }
}

/// Takes the direct replies out of a transaction's records.
pub(super) fn take_out(records: &mut Vec<u8>) -> Vec<Bytes> {
    let publishes = || {
        Records::new(records)
            .filter_map(|record| if let Ok(Record::Publish(publish)) = record { Some(publish) } else { None })
    };
    let replies: Vec<_> = publishes().filter(|it| is_reply(&it.message)).map(|it| stored(&it.message)).collect();
    if !replies.is_empty() {
        let mut rest = Vec::new();
        for Publish { mandatory, message, .. } in
            publishes().filter(|it| !is_reply(&it.message) || it.message.has_copies())
        {
            put_publish(&mut rest, mandatory && !is_reply(&message), &message);
        }
        *records = rest;
    }
    replies
}

fn is_reply(message: &Message) -> bool {
    message.exchange.is_empty() && requester(message.routing_key).is_some()
}

fn stored(message: &Message) -> Bytes {
    let mut stored = Vec::new();
    message.write(&mut stored);
    stored.into()
}

fn requester(address: &[u8]) -> Option<(NodeId, ChannelId)> {
    let rest = std::str::from_utf8(address.strip_prefix(REPLY_QUEUE)?).ok()?.strip_prefix('.')?;
    let mut numbers = rest.split('.').map_while(|number| number.parse().ok());
    Some((NodeId(numbers.next()?), ChannelId(numbers.next()?)))
}
