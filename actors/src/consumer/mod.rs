//! The consumer supervisor's actors: consumers, which deliver what the machine checks out to them, browsers, readers
//! and scanners.
//!
//! A consumer keeps its deliveries in order, fetches their bodies, waits for its client to have room, and renews its
//! credit in the machine as the client takes them. Its channel only gives them their tags.

mod actor;
mod backlog;
mod browser;
mod presentation;
mod reader;
mod scanner;
mod stream_cursor;
mod subscriber;

pub(crate) use actor::ConsumerHandle;
pub(crate) use backlog::{EVENT_BATCH_BYTES, Job, Prepared};
pub(crate) use browser::{Browser, PAGES_MAX};
pub(crate) use presentation::{Format, present};
pub(crate) use reader::{Reader, Surroundings, UNWRITTEN_BYTES_MAX};
pub(crate) use subscriber::Subscriber;

use crate::runtime::{Address, Budget, Platform};
use crate::shared::mailboxes::ToChannel;
use crate::shared::replica::Replica;
use lockstep_protocol::ChannelId;
use std::sync::Arc;

/// What the consumers of one channel know of it.
pub(crate) struct Outlet {
    pub node: lockstep_protocol::NodeId,
    pub replica: Arc<Replica>,
    pub platform: Arc<dyn Platform>,
    pub channel: Address<ToChannel>,
    pub channel_id: ChannelId,
    /// The client's budget for what it has been sent and has not yet taken.
    pub output: Budget,
    pub format: Format,
}
