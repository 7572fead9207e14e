//! The packets of MQTT 3.1, 3.1.1 and 5, and converting between its messages and stored ones.

mod message;
mod packet;
mod properties;
mod writer;

pub use message::*;
pub use packet::*;
pub use properties::*;
pub use writer::*;

use crate::{Cause, Fault};

/// A reason code of MQTT 5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(pub u8);

impl Reason {
    pub const SUCCESS: Self = Self(0);
    pub const NO_SUBSCRIPTION_EXISTED: Self = Self(0x11);
    pub const UNSPECIFIED: Self = Self(0x80);
    pub const MALFORMED: Self = Self(0x81);
    pub const PROTOCOL_ERROR: Self = Self(0x82);
    pub const IMPLEMENTATION_SPECIFIC: Self = Self(0x83);
    pub const UNSUPPORTED_VERSION: Self = Self(0x84);
    pub const INVALID_CLIENT_ID: Self = Self(0x85);
    pub const BAD_LOGIN: Self = Self(0x86);
    pub const NOT_AUTHORIZED: Self = Self(0x87);
    pub const UNAVAILABLE: Self = Self(0x88);
    pub const SHUTTING_DOWN: Self = Self(0x8b);
    pub const BAD_AUTHENTICATION_METHOD: Self = Self(0x8c);
    pub const KEEP_ALIVE_TIMEOUT: Self = Self(0x8d);
    pub const TAKEN_OVER: Self = Self(0x8e);
    pub const INVALID_FILTER: Self = Self(0x8f);
    pub const INVALID_TOPIC: Self = Self(0x90);
    pub const PACKET_ID_NOT_FOUND: Self = Self(0x92);
    pub const RECEIVE_MAXIMUM_EXCEEDED: Self = Self(0x93);
    pub const INVALID_TOPIC_ALIAS: Self = Self(0x94);
    pub const TOO_LARGE: Self = Self(0x95);
    pub const QUOTA_EXCEEDED: Self = Self(0x97);

    pub fn is_failure(self) -> bool {
        self.0 >= Self::UNSPECIFIED.0
    }

    pub fn because(self, text: impl Into<String>) -> Failure {
        Failure { reason: self, text: text.into() }
    }

    /// The return code of a CONNACK before MQTT 5, if there is one for this reason.
    fn return_code(self) -> Option<u8> {
        match self {
            Self::SUCCESS => Some(0),
            Self::UNSUPPORTED_VERSION => Some(1),
            Self::INVALID_CLIENT_ID => Some(2),
            Self::BAD_LOGIN => Some(4),
            Self::NOT_AUTHORIZED => Some(5),
            Self::MALFORMED | Self::PROTOCOL_ERROR | Self::INVALID_TOPIC | Self::TOO_LARGE => None,
            _ => Some(3),
        }
    }
}

/// Why a packet is refused, or a connection is closed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{text}")]
pub struct Failure {
    pub reason: Reason,
    pub text: String,
}

impl From<Fault> for Failure {
    fn from(Fault { cause, text }: Fault) -> Self {
        let reason = match cause {
            Cause::AccessRefused | Cause::NotAllowed => Reason::NOT_AUTHORIZED,
            Cause::ConnectionForced => Reason::SHUTTING_DOWN,
            Cause::PreconditionFailed | Cause::ResourceError => Reason::QUOTA_EXCEEDED,
            Cause::FrameError | Cause::SyntaxError => Reason::MALFORMED,
            _ => Reason::UNSPECIFIED,
        };
        Self { reason, text }
    }
}

impl From<crate::archive::Malformed> for Failure {
    fn from(_: crate::archive::Malformed) -> Self {
        Reason::MALFORMED.because("a packet ends in the middle of a field")
    }
}
