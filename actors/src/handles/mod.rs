//! The API for an application that embeds the broker: a client of the channel actors, with no frames in between.
//!
//! A handle or a future may be dropped at any point without losing a message: what it held goes back to its queue.

mod channel;
mod confirm;
mod consumer;
mod declarations;
mod session;
mod subscription;
mod transaction;

pub use crate::shared::content::{Error, Message, Value, fields_of, table_of};
pub use channel::Channel;
pub use confirm::Confirm;
pub use consumer::{Consumer, Delivery};
pub use declarations::{Exchange, Offset, Queue, QueueStats, Subscribe};
pub use subscription::Subscription;
pub use transaction::Transaction;

use crate::channel::{Login, Role};
use crate::cluster::forward::{ChannelRef, Opened};
use crate::shared::content::short;
use crate::shared::context::{Context, Directory};
use crate::shared::replica::{Batch, Replica, ToRaft};
use lockstep_protocol::limits::VIRTUAL_HOSTS_MAX;
use lockstep_protocol::log::{Grant, MetadataCommand};
use lockstep_protocol::machine::{Machine, VirtualHost};
use lockstep_protocol::{GroupId, Name};
use ractor::ActorCell;
use std::sync::Arc;
use std::time::Duration;

pub(crate) const VIRTUAL_HOST: &str = "/";

/// Opens channels on a node, for as long as that runs.
#[derive(Clone)]
pub struct Opener {
    pub(crate) context: Arc<Context>,
    /// The actor with which the channels end.
    pub(crate) root: ActorCell,
    pub(crate) is_plugin: bool,
    pub(crate) virtual_host: Name,
}

impl Opener {
    pub fn in_virtual_host(&self, name: &str) -> Self {
        Self { virtual_host: Name::from_text(name), ..self.clone() }
    }

    /// Adds the virtual host, unless it exists. Like one that the API adds, it is open to the administrators.
    pub async fn add_virtual_host(&self) -> Result<(), Error> {
        let name = Some(self.virtual_host.clone()).filter(|name| (1..=255).contains(&name.len()));
        let name = name.ok_or_else(|| Error::Invalid("a virtual host's name has 1 to 255 bytes".into()))?;
        let add = async {
            if self.context.group_of(&name).await.is_none() {
                let metadata = self.context.metadata().await;
                let administrators = metadata.users.iter().filter(|(_, user)| user.account.has_tag("administrator"));
                let grants = administrators.map(|(user, _)| MetadataCommand::Grant {
                    user: user.clone(),
                    virtual_host: name.clone(),
                    grant: Some(Grant::everything()),
                });
                let added = MetadataCommand::VirtualHost { name: name.clone(), settings: Some(Default::default()) };
                self.context.register(&Vec::from_iter([added].into_iter().chain(grants))).await;
            }
            let too_many = || Error::Invalid(format!("a cluster has at most {VIRTUAL_HOSTS_MAX} virtual hosts"));
            self.context.metadata().await.group_of(&name).map(drop).ok_or_else(too_many)
        };
        self.unless_stopped(add).await
    }

    /// Moves the clock of every virtual host on, and resolves once all that has fallen due is done.
    pub async fn advance_clock(&self, time: Duration) -> Result<(), Error> {
        let advance = async {
            for group in Vec::from_iter(self.context.metadata().await.groups()) {
                let replica = self.context.serving_replica(group).await;
                replica.actors().raft.send(ToRaft::AdvanceClock(time.as_millis() as u64));
                let is_busy = |machine: &Machine| {
                    let is_due = |it: &VirtualHost| it.next_deadline().is_some_and(|due| due <= machine.time());
                    machine.host().is_some_and(|host| is_due(host) || host.dead_letters().last_parked().is_some())
                };
                while replica.commit(Batch::default()).await && replica.inspect(is_busy).await == Some(true) {}
            }
            Ok(())
        };
        self.unless_stopped(advance).await
    }

    /// Opens a channel, once the virtual host serves here or through another node.
    pub async fn channel(&self) -> Result<Channel, Error> {
        let open = |group| async move { (group, ChannelRef::open(&self.context, group, self.login()).await) };
        let (group, opened) = self.unless_gone(open).await?;
        self.channel_on(group, opened)
    }

    /// Opens a channel, once this node has a replica of its own.
    pub(crate) async fn local_channel(&self) -> Result<Channel, Error> {
        let replica = self.replica().await?;
        self.channel_on(replica.group, ChannelRef::here(self.context.clone(), replica, self.login()))
    }

    pub(crate) async fn replica(&self) -> Result<Arc<Replica>, Error> {
        self.unless_gone(|group| self.context.serving_replica(group)).await
    }

    fn login(&self) -> Login {
        Login::of_handle(self.virtual_host.clone(), if self.is_plugin { Role::Plugin } else { Role::Application })
    }

    fn channel_on(&self, group: GroupId, opened: Opened) -> Result<Channel, Error> {
        let (channel, inbox) = opened.map_err(Error::of)?;
        Ok(Channel::new(session::Session::open(self, group, channel, inbox)))
    }

    /// Runs `work` with the virtual host's Raft group, unless that is deleted or the broker stops first.
    async fn unless_gone<F: Future>(&self, work: impl FnOnce(GroupId) -> F) -> Result<F::Output, Error> {
        let deleted =
            || Error::NotFound(format!("the virtual host '{}' has been deleted, or never was", self.virtual_host));
        let context = &self.context;
        let in_group = async {
            let group = context.group_of(&self.virtual_host).await.ok_or_else(deleted)?;
            let is_gone = |directory: &Directory| {
                (directory.metadata.as_ref()?.group_of(&self.virtual_host) != Some(group)).then_some(())
            };
            tokio::select! {
                biased;
                () = context.directory.wait(is_gone) => Err(deleted()),
                done = work(group) => Ok(done),
            }
        };
        self.unless_stopped(in_group).await
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let context = &self.context;
        tokio::select! {
            biased;
            error = context.failure.wait(Option::clone) => Err(Error::Closed(error.to_string())),
            () = context.directory.wait(|directory| directory.is_stopping.then_some(())) => {
                Err(Error::Closed("the broker has been shut down".into()))
            }
            done = work => done,
        }
    }
}

fn name(text: &str) -> Result<Name, Error> {
    short("a name", text).map(Name::from)
}

/// Checks a queue's name. On the wire an empty one means the last declared queue, which here would only hide a mistake.
pub(super) fn queue_name(text: &str) -> Result<Name, Error> {
    if text.is_empty() { Err(Error::Invalid("the queue's name is empty".into())) } else { name(text) }
}
