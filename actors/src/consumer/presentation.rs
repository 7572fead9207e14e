//! The changes that are made to a stored message on its way to a client.

use crate::shared::content::parse;
use bytes::Bytes;
use lockstep_protocol::machine::{Checkout, Delivery};
use lockstep_protocol::message::{DELIVERY_COUNT_HEADER as COUNT, OFFSET_HEADER, Table};
use lockstep_protocol::{Cause, Fault};

/// Returns the message without its `BCC` header, and with the delivery count if there is one to show.
#[inline]
pub(crate) fn present(stored: Bytes, count: Option<u32>) -> Bytes {
    let message = parse(&stored);
    if count.is_none() && !message.has_copies() {
        return stored;
    }
    let is_shown = |name: &[u8]| name != b"BCC" && (count.is_none() || name != COUNT.as_bytes());
    let headers: Table = message.parsed_properties().headers().iter().filter(|(name, _)| is_shown(name)).collect();
    let headers = count.into_iter().fold(headers, |headers, count| headers.with_integer(COUNT, count.into()));
    message.with_headers(&headers).into()
}

/// Returns a stream's message without its `BCC` header, and with its offset.
pub(super) fn with_offset(stored: &[u8], offset: u64) -> Bytes {
    let (message, is_shown) = (parse(stored), |name: &[u8]| name != b"BCC" && name != OFFSET_HEADER.as_bytes());
    let headers: Table = message.parsed_properties().headers().iter().filter(|(name, _)| is_shown(name)).collect();
    message.with_headers(&headers.with_integer(OFFSET_HEADER, offset as i64)).into()
}

/// What a client's protocol asks of the messages that it is given.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Format {
    /// Every redelivery carries its delivery count, and not only those of a quorum queue.
    pub counts_every_redelivery: bool,
    /// The client is told each message's place in its queue.
    pub shows_places: bool,
    /// The client is told whether each consumer is its queue's single active one.
    pub shows_turns: bool,
    /// The largest frame that the client takes, if a message's properties have to fit in one.
    pub frame_max: Option<u32>,
    /// What such a frame takes beside the properties.
    pub frame_overhead: usize,
}

impl Format {
    #[inline]
    pub(super) fn count_to_show(self, checkout: &Checkout, delivery: &Delivery) -> Option<u32> {
        let is_shown = match self.counts_every_redelivery {
            true => checkout.is_redelivery(delivery),
            false => checkout.shows_count && delivery.returns > 0,
        };
        is_shown.then_some(delivery.returns)
    }

    #[inline]
    pub fn check_message(self, stored: &[u8]) -> Result<(), Fault> {
        match self.frame_max.is_none_or(|limit| stored.len() + self.frame_overhead <= limit as usize) {
            true => Ok(()),
            false => self.check_frame("a message's properties", parse(stored).properties.len() + self.frame_overhead),
        }
    }

    pub fn check_frame(self, what: &str, bytes: usize) -> Result<(), Fault> {
        let Some(limit) = self.frame_max.filter(|limit| bytes > *limit as usize) else { return Ok(()) };
        let cause = format!("{what} need a frame of {bytes} bytes, and this connection's frame_max is {limit}");
        Err(Cause::PreconditionFailed.because(cause))
    }
}
