//! Consumers with selectors beside a plain model, while their scans lag behind all else that happens to the queue.

use super::tests::{NODE, host_with_allowance, try_apply};
use super::{Answer, Effect, Machine, MessageState};
use crate::checkpoint::{Detail, HostRecord, QueueRecord, ReadyRecord, SelectionRecord};
use crate::log::*;
use crate::message::{Message, MessageRef, Past, Properties, Property, Table};
use crate::{ChannelId, ConnectionId, ConsumerId, Epoch};
use std::collections::BTreeMap;

const CHANNEL: ChannelId = ChannelId(1);

#[derive(Clone, Copy)]
struct Sent {
    colour: u8,
    priority: u8,
    is_fresh: bool,
}

struct Run {
    machine: Machine,
    random: fastrand::Rng,
    /// The messages that are in the queue, held or not.
    messages: BTreeMap<MessageRef, Sent>,
    /// Each consumer's colours, as bits. One that takes all has no selector.
    consumers: BTreeMap<ConsumerId, u8>,
    held: Vec<(MessageRef, Epoch, u64)>,
    /// The scans that have yet to read the machine, and what the others have yet to report.
    unread: Vec<(ConsumerId, u64)>,
    unreported: Vec<Matches>,
    selected: usize,
}

impl Run {
    fn entry(&mut self, write: impl FnOnce(&mut Vec<u8>), sent: Option<Sent>) {
        let (number, mut offset) = (self.machine.applied_number(NODE) + 1, 0);
        let effects = try_apply(&mut self.machine, number, |out| {
            put_sender(
                out,
                Sender { channel: CHANNEL, connection: ConnectionId(1), confirms: false, outlives_errors: true },
            );
            offset = out.len();
            write(out);
        });
        let index = self.machine.position().index;
        self.messages
            .extend(self.machine.live_messages().find(|it| it.index == index && it.offset as usize > offset).zip(sent));
        for effect in effects.unwrap().channels.into_values().flatten() {
            let (colours, checkout) = match effect {
                Effect::Delivered(consumer, checkout) => (self.consumers[&consumer], checkout),
                Effect::Answered(Answer::Got { checkout, .. }) => (0b1111, checkout),
                Effect::Scan(consumer, scan) => {
                    self.unread.push((consumer, scan));
                    continue;
                }
                Effect::Declined { fault, .. } => panic!("{fault}"),
                _ => continue,
            };
            for (delivery, number) in checkout.messages.iter().zip(checkout.first_number..) {
                self.take(delivery.message, colours);
                self.held.push((delivery.message, checkout.epoch, number));
            }
        }
    }

    fn take(&mut self, message: MessageRef, colours: u8) {
        let (sent, wants) = (self.messages[&message], |it: &Sent| colours & 1 << it.colour != 0);
        assert!(wants(&sent) && self.held.iter().all(|(held, ..)| *held != message));
        let is_passed_over = |it: &Sent| it.is_fresh && wants(it) && it.priority == sent.priority;
        assert!(
            !sent.is_fresh || !self.messages.range(..message).any(|(_, it)| is_passed_over(it)),
            "it is out of order"
        );
        self.messages.insert(message, Sent { is_fresh: false, ..sent });
        self.selected += usize::from(colours != 0b1111);
    }

    fn command(&mut self, command: impl Into<Command>) {
        self.entry(|out| put_command(out, command), None);
    }

    fn publish(&mut self) {
        let sent = Sent { colour: self.random.u8(..4), priority: self.random.u8(..2), is_fresh: true };
        let (headers, priority) = (Table::default().with_integer("colour", sent.colour.into()), [sent.priority]);
        let properties = Properties::default().with(Property::Headers, Some(headers.view().as_bytes()));
        let properties = &properties.with(Property::Priority, Some(&priority)).to_bytes();
        let message =
            Message { past: Past::None, exchange: b"", routing_key: b"q", properties, body: b"", original: None };
        self.entry(|out| put_publish(out, false, &message), Some(sent));
    }

    fn consume(&mut self) {
        let (consumer, colours) = (ConsumerId(self.machine.position().index), self.random.u8(1..16));
        let (tag, prefetch, priority, allowance) = ("c".into(), self.random.u16(1..4), 0, None);
        let subscription =
            Subscription { consumer, tag, no_ack: false, prefetch, exclusive: false, priority, allowance }.into();
        let wanted = Vec::from_iter((0..4).filter(|it| colours & 1 << it != 0).map(|it| it.to_string())).join(", ");
        let selector = Selector { dialect: Dialect::Jms, text: format!("colour IN ({wanted})") }.into();
        let (queue, epoch) = ("q".into(), Epoch::default());
        self.consumers.insert(consumer, colours);
        self.command(match colours {
            0b1111 => ChannelCommand::Consume { queue, epoch, subscription },
            _ => ChannelCommand::ConsumeSelected { queue, epoch, subscription, selector },
        });
    }

