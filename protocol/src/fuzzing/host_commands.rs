//! Any record that a virtual host can be sent.

use super::dice::Dice;
use crate::log::*;
use crate::message::{Message, MessageRef, Past, Properties, Property};
use crate::{Cause, ChannelId, ConnectionId, ConsumerId, Epoch, QueueId};

/// What the log so far gives a record to refer to.
#[derive(Default)]
pub struct Known {
    pub index: u64,
    pub messages: Vec<MessageRef>,
    /// The epochs, each with its channel and the number of its latest delivery.
    pub epochs: Vec<(ChannelId, Epoch, u64)>,
    /// The scans that have been asked for.
    pub scans: Vec<(ChannelId, ConsumerId, u64)>,
}

impl Dice<'_> {
    /// Writes a few records of one channel.
    pub fn put_records(&mut self, out: &mut Vec<u8>, known: &Known) {
        let channel = ChannelId(self.id());
        let (connection, confirms, outlives_errors) = (ConnectionId(channel.0 / 2), self.flag(), !self.one_in(12));
        put_sender(out, Sender { channel, connection, confirms, outlives_errors });
        for _ in 0..=self.below(5) {
            match self.below(55) {
                54 => {
                    let mut records = Vec::new();
                    self.one_in(2).then(|| self.put_records(&mut records, known));
                    put_restore_batch(out, self.epoch(), self.id(), &records)
                }
                53 => self.put_amendment(out, channel, known),
                52 if let Some(matches) = self.matches(known) => put_command(out, HostCommand::Matches(matches.into())),
                48.. => put_command(out, self.selecting_command(known)),
                40.. => self.put_mqtt_record(out),
                32..40 => self.put_stream_record(out),
                0..12 => self.with_message(|dice, message| put_publish(out, dice.flag(), message)),
                12..16 => put_command(out, self.settlement(channel, known)),
                16..27 => put_command(out, self.channel_command(known)),
                27 => put_command(out, self.host_command()),
                28 => put_command(out, ChannelCommand::Feed(self.feed_command(known).into())),
                29 => self.put_transaction(out, channel, known),
                _ => self.put_placed(out, known),
            }
        }
    }

    fn with_message(&mut self, write: impl FnOnce(&mut Self, &Message)) {
        let (headers, priority, expiration) = (self.fields(), [self.number() as u8], self.number().to_string());
        let properties = Properties::default()
            .with(Property::Headers, Some(headers.view().as_bytes()))
            .with(Property::Priority, self.flag().then_some(&priority))
            .with(Property::Expiration, self.one_in(6).then_some(expiration.as_bytes()))
            .with(Property::MessageId, self.maybe(|dice| dice.word().as_bytes()));
        let message = Message {
            past: Past::None,
            exchange: self.exchange().as_bytes(),
            routing_key: self.key().as_bytes(),
            properties: &properties.to_bytes(),
            body: &b"body"[..self.below(5)],
            original: None,
        };
        write(self, &message);
    }

    fn put_amendment(&mut self, out: &mut Vec<u8>, channel: ChannelId, known: &Known) {
        let own = known.epochs.iter().rfind(|(holder, ..)| *holder == channel);
        let (_, epoch, latest) = own.copied().unwrap_or_else(|| (channel, self.epoch(), 1));
        self.with_message(|_, message| {
            let mut stored = Vec::new();
            message.write(&mut stored);
            put_amendment(out, epoch, latest, &stored);
        });
    }

    fn matches(&mut self, known: &Known) -> Option<Matches> {
        let &(channel, consumer, scan) = known.scans.iter().rev().nth(self.below(2))?;
        let picked = Vec::from_iter(known.messages.iter().take(12).filter(|_| self.flag()));
        let messages = picked.into_iter().map(|message| (*message, self.below(2) as u8, self.number())).collect();
        Some(Matches { channel, consumer, scan, messages, is_last: !self.one_in(3) })
    }

    /// A command of selectors, subscriptions or the management node.
    fn selecting_command(&mut self, known: &Known) -> ChannelCommand {
        use ChannelCommand::*;
        let (queue, consumer) = (self.name(), ConsumerId(self.id()));
        let (epoch, subscription) = (self.fresh_epoch(known), self.subscription(consumer));
        let selector = Selector { dialect: Dialect::Jms, text: self.selector().into() }.into();
        match self.below(12) {
            0 => RestoreSelected { queue: QueueId(self.number()), epoch, subscription, selector },
            1 | 2 => DeclareSubscription { binding: self.binding().into(), definition: self.queue(), queues_max: None },
            3 => DescribeQueue(queue),
            4 => {
                let Binding { source, destination, key, .. } = self.binding();
                ListBindings { source, destination, key: self.flag().then_some(key) }
            }
            5 => ForgetReplyAddress(queue),
            _ => ConsumeSelected { queue, epoch, subscription, selector },
        }
    }

    fn fresh_epoch(&self, known: &Known) -> Epoch {
        Epoch(uuid::Uuid::from_u64_pair(known.index, self.0.len() as u64))
    }

    fn put_placed(&mut self, out: &mut Vec<u8>, known: &Known) {
        self.with_message(|dice, message| {
            let mut stored = Vec::new();
            message.write(&mut stored);
            match dice.below(3) {
                0 => put_copy(out, dice.serial(known), message),
                1 => put_routed_publish(out, dice.flag(), &dice.several::<_, Vec<_>>(2, Self::name), &stored),
                _ => put_enqueue(out, dice.several::<_, Vec<_>>(2, Self::placement).into_iter(), &stored),
            }
        });
    }

    fn placement(&mut self) -> MessageStatus<'static> {
        let (queue, returns, is_exchange) = (self.word().as_bytes(), self.number() as u32, self.one_in(4));
        let (time_left, delay, is_released) = (self.number(), self.number(), self.one_in(4));
        MessageStatus {
            queue,
            returns,
            time_left,
            delay,
            is_exchange,
            is_released,
            is_retained: is_exchange && is_released,
        }
    }

    fn put_transaction(&mut self, out: &mut Vec<u8>, channel: ChannelId, known: &Known) {
        let mut records = Vec::new();
        if self.one_in(3) {
            let (queue, messages) = (self.name(), self.several(2, |dice| dice.serial(known)));
            let withdrawal = Withdrawal { queue, messages, destinations: Vec::new() };
            put_command(&mut records, ChannelCommand::Withdraw(withdrawal.into()));
        }
        for _ in 0..self.below(4) {
            match self.below(5) {
                4 => put_command(&mut records, ChannelCommand::from(self.advance())),
                0 => put_command(&mut records, self.settlement(channel, known)),
                1 => self.put_placed(&mut records, known),
                _ => self.with_message(|dice, message| put_publish(&mut records, dice.flag(), message)),
            }
        }
        put_transaction(out, &records);
    }

    fn serial(&mut self, known: &Known) -> Serial {
        let live = known.messages.get(self.below(known.messages.len() + 1)).copied();
        live.unwrap_or(MessageRef { index: known.index, offset: 0, len: 0 }).into()
    }

    fn settlement(&mut self, channel: ChannelId, known: &Known) -> ChannelCommand {
        use Outcome::*;
        let own = known.epochs.iter().rev().filter(|(holder, ..)| *holder == channel).nth(self.below(3));
        let (_, epoch, latest) = own.copied().unwrap_or_else(|| (channel, self.epoch(), 1));
        let run = |dice: &mut Self| (latest.wrapping_sub(dice.number()), dice.number().min(100) as u16);
        let runs = vec![run(self), run(self)];
        ChannelCommand::Settle(Settlement { epoch, outcome: self.pick(&[Ack, Requeue, Discard, Fail, Release]), runs })
    }

    fn channel_command(&mut self, known: &Known) -> ChannelCommand {
        use ChannelCommand::*;
        let (name, consumer) = (self.name(), ConsumerId(self.id()));
        let epoch = self.fresh_epoch(known);
        match self.below(48) {
            0..10 => DeclareQueue {
                name,
                definition: self.queue(),
                generated: false,
                queues_max: self.one_in(8).then_some(2),
            },
            10..13 => DeclareExchange { name, definition: self.exchange_definition(), has_plugin: self.flag() },
            13..18 => Bind(self.binding().into()),
            18..23 => Consume { queue: name, epoch, subscription: self.subscription(consumer) },
            23..28 => Get { queue: name, epoch, no_ack: self.one_in(4) },
            28..30 => Cancel(consumer),
            30 => DeleteExchange { name, if_unused: self.flag() },
            31 => DeleteQueue { name, if_unused: self.flag(), if_empty: self.flag() },
            32 => Purge(name),
            33 => Unbind(self.binding().into()),
            34 => Restore { queue: QueueId(self.number()), epoch, subscription: self.subscription(consumer) },
            35 => Prefetch(crate::log::Prefetch {
                shared: self.number() as u16,
                each: self.maybe(|it| it.number() as u16),
            }),
            36 => Allow { consumer, through: self.number() },
            37 => Drain(consumer),
            38 => Claim(name),
            39 => ReplyAddress(self.flag().then_some(name)),
            40 => CheckQueue(name),
            41 => CheckExchange(name),
            42 => Barrier,
            43 => Confirm,
            44 => Nack,
            45 => Refuse { fault: Cause::AccessRefused.because("no"), publishing: self.flag() },
            46 => Dismiss,
            _ => Close,
        }
    }

    fn host_command(&mut self) -> HostCommand {
        let name = self.name();
        let definition = match self.below(11) {
            10 if self.flag() => return HostCommand::Resent(self.number()),
            10 => return HostCommand::AwaitPolicies,
            9 => return HostCommand::Remember { queue: name, ids: self.ids() },
            0 => {
                let (channel, consumer) = (ChannelId(self.id()), ConsumerId(self.id()));
                return HostCommand::Credit { channel, consumer, bytes: self.number() as u32 };
            }
            1 => return HostCommand::CloseConnection(ConnectionId(self.number())),
            2 => return HostCommand::Promote(QueueId(self.number())),
            3 => Definition::Exchange { name, definition: self.exchange_definition(), has_plugin: self.flag() },
            4 => Definition::Queue { name, definition: self.queue() },
            5 => Definition::Binding(self.binding()),
            _ => {
                let kind = self.pick(&[PolicyKind::User, PolicyKind::Operator]);
                Definition::Policy { kind, name, policy: self.maybe(Self::policy) }
            }
        };
        HostCommand::Define(definition.into())
    }

    fn feed_command(&mut self, known: &Known) -> FeedCommand {
        let (feed_id, number) = (self.epoch(), self.number());
        match self.below(12) {
            10 => FeedCommand::WatchIds,
            11 => FeedCommand::Remember(self.ids()),
            0..3 => {
                let taking = self.flag().then(|| Taking {
                    consumer: ConsumerId(self.id()),
                    priority: number as i64,
                    is_flowing: !self.one_in(4),
                    quota: self.pick(&[Quota::Unlimited, Quota::QueueLength, Quota::Count(number)]),
                    revision: self.id(),
                });
                let (queue, feed, window) = (self.name(), self.name(), self.number() as u16);
                FeedCommand::Attach(Attachment { queue, feed, feed_id, window, taking })
            }
            3 => FeedCommand::Acknowledge(number),
            4 => FeedCommand::Flow(self.flag()),
            5 => FeedCommand::Count,
            6 => FeedCommand::Release,
            7 => FeedCommand::Resume { feed_id, acknowledged: number },
            8 => {
                let copy = CopyDefinition { queue: self.name(), owner: ("m".into(), self.name()), origin: "o".into() };
                FeedCommand::ResumeCopy { feed_id, acknowledged: number, copy }
            }
            _ => FeedCommand::Remove(self.several(3, |dice| dice.serial(known))),
        }
    }

    fn ids(&mut self) -> Vec<AgedId> {
        self.several(3, |dice| (dice.number(), [dice.number(), 0]))
    }

    fn queue(&mut self) -> QueueDefinition {
        let (durable, exclusive, auto_delete) = (!self.one_in(8), self.one_in(8), self.one_in(8));
        QueueDefinition { durable, exclusive, auto_delete, arguments: self.settings("x-") }
    }

    fn exchange_definition(&mut self) -> ExchangeDefinition {
        let kinds = ["direct", "fanout", "topic", "headers", "x-consistent-hash", "x-delayed-message", "x-plugin"];
        let arguments = self.fields().with_string("x-delayed-type", self.pick(&kinds[..5]));
        let (durable, auto_delete, internal) = (!self.one_in(8), self.one_in(4), self.one_in(8));
        let kind = if self.one_in(4) { self.pick(&crate::machine::LATER_EXCHANGE_TYPES) } else { self.pick(&kinds) };
        ExchangeDefinition { kind: kind.into(), durable, auto_delete, internal, arguments }
    }

    fn binding(&mut self) -> Binding {
        let destination = if self.one_in(4) { Destination::Exchange } else { Destination::Queue }(self.name());
        let source = self.pick(&["a", "b", "c", "amq.topic", "amq.fanout"]).into();
        Binding { source, destination, key: self.key().into(), arguments: self.fields() }
    }

    fn subscription(&mut self, consumer: ConsumerId) -> Box<Subscription> {
        Box::new(Subscription {
            consumer,
            tag: self.name(),
            no_ack: self.one_in(4),
            prefetch: self.number() as u16,
            exclusive: self.one_in(8),
            priority: self.number() as i64,
            allowance: self.one_in(4).then(|| Allowance { used: self.number(), through: self.number() }),
        })
    }

    fn policy(&mut self) -> Policy {
        use AppliesTo::*;
        let applies_to = self.pick(&[All, Queues, ClassicQueues, QuorumQueues, Exchanges, Streams]);
        let pattern = self.pick(&["", "a", "^[bc]$", "^(?!a)"]).into();
        Policy { pattern, applies_to, priority: self.number() as i64, definition: self.settings("") }
    }
}
