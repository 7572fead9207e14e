//! Direct reply-to. A reply goes straight to the requester's channel, on whichever node, and is never stored.

use super::outbox::Item;
use super::requests::Expected;
use super::{Channel, State};
use bytes::Bytes;
use lockstep_protocol::log::{ChannelCommand, Publish, Record, Records, put_publish};
use lockstep_protocol::message::{Message, Property, REPLY_QUEUE};
use lockstep_protocol::{Cause, Fault, Name};

pub(super) struct ReplyConsumer {
    pub tag: Name,
    /// The reply address: the node, the channel, and a random part so that it can be neither guessed nor reused.
    pub address: Name,
}

impl Channel {
    pub(super) fn consume_replies(&mut self, tag: Name, no_ack: bool) -> Result<Expected, Fault> {
        if !no_ack {
            return Err(Cause::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        if self.reply_consumer.is_some() {
            return Err(Cause::PreconditionFailed.because("reply consumer already set"));
        }
        let (context, id) = (&self.client.context, self.outlet.channel_id);
        let address = context.platform.generate_name(&format!("{}.{}.{id}.", Name::from(REPLY_QUEUE), context.id));
        self.is_known_to_machine = true;
        self.submission.command(ChannelCommand::ReplyAddress(Some(address.clone())));
        self.reply_consumer = Some(ReplyConsumer { tag, address });
        Ok(Expected::Nothing)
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
                let missing = || Cause::PreconditionFailed.because("fast reply consumer does not exist");
                let consumer = self.reply_consumer.as_ref().ok_or_else(missing)?;
                addressed = properties.with(Property::ReplyTo, Some(&consumer.address)).to_bytes();
                message.properties = &addressed;
            }
            put_publish(&mut out, mandatory, &message);
            // A reply waits for its transaction's commit, and for the plugins' hooks.
            if self.transaction.is_none() && !self.submission.has_hook_runner() {
                for stored in super::direct::take_out(&mut out) {
                    self.client.send_reply(stored);
                }
            }
            if !out.is_empty() {
                self.publish(out)?;
            } else if self.submission.confirms() {
                self.submission.command(ChannelCommand::Confirm);
            }
        }
        Ok(())
    }

    pub(super) fn take_reply(&mut self, stored: Bytes) {
        let is_for =
            |consumer: &&ReplyConsumer| Message::parse(&stored).is_ok_and(|it| *it.routing_key == *consumer.address);
        if let Some(consumer) = self.reply_consumer.as_ref().filter(is_for)
            && self.state == State::Open
            && self.outbox.has_room_for_replies()
        {
            self.outbox.push(Item::DirectReply(consumer.tag.clone(), stored));
        }
    }
}
