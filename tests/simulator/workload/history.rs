//! All that the clients sent and saw, and the promises that it is held to.

use super::topology::{DEAD, PRIORITIES, Queue, ROUTES, Route};
use super::{Stage, topology};
use crate::client::Delivery;
use crate::world::traces::{Tag, Traces};
use lockstep_protocol::message::{Properties, Property};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

/// A message, by its place in [`History::sent`], in one of its queues.
pub type Copy = (usize, &'static str);

/// One delivery of a copy, by its `x-delivery-count`. Where there is none, every redelivery counts as 1.
pub type Receipt = (Copy, i64);

#[derive(Default)]
pub struct History {
    /// A fault in a plugin refuses whatever was being shown to it.
    pub has_plugins: bool,
    sent: Vec<Sent>,
    copies: BTreeMap<Copy, Trail>,
    transactions: Vec<Transaction>,
    streams: usize,
    trace: DefaultHasher,
}

struct Sent {
    /// The channel on which it was published.
    stream: usize,
    route: &'static Route,
    padding: usize,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Unknown,
    Confirmed,
    Refused,
}

#[derive(Default)]
struct Trail {
    /// The `x-delivery-count` of each delivery.
    counts: BTreeSet<i64>,
    /// Each time that a client has tried to ack or discard it.
    removals: Vec<Tag>,
    /// A transaction that acked it was applied.
    is_transacted: bool,
    /// The deliveries whose acks the broker is known to have received.
    acked: Vec<(i64, Tag)>,
    is_left: bool,
}

impl Trail {
    fn outlived(&self, count: i64) -> bool {
        self.is_left || self.counts.last() > Some(&count)
    }
}

struct Transaction {
    published: Vec<usize>,
    acked: Vec<Receipt>,
}

/// The last fresh message of each publisher and priority that one reader got from each queue.
#[derive(Default)]
pub struct Order(BTreeMap<(usize, &'static str, usize), usize>);

impl Stage<'_> {
    pub fn publish(&mut self, stream: usize) -> usize {
        let route = &ROUTES[self.random.usize(..ROUTES.len())];
        let longest = [10, 10, 300, 300, 300, 6000][self.random.usize(..6)];
        let (id, padding) = (self.history.sent.len(), self.random.usize(..longest));
        self.history.sent.push(Sent { stream, route, padding, fate: Fate::Unknown });
        let (priority, name) = ([(id % PRIORITIES) as u8], message_id(id));
        let properties = Properties::default()
            .with(Property::Priority, Some(&priority))
            .with(Property::MessageId, Some(name.as_bytes()));
        self.client.publish_with(route.exchange, route.key, &properties, &body(id, padding));
        id
    }
}

fn message_id(id: usize) -> String {
    format!("m{id}")
}

fn body(id: usize, padding: usize) -> Vec<u8> {
    let mut body = format!("{id} ").into_bytes();
    body.extend((0..padding).map(|position| (id + position) as u8));
    body
}

impl History {
    pub fn new_stream(&mut self) -> usize {
        self.streams += 1;
        self.streams
    }

    pub fn confirmed(&self) -> usize {
        self.sent.iter().filter(|sent| sent.fate == Fate::Confirmed).count()
    }

    pub fn decide(&mut self, id: usize, fate: Fate) {
        (id, fate == Fate::Confirmed).hash(&mut self.trace);
        assert_eq!(std::mem::replace(&mut self.sent[id].fate, fate), Fate::Unknown, "message {id} had two outcomes");
    }

    pub fn nacked(&self, id: usize) {
        assert!(
            self.has_plugins || self.sent[id].route.queues.iter().any(|queue| topology::queue(queue).may_refuse),
            "message {id} was nacked"
        );
    }

    /// The commit has been sent.
    pub fn transact(&mut self, published: Vec<usize>, acked: Vec<Receipt>) {
        self.transactions.push(Transaction { published, acked });
    }

    pub fn tries_to_remove(&mut self, copy: Copy, tag: Tag) {
        self.trail(copy).removals.push(tag);
    }

    pub fn acked(&mut self, (copy, count): Receipt, tag: Tag) {
        self.trail(copy).acked.push((count, tag));
    }

    fn trail(&mut self, copy: Copy) -> &mut Trail {
        self.copies.entry(copy).or_default()
    }

    fn identify(&mut self, queue: &'static str, delivery: &Delivery) -> Copy {
        let digits = delivery.content.body.split(|byte| *byte == b' ').next().unwrap();
        let id = String::from_utf8_lossy(digits).parse::<usize>().ok();
        let id =
            id.filter(|id| self.sent.get(*id).is_some_and(|sent| delivery.content.body == body(*id, sent.padding)));
        let id = id.unwrap_or_else(|| panic!("'{queue}' delivered a message that nobody sent"));
        assert!(self.sent[id].route.queues.contains(&queue), "message {id} strayed into '{queue}'");
        (id, queue, delivery.tag).hash(&mut self.trace);
        (id, queue)
    }

    pub fn delivered(&mut self, queue: &Queue, delivery: &Delivery, order: &mut Order) -> Receipt {
        let copy = self.identify(queue.name, delivery);
        let shown = delivery.header("x-delivery-count").map_or(0, |count| count.as_integer().unwrap());
        let count = if queue.is_hasty { delivery.redelivered.into() } else { shown };
        assert_eq!(delivery.redelivered, count > 0, "{copy:?} has the wrong redelivered flag");
        let is_new = self.trail(copy).counts.insert(count);
        assert!(is_new || queue.is_hasty && count > 0, "{copy:?} was delivered twice with the count {count}");
        if count == 0 {
            self.check_order(copy, order);
        }
        (copy, count)
    }

    fn check_order(&self, copy @ (id, queue): Copy, order: &mut Order) {
        let last = order.0.insert((self.sent[id].stream, queue, id % topology::queue(queue).levels), id);
        assert!(last < Some(id), "{copy:?} came after message {last:?}, which was published later");
    }

    /// Takes in what was left in a queue at the end.
    pub fn drained(&mut self, queue: &Queue, deliveries: &[Delivery]) {
        let mut order = Order::default();
        for delivery in deliveries {
            let copy = if queue.name == DEAD {
                let origin = delivery.header("x-first-death-queue").and_then(|queue| queue.as_string()).unwrap();
                self.identify(topology::queue(std::str::from_utf8(origin).unwrap()).name, delivery)
            } else {
                let (copy, _) = self.delivered(queue, delivery, &mut Order::default());
                self.check_order(copy, &mut order);
                copy
            };
            assert!(!std::mem::replace(&mut self.trail(copy).is_left, true), "{copy:?} was there twice");
        }
    }

    pub fn judge(&mut self, traces: &Traces) {
        let seen: BTreeSet<_> = self.copies.keys().map(|(id, _)| *id).collect();
        // A delivery ahead of the sync does not show that the publish outlived a crash, unless it was a transaction's.
        let is_proof = |((_, queue), trail): &(&Copy, &Trail)| trail.is_left || !topology::queue(queue).is_hasty;
        let mut applied: BTreeSet<_> = self.copies.iter().filter(is_proof).map(|((id, _), _)| *id).collect();
        for (id, sent) in self.sent.iter().enumerate() {
            match sent.fate {
                Fate::Confirmed => _ = applied.insert(id),
                Fate::Refused => {
                    assert!(!seen.contains(&id), "message {id} was refused or rolled back, and arrived")
                }
                Fate::Unknown => {}
            }
        }
        for Transaction { published, acked } in std::mem::take(&mut self.transactions) {
            if published.iter().any(|id| applied.contains(id) || seen.contains(id)) {
                applied.extend(published);
                for (copy, count) in acked {
                    assert!(!self.trail(copy).outlived(count), "a torn transaction: {copy:?} was not settled");
                    self.trail(copy).is_transacted = true;
                }
            }
        }
        // What a channel publishes arrives without gaps, so a message vouches for those before it.
        let last_applied: BTreeMap<_, _> = applied.iter().map(|id| (self.sent[*id].stream, *id)).collect();
        for (id, sent) in self.sent.iter().enumerate() {
            // The client may have gone before it heard that a plugin's fault had refused it.
            let may_be_refused = sent.fate == Fate::Refused || traces.was_nacked(&message_id(id));
            let is_due = !may_be_refused && last_applied.get(&sent.stream) >= Some(&id);
            let is_owed = |queue: &Queue| is_due && !queue.is_lossy && (!queue.may_refuse || applied.contains(&id));
            for queue in sent.route.queues.iter().filter(|queue| is_owed(topology::queue(queue))) {
                let is_accounted_for = self.copies.get(&(id, *queue)).is_some_and(|trail| {
                    // A stale settlement removes nothing.
                    trail.is_left
                        || trail.is_transacted
                        || trail.removals.iter().any(|tag| traces.was_stale(*tag) == Some(false))
                });
                assert!(
                    is_accounted_for,
                    "message {id} ({:?}) is gone from '{queue}', and no client settled it",
                    sent.fate
                );
            }
        }
        for (copy, trail) in &self.copies {
            for &(count, tag) in trail.acked.iter().filter(|(count, _)| trail.outlived(*count)) {
                assert_eq!(traces.was_stale(tag), Some(true), "{copy:?} came back after an ack of delivery {count}");
            }
        }
    }

    pub fn summary(&self) -> String {
        let deliveries: usize = self.copies.values().map(|trail| trail.counts.len()).sum();
        format!("{} confirms and {deliveries} deliveries, with the hash {:x}", self.confirmed(), self.trace.finish())
    }
}
