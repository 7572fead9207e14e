//! Which queues a message goes to.

use super::exchange::Routed;
use super::{Steps, Topology};
use crate::checkpoint::Target;
use crate::limits::ROUTING_STEPS_MAX;
use crate::log::Publish;
use crate::machine::Step;
use crate::machine::queue::{Offer, Queues};
use crate::message::Message;
use crate::{Cause, Fault, LogTime, Name, NodeId, QueueId};
use std::collections::BTreeSet;

/// The steps of a direct exchange, which a message's bytes pay for. Each further step is a unit of work.
const USUAL_STEPS: u64 = 17;

/// The queues of the last message, which the next one usually shares.
pub struct Route<'a> {
    /// The exchange and key that led to `queues`, if nothing else had a say.
    address: Option<(&'a [u8], &'a [u8])>,
    pub queues: Vec<QueueId>,
    /// Whether the exchange that the client named is an `x-delayed-message` one.
    delays: bool,
    /// The queues to which the route leads through a delaying exchange.
    pub behind_delays: BTreeSet<QueueId>,
    /// The `x-recent-history` exchanges on the route.
    pub histories: Vec<Name>,
    /// The publisher's node, and the index of the entry.
    origin: (NodeId, u64),
    steps: Steps,
    version: u32,
    /// The first exchange of a plugin's type on the route, if the queues had not been chosen outside the machine.
    pub unasked: Option<Name>,
}

pub(super) fn is_consumed_on(queues: &Queues, node: NodeId, target: &Target) -> bool {
    matches!(target, Target::Queue(id) if queues.get(*id).is_some_and(|queue| queue.is_consumed_on(node)))
}

pub(super) fn keys_of<'a>(message: &Message<'a>) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    std::iter::once(message.routing_key).chain(message.copy_keys("CC")).chain(message.copy_keys("BCC"))
}

/// The error text for a message that has to reach a queue and cannot.
pub fn no_route(message: &Message) -> String {
    let [exchange, key] = [message.exchange, message.routing_key].map(Name::from);
    if exchange.is_empty() {
        format!("no queue '{key}'")
    } else {
        format!("exchange '{exchange}' routes the key '{key}' to no queue")
    }
}

impl Route<'_> {
    pub fn new(step: &Step) -> Self {
        let steps = Steps { taken: 0, is_limited: step.is_bounded };
        let (address, queues, delays, behind_delays, histories) = Default::default();
        let (origin, version) = ((step.node, step.index), step.version);
        Self { address, queues, delays, behind_delays, histories, origin, steps, version, unasked: None }
    }

    /// Returns the steps that routing has taken, and resets them.
    #[inline]
    pub fn take_steps(&mut self) -> u64 {
        std::mem::take(&mut self.steps.taken)
    }

    #[inline]
    pub fn take_cost(&mut self) -> u64 {
        self.take_steps().saturating_sub(USUAL_STEPS)
    }

    fn check_steps(&self) -> Result<(), Fault> {
        let cause = || format!("routing the message takes more than the limit of {ROUTING_STEPS_MAX} steps");
        if self.steps.are_spent() { Err(Cause::PreconditionFailed.because(cause())) } else { Ok(()) }
    }
    /// Whether the message waits in its exchange, to be routed afresh when it is due.
    #[inline]
    pub fn keeps(&self, offer: &Offer, now: LogTime) -> bool {
        self.delays && offer.arrival.due > now
    }

    /// Forgets the last route. Call it whenever the topology may have changed.
    pub fn forget(&mut self) {
        self.address = None;
    }
}

