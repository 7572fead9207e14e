//! A consumer at a plain AMQP 0-9-1 source, whose prefetch follows the size of its messages.
//!
//! Such a source has to be read all the time, since RabbitMQ drops a client that it cannot write to. Only the
//! prefetch then bounds what a link holds. A consumer's prefetch is fixed, so changing it takes a new consumer.

use super::plan::Source;
use crate::client::Client;
use lockstep_protocol::Name;
use lockstep_protocol::wire::amqp091::Method;

/// The prefetch to use until the size of the messages is known.
const FIRST_PREFETCH: u16 = 16;
const HELD_BYTES: usize = 64 << 20;

pub(super) struct Consumer {
    pub prefetch: u16,
    prefetch_max: u16,
    /// Each replacement has a tag of its own.
    generation: u64,
    /// How many messages had come before this consumer began.
    began_after: u64,
}

impl Consumer {
    pub fn new(prefetch_max: u16) -> Self {
        let prefetch = if prefetch_max / 4 > FIRST_PREFETCH { FIRST_PREFETCH } else { prefetch_max };
        Self { prefetch, prefetch_max, generation: 0, began_after: 0 }
    }

    pub fn start(&mut self, client: &mut Client, source: &Source, received: u64) {
        (self.generation, self.began_after) = (self.generation + 1, received);
        let ([no_local, no_ack, exclusive, no_wait], queue) = ([false; 4], source.queue.name.clone());
        let (consumer_tag, arguments) = (self.tag(), source.consumer_arguments.clone());
        client.send(&Method::BasicQos { prefetch_size: 0, prefetch_count: self.prefetch, global: false });
        client.send(&Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments });
    }

    pub fn cancellation(&self) -> Method {
        Method::BasicCancel { consumer_tag: self.tag(), no_wait: false }
    }

    /// Whether the consumer has no credit, so that a replacement cannot take turns with it and reorder messages.
    /// Its own predecessor also has to hold nothing by then, so that prefetch windows do not pile up.
    pub fn is_replaceable(&self, acknowledged: u64, received: u64) -> bool {
        acknowledged >= self.began_after && received - acknowledged >= self.prefetch.into()
    }

    /// Replaces the consumer if its prefetch does not fit the size of the messages.
    /// The old one is cancelled second, since an auto-delete queue goes with its last consumer.
    pub fn fit(&mut self, client: &mut Client, source: &Source, received: u64, message_bytes: usize) {
        let fitting = (HELD_BYTES / message_bytes.max(1)).clamp(1, self.prefetch_max.into()) as u16;
        if fitting / 2 >= self.prefetch || self.prefetch / 2 >= fitting {
            let cancellation = self.cancellation();
            self.prefetch = fitting.min(self.prefetch_max - self.prefetch).max(1);
            self.start(client, source, received);
            client.send(&cancellation);
        }
    }

    fn tag(&self) -> Name {
        format!("lockstep-link-{}", self.generation).into()
    }
}
