//! Frames what the channels have for the client.

use super::frames::Slot;
use super::{Connection, End};
use crate::content::parse;
use crate::mailboxes::{Ending, Output, ToClient};
use lockstep_protocol::amqp091::{Method, MethodId, put_content, put_deliver, put_link_events, put_method};
use lockstep_protocol::{Code, Fault, Name};

impl Connection {
    pub(super) fn take_message(&mut self, message: ToClient) -> Result<(), End> {
        match message {
            ToClient::Outputs { channel, outputs, permit } => {
                outputs.into_iter().for_each(|output| self.put_output(channel, output));
                self.outgoing.guards.push(Box::new(permit));
                Ok(())
            }
            ToClient::Ended { channel, ending } => self.end_channel(channel, ending),
            ToClient::Close(fault) => Err(fault.into()),
            ToClient::Review => Ok(self.review()?),
            ToClient::Describe { with_channels, asker } => {
                let _ = asker.send(self.describe(with_channels));
                Ok(())
            }
        }
    }

    fn put_output(&mut self, channel: u16, output: Output) {
        let (out, frame_max) = (&mut self.outgoing.buffer, self.facts.frame_max as usize);
        match output {
            Output::Method(method) => put_method(out, channel, &method),
            Output::Content(method, stored) => {
                let message = parse(&stored);
                put_method(out, channel, &method);
                put_content(out, channel, message.properties, message.body, frame_max);
            }
            Output::Events(bytes) => put_link_events(out, channel, &bytes, frame_max),
            Output::Declined { .. } | Output::Lease(_) => unreachable!("only a handle is sent these"),
            Output::Deliveries { consumer, first_tag, messages, credit } => {
                self.outgoing.guards.extend(credit);
                for ((stored, redelivered), tag) in messages.iter().zip(first_tag..) {
                    let message = parse(stored);
                    put_deliver(out, channel, &consumer, tag, *redelivered, [message.exchange, message.routing_key]);
                    put_content(out, channel, message.properties, message.body, frame_max);
                }
            }
        }
    }

    fn end_channel(&mut self, channel: u16, ending: Ending) -> Result<(), End> {
        let is_asked_for = matches!(self.channels.remove(&channel), Some(Slot::Closing));
        match ending {
            // The connection is about to hear the reason.
            Ending::Lost if !self.client.replica.is_serving() => return Ok(()),
            Ending::Lost => return Err(channel_lost(channel).into()),
            Ending::Failed(fault, method) if fault.code.closes_connection() => return Err(End::Fault(fault, method)),
            Ending::Failed(fault, MethodId(class, method)) => {
                tracing::info!("closing channel {channel} of {}: {fault}", self.facts.remote);
                let close = Method::ChannelClose { code: fault.code.number(), text: reply_text(&fault), class, method };
                self.outgoing.put(channel, &close);
                self.channels.insert(channel, Slot::Failed);
            }
            Ending::Closed => {}
        }
        if is_asked_for {
            self.outgoing.put(channel, &Method::ChannelCloseOk);
        }
        Ok(())
    }
}

pub(super) fn channel_lost(channel: u16) -> Fault {
    Code::InternalError.because(format!("channel {channel} crashed; its messages have been returned"))
}

/// Cut to a short string, between characters, since clients decode it.
pub(super) fn reply_text(fault: &Fault) -> Name {
    let text = fault.to_string();
    text[..text.floor_char_boundary(u8::MAX.into())].into()
}
