//! Messages of AMQP 1.0 as the content of 0-9-1, by which shovels and federation pass them on unchanged.

use super::frame::{put_content, put_weighted_content};
use crate::log::Records;
use crate::message::Message;
use crate::wire::amqp10::{Address, Arrival, TIMELESS, put_changed, put_departure};
use crate::{Cause, Fault, Name};

/// Like `put_content`, for an end with [`ORIGINALS_CAPABILITY`](super::ORIGINALS_CAPABILITY).
pub fn put_whole_content(out: &mut Vec<u8>, channel: u16, message: &Message, frame_max: usize) {
    if message.original.is_none() {
        return put_content(out, channel, message.properties, message.body, frame_max);
    }
    let mut payload = Vec::new();
    let rest = put_departure(&mut payload, message, false);
    payload.extend_from_slice(rest);
    put_weighted_content(out, channel, (1, message.properties), &payload, frame_max);
}

/// The stored form of a message whose body is a whole 1.0 message. That is made to agree with the properties, which are
/// what permissions and plugins go by.
pub fn stored_of_whole(sent: &Message) -> Result<Vec<u8>, Fault> {
    // The sent properties have the delay and the TTL.
    let (mut record, mut stored, address) = (Vec::new(), Vec::new(), Address::of_existing(Name::default()));
    let converted = Arrival::passed_on(sent.body)
        .and_then(|it| it.put_publish(&mut record, &address, b"", || TIMELESS, |_| Ok(())));
    converted.map_err(|failure| Cause::PreconditionFailed.because(failure.description))?;
    for converted in Records::new(&record).flatten().filter_map(|record| Some(record.message()?.message)) {
        put_changed(&mut stored, &converted, &Message { body: converted.body, ..*sent });
    }
    Ok(stored)
}
