//! A channel that is opened for one request of the API, with its user's rights and under the eyes of the plugins.

use super::Operator;
use crate::auth::Visitor;
use crate::channel::{ChannelHandle, Client, Ending, Input, Login, Output, ToClient};
use bytes::Bytes;
use lockstep_protocol::amqp091::{Method, Properties};
use lockstep_protocol::log::{Message, put_publish};
use lockstep_protocol::{Code, Fault, GroupId, Name};
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::sync::mpsc::UnboundedReceiver;

/// Dropping it returns whatever it holds to its queue.
pub struct Errand {
    inbox: UnboundedReceiver<ToClient>,
    outputs: VecDeque<Output>,
    channel: ChannelHandle,
    client: Arc<Client>,
}

pub struct Got {
    pub stored: Bytes,
    pub is_redelivered: bool,
    pub remaining: u32,
}

impl Operator {
    pub async fn errand(&self, visitor: &Visitor, virtual_host: Name, group: GroupId) -> Result<Errand, Fault> {
        let replica = self.0.serving_replica(group).await;
        let (client, inbox) = Client::attach(self.0.clone(), replica, Login::of_visitor(visitor, virtual_host));
        client.renew_rights().map_err(|cause| Code::AccessRefused.because(cause))?;
        Ok(Errand { inbox, outputs: VecDeque::new(), channel: client.open_channel(1), client })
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
        self.client.vet(&Properties::checked(message.properties)?, message.body.len() as u64)?;
        if let Some(reason) = self.client.context.alarms.reason() {
            return Err(Code::ResourceError.because(format!("publishers are blocked: {reason}")));
        }
        self.client.replica.publish_budget.wait_for_room().await;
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
            Output::Content(Method::BasicGetOk { redelivered, messages, .. }, stored) => {
                Some(Got { stored, is_redelivered: redelivered, remaining: messages })
            }
            _ => None,
        })
    }

    /// Sends a method that has no reply, and resolves once it has been applied.
    pub async fn settle(&mut self, method: Method) -> Result<(), Fault> {
        self.send(Input::Method(method), 0);
        self.send(Input::Barrier, 0);
        self.next().await.map(drop)
    }

    fn send(&self, input: Input, published_bytes: usize) {
        let Client { requests, replica, .. } = &*self.client;
        self.channel.send(vec![input], [requests.take(0), replica.publish_budget.take(published_bytes)]);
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
