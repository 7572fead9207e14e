//! The reply codes and texts with which AMQP 0-9-1 reports a fault.

use crate::{Cause, Fault, Name};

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
