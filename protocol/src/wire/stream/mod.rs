//! The codec of RabbitMQ's stream protocol, and the conversions between its payloads and stored messages.

mod chunk;
mod command;
mod frame;
mod payload;

pub use chunk::{ChunkDraft, ChunkHeader};
pub use command::{Command, Pairs, Published};
pub use frame::{Fields, Frame, HEARTBEAT_FRAME, Writer, put_frame, put_response};
pub use payload::{for_each_message, put_payload, stored_of, unpack};

/// A frame's key has this bit if the frame answers a request.
pub const RESPONSE: u16 = 0x8000;

pub mod key {
    pub const DECLARE_PUBLISHER: u16 = 0x01;
    pub const PUBLISH: u16 = 0x02;
    pub const PUBLISH_CONFIRM: u16 = 0x03;
    pub const PUBLISH_ERROR: u16 = 0x04;
    pub const QUERY_SEQUENCE: u16 = 0x05;
    pub const DELETE_PUBLISHER: u16 = 0x06;
    pub const SUBSCRIBE: u16 = 0x07;
    pub const DELIVER: u16 = 0x08;
    pub const CREDIT: u16 = 0x09;
    pub const STORE_OFFSET: u16 = 0x0a;
    pub const QUERY_OFFSET: u16 = 0x0b;
    pub const UNSUBSCRIBE: u16 = 0x0c;
    pub const CREATE: u16 = 0x0d;
    pub const DELETE: u16 = 0x0e;
    pub const METADATA: u16 = 0x0f;
    pub const METADATA_UPDATE: u16 = 0x10;
    pub const PEER_PROPERTIES: u16 = 0x11;
    pub const SASL_HANDSHAKE: u16 = 0x12;
    pub const SASL_AUTHENTICATE: u16 = 0x13;
    pub const TUNE: u16 = 0x14;
    pub const OPEN: u16 = 0x15;
    pub const CLOSE: u16 = 0x16;
    pub const HEARTBEAT: u16 = 0x17;
    pub const ROUTE: u16 = 0x18;
    pub const PARTITIONS: u16 = 0x19;
    pub const CONSUMER_UPDATE: u16 = 0x1a;
    pub const COMMAND_VERSIONS: u16 = 0x1b;
    pub const STREAM_STATS: u16 = 0x1c;
    pub const CREATE_SUPER_STREAM: u16 = 0x1d;
    pub const DELETE_SUPER_STREAM: u16 = 0x1e;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    Ok = 0x01,
    NoStream = 0x02,
    SubscriptionExists = 0x03,
    NoSubscription = 0x04,
    StreamExists = 0x05,
    StreamUnavailable = 0x06,
    UnknownMechanism = 0x07,
    AuthenticationFailure = 0x08,
    SaslError = 0x09,
    VirtualHostRefused = 0x0c,
    UnknownFrame = 0x0d,
    FrameTooLarge = 0x0e,
    InternalError = 0x0f,
    AccessRefused = 0x10,
    PreconditionFailed = 0x11,
    NoPublisher = 0x12,
    NoOffset = 0x13,
}

/// The fault for a frame that is cut short. A frame error is one that is too large.
pub fn syntax_error(error: crate::archive::Malformed) -> crate::Fault {
    crate::Cause::SyntaxError.because(error.to_string())
}

impl From<crate::Cause> for Code {
    fn from(cause: crate::Cause) -> Self {
        use crate::Cause::*;
        match cause {
            NotFound | NoRoute => Self::NoStream,
            AccessRefused | NotAllowed => Self::AccessRefused,
            PreconditionFailed | ResourceLocked | NotImplemented => Self::PreconditionFailed,
            FrameError => Self::FrameTooLarge,
            SyntaxError | CommandInvalid | ChannelError | UnexpectedFrame => Self::UnknownFrame,
            ConnectionForced | ResourceError => Self::StreamUnavailable,
            InternalError => Self::InternalError,
        }
    }
}
