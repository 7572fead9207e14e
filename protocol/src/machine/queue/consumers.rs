//! A queue's consumers, and whose turn it is.

use crate::checkpoint::{self, ConsumerRecord};
use crate::limits::CONSUMER_CREDIT_BYTES;
use crate::log::{Allowance, Subscription};
use crate::{ChannelId, ChannelKey, ConsumerId, NodeId};
use std::cmp::Reverse;
use std::collections::BTreeMap;

pub type ConsumerKey = (ChannelKey, ConsumerId);

#[derive(Clone, Debug)]
pub struct Consumer {
    pub no_ack: bool,
    /// The limit on unacked deliveries. Zero is no limit.
    pub prefetch: u16,
    /// Whether the consumer waits for room under its channel's shared limit.
    pub awaits_room: bool,
    /// Whether the consumer waits for a message that matches its selector.
    pub awaits_match: bool,
    pub allowance: Option<Allowance>,
    unacked: u64,
    /// The credit in bytes. One message may overdraw it, so that none is too large to deliver.
    credit: i64,
    priority: i64,
    arrival: u64,
    /// The consumer's place among the turns, while it has room.
    turn_number: Option<u64>,
}

impl Consumer {
    pub fn has_room(&self) -> bool {
        self.credit > 0
            && !self.awaits_room
            && !self.awaits_match
            && self.allowance.is_none_or(|it| it.used < it.through)
            && (self.no_ack || self.prefetch == 0 || self.unacked < self.prefetch.into())
    }

    pub fn take(&mut self, cost: u32) {
        self.unacked += 1;
        self.allowance.iter_mut().for_each(|allowance| allowance.used += 1);
        self.credit -= i64::from(cost);
    }

    pub fn settle(&mut self, count: u64) {
        self.unacked = self.unacked.saturating_sub(count);
    }

    pub fn allow(&mut self, through: u64) {
        self.allowance.iter_mut().for_each(|allowance| allowance.through = through);
    }

    /// Uses up the allowance if the consumer has credit left, and returns whether it is used up.
    pub fn drain(&mut self) -> bool {
        let Some(allowance) = &mut self.allowance else { return true };
        if self.credit > 0 {
            allowance.used = allowance.used.max(allowance.through);
        }
        allowance.used >= allowance.through
    }

    /// The cap keeps credit that was on its way to a retired consumer from adding to its successor's.
    pub fn renew(&mut self, bytes: u32) {
        self.credit = (self.credit + i64::from(bytes)).min(CONSUMER_CREDIT_BYTES.into());
    }
}

#[derive(Clone, Debug, Default)]
pub struct Consumers {
    /// They are boxed, since a node has room for eleven and most queues have one.
    all: BTreeMap<ConsumerKey, Box<Consumer>>,
    /// The consumers with room, by inverted priority and turn, so that those without add nothing to a delivery's cost.
    turns: BTreeMap<(i64, u64), ConsumerKey>,
    last_turn_number: u64,
    is_exclusive: bool,
    /// Present if the queue has a single active consumer.
    single: Option<Single>,
}

#[derive(Clone, Debug, Default)]
struct Single {
    /// Whether priority chooses the active consumer. As in RabbitMQ, it does only in a quorum queue.
    uses_priority: bool,
    active: Option<ConsumerKey>,
    /// A consumer of higher priority, which takes over when the active one has settled all that it holds.
    successor: Option<ConsumerKey>,
    /// The consumers that have yet to be told whether they are active. Empty between entries.
    untold: Vec<ConsumerKey>,
}

impl Consumers {
    pub fn new(is_single: bool, uses_priority: bool) -> Self {
        Self { single: is_single.then_some(Single { uses_priority, ..Single::default() }), ..Self::default() }
    }

