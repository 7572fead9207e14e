//! Picks direct replies out of publishes, and sends each to its requester's channel, on whichever node that is.

use super::Client;
use crate::shared::content::parse;
use bytes::Bytes;
use lockstep_protocol::log::{Record, Records, put_publish};
use lockstep_protocol::message::{Message, REPLY_QUEUE};
use lockstep_protocol::peer::{Frame, Head};
use lockstep_protocol::{ChannelId, NodeId};

impl Client {
    pub(super) fn send_reply(&self, stored: Bytes) {
        let Some((node, channel)) = requester(parse(&stored).routing_key) else { return };
        if node == self.context.id {
            self.replica.pass_reply(channel, stored);
        } else {
            let head = Head::Reply { group: self.replica.group, channel };
            self.context.peers.send(node, Frame { head, blobs: vec![stored] });
        }
    }
}

/// Takes the direct replies out of publish records. One that also has `CC` or `BCC` keys stays, for their sake.
pub(super) fn take_out(records: &mut Vec<u8>) -> Vec<Bytes> {
    let publishes = || {
        Records::new(records).filter_map(|record| if let Ok(Record::Publish(it)) = record { Some(it) } else { None })
    };
    let replies = publishes().filter(|it| is_reply(&it.message));
    let replies = Vec::from_iter(replies.map(|it| Bytes::copy_from_slice(it.stored)));
    if !replies.is_empty() {
        let mut rest = Vec::new();
        for kept in publishes().filter(|it| !is_reply(&it.message) || it.message.has_copies()) {
            put_publish(&mut rest, kept.mandatory && !is_reply(&kept.message), &kept.message);
        }
        *records = rest;
    }
    replies
}

pub(super) fn is_reply(message: &Message) -> bool {
    message.exchange.is_empty() && requester(message.routing_key).is_some()
}

fn requester(address: &[u8]) -> Option<(NodeId, ChannelId)> {
    let rest = std::str::from_utf8(address.strip_prefix(REPLY_QUEUE)?).ok()?.strip_prefix('.')?;
    let mut numbers = rest.split('.').map_while(|number| number.parse().ok());
    Some((NodeId(numbers.next()?), ChannelId(numbers.next()?)))
}
