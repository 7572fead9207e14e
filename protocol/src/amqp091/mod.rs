//! The AMQP 0-9-1 codec. Frames, tables and properties are read in place, and properties stay as they were sent.

mod frame;
mod method;
mod properties;
mod reply_code;
mod table;

pub use frame::*;
pub use method::{Method, MethodId, PublishMethod};
pub use properties::{Properties, Property, parse_expiration};
pub use reply_code::*;
pub use table::{Table, TableRef, Value};

use crate::{Code, Fault, archive::Malformed};

/// The pseudo-queue of direct reply-to. With a dot and more after it, it is the address of one channel.
pub const REPLY_QUEUE: &[u8] = b"amq.rabbitmq.reply-to";

pub fn is_reply_address(name: &[u8]) -> bool {
    name.strip_prefix(REPLY_QUEUE).is_some_and(|rest| rest.starts_with(b"."))
}

impl From<crate::Unreadable> for Fault {
    fn from(error: crate::Unreadable) -> Self {
        Code::FrameError.because(error.to_string())
    }
}

impl From<Malformed> for Fault {
    fn from(error: Malformed) -> Self {
        Code::FrameError.because(error.to_string())
    }
}

/// A broker that has this capability understands the class `link`. A client that has it is a link.
pub const LINKS_CAPABILITY: &str = "lockstep_links_1";

/// A broker that has this capability understands `link.watch-ids`.
pub const LINK_IDS_CAPABILITY: &str = "lockstep_links_2";
