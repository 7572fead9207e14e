//! The AMQP 0-9-1 codec. Frames, tables and properties are read in place, and properties stay as they were sent.

mod frame;
mod method;
mod reply_code;

pub use frame::*;
pub use method::{Method, MethodId, PublishMethod};
pub use reply_code::*;

use crate::{Cause, Fault, archive::Malformed};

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
