//! This node among the others: its peer connections, its membership, and the requests that it forwards.
//!
//! The replication supervisor runs the tasks that are defined here, except that the root runs the one for events.

pub(crate) mod balancer;
pub(crate) mod events;
pub(crate) mod forward;
pub(crate) mod membership;
pub(crate) mod membership_reporter;
pub(crate) mod orphans;
pub(crate) mod peers;
mod space;
