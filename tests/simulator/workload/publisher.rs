//! Publishes without waiting, and expects one outcome for each, in order.

use super::history::Fate;
use super::{Role, Stage};
use crate::client::Event;
use lockstep_protocol::wire::amqp091::Method;
use std::collections::VecDeque;

pub struct Publisher {
    stream: usize,
    window: usize,
    unconfirmed: VecDeque<usize>,
    last_tag: u64,
}

impl Publisher {
    pub fn begin(stage: &mut Stage) -> Box<dyn Role> {
        stage.client.send(Method::ConfirmSelect { no_wait: true });
        let (stream, window) = (stage.history.new_stream(), stage.random.usize(1..30));
        Box::new(Self { stream, window, unconfirmed: VecDeque::new(), last_tag: 0 })
    }

    fn settle(&mut self, tag: u64, multiple: bool, fate: Fate, stage: &mut Stage) {
        assert!(
            tag == self.last_tag + 1 || multiple && tag > self.last_tag,
            "confirm {tag} came after {}",
            self.last_tag
        );
        for _ in self.last_tag..tag {
            let id = self.unconfirmed.pop_front().expect("no more is confirmed than was published");
            stage.history.decide(id, fate);
            if fate == Fate::Refused {
                stage.history.nacked(id);
            }
        }
        self.last_tag = tag;
    }
}

impl Role for Publisher {
    fn act(&mut self, stage: &mut Stage) {
        if stage.is_winding_down || stage.random.u8(..5) > 0 {
            return;
        }
        for _ in 0..stage.random.usize(1..5).min(self.window - self.unconfirmed.len()) {
            self.unconfirmed.push_back(stage.publish(self.stream));
        }
        stage.hangs_up = stage.random.u8(..) == 0;
    }

    fn hear(&mut self, event: Event, stage: &mut Stage) {
        match event {
            Event::Method(Method::BasicAck { tag, multiple }) => self.settle(tag, multiple, Fate::Confirmed, stage),
            Event::Method(Method::BasicNack { tag, multiple, .. }) => self.settle(tag, multiple, Fate::Refused, stage),
            other => panic!("a publisher met {other:?}"),
        }
    }

    fn is_at_rest(&self) -> bool {
        self.unconfirmed.is_empty()
    }
}