    pub fn save(&self, out: &mut dyn FnMut(ConsumerRecord)) {
        let &Self { ref all, last_turn_number, is_exclusive, ref single, turns: _ } = self;
        if (last_turn_number, is_exclusive) != (0, false) {
            out(ConsumerRecord::Turns { last_turn_number, is_exclusive });
        }
        for (&(channel, id), consumer) in all {
            let Consumer {
                no_ack,
                prefetch,
                awaits_room,
                awaits_match,
                allowance,
                unacked,
                credit,
                priority,
                arrival,
                turn_number,
            } = **consumer;
            let consumer = checkpoint::Consumer {
                no_ack,
                prefetch,
                awaits_room,
                allowance,
                unacked,
                credit,
                priority,
                arrival,
                turn_number,
            };
            out(ConsumerRecord::Consumer { channel, id, consumer });
            awaits_match.then(|| out(ConsumerRecord::AwaitsMatch { channel, id }));
        }
        if let Some(Single { active: active @ Some(_), successor, uses_priority: _, untold: _ }) = *single {
            out(ConsumerRecord::Single { active, successor });
        }
    }

    /// Returns `None` if the record does not fit the queue's definition.
    pub fn restore(&mut self, record: ConsumerRecord) -> Option<()> {
        match record {
            ConsumerRecord::Turns { last_turn_number, is_exclusive } => {
                (self.last_turn_number, self.is_exclusive) = (last_turn_number, is_exclusive);
            }
            ConsumerRecord::Consumer { channel, id, consumer } => {
                self.turns.extend(consumer.turn_number.map(|turn| ((!consumer.priority, turn), (channel, id))));
                let checkpoint::Consumer {
                    no_ack,
                    prefetch,
                    awaits_room,
                    allowance,
                    unacked,
                    credit,
                    priority,
                    arrival,
                    turn_number,
                } = consumer;
                let awaits_match = false;
                let consumer = Consumer {
                    no_ack,
                    prefetch,
                    awaits_room,
                    awaits_match,
                    allowance,
                    unacked,
                    credit,
                    priority,
                    arrival,
                    turn_number,
                };
                self.all.insert((channel, id), consumer.into());
            }
            ConsumerRecord::AwaitsMatch { channel, id } => self.all.get_mut(&(channel, id))?.awaits_match = true,
            ConsumerRecord::Single { active, successor } => {
                let single = self.single.as_mut()?;
                (single.active, single.successor) = (active, successor);
            }
        }
        Some(())
    }

    pub fn len(&self) -> u64 {
        self.all.len() as u64
    }

    pub fn keys(&self) -> impl Iterator<Item = ConsumerKey> {
        self.all.keys().copied()
    }

    pub fn has_any_on(&self, node: NodeId) -> bool {
        let first = (ChannelKey { node, id: ChannelId(0) }, ConsumerId(0));
        self.all.range(first..).next().is_some_and(|((channel, _), _)| channel.node == node)
    }

    pub fn unacked(&self) -> impl Iterator<Item = (ConsumerKey, u64)> {
        self.all.iter().map(|(key, consumer)| (*key, consumer.unacked))
    }

    /// The work of adding or removing a consumer. Choosing the single active one scans them all.
    pub fn cost_of_change(&self) -> u64 {
        16 + self.single.as_ref().map_or(0, |_| self.len() / 4)
    }

    pub fn single_active(&self) -> Option<ConsumerKey> {
        self.single.as_ref()?.active
    }

    /// The consumers that have come or whose turns have changed, each with whether it is the single active one.
    pub fn take_untold(&mut self) -> BTreeMap<ConsumerKey, bool> {
        let Some(single) = &mut self.single else { return BTreeMap::new() };
        let present = single.untold.drain(..).filter(|key| self.all.contains_key(key));
        present.map(|key| (key, single.active == Some(key))).collect()
    }

    pub fn admits(&self, subscription: &Subscription) -> bool {
        !self.is_exclusive && (!subscription.exclusive || self.all.is_empty() && self.single.is_none())
    }

