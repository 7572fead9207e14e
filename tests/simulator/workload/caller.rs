//! Uses what leaves no message behind: direct replies to itself, and queues that expire.

use super::{Role, Stage};
use crate::client::{Event, consume, declare};
use lockstep_protocol::message::{Properties, Property, REPLY_QUEUE, Table};
use lockstep_protocol::wire::amqp091::Method;

/// A fault that holds up a get for longer makes it fail.
const EXPIRES_MILLIS: i64 = 800;

pub struct Caller {
    queue: String,
    /// How many replies and confirms the broker still owes.
    owed: u64,
    last_confirm: u64,
}

impl Caller {
    pub fn begin(stage: &mut Stage) -> Box<dyn Role> {
        stage.client.send(Method::ConfirmSelect { no_wait: true });
        stage.client.send(consume(std::str::from_utf8(REPLY_QUEUE).unwrap(), true));
        Box::new(Self { queue: format!("calls-{}", stage.history.new_stream()), owed: 1, last_confirm: 0 })
    }
}

impl Role for Caller {
    fn act(&mut self, stage: &mut Stage) {
        if self.owed == 0 && !stage.is_winding_down && stage.random.u8(..20) == 0 {
            stage.client.send(declare(&self.queue, false, Table::default().with_integer("x-expires", EXPIRES_MILLIS)));
            stage.client.publish_with(
                "",
                &self.queue,
                &Properties::default().with(Property::ReplyTo, Some(REPLY_QUEUE)),
                b"call",
            );
            stage.client.send(Method::BasicGet { queue: self.queue.as_str().into(), no_ack: true });
            self.owed = 3;
        }
    }

    fn hear(&mut self, event: Event, stage: &mut Stage) {
        self.owed -= match event {
            Event::Delivery(call) if call.was_got => {
                let address = Properties::parse(&call.content.properties).unwrap().get(Property::ReplyTo).unwrap();
                stage.client.publish("", std::str::from_utf8(address).unwrap(), "reply");
                self.owed += 2;
                1
            }
            Event::Delivery(reply) => {
                assert_eq!(reply.text(), "reply");
                1
            }
            Event::Method(Method::BasicAck { tag, .. }) => tag - std::mem::replace(&mut self.last_confirm, tag),
            Event::Method(Method::BasicNack { tag, .. }) if stage.history.has_plugins => {
                tag - std::mem::replace(&mut self.last_confirm, tag)
            }
            Event::Method(Method::BasicConsumeOk { .. } | Method::QueueDeclareOk { .. } | Method::BasicGetEmpty) => 1,
            Event::Method(Method::ChannelClose { code: 404, .. }) => return stage.hangs_up = true,
            other => panic!("a caller met {other:?}"),
        };
    }

    fn is_at_rest(&self) -> bool {
        self.owed == 0
    }
}
