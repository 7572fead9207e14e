//! Takes the client's frames, and hands each to its session.

use super::requests::Awaited;
use super::session::{HANDLE_MAX, Session};
use super::{Amqp10, Stage};
use crate::connection::FRAME_BYTES_MAX;
use crate::connection::adapter::{End, Wait};
use lockstep_protocol::wire::amqp10::{
    Attach, Begin, Condition, Descriptor, Disposition, Failure, Flow, Frame, Transfer,
};

/// How much is still read in an alarm: credit cannot reliably be revoked, and an unread socket passes no settlements.
const GRACE_BYTES: usize = 8 << 20;

impl Amqp10 {
    /// Takes every whole frame, but stops short of one that has to wait.
    pub(super) fn take_frames(&mut self, input: &mut &[u8]) -> Result<Option<Wait>, End<Failure>> {
        let (read_bytes, mut touched, mut wait) = (input.len(), Vec::new(), None);
        while !self.is_closing
            && wait.is_none()
            && let Some(frame) = Frame::parse(input, FRAME_BYTES_MAX)?
        {
            if touched.last() != Some(&frame.channel) {
                touched.push(frame.channel);
            }
            wait = self.take_frame(frame, read_bytes)?;
            *input = &input[if wait.is_none() { frame.wire_len } else { 0 }..];
            wait = wait.or(self.shared.io.new_secret.is_some().then_some(Wait::Event));
        }
        if self.is_closing {
            *input = &[];
        }
        for channel in touched {
            if let Some(session) = self.sessions.get_mut(&channel) {
                session.catch_up(&mut self.shared);
            }
        }
        Ok(wait)
    }

    pub(super) fn set_blocked(&mut self, is_blocked: bool) {
        if std::mem::replace(&mut self.shared.is_blocked, is_blocked) != is_blocked {
            self.grace_bytes = GRACE_BYTES;
            self.sessions.values_mut().for_each(|session| session.renew_all_credit(&mut self.shared));
        }
    }

    #[inline]
    fn take_frame(&mut self, frame: Frame, read_bytes: usize) -> Result<Option<Wait>, End<Failure>> {
        if frame.body.is_empty() {
            return Ok(None);
        }
        let ((descriptor, value, payload), channel, shared) = (frame.split()?, frame.channel, &mut self.shared);
        let illegal =
            |cause| Err(Condition::ILLEGAL_STATE.because(format!("'{}' {cause}", descriptor.symbol())).into());
        let session = match (descriptor, self.sessions.get_mut(&channel)) {
            _ if frame.is_sasl || !(Descriptor::Begin..=Descriptor::Close).contains(&descriptor) => {
                return illegal("has no place on an open connection");
            }
            (Descriptor::Close, _) => {
                self.sessions.values_mut().for_each(|session| session.release_links(shared));
                shared.requests.ask_barrier(Awaited::Nothing);
                self.is_closing = true;
                return Ok(None);
            }
            (Descriptor::Begin, None) => return Ok(self.begin(channel, &Begin::parse(value)?).map(|()| None)?),
            // The number is that of a session which is still closing.
            (Descriptor::Begin, Some(session)) if session.is_ended_by_client => return Ok(Some(Wait::Event)),
            (Descriptor::Begin, Some(_)) => return illegal("came on a channel that has a session"),
            (_, Some(session)) if !session.is_ended_by_client => session,
            _ => return illegal("came on a channel that has no session"),
        };
        let result = match descriptor {
            Descriptor::End if session.stage == Stage::Closed => {
                self.sessions.remove(&channel);
                return Ok(None);
            }
            Descriptor::End => {
                session.is_ended_by_client = true;
                session.close(None, shared);
                Ok(())
            }
            _ if session.stage != Stage::Open => {
                Err(Condition::ILLEGAL_STATE.because("a frame came on a session that had failed"))
            }
            Descriptor::Transfer => {
                let transfer = Transfer::parse(value)?;
                if !shared.io.broker.has_room_to_publish(read_bytes) {
                    return Ok(Some(Wait::RoomToPublish));
                }
                if shared.is_blocked && session.is_for_publishes(transfer.handle) {
                    let Some(left) = self.grace_bytes.checked_sub(frame.wire_len) else {
                        return Ok(Some(Wait::Event));
                    };
                    self.grace_bytes = left;
                }
                match session.take_transfer(&transfer, payload, shared) {
                    Ok(Some(instruction)) => {
                        self.coordinate(channel, instruction);
                        return Ok(None);
                    }
                    result => result.map(drop),
                }
            }
            Descriptor::Disposition => session.take_disposition(&Disposition::parse(value)?, shared),
            Descriptor::Flow => session.take_flow(&Flow::parse(value)?, shared),
            Descriptor::Attach => {
                let attach = Attach::parse(value)?;
                if attach.handle > HANDLE_MAX {
                    let cause = format!("a handle is above the handle-max of {HANDLE_MAX}");
                    return Err(Condition::FRAMING_ERROR.because(cause).into());
                }
                if session.links.get(&attach.handle).is_some_and(|link| link.is_detached_by_client) {
                    return Ok(Some(Wait::Event));
                }
                session.attach(&attach, shared)
            }
            _ => {
                let [handle, closed] = value.fields()?;
                session.take_detach(handle.required()?, closed.flag()?, shared)
            }
        };
        if let Err(failure) = result {
            match descriptor {
                Descriptor::Transfer => shared.transactions.fail_for(&Transfer::parse(value)?.state, &failure),
                Descriptor::Disposition => shared.transactions.fail_for(&Disposition::parse(value)?.state, &failure),
                _ => {}
            }
            session.close(Some(failure), shared);
        }
        self.roll_back_abandoned();
        Ok(None)
    }

    fn begin(&mut self, channel: u16, begin: &Begin) -> Result<(), Failure> {
        let limit = self.shared.io.facts.channel_max;
        if channel > limit {
            return Err(Condition::FRAMING_ERROR.because(format!("a channel is above the channel-max of {limit}")));
        }
        if begin.is_answer {
            return Err(Condition::ILLEGAL_STATE.because("the broker has begun no session that could be answered"));
        }
        self.sessions.insert(channel, Session::begin(channel, begin, &mut self.shared)?);
        Ok(())
    }
}
