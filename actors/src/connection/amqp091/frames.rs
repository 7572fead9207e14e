//! Takes the client's frames, and opens and closes its channels.

use super::{Amqp091, Channel, Exception, Stage};
use crate::connection::adapter::{Call, End, Wait};
use lockstep_protocol::wire::amqp091::{Frame, FrameKind, Method, MethodId, PublishMethod};
use lockstep_protocol::{Cause, Fault};

impl Amqp091 {
    /// Takes every whole frame, but stops short of a publish that has to wait.
    pub(super) fn take_frames(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Exception>> {
        let mut may_publish = false;
        while let Some(frame) = Frame::parse(input, self.io.facts.frame_max as usize)? {
            let id = || if frame.kind == FrameKind::Method { MethodId::of(frame.payload) } else { MethodId::default() };
            if !may_publish && matches!(id(), MethodId::BASIC_PUBLISH | MethodId::FEED_EVENTS) {
                self.note_blocks(self.io.broker.alarm(), self.is_cut_off);
                may_publish = self.alarm.is_none() && self.io.broker.has_room_to_publish(input.len());
                if !may_publish {
                    return Ok(Some(if self.alarm.is_some() { Wait::Event } else { Wait::RoomToPublish }));
                }
            }
            *input = &input[frame.wire_len()..];
            match self.take_frame(frame) {
                Err(End::Failed(Exception(fault, _))) => return Err(End::Failed(Exception(fault, id()))),
                Ok(()) if self.io.new_secret.is_some() => return Ok(Some(Wait::Event)),
                result => result?,
            }
        }
        Ok(None)
    }

    #[inline]
    fn take_frame(&mut self, frame: Frame) -> Result<(), End<Exception>> {
        let Frame { kind, channel: number, payload } = frame;
        let Some(channel @ Channel { stage: Stage::Open(_), .. }) = self.channels.get_mut(&number) else {
            return if number == 0 { self.take_connection_frame(frame) } else { Ok(self.take_stray_frame(frame)?) };
        };
        if self.touched.last() != Some(&number) {
            self.touched.push(number);
        }
        match kind {
            FrameKind::Header => channel.assembly.header(payload, &*self.io.broker)?,
            FrameKind::Body => channel.assembly.body(payload)?,
            FrameKind::Heartbeat => Err(Cause::UnexpectedFrame.because("a heartbeat belongs on channel 0"))?,
            FrameKind::Method => {
                channel.assembly.expect_method()?;
                if let Some(publish) = PublishMethod::parse(payload).map_err(Fault::from)? {
                    return Ok(channel.assembly.publish(publish)?);
                }
                match Method::parse(payload)? {
                    Method::ChannelClose { .. } => {
                        channel.stage = Stage::Closing;
                        self.dispatch();
                        self.io.calls.push((number, Call::Close));
                    }
                    Method::ChannelOpen => Err(Cause::ChannelError.because("second 'channel.open' seen"))?,
                    method if method.id().0 == 10 => return Err(misplaced(&method, number).into()),
                    method => channel.take_method(method, payload.len(), &*self.io.broker),
                }
            }
        }
        Ok(())
    }

    fn take_connection_frame(&mut self, frame: Frame) -> Result<(), End<Exception>> {
        match frame.kind {
            FrameKind::Heartbeat => {}
            FrameKind::Header | FrameKind::Body => Err(Cause::UnexpectedFrame.because("content on channel 0"))?,
            FrameKind::Method => match Method::parse(frame.payload)? {
                Method::ConnectionClose { .. } => return Err(End::ClosedByClient),
                Method::ConnectionUpdateSecret { secret, .. } => self.io.new_secret = Some(secret),
                method => return Err(misplaced(&method, 0).into()),
            },
        }
        Ok(())
    }

    /// Takes a frame for a channel that is not open.
    fn take_stray_frame(&mut self, Frame { kind, channel: number, payload }: Frame) -> Result<(), Fault> {
        let method = if kind == FrameKind::Method { Some(Method::parse(payload)?) } else { None };
        match (self.channels.get(&number).map(|channel| &channel.stage), method) {
            (None, Some(Method::ChannelOpen)) if self.channels.len() >= self.io.facts.channel_max.into() => {
                let limit = self.io.facts.channel_max;
                return Err(Cause::NotAllowed
                    .because(format!("the connection already has its negotiated channel_max of {limit} channels")));
            }
            (None, Some(Method::ChannelOpen)) => {
                let stage = Stage::Open(self.io.broker.count_channel()?);
                self.channels
                    .insert(number, Channel { stage, resizes_consumers: self.resizes_consumers, ..Channel::default() });
                self.io.calls.push((number, Call::Open));
                self.put(number, &Method::ChannelOpenOk);
            }
            // After both sides have closed a channel at once, some clients answer twice.
            (None, Some(Method::ChannelCloseOk)) => {}
            (None, _) => return Err(Cause::ChannelError.because("expected 'channel.open'")),
            (Some(Stage::Failed), Some(Method::ChannelCloseOk)) => drop(self.channels.remove(&number)),
            (Some(Stage::Failed), Some(Method::ChannelClose { .. })) => self.put(number, &Method::ChannelCloseOk),
            (Some(_), Some(Method::ChannelOpen)) => {
                return Err(Cause::ChannelError.because("'channel.open' for a channel that is still closing"));
            }
            (Some(_), _) => {}
        }
        Ok(())
    }

    /// Sends each channel what has been gathered for it.
    pub(super) fn dispatch(&mut self) {
        let gathered = |number| Some((number, Call::Send(self.channels.get_mut(&number)?.assembly.take()?)));
        self.io.calls.extend(self.touched.drain(..).filter_map(gathered));
    }
}

fn misplaced(method: &Method, channel: u16) -> Fault {
    let code = if channel == 0 { Cause::ChannelError } else { Cause::CommandInvalid };
    code.because(format!("unexpected '{}' on channel {channel}", method.name()))
}
