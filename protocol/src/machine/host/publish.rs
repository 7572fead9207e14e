//! Routing a message, putting it into queues, and doing so for a whole transaction at once.

use super::{Caller, VirtualHost};
use crate::log::{ChannelCommand, Command, Message, MessageRef, Publish, Record, Records};
use crate::machine::{Answer, Effect, Step};
use crate::{Code, Fault, QueueId};
use bytes::Bytes;

/// The queues of the last message, which the next one usually shares.
#[derive(Default)]
pub(super) struct Route<'a> {
    /// The exchange and key that led to `queues`, if nothing else had a say.
    address: Option<(&'a [u8], &'a [u8])>,
    pub queues: Vec<QueueId>,
}

impl Route<'_> {
    /// To be called whenever the topology may have changed.
    pub fn forget(&mut self) {
        self.address = None;
    }
}

impl VirtualHost {
    pub(super) fn publish<'a>(
        &mut self,
        caller: Caller,
        publish: &Publish<'a>,
        route: &mut Route<'a>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        self.route(&publish.message, route)?;
        self.enqueue(publish.reference(step.index), &route.queues);
        if route.queues.is_empty() && publish.mandatory && step.effects.concerns(caller.channel.node) {
            step.send(caller.channel, Effect::Returned(Bytes::copy_from_slice(publish.stored)));
        }
        if caller.confirms {
            step.send(caller.channel, Effect::Confirmed(1));
        }
        Ok(())
    }

    pub(super) fn route<'a>(&self, message: &Message<'a>, route: &mut Route<'a>) -> Result<(), Fault> {
        let address = Some((message.exchange, message.routing_key));
        if route.address == address {
            return Ok(());
        }
        route.queues.clear();
        route.address = address;
        if message.exchange.is_empty() {
            route.queues.extend(self.queue_ids.get(message.routing_key));
            return Ok(());
        }
        let exchange = self.exchange(message.exchange).inspect_err(|_| route.forget())?;
        if exchange.reads_headers() {
            route.forget();
        }
        exchange.route(message, &mut route.queues);
        route.queues.sort_unstable();
        route.queues.dedup();
        Ok(())
    }

    pub(super) fn enqueue(&mut self, message: MessageRef, queues: &[QueueId]) {
        for &id in queues {
            let Some(queue) = self.queues.get_mut(id) else { continue };
            queue.ready.push(message);
            if queue.consumers.is_waiting() {
                self.stir(id);
            }
        }
    }

    /// Finds every reason to refuse before it changes anything.
    pub(super) fn commit(&mut self, caller: Caller, records: Records, step: &mut Step) -> Result<(), Fault> {
        let (mut route, mut stale) = (Route::default(), 0);
        for record in records.clone() {
            match record? {
                Record::Publish(publish) => self.route(&publish.message, &mut route)?,
                Record::Command(Command::Channel(ChannelCommand::Settle(settlement))) => {
                    stale += self.stale_in(caller.channel, &settlement);
                }
                _ => return Err(Code::InternalError.because("a transaction holds only publishes and settlements")),
            }
        }
        if stale > 0 {
            self.count_stale(caller.channel, stale, step);
            return Err(Code::PreconditionFailed.because(
                "the transaction settles deliveries that were taken back while this node was cut off; none of it was applied",
            ));
        }
        for record in records.flatten() {
            match record {
                Record::Publish(publish) => self.publish(caller, &publish, &mut route, step)?,
                Record::Command(Command::Channel(ChannelCommand::Settle(settlement))) => {
                    self.settle(caller.channel, &settlement, step);
                }
                _ => {}
            }
        }
        step.send(caller.channel, Effect::Answered(Answer::Done));
        Ok(())
    }
}
