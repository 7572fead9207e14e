//! Subscribes or gets, holds messages for a while, and lets go of them in every way there is.

use super::history::{Order, Receipt};
use super::topology::Queue;
use super::{Role, Stage, topology};
use crate::client::{Event, close, consume};
use crate::world::traces::Tag;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::Method;
use std::collections::BTreeMap;

pub struct Consumer {
    queue: &'static Queue,
    state: State,
    held: BTreeMap<u64, Receipt>,
    /// Those that the reply to a close will vouch for.
    acked: Vec<(Receipt, Tag)>,
    last_tag: u64,
    order: Order,
    /// One step in this many, it does something.
    laziness: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Subscribed,
    Idle,
    Asking,
    Closing,
}

impl Consumer {
    pub fn begin(stage: &mut Stage) -> Box<dyn Role> {
        let (queue, mut state) = (topology::any_to_consume(stage.random), State::Idle);
        if queue.is_lossy || stage.random.u8(..4) > 0 {
            let (prefetch_count, global) = ([0, 1, 3, 40][stage.random.usize(..4)], stage.random.bool());
            stage.client.send(Method::BasicQos { prefetch_size: 0, prefetch_count, global });
            let mut subscribe = consume(queue.name, queue.is_lossy);
            if let Method::BasicConsume { exclusive, arguments, .. } = &mut subscribe {
                *exclusive = stage.random.u8(..8) == 0;
                *arguments = Table::default().with_integer("x-priority", stage.random.i64(0..2));
            }
            stage.client.send(subscribe);
            state = State::Asking;
        }
        let (held, acked, order) = Default::default();
        Box::new(Self { queue, state, held, acked, last_tag: 0, order, laziness: [1, 4, 30][stage.random.usize(..3)] })
    }

    fn settle_some(&mut self, stage: &mut Stage) {
        let Some(&tag) = stage.random.choice(self.held.keys()) else { return };
        let (multiple, choice) = (stage.random.u8(..4) == 0, stage.random.u8(..8));
        let first = if multiple { 0 } else { tag };
        for (tag, receipt) in self.held.extract_if(first..=tag, |_, _| true) {
            let tag = (stage.client.address(), tag);
            if choice > 2 {
                self.acked.push((receipt, tag));
            }
            if choice > 2 || choice == 0 && !self.queue.has_dead_letters {
                stage.history.tries_to_remove(receipt.0, tag);
            }
        }
        stage.client.send(match choice {
            0..=2 => Method::BasicNack { tag, multiple, requeue: choice > 0 },
            _ => Method::BasicAck { tag, multiple },
        });
    }

    fn ask(&mut self, method: Method, stage: &mut Stage) {
        stage.client.send(method);
        self.state = State::Asking;
    }
}

impl Role for Consumer {
    fn act(&mut self, stage: &mut Stage) {
        if self.state == State::Closing {
            return;
        }
        let cancel = Method::BasicCancel { consumer_tag: self.queue.name.into(), no_wait: false };
        if stage.is_winding_down {
            match self.state {
                State::Subscribed => self.ask(cancel, stage),
                _ => (0..self.held.len()).for_each(|_| self.settle_some(stage)),
            }
            return;
        }
        match (stage.random.u8(..), self.state) {
            (0, _) => stage.hangs_up = true,
            (1..=2, _) => {
                self.settle_some(stage);
                stage.client.send(close());
                self.state = State::Closing;
            }
            (3, State::Subscribed) => self.ask(cancel, stage),
            (4..60, State::Idle) if !self.queue.is_lossy => {
                self.ask(Method::BasicGet { queue: self.queue.name.into(), no_ack: false }, stage);
            }
            _ if stage.random.u8(..self.laziness) == 0 => self.settle_some(stage),
            _ => {}
        }
    }

    fn hear(&mut self, event: Event, stage: &mut Stage) {
        let next = match event {
            Event::Delivery(delivery) => {
                self.last_tag += 1;
                assert_eq!(delivery.tag, self.last_tag);
                let receipt = stage.history.delivered(self.queue, &delivery, &mut self.order);
                if !self.queue.is_lossy {
                    self.held.insert(delivery.tag, receipt);
                }
                delivery.was_got.then_some(State::Idle)
            }
            Event::Method(Method::BasicConsumeOk { .. }) => Some(State::Subscribed),
            Event::Method(Method::BasicGetEmpty | Method::BasicCancelOk { .. }) => Some(State::Idle),
            Event::Method(Method::BasicQosOk) => None,
            // It has timed out, or another has taken the queue for itself while this node was cut off.
            Event::Method(Method::BasicCancel { .. }) => (self.state == State::Subscribed).then_some(State::Idle),
            Event::Method(Method::ChannelClose { code: 403, .. }) => return stage.hangs_up = true,
            Event::Method(Method::ChannelCloseOk) => {
                self.acked.drain(..).for_each(|(receipt, tag)| stage.history.acked(receipt, tag));
                stage.hangs_up = true;
                None
            }
            other => panic!("a consumer met {other:?}"),
        };
        self.state = next.filter(|_| self.state != State::Closing).unwrap_or(self.state);
    }

    fn is_at_rest(&self) -> bool {
        self.state == State::Idle && self.held.is_empty()
    }

    fn is_subscribed(&self) -> bool {
        self.state == State::Subscribed
    }
}
