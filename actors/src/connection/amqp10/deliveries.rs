//! What a session has yet to send, and what it has sent and not heard settled.

use crate::runtime::Guard;
use bytes::Bytes;

pub(super) enum Waiting {
    Delivery(Delivery),
    /// An answer to the client's flow, which must not overtake the deliveries.
    Flow {
        handle: u32,
        drained: Option<u64>,
    },
    /// The machine could not finish this link's drain until more of its deliveries had been written.
    Drain(u32),
    /// To be dropped when all before it has been written.
    Guard(Guard),
}

pub(super) struct Delivery {
    pub handle: u32,
    /// The channel's. A copy has none.
    pub tag: Option<u64>,
    pub stored: Bytes,
    pub is_redelivered: bool,
    /// Its id and how much of its payload has gone, once any has.
    pub progress: Option<(u32, usize)>,
}

#[derive(Clone, Copy)]
pub(super) struct Unsettled {
    pub handle: u32,
    /// The channel's. A copy has none.
    pub tag: Option<u64>,
    /// A transaction has its outcome.
    pub is_enlisted: bool,
    /// The client has settled it, or left its link, so it cannot be given another.
    pub is_forgotten: bool,
}
