//! A channel that is opened for one request of the management API. Its user's rights and the plugins' hooks apply.

use super::Operator;
use crate::auth::Authenticated;
use crate::channel::Login;
use crate::cluster::forward::ChannelRef;
use crate::shared::content::{validate_message, validate_sender};
use crate::shared::context::Context;
use crate::shared::mailboxes::{Ending, ToClient};
use lockstep_protocol::channel::{Event, Got, Reply, Request};
use lockstep_protocol::log::{
    ChannelCommand, MessageStatus, Outcome, Serial, Withdrawal, put_command, put_enqueue, put_publish,
};
use lockstep_protocol::message::{Message, Properties};
use lockstep_protocol::{Cause, Fault, GroupId, Name};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use tokio::sync::mpsc::UnboundedReceiver;

/// An API request's channel. Dropping it requeues whatever it holds.
pub struct ApiChannel {
    inbox: UnboundedReceiver<ToClient>,
    events: VecDeque<Event>,
    channel: ChannelRef,
    context: Arc<Context>,
    user: Name,
    may_impersonate: bool,
    /// The tag of the last message that was got.
    last_tag: u64,
}

impl Operator {
    pub async fn channel(
        &self,
        authenticated: &Authenticated,
        virtual_host: Name,
        group: GroupId,
    ) -> Result<ApiChannel, Fault> {
        let (channel, inbox) =
            ChannelRef::open(&self.0, group, Login::of_authenticated(authenticated, virtual_host)).await?;
        let (user, metadata) = (authenticated.user.clone(), self.metadata().await);
        let may_impersonate = authenticated.tags(&metadata).iter().any(|tag| tag == "impersonator");
        let context = self.0.clone();
        Ok(ApiChannel { inbox, events: VecDeque::new(), channel, context, user, may_impersonate, last_tag: 0 })
    }
}

impl ApiChannel {
    /// Makes a request that gets a reply.
    pub async fn call(&mut self, request: Request) -> Result<Reply, Fault> {
        self.channel.send([request].into_iter().collect());
        match self.next().await? {
            Event::Reply(reply) => Ok(reply),
            _ => unreachable!("the channel has no consumer, and its publishes have been confirmed"),
        }
    }

    /// Publishes a message and waits for its confirm. Returns whether some queue took it.
    pub async fn publish(&mut self, message: &Message<'_>) -> Result<bool, Fault> {
        let properties = Properties::checked(message.properties)?;
        validate_message(self.context.settings.message_bytes_max, &properties, message.body.len() as u64)?;
        validate_sender(&properties, &self.user, || self.may_impersonate)?;
        self.check_unblocked()?;
        self.channel.publishes.wait_for_room().await;
        let mut records = Vec::new();
        put_publish(&mut records, true, message);
        self.channel
            .send([Request::SelectConfirms, Request::Publish { records, has_replies: true }].into_iter().collect());
        let mut is_routed = true;
        loop {
            match self.next().await? {
                Event::Reply(_) => {}
                Event::Returned(_) => is_routed = false,
                Event::Confirmed { is_taken: true, .. } => return Ok(is_routed),
                _ => {
                    return Err(Cause::PreconditionFailed
                        .because("a full queue, a mirror's copy or a plugin refused the message"));
                }
            }
        }
    }

    pub async fn get(&mut self, queue: Name) -> Result<Option<Got>, Fault> {
        let Reply::Got(Some(got)) = self.call(Request::Get { queue, no_ack: false }).await? else { return Ok(None) };
        self.last_tag = got.tag;
        Ok(Some(got))
    }

    /// Takes the messages out of the queue, and puts each of `moved` into the queue beside it: all of that or nothing.
    ///
    /// With no messages, it only finds out whether the user may read the queue.
    pub async fn withdraw(
        &mut self,
        queue: Name,
        messages: Vec<Serial>,
        moved: &[(Name, Message<'_>)],
    ) -> Result<(), Fault> {
        let destinations = BTreeSet::from_iter(moved.iter().map(|(queue, _)| queue.clone())).into_iter().collect();
        let mut records = Vec::new();
        put_command(&mut records, ChannelCommand::Withdraw(Withdrawal { queue, messages, destinations }.into()));
        for (queue, message) in moved {
            put_enqueue(&mut records, std::iter::once(MessageStatus::in_queue(queue)), &message.redriven());
        }
        if !moved.is_empty() {
            self.check_unblocked()?;
        }
        self.call(Request::Transaction { records, settled: Vec::new() }).await.map(drop)
    }

    /// Settles every message that this channel has got, and resolves once that has been applied.
    pub async fn settle(&mut self, outcome: Outcome) -> Result<(), Fault> {
        self.channel.send([Request::Settle { first: 1, count: self.last_tag, outcome }].into_iter().collect());
        self.call(Request::Barrier).await.map(drop)
    }

    fn check_unblocked(&self) -> Result<(), Fault> {
        let Some(reason) = self.context.alarms.reason() else { return Ok(()) };
        Err(Cause::ResourceError.because(format!("publishers are blocked: {reason}")))
    }

    async fn next(&mut self) -> Result<Event, Fault> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok(event);
            }
            match self.inbox.recv().await {
                Some(ToClient::Events { events, .. }) => self.events.extend(events.into_iter().map(|(event, _)| event)),
                Some(ToClient::Ended { ending: Ending::Failed(fault, _), .. }) => return Err(fault),
                _ => return Err(Cause::ConnectionForced.because("this node's replica of the virtual host has stopped")),
            }
        }
    }
}
