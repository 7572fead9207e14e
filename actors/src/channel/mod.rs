//! The channel actor, which turns a client's requests into commands and their effects into events, each in order.
//!
//! It knows no protocol and decides nothing about a queue. It keeps only what a client needs, such as delivery tags.

mod annotation;
mod batch;
mod client;
mod consumers;
mod direct;
mod effects;
mod feeds;
mod hook_runner;
mod meter;
mod observation;
mod outbox;
mod progress;
mod readers;
mod replies;
mod requests;
mod rights;
mod settle;
mod staging;
mod submission;

pub(crate) use batch::{Gatherer, RESERVE_BYTES_MAX, Requests};
pub(crate) use client::{ChannelHandle, Client, Login, RELAY_LOSS_WAIT, Role};
pub(crate) use rights::check_publishes;
pub(crate) use staging::{Staged, Unfinished, check_transaction_size};

use crate::consumer::{Outlet, Subscriber};
use crate::runtime::{Address, Behaviour, Exit, Permit, spawn};
use crate::shared::mailboxes::{Ending, Inbox, ToChannel, ToClient};
use bytes::Bytes;
use lockstep_protocol::channel::{Label, Request};
use lockstep_protocol::ledger::Ledger;
use lockstep_protocol::log::{ChannelCommand, Sender};
use lockstep_protocol::machine::{Answer, Effect};
use lockstep_protocol::peer::ChannelReport;
use lockstep_protocol::{ChannelId, Epoch, Fault, Name};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// Roughly what a waiting reply takes in memory.
const REPLY_BYTES: usize = 256;

const PAUSE: std::time::Duration = std::time::Duration::from_millis(1);

struct Channel {
    client: Arc<Client>,
    outlet: Arc<Outlet>,
    state: State,
    submission: submission::Submission,
    /// The requests whose replies are still to come, in order.
    awaiting: VecDeque<(Label, requests::Expected)>,
    /// The label of the last publish, for a failure that the machine finds.
    publish_label: Label,
    outbox: outbox::Outbox,
    unacked: Ledger<submission::Unacked>,
    transaction: Option<settle::Transaction>,
    consumers: consumers::Consumers,
    readers: readers::Readers,
    reply_consumers: replies::ReplyConsumers,
    /// The direct replies that wait for a commit, by the number of their transaction.
    held_replies: BTreeMap<u64, Vec<Bytes>>,
    feed_end: Option<Box<feeds::FeedEnd>>,
    /// The queues that gets have taken from while the firehose was on.
    traced_gets: BTreeMap<Epoch, Name>,
    /// The machine keeps something for this channel until it is closed.
    is_known_to_machine: bool,
    /// The permit that charges the waiting replies to the client.
    replies: Permit,
    meter: meter::Meter,
    end_notice: EndNotice,
}

#[derive(PartialEq)]
enum State {
    Open,
    /// The close has been submitted.
    Closing,
    /// No more effects will come. The actor stops when the outbox is empty.
    Closed,
}

/// Tells the client that the channel has ended, however it did.
struct EndNotice {
    inbox: Inbox,
    number: u16,
    ending: Ending,
    is_in_order: bool,
}

impl Drop for EndNotice {
    fn drop(&mut self) {
        let ending = if self.is_in_order { std::mem::replace(&mut self.ending, Ending::Lost) } else { Ending::Lost };
        let _ = self.inbox.send(ToClient::Ended { channel: self.number, ending });
    }
}

/// Whether the actor is a channel. The simulator uses this to kill channels.
#[doc(hidden)]
pub fn is_channel(actor: &ractor::ActorCell) -> bool {
    actor.is_message_type_of::<ToChannel>() == Some(true)
}

fn start(client: Arc<Client>, number: u16) -> Address<ToChannel> {
    let id = ChannelId(client.replica.new_id());
    let end_notice = EndNotice { inbox: client.inbox.clone(), number, ending: Ending::Closed, is_in_order: false };
    let supervisor = client.replica.supervisors.channel.clone();
    spawn(Some(&supervisor), move |myself| {
        client.replica.attach_channel(id, myself.clone());
        let outlives_errors = client.login.outlives_errors;
        let (replica, output, format) = (client.replica.clone(), client.output.clone(), client.login.format);
        let sender = Sender { channel: id, connection: client.id, confirms: false, outlives_errors };
        let hook_runner = hook_runner::HookRunnerHandle::start(&client, &myself, sender);
        let channel = Channel {
            submission: submission::Submission::new(sender, hook_runner),
            replies: client.requests.take(0),
            state: State::Open,
            awaiting: VecDeque::new(),
            outbox: outbox::Outbox::default(),
            unacked: Ledger::default(),
            transaction: None,
            consumers: consumers::Consumers::default(),
            readers: readers::Readers::default(),
            reply_consumers: replies::ReplyConsumers::default(),
            held_replies: BTreeMap::new(),
            feed_end: None,
            traced_gets: BTreeMap::new(),
            meter: meter::Meter::default(),
            publish_label: Label::default(),
            is_known_to_machine: false,
            outlet: Arc::new(Outlet {
                node: client.context.id,
                replica,
                platform: client.context.platform.clone(),
                channel: myself,
                channel_id: id,
                output,
                format,
            }),
            client,
            end_notice,
        };
        channel.publish_event("channel.created", |headers, name| headers.with_string("name", name));
        channel
    })
}

