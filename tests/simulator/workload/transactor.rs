//! Gets messages, and then acks them and publishes others in one transaction.

use super::history::{Fate, Order, Receipt};
use super::topology::Queue;
use super::{Role, Stage, topology};
use crate::client::Event;
use lockstep_protocol::wire::amqp091::Method;

pub struct Transactor {
    stream: usize,
    queue: &'static Queue,
    held: Vec<(u64, Receipt)>,
    /// Those of the commit that is awaited.
    published: Vec<usize>,
    is_waiting: bool,
    order: Order,
}

impl Transactor {
    pub fn begin(stage: &mut Stage) -> Box<dyn Role> {
        stage.client.send(Method::TxSelect);
        let (stream, queue) = (stage.history.new_stream(), topology::any_to_consume(stage.random));
        Box::new(Self {
            stream,
            queue,
            held: Vec::new(),
            published: Vec::new(),
            is_waiting: true,
            order: Order::default(),
        })
    }

    fn transact(&mut self, stage: &mut Stage) {
        self.held.iter().for_each(|(tag, _)| stage.client.ack(*tag));
        let published: Vec<_> = (0..stage.random.usize(1..5)).map(|_| stage.publish(self.stream)).collect();
        if stage.random.u8(..5) == 0 {
            for id in published {
                stage.history.decide(id, Fate::Refused);
            }
            stage.client.send(Method::TxRollback);
        } else {
            stage.history.transact(published.clone(), self.held.drain(..).map(|(_, receipt)| receipt).collect());
            self.published = published;
            stage.client.send(Method::TxCommit);
        }
    }
}

impl Role for Transactor {
    fn act(&mut self, stage: &mut Stage) {
        if self.is_waiting || stage.is_winding_down && self.held.is_empty() || stage.random.u8(..3) > 0 {
            return;
        }
        self.is_waiting = true;
        match stage.is_winding_down || stage.random.bool() {
            true => self.transact(stage),
            false => stage.client.send(Method::BasicGet { queue: self.queue.name.into(), no_ack: false }),
        }
    }

    fn hear(&mut self, event: Event, stage: &mut Stage) {
        self.is_waiting = false;
        match event {
            Event::Delivery(delivery) => {
                self.held.push((delivery.tag, stage.history.delivered(self.queue, &delivery, &mut self.order)));
            }
            Event::Method(Method::TxCommitOk) => {
                self.published.drain(..).for_each(|id| stage.history.decide(id, Fate::Confirmed))
            }
            Event::Method(Method::TxSelectOk | Method::TxRollbackOk | Method::BasicGetEmpty) => {}
            Event::Method(Method::ChannelClose { code: 406, text, .. })
                if ["none of it was applied", "the plugin 'detour' failed"]
                    .iter()
                    .any(|it| text.to_text().contains(it)) =>
            {
                self.published.drain(..).for_each(|id| stage.history.decide(id, Fate::Refused));
                stage.hangs_up = true;
            }
            other => panic!("a transactor met {other:?}"),
        }
    }

    fn is_at_rest(&self) -> bool {
        !self.is_waiting && self.held.is_empty()
    }
}
