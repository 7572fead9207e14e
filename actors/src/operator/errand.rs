//! A channel that is opened for one request of the API, with its user's rights and under the eyes of the plugins.

use super::Operator;
use crate::auth::Visitor;
use crate::channel::Login;
use crate::content::{vet_message, vet_sender};
use crate::context::Context;
use crate::mailboxes::{Ending, Input, Output, ToClient};
use crate::visits::Line;
use bytes::Bytes;
use lockstep_protocol::amqp091::{Method, Properties};
use lockstep_protocol::log::{
    ChannelCommand, Message, Outcome, Placement, Serial, Withdrawal, put_command, put_enqueue, put_publish,
};
use lockstep_protocol::{Code, Fault, GroupId, Name};
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use tokio::sync::mpsc::UnboundedReceiver;

/// Dropping it returns whatever it holds to its queue.
pub struct Errand {
    inbox: UnboundedReceiver<ToClient>,
    outputs: VecDeque<Output>,
    line: Line,
    context: Arc<Context>,
    user: Name,
    may_impersonate: bool,
    /// Of the last message that it has got.
    last_tag: u64,
}

pub struct Got {
    pub stored: Bytes,
    pub is_redelivered: bool,
    pub remaining: u32,
}

impl Operator {
    pub async fn errand(&self, visitor: &Visitor, virtual_host: Name, group: GroupId) -> Result<Errand, Fault> {
        let (line, inbox) = Line::open(&self.0, group, Login::of_visitor(visitor, virtual_host)).await?;
        let (user, registry) = (visitor.user.clone(), self.registry().await);
        let listed = registry.users.get(&user).filter(|_| visitor.is_listed);
        let may_impersonate = listed.is_some_and(|user| user.account.has_tag("impersonator"));
        Ok(Errand {
            inbox,
            outputs: VecDeque::new(),
            line,
            context: self.0.clone(),
            user,
            may_impersonate,
            last_tag: 0,
        })
    }
}

impl Errand {
    /// Gives the reply.
    pub async fn call(&mut self, method: Method) -> Result<Method, Fault> {
        self.send(Input::Method(method), 0);
        match self.next().await? {
            Output::Method(reply) => Ok(reply),
            _ => unreachable!("only a get or a publish is answered with more"),
        }
    }

    /// Whether some queue took it. It is safe when this returns.
    pub async fn publish(&mut self, message: &Message<'_>) -> Result<bool, Fault> {
        let properties = Properties::checked(message.properties)?;
        vet_message(&self.context.settings, &properties, message.body.len() as u64)?;
        vet_sender(&properties, &self.user, || self.may_impersonate)?;
        if let Some(reason) = self.context.alarms.reason() {
            return Err(Code::ResourceError.because(format!("publishers are blocked: {reason}")));
        }
        self.line.publishes.wait_for_room().await;
        let mut record = Vec::new();
        put_publish(&mut record, true, message);
        self.send(Input::Method(Method::ConfirmSelect { no_wait: true }), 0);
        self.send(Input::PublishesWithReplies(record), message.body.len());
        let mut is_routed = true;
        loop {
            match self.next().await? {
                Output::Content(..) => is_routed = false,
                Output::Method(Method::BasicAck { .. }) => return Ok(is_routed),
                _ => {
                    return Err(Code::PreconditionFailed
                        .because("a full queue, a mirror's copy or a plugin refused the message"));
                }
            }
        }
    }

    pub async fn get(&mut self, queue: Name) -> Result<Option<Got>, Fault> {
        self.send(Input::Method(Method::BasicGet { queue, no_ack: false }), 0);
        Ok(match self.next().await? {
            Output::Content(Method::BasicGetOk { tag, redelivered, messages, .. }, stored) => {
                self.last_tag = tag;
                Some(Got { stored, is_redelivered: redelivered, remaining: messages })
            }
            _ => None,
        })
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
            put_enqueue(&mut records, std::iter::once(Placement::in_queue(queue)), &message.redriven());
        }
        if let Some(reason) = self.context.alarms.reason().filter(|_| !moved.is_empty()) {
            return Err(Code::ResourceError.because(format!("publishers are blocked: {reason}")));
        }
        self.send(Input::Transaction { records, settled: Vec::new() }, 0);
        self.next().await.map(drop)
    }

    /// Of all that it has got. Resolves once that has been applied.
    pub async fn settle(&mut self, outcome: Outcome) -> Result<(), Fault> {
        self.line.send((1..=self.last_tag).map(|tag| Input::Settle(tag, outcome)).collect(), 0, 0);
        self.send(Input::Barrier, 0);
        self.next().await.map(drop)
    }

    fn send(&self, input: Input, published_bytes: usize) {
        self.line.send(vec![input], 0, published_bytes);
    }

    async fn next(&mut self) -> Result<Output, Fault> {
        loop {
            if let Some(output) = self.outputs.pop_front() {
                return Ok(output);
            }
            match self.inbox.recv().await {
                Some(ToClient::Outputs { outputs, .. }) => self.outputs.extend(outputs),
                Some(ToClient::Ended { ending: Ending::Failed(fault, _), .. }) => return Err(fault),
                _ => return Err(Code::ConnectionForced.because("this node's replica of the virtual host has stopped")),
            }
        }
    }
}
