//! Turns a channel's events into frames.

use super::{Amqp091, Channel, Exception, Stage};
use crate::shared::content::parse;
use lockstep_protocol::channel::{Event, Got, Label, Reply};
use lockstep_protocol::wire::amqp091::{
    Method, MethodId, closes_connection, put_content, put_deliver, put_feed_events, put_method, put_whole_content,
    reply_code, reply_of, reply_text,
};
use lockstep_protocol::{Cause, Fault};

impl Amqp091 {
    pub(super) fn put_event(&mut self, number: u16, event: Event) {
        let (out, frame_max) = (&mut self.io.output.bytes, self.io.facts.frame_max as usize);
        let channel = self.channels.get_mut(&number).expect("a channel is kept until it has ended");
        let address = |stored: &[u8]| (parse(stored).exchange.into(), parse(stored).routing_key.into());
        let (method, content) = match event {
            Event::Delivered { consumer, first_tag, messages } => {
                for ((stored, redelivered), tag) in messages.iter().zip(first_tag..) {
                    let message = parse(stored);
                    put_deliver(out, number, &consumer, tag, *redelivered, [message.exchange, message.routing_key]);
                    match self.takes_originals {
                        true => put_whole_content(out, number, &message, frame_max),
                        false => put_content(out, number, message.properties, message.body, frame_max),
                    }
                }
                return;
            }
            Event::FeedEvents(bytes) => return put_feed_events(out, number, &bytes, frame_max),
            Event::Confirmed { count, is_taken } => {
                channel.last_confirmed += count;
                match (channel.last_confirmed, count > 1) {
                    (tag, multiple) if is_taken => (Method::BasicAck { tag, multiple }, None),
                    (tag, multiple) => (Method::BasicNack { tag, multiple, requeue: false }, None),
                }
            }
            Event::Returned(stored) => {
                let ((code, text), (exchange, routing_key)) = (reply_code(Cause::NoRoute), address(&stored));
                (Method::BasicReturn { code, text: text.into(), exchange, routing_key }, Some(stored))
            }
            Event::Cancelled { consumer, .. } => (Method::BasicCancel { consumer_tag: consumer, no_wait: true }, None),
            Event::Reply(reply) => match (channel.awaited.pop_front().flatten(), reply) {
                (None, _) => return,
                (_, Reply::Got(Some(Got { tag, stored, is_redelivered: redelivered, remaining: messages }))) => {
                    let (exchange, routing_key) = address(&stored);
                    (Method::BasicGetOk { tag, redelivered, exchange, routing_key, messages }, Some(stored))
                }
                (Some(method), reply) => (filled(method, reply), None),
            },
            Event::Declined(_)
            | Event::PublishDeclined(_)
            | Event::Browsed { .. }
            | Event::Drained { .. }
            | Event::Chunks { .. }
            | Event::Turn { .. }
            | Event::Placed(_) => {
                unreachable!("a 0-9-1 channel fails at its first error, and has no allowances")
            }
        };
        put_method(out, number, &method);
        if let Some(message) = content.as_deref().map(parse) {
            put_content(out, number, message.properties, message.body, frame_max);
        }
    }

    pub(super) fn put_end(&mut self, number: u16, fault: Option<(Fault, Label)>) -> Result<(), Exception> {
        let is_asked_for = matches!(self.channels.remove(&number), Some(Channel { stage: Stage::Closing, .. }));
        if let Some((fault, label)) = fault {
            let (MethodId(class, method), (code, text)) = (label.into(), reply_of(&fault));
            if closes_connection(fault.cause) {
                return Err(Exception(fault, label.into()));
            }
            tracing::info!("closing channel {number} of {}: {}", self.io.facts.client(), reply_text(&fault));
            self.put(number, &Method::ChannelClose { code, text, class, method });
            self.channels.insert(number, Channel::default());
        }
        if is_asked_for {
            self.put(number, &Method::ChannelCloseOk);
        }
        Ok(())
    }
}

/// Returns the awaited method, with the arguments that only the reply knows.
fn filled(awaited: Method, reply: Reply) -> Method {
    match (awaited, reply) {
        (_, Reply::Queue { name, messages, consumers }) => Method::QueueDeclareOk { queue: name, messages, consumers },
        (Method::QueuePurgeOk { .. }, Reply::Removed(messages)) => Method::QueuePurgeOk { messages },
        (Method::QueueDeleteOk { .. }, Reply::Removed(messages)) => Method::QueueDeleteOk { messages },
        (_, Reply::Attached { feed_id, acknowledged, last, arguments }) => {
            Method::FeedAttachOk { feed_id, acknowledged, last: last.unwrap_or(u64::MAX), arguments }
        }
        (_, Reply::Unacknowledged(unacknowledged)) => Method::FeedCountOk { unacknowledged },
        (_, Reply::Resumed(taken)) => Method::FeedResumeOk { taken: taken.unwrap_or(0), lost: taken.is_none() },
        (awaited, _) => awaited,
    }
}
