//! The channel actor. It turns a client's requests into commands, and their effects into replies, each in order.
//!
//! It decides nothing about a queue: it only keeps what the wire needs, such as delivery tags.

mod client;
mod consumers;
mod direct;
mod effects;
mod gate;
mod links;
mod outbox;
mod presentation;
mod replies;
mod requests;
mod rights;
mod settle;
mod submission;
mod vetting;

pub(crate) use client::{Client, Login, *};
pub(crate) use presentation::present;
pub(crate) use rights::check_publishes;

use crate::mailboxes::ToChannel;
use crate::mailboxes::{Ending, Inbox, Input, ToClient};
use crate::runtime::{Address, Behaviour, Exit, Permit, spawn};
use bytes::Bytes;
use lockstep_protocol::amqp091::{Method, MethodId};
use lockstep_protocol::ledger::Ledger;
use lockstep_protocol::log::{ChannelCommand, Outcome, Sender};
use lockstep_protocol::peer::ChannelReport;
use lockstep_protocol::{ChannelId, ConsumerId, Fault, Name};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// Roughly what a waiting reply takes in memory.
const REPLY_BYTES: usize = 256;

struct Channel {
    client: Arc<Client>,
    id: ChannelId,
    myself: Address<ToChannel>,
    state: State,
    submission: submission::Submission,
    /// The requests whose replies are still to come, in order.
    awaiting: VecDeque<Awaited>,
    outbox: outbox::Outbox,
    unacked: Ledger<submission::Unacked>,
    transaction: Option<settle::Transaction>,
    consumers: consumers::Consumers,
    reply_consumer: Option<replies::ReplyConsumer>,
    /// The direct replies that wait for a commit, by the number of their transaction.
    held_replies: BTreeMap<u64, Vec<Bytes>>,
    link_end: Option<Box<links::LinkEnd>>,
    /// What an empty queue name stands for.
    last_queue: Option<Name>,
    /// The machine keeps something for this channel until it is closed.
    is_known_to_machine: bool,
    /// Charges the waiting replies to the client.
    replies: Permit,
    last_word: LastWord,
}

#[derive(PartialEq)]
enum State {
    Open,
    /// The close has been submitted.
    Closing,
    /// No more effects will come. The actor stops when the outbox is empty.
    Closed,
}

struct Awaited {
    method: MethodId,
    reply: Reply,
    no_wait: bool,
}

impl Awaited {
    /// For a request that is no method.
    fn of(reply: Reply) -> Self {
        Self { method: MethodId::default(), reply, no_wait: false }
    }
}

enum Reply {
    /// It has no command, and waits only for the replies before it.
    Local(Method),
    Fixed(Method),
    /// With the transaction's number, and the deliveries that go back to their queues if the commit is declined.
    Committed(u64, Vec<submission::Unacked>),
    Lease,
    /// The answer says which.
    Link,
    QueueDeclared,
    QueuePurged,
    QueueDeleted,
    Consuming(ConsumerId),
    Cancelled(ConsumerId),
    /// With the end of its allowance.
    Drained(ConsumerId, u64),
    Got {
        no_ack: bool,
    },
}

/// Tells the client that the channel has ended, however it did.
struct LastWord {
    inbox: Inbox,
    number: u16,
    ending: Ending,
    is_in_order: bool,
}

impl Drop for LastWord {
    fn drop(&mut self) {
        let ending = if self.is_in_order { std::mem::replace(&mut self.ending, Ending::Lost) } else { Ending::Lost };
        let _ = self.inbox.send(ToClient::Ended { channel: self.number, ending });
    }
}

/// For the simulator, which kills channels.
#[doc(hidden)]
pub fn is_channel(actor: &ractor::ActorCell) -> bool {
    actor.is_message_type_of::<ToChannel>() == Some(true)
}

fn start(client: Arc<Client>, number: u16) -> Address<ToChannel> {
    let id = ChannelId(client.replica.new_id());
    let last_word = LastWord { inbox: client.inbox.clone(), number, ending: Ending::Closed, is_in_order: false };
    let supervisor = client.replica.supervisors.channel.clone();
    spawn(Some(&supervisor), move |myself| {
        client.replica.attach_channel(id, myself.clone());
        let outlives_errors = client.login.outlives_errors();
        let sender = Sender { channel: id, connection: client.id, confirms: false, outlives_errors };
        Channel {
            submission: submission::Submission::new(sender, gate::GateHandle::start(&client, &myself, sender)),
            replies: client.requests.take(0),
            state: State::Open,
            awaiting: VecDeque::new(),
            outbox: outbox::Outbox::default(),
            unacked: Ledger::default(),
            transaction: None,
            consumers: consumers::Consumers::default(),
            reply_consumer: None,
            held_replies: BTreeMap::new(),
            link_end: None,
            last_queue: None,
            is_known_to_machine: false,
            client,
            id,
            myself,
            last_word,
        }
    })
}