    fn settle(&mut self, outcome: Outcome) {
        let (message, epoch, number) = self.held.swap_remove(self.random.usize(..self.held.len()));
        (outcome == Outcome::Ack).then(|| self.messages.remove(&message));
        self.command(ChannelCommand::Settle(Settlement { epoch, outcome, runs: vec![(number, 1)] }));
    }

    fn advance_a_scan(&mut self) {
        if let Some((consumer, scan)) = self.unread.pop_if(|_| self.random.bool()) {
            let colours = self.consumers.get(&consumer).copied().unwrap_or(0);
            let key = (crate::ChannelKey { node: NODE, id: CHANNEL }, consumer);
            let all = self.machine.host().unwrap().to_scan(key).into_iter().flat_map(|(_, all)| all);
            let found = Vec::from_iter(all.filter(|(it, ..)| colours & 1 << self.messages[it].colour != 0));
            let page = |messages: &[_], is_last| Matches {
                channel: CHANNEL,
                consumer,
                scan,
                messages: messages.into(),
                is_last,
            };
            self.unreported.extend(found.chunks(3).map(|it| page(it, false)).chain([page(&[], true)]));
        } else if !self.unreported.is_empty() {
            let page = self.unreported.remove(0);
            self.command(HostCommand::Matches(page.into()));
        }
    }

    fn step(&mut self) {
        match self.random.u8(..40) {
            0..14 => self.publish(),
            14..17 if self.consumers.len() < 4 => self.consume(),
            17 if let Some(consumer) = self.consumers.keys().next().copied() => {
                self.command(ChannelCommand::Cancel(consumer));
                self.consumers.remove(&consumer);
            }
            18..23 if !self.held.is_empty() => self.settle(Outcome::Ack),
            23..27 if !self.held.is_empty() => self.settle(Outcome::Requeue),
            27 => self.command(ChannelCommand::Get { queue: "q".into(), epoch: Epoch::default(), no_ack: false }),
            28 if self.random.u8(..4) == 0 => {
                self.messages.retain(|message, _| self.held.iter().any(|(held, ..)| held == message));
                self.command(ChannelCommand::Purge("q".into()));
            }
            29 => {
                assert_eq!(self.machine.host().unwrap().audit(), Ok(()));
                self.machine = Machine::read(&self.machine.to_bytes()[..]).unwrap();
            }
            _ => self.advance_a_scan(),
        }
    }
}

#[test]
fn each_consumer_gets_all_that_it_selects_in_order_and_nothing_else() {
    let mut selected = 0;
    for seed in 0..60 {
        let (messages, consumers, held, unread, unreported) = Default::default();
        let (machine, random) = (host_with_allowance(u32::MAX), fastrand::Rng::with_seed(seed));
        let mut run = Run { machine, random, messages, consumers, held, unread, unreported, selected: 0 };
        let arguments = match seed % 3 {
            0 => Table::default(),
            1 => Table::default().with_integer("x-max-priority", 5),
            _ => Table::default().with_string("x-queue-type", "quorum").with_integer("x-delivery-limit", -1),
        };
        let definition = QueueDefinition { durable: true, arguments, ..Default::default() };
        run.command(ChannelCommand::DeclareQueue { name: "q".into(), definition, generated: false, queues_max: None });
        (0..250).for_each(|_| run.step());
        while !(run.unread.is_empty() && run.unreported.is_empty() && run.held.is_empty()) {
            if run.held.is_empty() { run.advance_a_scan() } else { run.settle(Outcome::Ack) }
        }
        let wanted = run.consumers.values().fold(0, |all, colours| all | colours);
        assert!(run.messages.values().all(|it| wanted & 1 << it.colour == 0), "seed {seed} left a match behind");
        assert_eq!(run.machine.host().unwrap().browse(b"q", MessageState::Ready).unwrap().count(), run.messages.len());
        run.machine.host().unwrap().save(Detail::Whole, &mut |record| {
            let HostRecord::OfQueue { record: QueueRecord::Ready(ReadyRecord::Selection { record, .. }), .. } = record
            else {
                return;
            };
            assert!(
                matches!(record, SelectionRecord::Open { .. }),
                "seed {seed} keeps {record:?} of messages that have gone"
            );
        });
        selected += run.selected;
    }
    assert!(selected > 3000, "{selected}");
}
