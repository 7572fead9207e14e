//! The reply codes and texts with which AMQP 0-9-1 reports a fault.

use crate::{Code, Fault, Name};

/// The reply code, and the word with which RabbitMQ begins the reply text. Clients match on that word.
pub fn reply_code(code: Code) -> (u16, &'static str) {
    match code {
        Code::NoRoute => (312, "NO_ROUTE"),
        Code::ConnectionForced => (320, "CONNECTION_FORCED"),
        Code::AccessRefused => (403, "ACCESS_REFUSED"),
        Code::NotFound => (404, "NOT_FOUND"),
        Code::ResourceLocked => (405, "RESOURCE_LOCKED"),
        Code::PreconditionFailed => (406, "PRECONDITION_FAILED"),
        Code::FrameError => (501, "FRAME_ERROR"),
        Code::SyntaxError => (502, "SYNTAX_ERROR"),
        Code::CommandInvalid => (503, "COMMAND_INVALID"),
        Code::ChannelError => (504, "CHANNEL_ERROR"),
        Code::UnexpectedFrame => (505, "UNEXPECTED_FRAME"),
        Code::ResourceError => (506, "RESOURCE_ERROR"),
        Code::NotAllowed => (530, "NOT_ALLOWED"),
        Code::NotImplemented => (540, "NOT_IMPLEMENTED"),
        Code::InternalError => (541, "INTERNAL_ERROR"),
    }
}

pub fn closes_connection(code: Code) -> bool {
    matches!(reply_code(code).0, 320 | 500..)
}

pub fn reply_text(fault: &Fault) -> String {
    format!("{} - {fault}", reply_code(fault.code).1)
}

/// The code and the text of a close. The text is cut to a short string between characters, since clients decode it.
pub fn reply_of(fault: &Fault) -> (u16, Name) {
    let text = reply_text(fault);
    (reply_code(fault.code).0, text[..text.floor_char_boundary(u8::MAX.into())].into())
}
