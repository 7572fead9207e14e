//! Why a channel or connection is closed.

use rkyv::{Archive, Deserialize, Serialize};
use std::fmt;

macro_rules! codes {
    ($($name:ident = $number:literal $word:literal,)*) => {
        /// An AMQP 0-9-1 reply code. New ones go at the end: the order is the format.
        #[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($name,)*
        }

        impl Code {
            pub fn number(self) -> u16 {
                match self {
                    $(Self::$name => $number,)*
                }
            }

            /// The word with which RabbitMQ begins the reply text. Clients match on it.
            pub fn word(self) -> &'static str {
                match self {
                    $(Self::$name => $word,)*
                }
            }
        }
    };
}

codes! {
    NoRoute = 312 "NO_ROUTE",
    ConnectionForced = 320 "CONNECTION_FORCED",
    AccessRefused = 403 "ACCESS_REFUSED",
    NotFound = 404 "NOT_FOUND",
    ResourceLocked = 405 "RESOURCE_LOCKED",
    PreconditionFailed = 406 "PRECONDITION_FAILED",
    FrameError = 501 "FRAME_ERROR",
    SyntaxError = 502 "SYNTAX_ERROR",
    CommandInvalid = 503 "COMMAND_INVALID",
    ChannelError = 504 "CHANNEL_ERROR",
    UnexpectedFrame = 505 "UNEXPECTED_FRAME",
    ResourceError = 506 "RESOURCE_ERROR",
    NotAllowed = 530 "NOT_ALLOWED",
    NotImplemented = 540 "NOT_IMPLEMENTED",
    InternalError = 541 "INTERNAL_ERROR",
}

impl Code {
    pub fn closes_connection(self) -> bool {
        self == Self::ConnectionForced || self.number() >= 500
    }

    pub fn because(self, cause: impl Into<String>) -> Fault {
        Fault { code: self, cause: cause.into() }
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub code: Code,
    pub cause: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} - {}", self.code.word(), self.cause)
    }
}

impl std::error::Error for Fault {}
