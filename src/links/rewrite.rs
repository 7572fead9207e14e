//! What a link changes in a message, and the trails in headers and bindings that keep federation from looping.

use super::ends::Site;
use super::plan::{Kind, Plan, Rewrite, Target, Trail};
use crate::clock::wall_millis;
use lockstep_protocol::Name;
use lockstep_protocol::message::{Message, Property, Table, TableRef, Value};
use lockstep_protocol::wire::amqp10::{expiry_time, ttl_until};
use std::borrow::Cow;

const RECEIVED_FROM: &str = "x-received-from";
const SHOVELLED: &str = "x-shovelled";
const SHOVELLED_AT: &str = "x-shovelled-timestamp";

/// The most steps in a trail, so that a message that loops for ever does not outgrow a frame.
const TRAIL_LEN_MAX: usize = 100;

/// A [`Rewrite`] for one pair of connections.
pub(super) struct Rewriter<'a> {
    plan: &'a Plan,
    destination: &'a Site,
    /// The step that this link adds to the trail.
    step: Table,
}

impl Site {
    /// Returns this site's step in a trail: RabbitMQ's fields, and the cluster id, since two clusters may share a name.
    pub fn step(&self) -> Table {
        let step =
            Table::default().with_string("cluster-name", &self.cluster_name).with_string("vhost", &*self.virtual_host);
        if self.cluster_id.is_empty() { step } else { step.with_string("cluster-id", &self.cluster_id) }
    }

    /// Whether the trail has passed through this site's exchange.
    pub fn is_on(&self, trail: &[TableRef], exchange: &[u8]) -> bool {
        trail.iter().any(|step| {
            let has = |key, text: &[u8]| step.get(key).and_then(Value::as_string) == Some(text);
            let is_here = match step.get("cluster-id") {
                Some(_) => has("cluster-id", self.cluster_id.as_bytes()) && has("exchange", exchange),
                None => has("cluster-name", self.cluster_name.as_bytes()),
            };
            is_here && has("vhost", &self.virtual_host)
        })
    }
}

/// Returns the steps of a trail, the latest first.
pub(super) fn trail<'a>(fields: TableRef<'a>, name: &str) -> Vec<TableRef<'a>> {
    fields.get(name).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_table).collect()
}

pub(super) fn with_step(fields: TableRef, name: &str, step: &Table) -> Table {
    let earlier = fields.get(name).and_then(Value::as_array).into_iter().flatten();
    without(fields, name).with_array(name, [step.as_value()].into_iter().chain(earlier).take(TRAIL_LEN_MAX))
}

fn without(fields: TableRef, name: &str) -> Table {
    fields.iter().filter(|(key, _)| *key != name.as_bytes()).collect()
}

impl<'a> Rewriter<'a> {
    pub fn new(plan: &'a Plan, source: &Site, destination: &'a Site) -> Self {
        let step = match (&plan.id.subject, plan.id.kind) {
            (Some((_, upstream)), kind) => {
                let what = if kind == Kind::FederatedQueue { "queue" } else { "exchange" };
                source.step().with_string("uri", &source.uri).with_string(what, &**upstream)
            }
            (None, _) => Table::default()
                .with_string("shovel-type", "dynamic")
                .with_string("shovel-name", &plan.id.name)
                .with_string("shovel-vhost", &plan.parameter.virtual_host)
                .with_string("src-uri", &source.uri)
                .with_string("src-queue", &*plan.source.queue.name)
                .with_string("dest-uri", &destination.uri),
        };
        Self { plan, destination, step }
    }

    /// Returns the exchange and the routing key to publish with.
    pub fn address(&self, message: &Message) -> (Name, Name) {
        match &self.plan.target {
            Target::Queue(super::plan::Queue { name, .. }) | Target::Copy(name) => (Name::default(), name.clone()),
            Target::Address(_) => (message.exchange.into(), message.routing_key.into()),
            Target::Exchange { exchange, key, .. } => (
                exchange.clone().unwrap_or_else(|| message.exchange.into()),
                key.clone().unwrap_or_else(|| message.routing_key.into()),
            ),
        }
    }

    pub fn needs_a_queue(&self) -> bool {
        matches!(self.plan.target, Target::Exchange { drops_unroutable: false, .. })
    }

    /// Returns the properties to publish, or `None` if the message is out of hops or has been at the destination.
    pub fn properties<'m>(&self, message: &Message<'m>) -> Option<Cow<'m, [u8]>> {
        let Rewrite { trail: kind, adds_timestamp, trusts_user_id, properties: given, headers: added } =
            &self.plan.rewrite;
        // On the default exchange, each key in the `CC` header would name another queue.
        let has_copies = matches!(self.plan.target, Target::Queue(_) | Target::Address(_)) && message.has_copies();
        let adds = kind.is_some() || *adds_timestamp || !given.is_empty() || !added.view().as_bytes().is_empty();
        let expiry_time = message.original.and_then(expiry_time);
        if !adds && !has_copies && expiry_time.is_none() && !message.has_any([Property::UserId]) {
            return Some(message.properties.into());
        }
        let mut properties = message.parsed_properties();
        let mut headers = if has_copies { without(properties.headers(), "CC") } else { properties.headers().into() };
        match kind {
            Some(Trail::Shovel) => headers = with_step(headers.view(), SHOVELLED, &self.step),
            Some(Trail::Federation { hops_max: Some(hops_max) }) => {
                let (steps, (own, _)) = (trail(headers.view(), RECEIVED_FROM), self.plan.id.subject.as_ref()?);
                if steps.len() as u64 >= *hops_max || self.destination.is_on(&steps, own) {
                    return None;
                }
                headers = with_step(headers.view(), RECEIVED_FROM, &self.step);
            }
            Some(Trail::Federation { hops_max: None }) => {
                if headers.get("x-original-exchange").is_none() {
                    headers = headers.with_string("x-original-exchange", message.exchange);
                    headers = headers.with_string("x-original-routing-key", message.routing_key);
                }
                headers = with_step(headers.view(), RECEIVED_FROM, &self.step);
            }
            None => {}
        }
        if !added.view().as_bytes().is_empty() {
            let kept = headers.view().iter().filter(|(name, _)| added.get(name).is_none());
            headers = kept.chain(added.view().iter()).collect();
        }
        if *adds_timestamp {
            let seconds = wall_millis() / 1000;
            headers = without(headers.view(), SHOVELLED_AT).with_integer(SHOVELLED_AT, seconds as i64);
        }
        if !headers.view().as_bytes().is_empty() || has_copies {
            properties = properties.with(Property::Headers, Some(headers.view().as_bytes()));
        }
        // The destination counts a TTL afresh.
        let ttl = expiry_time.map(|time| {
            let given = properties.get(Property::Expiration).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
            ttl_until(time, wall_millis(), headers.view()).min(given.unwrap_or(u64::MAX)).to_string()
        });
        properties = ttl.iter().fold(properties, |all, ttl| all.with(Property::Expiration, Some(ttl.as_bytes())));
        // A broker refuses a user id that is not the publisher's own, which would stop the link for good.
        let user = properties.get(Property::UserId).filter(|user| *trusts_user_id || **user == *self.destination.user);
        let properties = properties.with(Property::UserId, user);
        Some(given.iter().fold(properties, |all, (property, value)| all.with(*property, Some(value))).to_bytes().into())
    }
}
