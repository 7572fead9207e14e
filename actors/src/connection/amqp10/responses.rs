//! The `/management` node's responses, each of which goes out on the link that has the name of its request's.

use super::deliveries::Delivery;
use super::outbound::Origin;
use super::requests::Pending;
use super::session::{Role, Session};
use super::{Shared, Stage};
use lockstep_protocol::Fault;
use lockstep_protocol::channel::Reply;
use lockstep_protocol::wire::amqp10::Condition;
use lockstep_protocol::wire::amqp10::management::{self, Body};

impl Session {
    pub fn respond(&mut self, mut pending: Pending, result: Result<Reply, Fault>, shared: &mut Shared) {
        let result = pending.failure.take().map_or_else(|| result.map_err(|fault| pending.failure_of(fault)), Err);
        let (status, body) = match &result {
            Err((status, text)) => (*status, Body::Text(text)),
            Ok(Reply::Described(description)) => {
                let (name, virtual_host, nodes) =
                    (&pending.queue, &shared.io.facts.virtual_host, shared.io.broker.nodes());
                (if pending.is_new { 201 } else { 200 }, Body::Queue { name, virtual_host, description, nodes })
            }
            Ok(Reply::Removed(count)) => (200, Body::MessageCount((*count).into())),
            Ok(Reply::Bindings(bindings)) => (200, Body::Bindings(bindings)),
            Ok(_) => (204, Body::Nothing),
        };
        let (payload, asking) = (management::response(&pending.id, status, body), pending.link.1);
        let Some(name) = self.links.get(&asking).map(|link| &link.name) else { return };
        let pair = self.links.iter().find(|(_, link)| {
            let is_management = matches!(&link.role, Role::Outbound(it) if it.origin == Origin::Management);
            is_management && link.name == *name && link.stage == Stage::Open
        });
        match pair.map(|(handle, _)| *handle) {
            Some(handle) => self.hold(Delivery::of_payload(handle, payload), shared),
            None => {
                let cause = "a management request needs a receiving link of the same name, for its response";
                self.close_link(asking, Some(Condition::ILLEGAL_STATE.because(cause)), true, shared);
            }
        }
    }
}
