//! Takes the client's frames, and opens and closes its channels.

use super::assembly::{Assembly, Gathered};
use super::{Connection, End};
use crate::channel::ChannelHandle;
use crate::context::Place;
use lockstep_protocol::amqp091::{Frame, FrameKind, Method, MethodId, PublishMethod};
use lockstep_protocol::log::Counted;
use lockstep_protocol::{Code, Fault};

pub(super) enum Slot {
    Open(ChannelHandle, Assembly, #[expect(dead_code)] Place),
    /// The client has closed the channel, whose actor is still at work.
    Closing,
    /// The broker has closed the channel, and the client has yet to answer.
    Failed,
}

impl Connection {
    /// Takes every whole frame, but stops short of a publish that has to wait.
    pub(super) fn take_frames(&mut self) -> Result<(), End> {
        let mut buffer = std::mem::take(&mut self.incoming.buffer);
        let (mut taken, mut may_publish) = (0, false);
        self.is_held_up = false;
        let result = loop {
            let frame = match Frame::parse(&buffer[taken..], self.facts.frame_max as usize) {
                Ok(Some(frame)) => frame,
                Ok(None) => break Ok(()),
                Err(fault) => break Err(fault.into()),
            };
            let is_method = frame.kind == FrameKind::Method;
            if !may_publish
                && is_method
                && matches!(MethodId::of(frame.payload), MethodId::BASIC_PUBLISH | MethodId::LINK_EVENTS)
            {
                may_publish = self.may_publish(buffer.len() - taken);
                if !may_publish {
                    self.is_held_up = true;
                    break Ok(());
                }
            }
            taken += frame.wire_len();
            match self.take_frame(frame) {
                Err(End::Fault(fault, _)) if is_method => break Err(End::Fault(fault, MethodId::of(frame.payload))),
                Err(end) => break Err(end),
                Ok(()) => {}
            }
        };
        buffer.drain(..taken);
        self.incoming.buffer = buffer;
        self.dispatch();
        result
    }

    fn may_publish(&mut self, unread_bytes: usize) -> bool {
        self.note_blocks(self.client.context.alarms.reason(), self.is_cut_off);
        self.alarm.is_none() && self.client.replica.publish_budget.has_room_for(unread_bytes)
    }

    #[inline]
    fn take_frame(&mut self, frame: Frame) -> Result<(), End> {
        let Frame { kind, channel: number, payload } = frame;
        let Some(Slot::Open(_, assembly, _)) = self.channels.get_mut(&number) else {
            return if number == 0 { self.take_connection_frame(frame) } else { Ok(self.take_stray_frame(frame)?) };
        };
        if self.touched.last() != Some(&number) {
            self.touched.push(number);
        }
        match kind {
            FrameKind::Header => assembly.header(payload, &self.client)?,
            FrameKind::Body => assembly.body(payload)?,
            FrameKind::Heartbeat => {
                return Err(Code::UnexpectedFrame.because("a heartbeat belongs on channel 0").into());
            }
            FrameKind::Method => {
                assembly.expect_method()?;
                if let Some(publish) = PublishMethod::parse(payload).map_err(Fault::from)? {
                    return Ok(assembly.publish(publish)?);
                }
                match Method::parse(payload)? {
                    Method::ChannelClose { .. } => {
                        self.dispatch();
                        self.channels.insert(number, Slot::Closing);
                    }
                    Method::ChannelOpen => return Err(Code::ChannelError.because("second 'channel.open' seen").into()),
                    method if method.id().0 == 10 => return Err(misplaced(&method, number).into()),
                    method => assembly.method(method, payload.len()),
                }
            }
        }
        Ok(())
    }

    fn take_connection_frame(&mut self, frame: Frame) -> Result<(), End> {
        match frame.kind {
            FrameKind::Heartbeat => Ok(()),
            FrameKind::Header | FrameKind::Body => Err(Code::UnexpectedFrame.because("content on channel 0").into()),
            FrameKind::Method => match Method::parse(frame.payload)? {
                Method::ConnectionClose { .. } => Err(End::ClosedByClient),
                Method::ConnectionUpdateSecret { .. } => {
                    self.outgoing.put(0, &Method::ConnectionUpdateSecretOk);
                    Ok(())
                }
                method => Err(misplaced(&method, 0).into()),
            },
        }
    }

    /// A frame for a channel that is not open.
    fn take_stray_frame(&mut self, Frame { kind, channel: number, payload }: Frame) -> Result<(), Fault> {
        let method = if kind == FrameKind::Method { Some(Method::parse(payload)?) } else { None };
        match (self.channels.get(&number), method) {
            (None, Some(Method::ChannelOpen)) if self.channels.len() >= self.facts.channel_max.into() => {
                let limit = self.facts.channel_max;
                return Err(Code::NotAllowed
                    .because(format!("the connection already has its negotiated channel_max of {limit} channels")));
            }
            (None, Some(Method::ChannelOpen)) => {
                let place = Place::take(
                    &self.client.context,
                    &self.client.login.user,
                    &self.client.login.virtual_host,
                    Counted::Channels,
                )?;
                self.channels.insert(number, Slot::Open(self.client.open_channel(number), Assembly::default(), place));
                self.outgoing.put(number, &Method::ChannelOpenOk);
            }
            // After both sides have closed a channel at once, some clients answer twice.
            (None, Some(Method::ChannelCloseOk)) => {}
            (None, _) => return Err(Code::ChannelError.because("expected 'channel.open'")),
            (Some(Slot::Failed), Some(Method::ChannelCloseOk)) => drop(self.channels.remove(&number)),
            (Some(Slot::Failed), Some(Method::ChannelClose { .. })) => {
                self.outgoing.put(number, &Method::ChannelCloseOk)
            }
            (Some(_), Some(Method::ChannelOpen)) => {
                return Err(Code::ChannelError.because("'channel.open' for a channel that is still closing"));
            }
            (Some(_), _) => {}
        }
        Ok(())
    }

    /// Sends each channel what has been gathered for it.
    pub(super) fn dispatch(&mut self) {
        for number in self.touched.drain(..) {
            let Some(Slot::Open(handle, assembly, _)) = self.channels.get_mut(&number) else { continue };
            let Gathered { inputs, method_bytes, publish_bytes } = assembly.take();
            if !inputs.is_empty() {
                let client = &self.client;
                handle.send(
                    inputs,
                    [client.requests.take(method_bytes), client.replica.publish_budget.take(publish_bytes)],
                );
            }
        }
    }
}

fn misplaced(method: &Method, channel: u16) -> Fault {
    let code = if channel == 0 { Code::ChannelError } else { Code::CommandInvalid };
    code.because(format!("unexpected '{}' on channel {channel}", method.name()))
}