    pub fn add(&mut self, channel: ChannelKey, subscription: &Subscription) {
        let &Subscription { consumer: id, no_ack, prefetch, priority, exclusive, allowance, .. } = subscription;
        self.last_turn_number += 1;
        let (credit, arrival) = (CONSUMER_CREDIT_BYTES.into(), self.last_turn_number);
        let (awaits_room, awaits_match, unacked, turn_number) = (false, false, 0, None);
        let new = Consumer {
            no_ack,
            prefetch,
            awaits_room,
            awaits_match,
            allowance,
            unacked,
            credit,
            priority,
            arrival,
            turn_number,
        };
        self.all.insert((channel, id), new.into());
        self.single.iter_mut().for_each(|single| single.untold.push((channel, id)));
        self.is_exclusive = exclusive;
        self.choose_active();
        self.take_place((channel, id));
    }

    pub fn remove(&mut self, key: ConsumerKey) {
        if let Some(Consumer { priority, turn_number: Some(turn_number), .. }) = self.all.remove(&key).map(|it| *it) {
            self.turns.remove(&(!priority, turn_number));
        }
        self.is_exclusive &= !self.all.is_empty();
        self.choose_active();
    }

    pub fn update(&mut self, key: ConsumerKey, change: impl FnOnce(&mut Consumer)) {
        let Some(consumer) = self.all.get_mut(&key) else { return };
        change(consumer);
        if consumer.unacked == 0
            && self.single.as_ref().is_some_and(|it| it.active == Some(key) && it.successor.is_some())
        {
            self.choose_active();
        }
        self.take_place(key);
    }

    pub fn is_waiting(&self) -> bool {
        !self.turns.is_empty()
    }

    /// The priority of the consumer whose turn is next.
    pub fn first_priority(&self) -> Option<i64> {
        self.turns.first_key_value().map(|((rank, _), _)| !rank)
    }

    /// Serves the next consumer. `serve` is told whether no other of its priority waits, so that it may fill up.
    pub fn take_turn(&mut self, serve: impl FnOnce(ConsumerKey, &mut Consumer, bool)) {
        let Some(((rank, _), key)) = self.turns.pop_first() else { return };
        let is_alone = self.turns.first_key_value().is_none_or(|((next, _), _)| *next != rank);
        self.update(key, |consumer| {
            consumer.turn_number = None;
            serve(key, consumer, is_alone);
        });
    }

    /// Gives a consumer the last turn if it has gained room, and takes its turn away if it has lost room.
    fn take_place(&mut self, key: ConsumerKey) {
        let Some(consumer) = self.all.get_mut(&key) else { return };
        let is_due = consumer.has_room()
            && self.single.as_ref().is_none_or(|it| it.active == Some(key) && it.successor.is_none());
        if is_due && consumer.turn_number.is_none() {
            self.last_turn_number += 1;
            consumer.turn_number = Some(self.last_turn_number);
            self.turns.insert((!consumer.priority, self.last_turn_number), key);
        } else if let Some(turn_number) = consumer.turn_number.take_if(|_| !is_due) {
            self.turns.remove(&(!consumer.priority, turn_number));
        }
    }

    fn choose_active(&mut self) {
        let Some(single) = &mut self.single else { return };
        let rank = |it: &Consumer| (single.uses_priority.then_some(it.priority), Reverse(it.arrival));
        let best = self.all.iter().max_by_key(|(_, consumer)| rank(consumer)).map(|(key, _)| *key);
        let before = single.active;
        let is_busy = before.and_then(|key| self.all.get(&key)).is_some_and(|active| active.unacked > 0);
        (single.active, single.successor) = if is_busy && best != before { (before, best) } else { (best, None) };
        if single.active != before {
            single.untold.extend(before.into_iter().chain(single.active));
        }
        [before, best].into_iter().flatten().for_each(|key| self.take_place(key));
    }
}