impl Topology {
    #[inline]
    pub fn route_publish<'a>(
        &self,
        queues: &Queues,
        publish: &Publish<'a>,
        route: &mut Route<'a>,
    ) -> Result<(), Fault> {
        let message = &publish.message;
        if route.address == Some((message.exchange, message.routing_key))
            && !message.has_copies()
            && publish.chosen.is_none()
        {
            return Ok(());
        }
        let exchange = (!message.exchange.is_empty()).then(|| self.exchange(message.exchange)).transpose()?;
        route.delays = exchange.is_some_and(|exchange| exchange.delays());
        let name = || Name::from(message.exchange);
        if exchange.is_some_and(|exchange| exchange.definition.internal) {
            return Err(Cause::AccessRefused.because(format!("cannot publish to internal exchange '{}'", name())));
        }
        if route.version >= 2 || exchange.is_none_or(|exchange| !exchange.is_plugin_type()) {
            self.route(queues, publish, route);
            return route.unasked.as_ref().map_or_else(|| route.check_steps(), |name| Err(self.lacks_plugin(name)));
        }
        // In version 1 a plugin chose only among its own exchange's queues.
        let chosen = publish.chosen.ok_or_else(|| self.lacks_plugin(&name()))?;
        route.queues.clear();
        route.histories.clear();
        route.queues.extend(chosen.filter_map(|name| queues.id_of(name)));
        if route.queues.is_empty() {
            // The message matches nothing here, and so goes on to the alternate exchange.
            self.route(queues, publish, route);
        }
        route.forget();
        route.check_steps()
    }

    fn lacks_plugin(&self, name: &Name) -> Fault {
        let kind = self.exchange_definition(name).map(|definition| definition.kind.clone()).unwrap_or_default();
        Cause::PreconditionFailed
            .because(format!("exchange '{name}' is of type '{kind}', for which this node has no plugin"))
    }

    /// Finds a message's queues. Each exchange is passed once, so bindings may form cycles.
    /// A missing exchange leads nowhere, and so does a route that takes too many steps.
    pub fn route<'a>(&self, queues: &Queues, publish: &Publish<'a>, route: &mut Route<'a>) {
        let (message, (node, index)) = (&publish.message, route.origin);
        // The message's place in the log stands in for a random number, since every replica has to draw the same.
        let seed = index << 32 ^ u64::from(publish.offset);
        let is_local = |target: &Target| is_consumed_on(queues, node, target);
        let mut copies = Vec::new();
        if message.has_copies() {
            copies.extend(keys_of(message).skip(1));
        }
        copies.sort_unstable();
        copies.dedup();
        route.steps.taken = 0;
        let routed = Routed { message, fields: (route.version >= 2).then(Default::default) };
        let keys = || std::iter::once(message.routing_key).chain(copies.iter().copied());
        route.address = copies.is_empty().then_some((message.exchange, message.routing_key));
        route.queues.clear();
        route.behind_delays.clear();
        route.unasked = None;
        route.histories.clear();
        let (mut next, mut pending, mut passed) = (Some((message.exchange, false)), Vec::new(), BTreeSet::new());
        while let Some((name, is_delayed)) = next.filter(|_| !route.steps.are_spent()) {
            route.steps.look_up(1 + copies.len());
            if name.is_empty() {
                route.queues.extend(keys().filter_map(|key| queues.id_of(key)));
            } else if let Some(exchange) = self.exchanges.get(name) {
                if exchange.is_plugin_type() && route.version >= 2 {
                    (route.address, next) = (None, pending.pop());
                    route.unasked.get_or_insert_with(|| name.into());
                    continue;
                }
                let is_delayed = is_delayed || exchange.delays();
                let mut go_on = |name| {
                    if name != message.exchange && passed.insert(name) {
                        pending.push((name, is_delayed));
                    }
                };
                let mut is_routed = false;
                route.histories.extend(exchange.keeps_history().then(|| name.into()));
                // Two exchanges on one route must not draw the same number.
                let seed = seed.wrapping_add(route.steps.taken << 48);
                exchange.route(&routed, keys(), (seed, is_local), &mut route.steps, |target| {
                    is_routed = true;
                    match target {
                        Target::Queue(id) => {
                            route.queues.push(*id);
                            route.behind_delays.extend(is_delayed.then_some(*id));
                        }
                        Target::Exchange(name) => go_on(&**name),
                    }
                });
                exchange.alternate.iter().filter(|_| !is_routed).for_each(|name| go_on(&**name));
                route.address = route.address.filter(|_| !exchange.reads_properties());
            }
            next = pending.pop();
        }
        route.address.take_if(|_| routed.fields.is_some_and(|fields| fields.get().is_some()));
        if route.steps.are_spent() {
            (route.address, route.queues) = (None, Vec::new());
        }
        if let Some(chosen) = publish.chosen.filter(|_| route.version >= 2) {
            (route.address, route.unasked) = (None, None);
            route.queues = chosen.filter_map(|name| queues.id_of(name)).collect();
        }
        route.queues.sort_unstable();
        route.queues.dedup();
    }
}
