//! The AMQP 0-9-1 codec. Frames, tables and properties are read in place, and properties stay as they were sent.

mod frame;
mod method;
mod originals;

pub use frame::*;
pub use method::{Method, MethodId, PublishMethod};
pub use originals::{put_whole_content, stored_of_whole};

use crate::archive::Malformed;
use crate::{Cause, Fault, Name};

impl From<crate::Unreadable> for Fault {
    fn from(error: crate::Unreadable) -> Self {
        Cause::FrameError.because(error.to_string())
    }
}

impl From<Malformed> for Fault {
    fn from(error: Malformed) -> Self {
        Cause::FrameError.because(error.to_string())
    }
}

/// A broker with this capability understands the class `link`. A client with it reads or writes a feed.
pub const FEEDS_CAPABILITY: &str = "lockstep_links_1";

/// A broker that has this capability understands `link.watch-ids`.
pub const FEED_IDS_CAPABILITY: &str = "lockstep_links_2";

/// Between two ends that have this, content with a weight of 1 has a whole AMQP 1.0 message as its body.
pub const ORIGINALS_CAPABILITY: &str = "lockstep_links_3";

/// The reply code, and the word with which RabbitMQ begins the reply text. Clients match on that word.
pub fn reply_code(code: Cause) -> (u16, &'static str) {
    match code {
        Cause::NoRoute => (312, "NO_ROUTE"),
        Cause::ConnectionForced => (320, "CONNECTION_FORCED"),
        Cause::AccessRefused => (403, "ACCESS_REFUSED"),
        Cause::NotFound => (404, "NOT_FOUND"),
        Cause::ResourceLocked => (405, "RESOURCE_LOCKED"),
        Cause::PreconditionFailed => (406, "PRECONDITION_FAILED"),
        Cause::FrameError => (501, "FRAME_ERROR"),
        Cause::SyntaxError => (502, "SYNTAX_ERROR"),
        Cause::CommandInvalid => (503, "COMMAND_INVALID"),
        Cause::ChannelError => (504, "CHANNEL_ERROR"),
        Cause::UnexpectedFrame => (505, "UNEXPECTED_FRAME"),
        Cause::ResourceError => (506, "RESOURCE_ERROR"),
        Cause::NotAllowed => (530, "NOT_ALLOWED"),
        Cause::NotImplemented => (540, "NOT_IMPLEMENTED"),
        Cause::InternalError => (541, "INTERNAL_ERROR"),
    }
}

pub fn closes_connection(code: Cause) -> bool {
    matches!(reply_code(code).0, 320 | 500..)
}

pub fn reply_text(fault: &Fault) -> String {
    format!("{} - {fault}", reply_code(fault.cause).1)
}

/// The code and the text of a close. The text is cut to a short string between characters, since clients decode it.
pub fn reply_of(fault: &Fault) -> (u16, Name) {
    let text = reply_text(fault);
    (reply_code(fault.cause).0, text[..text.floor_char_boundary(u8::MAX.into())].into())
}