impl Behaviour for Channel {
    type Message = ToChannel;

    async fn handle(&mut self, message: ToChannel) {
        match message {
            ToChannel::Requests(requests, [requested, published]) => {
                for (request, label) in requests {
                    if let Request::Annotate { tag, annotations } = request {
                        Box::pin(self.annotate(tag, &annotations)).await;
                    } else if self.state == State::Open
                        && let Err(fault) = self.take_request(request, label)
                    {
                        self.fail(fault, label);
                    }
                }
                self.submission.guard(requested);
                self.submission.charge(published);
            }
            ToChannel::Effects(effects) => {
                // The will of an MQTT client's last connection must not follow what it publishes on this one.
                if effects.iter().any(|effect| matches!(effect, Effect::Answered(Answer::Session(_)))) {
                    Box::pin(self.client.replica.wills_published()).await;
                }
                effects.into_iter().for_each(|effect| self.take_effect(effect))
            }
            ToChannel::Browsed(id, event, guard) => self.take_browsed(id, event, guard),
            ToChannel::Read { consumer, run, found, guard } => self.take_found(consumer, run, found, guard),
            ToChannel::DrainAgain(consumer) => self.outbox.push(outbox::Item::Drained(consumer, None)),
            ToChannel::Reply(stored) => self.take_reply(stored),
            ToChannel::HoldReplies(transaction, replies) => drop(self.held_replies.insert(transaction, replies)),
            ToChannel::Resume => self.outbox.is_waiting_for_room = false,
            // A channel that consumes too may be the one that has to catch up.
            ToChannel::Pause if self.consumers.by_id.is_empty() => return Box::pin(tokio::time::sleep(PAUSE)).await,
            ToChannel::Pause => return,
            ToChannel::Close => {
                self.close();
                // A client that hangs up while it waits for the close must not keep the channel alive.
                let inbox = self.client.inbox.clone();
                self.outlet.channel.send_when(async move { inbox.closed().await }, ToChannel::Resume);
            }
            ToChannel::Review => self.review(),
            ToChannel::Describe(asker) => return drop(asker.send(self.describe())),
            ToChannel::Dismissed => return self.outlet.channel.stop(None),
        }
        self.write_outbox();
        self.store_offsets();
        self.update_gauges(true);
        let spare = if self.outbox.is_empty() { self.consumers.spare_prefetch(self.unacked.len()) } else { 0 };
        self.submission.submit(&self.client, spare);
        self.replies.resize(self.awaiting.len() * REPLY_BYTES + self.outbox.reply_bytes);
        let is_abandoned = self.state != State::Open && self.client.inbox.is_closed();
        if self.state == State::Closed && self.outbox.is_empty() || is_abandoned {
            self.end_notice.is_in_order = true;
            self.outlet.channel.stop(None);
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        self.recover_from(exit.actor);
    }
}

impl Channel {
    fn describe(&self) -> ChannelReport {
        ChannelReport {
            id: self.submission.id(),
            unacked_since: None,
            number: self.end_notice.number,
            confirms: self.submission.confirms(),
            is_transactional: self.transaction.is_some(),
            prefetch: self.consumers.prefetch,
            shared_prefetch: self.consumers.shared_prefetch,
            unacked: self.unacked.len() as u64,
            traffic: self.meter.traffic,
            consumers: self.consumers.all_active().filter(|it| !it.is_watcher()).map(Subscriber::describe).collect(),
        }
    }

    fn fail(&mut self, fault: Fault, label: Label) {
        self.end_notice.ending = Ending::Failed(fault, label);
        self.close();
    }

    fn close(&mut self) {
        self.end_with(if self.client.is_dismissed() { ChannelCommand::Dismiss } else { ChannelCommand::Close });
    }

    fn end_with(&mut self, command: ChannelCommand) {
        if self.state != State::Open {
            return;
        }
        self.take_back(|_| true);
        self.store_offsets();
        self.consumers.by_id.values_mut().filter_map(|it| it.reader.as_mut()).for_each(|reader| reader.stop());
        if self.is_known_to_machine || !self.awaiting.is_empty() || self.submission.has_unanswered {
            self.submission.command(command);
            self.state = State::Closing;
        } else {
            self.state = State::Closed;
        }
    }
}

/// Closes a dead channel in the machine, with a command that follows all that the channel had submitted.
impl Drop for Channel {
    fn drop(&mut self) {
        self.end_with(ChannelCommand::Dismiss);
        self.submission.submit(&self.client, 0);
        self.consumers.by_id.keys().for_each(|id| self.publish_consumer_event("consumer.deleted", *id));
        self.publish_event("channel.closed", |headers, name| headers.with_string("name", name));
        self.update_gauges(false);
        self.client.replica.clients.lock().channels.remove(&self.outlet.channel_id);
    }
}
