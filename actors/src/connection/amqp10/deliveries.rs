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
    /// News of whether the link is its queue's single active consumer.
    Turn {
        handle: u32,
        is_active: bool,
    },
    /// The machine could not finish this link's drain until more of its deliveries had been written.
    Drain(u32),
    /// A guard to drop when all before it has been written.
    Guard(Guard),
}

pub(super) struct Delivery {
    pub handle: u32,
    /// The channel's delivery tag. A browsed copy has none.
    pub tag: Option<u64>,
    /// A stored message, unless it is a whole payload.
    pub content: Bytes,
    pub is_payload: bool,
    pub is_redelivered: bool,
    /// The delivery's id and how much of its payload has been sent, once any has.
    pub progress: Option<(u32, usize)>,
}

impl Delivery {
    pub fn of_payload(handle: u32, payload: Vec<u8>) -> Self {
        Self { handle, tag: None, content: payload.into(), is_payload: true, is_redelivered: false, progress: None }
    }

    /// What it takes in memory while it waits.
    pub fn bytes(&self) -> usize {
        self.content.len() + size_of::<Waiting>()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Unsettled {
    pub handle: u32,
    /// The channel's delivery tag. A browsed copy has none.
    pub tag: Option<u64>,
    /// The transaction of which the delivery's outcome is a part.
    pub enlisted_in: Option<u64>,
    /// The client has settled the delivery or left its link, so it cannot give it another outcome.
    pub is_forgotten: bool,
}
