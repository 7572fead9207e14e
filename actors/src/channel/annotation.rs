//! Adds annotations to a delivery's message. A stored message never changes, so an amended copy takes its place.

use super::submission::{Held, Unacked};
use super::{Channel, State};
use crate::queue::{Body, BodyReader};
use crate::runtime::Budget;
use crate::shared::content::parse;
use lockstep_protocol::ChannelKey;
use lockstep_protocol::archive::Cursor;
use lockstep_protocol::log::put_amendment;
use lockstep_protocol::machine::Machine;
use lockstep_protocol::wire::amqp10::{Value, annotated};

const UNAPPLIED_BYTES_MAX: usize = 1 << 20;

impl Channel {
    /// Returns `None` if there is nothing to amend: the delivery is a stream's, or has gone back to its queue.
    pub(super) async fn annotate(&mut self, tag: u64, annotations: &[u8]) -> Option<()> {
        let (&Unacked::Held(Held { epoch, number }), State::Open) = (self.unacked.get(tag)?, &self.state) else {
            return None;
        };
        let (replica, key) =
            (self.client.replica.clone(), ChannelKey { node: self.client.context.id, id: self.outlet.channel_id });
        // One disposition may name any number of large messages.
        self.submission.submit(&self.client, 0);
        // The publishers' budget will not do, since requests that wait behind this one hold some of it.
        let unapplied =
            self.submission.unapplied_amendments.get_or_insert_with(|| Budget::new(UNAPPLIED_BYTES_MAX)).clone();
        unapplied.wait_for_room().await;
        let (queue, message) =
            replica.inspect(move |machine: &Machine| machine.host()?.held(key, epoch, number)).await??;
        let mut bodies = BodyReader::new(replica.clone());
        let stored = loop {
            match bodies.get(message) {
                Body::Stored(stored) => break stored,
                Body::OnDisk if replica.is_serving() => {
                    let load = bodies.load(queue, [message].into_iter());
                    bodies.loaded = load.await;
                }
                Body::OnDisk | Body::Collected => return None,
            }
        };
        let amended = annotated(&parse(&stored), Value::read(&mut Cursor(annotations)).ok()?);
        let warn = |cause: &_| tracing::warn!("dropping annotations of {}: {cause}", self.client.describe());
        let amended = amended.inspect_err(warn).ok()?;
        let mut record = Vec::new();
        put_amendment(&mut record, epoch, number, &amended);
        self.submission.guard(unapplied.take(record.len()));
        self.submission.charge(replica.publish_budget.take(record.len()));
        self.submission.publishes(record);
        Some(())
    }
}
