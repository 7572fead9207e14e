//! Direct reply-to. A reply goes straight to the requester's channel, on whichever node, and is never stored.

use super::outbox::Item;
use super::requests::Expected;
use super::{Channel, State};
use bytes::Bytes;
use lockstep_protocol::log::{ChannelCommand, Publish, Record, Records, put_publish};
use lockstep_protocol::message::{Message, Property, REPLY_QUEUE};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct ReplyConsumers {
    /// Each consumer's address: the node, the channel, and a random part so that it can be neither guessed nor reused.
    by_tag: BTreeMap<Name, Name>,
    by_address: BTreeMap<Name, Name>,
    /// The address of the consumer of the pseudo-queue, whose replies have delivery tags.
    own_address: Option<Name>,
}

impl ReplyConsumers {
    pub fn has(&self, tag: &Name) -> bool {
        self.by_tag.contains_key(tag)
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Name> {
        self.by_address.keys()
    }
}

impl Channel {
    pub(super) fn consume_replies(&mut self, tag: Name, no_ack: bool) -> Result<Expected, Fault> {
        if !no_ack {
            return Err(Cause::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        if self.reply_consumers.own_address.is_some() {
            return Err(Cause::PreconditionFailed.because("reply consumer already set"));
        }
        self.reply_consumers.own_address = Some(self.add_reply_consumer(tag));
        Ok(Expected::Nothing)
    }

    /// Returns the consumer's address.
    pub(super) fn add_reply_consumer(&mut self, tag: Name) -> Name {
        let (context, id) = (&self.client.context, self.outlet.channel_id);
        let address = context.platform.generate_name(&format!("{}.{}.{id}.", Name::from(REPLY_QUEUE), context.id));
        self.is_known_to_machine = true;
        self.submission.command(ChannelCommand::ReplyAddress(Some(address.clone())));
        self.reply_consumers.by_address.insert(address.clone(), tag.clone());
        self.reply_consumers.by_tag.insert(tag, address.clone());
        address
    }

    pub(super) fn cancel_replies(&mut self, tag: &Name) {
        if let Some(address) = self.reply_consumers.by_tag.remove(tag) {
            self.reply_consumers.by_address.remove(&address);
            self.reply_consumers.own_address.take_if(|own| *own == address);
            self.submission.command(ChannelCommand::ForgetReplyAddress(address));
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
                let address = self.reply_consumers.own_address.as_ref().ok_or_else(missing)?;
                addressed = properties.with(Property::ReplyTo, Some(address)).to_bytes();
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
        let address = Message::parse(&stored).map(|message| Name::from(message.routing_key)).unwrap_or_default();
        if let Some(tag) = self.reply_consumers.by_address.get(&address)
            && self.state == State::Open
            && self.outbox.has_room_for_replies()
        {
            let has_tag = self.reply_consumers.own_address == Some(address);
            self.outbox.push(Item::DirectReply { consumer: tag.clone(), stored, has_tag });
        }
    }
}
