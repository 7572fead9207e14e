//! What links of both directions have.

/// A session's channel, and a link's handle.
pub(super) type LinkId = (u16, u32);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Stage {
    Opening,
    Open,
    /// The broker's last frame waits for the channel to have answered all before it.
    Closing,
    /// It has been sent, and the client has yet to answer.
    Closed,
}

/// What a flow says of a link: its handle, delivery count and credit, and whether it was drained.
pub(super) struct LinkState(pub u32, pub u32, pub u32, pub bool);
