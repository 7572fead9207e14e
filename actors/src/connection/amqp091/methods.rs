//! Reading and writing the connection's own methods.

use super::End;
use crate::connection::socket::{Incoming, Outgoing};
use crate::connection::{FRAME_BYTES_MAX, HANDSHAKE_FRAME_BYTES_MAX};
use lockstep_protocol::Code;
use lockstep_protocol::amqp091::{Frame, FrameKind, Method, put_method};
use std::io::Result;

impl Incoming {
    /// The next method of the handshake.
    pub(super) async fn read_method(&mut self) -> std::result::Result<Method, End> {
        loop {
            let Some(frame) = Frame::parse(&self.buffer, HANDSHAKE_FRAME_BYTES_MAX as usize)? else {
                self.read_some().await?;
                continue;
            };
            let (method, len) = match (frame.kind, frame.channel) {
                (FrameKind::Heartbeat, 0) => (None, frame.wire_len()),
                (FrameKind::Method, 0) => (Some(Method::parse(frame.payload)?), frame.wire_len()),
                _ => return Err(Code::UnexpectedFrame.because("the connection is not open yet").into()),
            };
            self.buffer.drain(..len);
            match method {
                Some(Method::ConnectionClose { .. }) => return Err(End::ClosedByClient),
                Some(method) => return Ok(method),
                None => {}
            }
        }
    }

    /// Discards all up to the client's `connection.close` or `connection.close-ok`.
    pub(super) async fn skip_to_close(&mut self) -> Result<Method> {
        loop {
            let mut skipped = 0;
            loop {
                match Frame::parse(&self.buffer[skipped..], FRAME_BYTES_MAX as usize) {
                    Ok(Some(frame)) => {
                        if (frame.kind, frame.channel) == (FrameKind::Method, 0)
                            && let Ok(method @ (Method::ConnectionClose { .. } | Method::ConnectionCloseOk)) =
                                Method::parse(frame.payload)
                        {
                            return Ok(method);
                        }
                        skipped += frame.wire_len();
                    }
                    Ok(None) => break,
                    Err(_) => skipped = self.buffer.len(),
                }
            }
            self.buffer.drain(..skipped);
            self.read_some().await?;
        }
    }
}

impl Outgoing {
    pub(super) fn put(&mut self, channel: u16, method: &Method) {
        self.put_unbudgeted(|out| put_method(out, channel, method));
    }

    pub(super) async fn send(&mut self, method: &Method) -> Result<()> {
        self.put(0, method);
        self.flush().await
    }
}
