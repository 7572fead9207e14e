//! Turns a client's requests into commands, and notes which replies it is owed.

use super::Channel;
use super::submission::Unacked;
use lockstep_protocol::channel::{Label, Request};
use lockstep_protocol::log::{Allowance, Binding, ChannelCommand, Destination, StreamCommand, Subscription};
use lockstep_protocol::peer::Activity;
use lockstep_protocol::{ConsumerId, Epoch, Fault, Name};
use std::sync::atomic::Ordering;

/// What a request's reply waits for.
pub(super) enum Expected {
    /// The request has no command, so its reply waits only for the replies before it.
    Nothing,
    /// The machine's answer is the reply.
    Answer,
    /// The transaction's number, and the deliveries that go back to their queues if the commit is declined.
    Committed(u64, Vec<Unacked>),
    Subscribed(ConsumerId),
    Browsing(ConsumerId),
    /// Direct replies can be sent to this address.
    Addressed(Name),
    Cancelled(ConsumerId),
    /// The consumer and the end of its allowance.
    Drained(ConsumerId, u64),
    Got {
        no_ack: bool,
        /// The queue, if the firehose is on.
        traced: Option<Name>,
    },
}

impl Channel {
    pub(super) fn take_request(&mut self, request: Request, label: Label) -> Result<(), Fault> {
        if let Request::Publish { .. } | Request::CopyEvents(_) = request {
            self.publish_label = label;
        }
        if !matches!(request, Request::Settle { .. } | Request::SettleThrough { .. } | Request::Publish { .. }) {
            self.store_offsets();
        }
        let (is_ack, unacked) = (self.count_request(&request), self.unacked.len());
        let expected = self.carry_out(request);
        self.count(Activity::Acked, if is_ack { unacked - self.unacked.len() } else { 0 });
        let expected = match expected? {
            None => return Ok(()),
            // The reply must not come before the failure of a publish that preceded it.
            Some(Expected::Nothing) if self.submission.has_unanswered => self.ask(ChannelCommand::Barrier)?,
            Some(expected) => expected,
        };
        self.awaiting.push_back((label, expected));
        self.release_local_replies();
        Ok(())
    }

    /// Submits a command that the machine answers.
    pub(super) fn ask(&mut self, command: ChannelCommand) -> Result<Expected, Fault> {
        self.submission.question(self.screened(command)?);
        Ok(Expected::Answer)
    }