impl Behaviour for Channel {
    type Message = ToChannel;

    async fn handle(&mut self, message: ToChannel) {
        match message {
            ToChannel::Inputs(inputs, [requested, published]) => {
                inputs.into_iter().for_each(|input| self.take_input(input));
                self.submission.guard(requested);
                self.submission.charge(published);
            }
            ToChannel::Effects(effects) => effects.into_iter().for_each(|effect| self.take_effect(effect)),
            ToChannel::Loaded(loaded) => self.take_loaded(loaded),
            ToChannel::Reply(stored) => self.take_reply(stored),
            ToChannel::HoldReplies(transaction, replies) => drop(self.held_replies.insert(transaction, replies)),
            ToChannel::Resume => self.outbox.resume(),
            ToChannel::Close => {
                self.close();
                // A client that hangs up while it waits for the close must not keep the channel alive.
                let inbox = self.client.inbox.clone();
                self.myself.send_when(async move { inbox.closed().await }, ToChannel::Resume);
            }
            ToChannel::Review => self.review(),
            ToChannel::Describe(asker) => return drop(asker.send(self.describe())),
            ToChannel::Dismissed => return self.myself.stop(None),
        }
        self.write_outbox();
        let spare = if self.outbox.is_empty() { self.consumers.spare_prefetch(self.unacked.len()) } else { 0 };
        self.submission.submit(&self.client, spare);
        self.replies.resize(self.awaiting.len() * REPLY_BYTES + self.outbox.reply_bytes());
        let is_abandoned = self.state != State::Open && self.client.inbox.is_closed();
        if self.state == State::Closed && self.outbox.is_empty() || is_abandoned {
            self.last_word.is_in_order = true;
            self.myself.stop(None);
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        self.replace_consumer_actor(exit.actor);
    }
}

impl Channel {
    fn take_input(&mut self, input: Input) {
        let (result, method) = match input {
            _ if self.state != State::Open => return,
            Input::Publishes(records) => (self.publish_allowed(records, Self::publish), MethodId::BASIC_PUBLISH),
            Input::PublishesWithReplies(records) => {
                (self.publish_allowed(records, Self::publish_with_replies), MethodId::BASIC_PUBLISH)
            }
            Input::Transaction { records, settled } => (self.commit_at_once(records, settled), MethodId::default()),
            Input::Acks(mut tags) => {
                (tags.try_for_each(|tag| self.settle(tag, false, Outcome::Ack)), MethodId::BASIC_ACK)
            }
            Input::Settle(tag, outcome) => (self.settle(tag, false, outcome), MethodId::default()),
            Input::Allow { consumer, through, drain } => return self.allow(&consumer, through, drain),
            Input::Barrier => {
                self.submission.question(ChannelCommand::Barrier);
                return self.awaiting.push_back(Awaited::of(Reply::Fixed(Method::BasicQosOk)));
            }
            Input::Claim(name) => {
                self.is_known_to_machine = true;
                self.submission.question(ChannelCommand::Claim(name));
                return self.awaiting.push_back(Awaited::of(Reply::Lease));
            }
            Input::Refuse(fault, method) => (Err(fault), method),
            Input::Method(method) => {
                let id = method.id();
                (self.request(method), id)
            }
        };
        if let Err(fault) = result {
            self.fail(fault, method);
        }
    }

    fn describe(&self) -> ChannelReport {
        ChannelReport {
            number: self.last_word.number,
            confirms: self.submission.confirms(),
            is_transactional: self.transaction.is_some(),
            prefetch: self.consumers.prefetch,
            shared_prefetch: self.consumers.shared_prefetch,
            unacked: self.unacked.len() as u64,
            consumers: self.consumers.all_active().map(consumers::Consumer::describe).collect(),
        }
    }

    fn fail(&mut self, fault: Fault, method: MethodId) {
        self.last_word.ending = Ending::Failed(fault, method);
        self.close();
    }

    fn close(&mut self) {
        self.end_with(if self.client.is_dismissed() { ChannelCommand::Dismiss } else { ChannelCommand::Close });
    }

    fn end_with(&mut self, command: ChannelCommand) {
        if self.state != State::Open {
            return;
        }
        self.outbox.take_back_deliveries();
        if self.is_known_to_machine || !self.awaiting.is_empty() || self.submission.has_unanswered() {
            self.submission.command(command);
            self.state = State::Closing;
        } else {
            self.state = State::Closed;
        }
    }
}

/// A death ends in a command, which follows all that the channel had submitted.
impl Drop for Channel {
    fn drop(&mut self) {
        self.end_with(ChannelCommand::Dismiss);
        self.submission.submit(&self.client, 0);
        self.client.replica.detach_channel(self.id);
    }
}