    /// Carries out a request. Returns `None` for one that gets no reply.
    fn carry_out(&mut self, request: Request) -> Result<Option<Expected>, Fault> {
        use ChannelCommand::*;
        let no_reply = |result: Result<(), Fault>| result.map(|()| None);
        let expected = match request {
            Request::Publish { records, has_replies } => return no_reply(self.publish_allowed(records, has_replies)),
            Request::Settle { first, count, outcome } => {
                return no_reply((0..count).try_for_each(|place| self.settle(first + place, outcome)));
            }
            Request::SettleThrough { tag, outcome } => return no_reply(self.settle_through(tag, outcome)),
            Request::Recover => {
                self.recover();
                return Ok(None);
            }
            Request::Allow { consumer, through, drain } => return Ok(self.allow(&consumer, through, drain)),
            Request::CopyEvents(bytes) => return no_reply(self.copy_events(bytes)),
            Request::TakeTurn { consumer, is_active, start } => {
                self.take_turn(&consumer, is_active, start);
                return Ok(None);
            }
            Request::Annotate { .. } => unreachable!("the actor waits for its message"),
            Request::Skip => return no_reply(self.skip()),
            Request::Feed(command) => return self.take_feed_command(*command),
            Request::Refuse(fault) => Err(fault),

            Request::DeclareExchange { name, definition } => {
                let has_plugin = self.client.context.plugins.exchange_type(&definition.kind).is_some();
                self.ask(DeclareExchange { name: name.without_line_breaks(), definition, has_plugin })
            }
            Request::CheckExchange(name) => self.ask(CheckExchange(name.without_line_breaks())),
            Request::DeleteExchange { name, if_unused } => {
                self.ask(DeleteExchange { name: name.without_line_breaks(), if_unused })
            }
            Request::DeclareQueue { name, definition, is_generated } => {
                let (name, generated) = match name.without_line_breaks() {
                    name if name.is_empty() => (self.client.context.platform.generate_name("amq.gen-"), true),
                    name => (name, is_generated),
                };
                self.client.has_exclusive_queues.fetch_or(definition.exclusive, Ordering::Relaxed);
                let (definition, queues_max) = (self.with_defaults(definition), self.queues_max());
                self.ask(DeclareQueue { name, definition, generated, queues_max })
            }
            #[cfg(feature = "next-version")]
            Request::CheckQueue(ref name)
                if let Some(name) = name.strip_prefix(b"volume-of:")
                    && self.client.context.settings.machine_version >= 3 =>
            {
                self.ask(CheckVolume(name.into()))
            }
            Request::CheckQueue(name) => self.ask(CheckQueue(name.without_line_breaks())),
            Request::DeleteQueue { name, if_unused, if_empty } => {
                self.ask(DeleteQueue { name: name.without_line_breaks(), if_unused, if_empty })
            }
            Request::Purge(name) => {
                tracing::info!("{} asks to purge queue '{name}'", self.client.describe());
                self.ask(Purge(name))
            }
            Request::Bind(binding) => self.ask(Bind(without_line_breaks(binding))),
            Request::Unbind(binding) => self.ask(Unbind(without_line_breaks(binding))),
            Request::DeclareSubscription { binding, definition } => {
                self.client.has_exclusive_queues.fetch_or(definition.exclusive, Ordering::Relaxed);
                let (definition, queues_max) = (self.with_defaults(definition), self.queues_max());
                self.ask(DeclareSubscription { binding, definition, queues_max })
            }
            Request::DescribeQueue(name) => self.ask(DescribeQueue(name)),
            Request::ListBindings { source, destination, key } => self.ask(ListBindings { source, destination, key }),

            Request::Prefetch { count, is_shared, resizes_consumers } => {
                Ok(self.set_prefetch(count, is_shared, resizes_consumers))
            }
            Request::Subscribe {
                queue,
                consumer: tag,
                no_ack,
                exclusive,
                priority,
                has_allowance,
                reading,
                selector,
            } => {
                let (consumer, prefetch) = (ConsumerId(self.client.replica.new_id()), self.consumers.prefetch);
                let allowance = has_allowance.then(Allowance::default);
                self.subscribe(
                    queue,
                    Subscription { consumer, tag, no_ack, prefetch, exclusive, priority, allowance },
                    reading,
                    selector,
                )
            }
            Request::Browse { queue, consumer, selector } => self.browse(queue, consumer, selector),
            Request::ConsumeReplies(consumer) => self.check_unused(&consumer).and_then(|()| {
                let address = self.add_reply_consumer(consumer);
                self.ask(Barrier).and(Ok(Expected::Addressed(address)))
            }),
            Request::Cancel(consumer) => self.cancel(&consumer),
            Request::Get { queue, no_ack } => {
                self.is_known_to_machine = true;
                let traced = self.is_traced().then(|| queue.clone());
                self.ask(Get { queue, epoch: self.mint_epoch(), no_ack }).and(Ok(Expected::Got { no_ack, traced }))
            }

            Request::SelectConfirms => self.select_confirms(),
            Request::SelectTransactions => self.select_transactions(),
            Request::Commit => self.commit(),
            Request::RollBack => self.roll_back(),
            Request::Transaction { records, settled } => self.commit_at_once(records, settled),

            Request::InspectStream { stream, name, purpose } => {
                self.ask(StreamCommand::Inspect { stream, name, purpose }.into())
            }
            Request::StoreOffset { stream, name, offset } => {
                self.ask(StreamCommand::Store { stream, name, offset }.into())
            }
            Request::Partitions(exchange) => self.ask(StreamCommand::Partitions(exchange).into()),
            Request::Mqtt(command) if !command.is_answered() => {
                self.submission.command(Mqtt(command));
                return Ok(None);
            }
            Request::Mqtt(command) => {
                self.is_known_to_machine = true;
                self.ask(self.completed(*command).into())
            }
            Request::Barrier => self.ask(Barrier),
            Request::Flush => Ok(Expected::Nothing),
            Request::Claim(name) => {
                self.is_known_to_machine = true;
                self.ask(Claim(name))
            }
        };
        expected.map(Some)
    }

    pub(super) fn mint_epoch(&self) -> Epoch {
        Epoch(self.client.context.platform.uuid())
    }
}

fn without_line_breaks(mut binding: Box<Binding>) -> Box<Binding> {
    let Binding { source, destination: Destination::Queue(name) | Destination::Exchange(name), .. } = &mut *binding;
    (*source, *name) = (source.without_line_breaks(), name.without_line_breaks());
    binding
}
