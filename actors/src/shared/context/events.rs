//! The events that wait to be published to `amq.rabbitmq.event`.
//!
//! That exchange gets its own virtual host's events, and in `/` those of the whole cluster. Nothing is made of an event
//! while no such exchange has a binding.

use super::Context;
use lockstep_protocol::log::put_own;
use lockstep_protocol::message::{EVENT_EXCHANGE, Message, Past, Properties, Property, Table};
use lockstep_protocol::peer::{ConnectionFacts, Protocol};
use lockstep_protocol::{GroupId, Name};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use tokio::sync::Notify;

/// Nothing waits for an event, so past this many bytes for one virtual host they are dropped and counted.
const WAITING_BYTES_MAX: usize = 4 << 20;

/// The header that names the user who caused an event.
pub(crate) const ACTING_USER: &str = "user_who_performed_action";

#[derive(Default)]
pub(crate) struct Events {
    /// The virtual hosts whose event exchange has a binding.
    listening: Mutex<BTreeSet<GroupId>>,
    pub waiting: Mutex<BTreeMap<GroupId, Vec<u8>>>,
    pub has_waiting: Notify,
}

impl Events {
    pub fn has_listeners(&self) -> bool {
        !self.listening.lock().is_empty()
    }

    pub fn set_listening(&self, group: GroupId, is_listening: bool) {
        let mut listening = self.listening.lock();
        _ = if is_listening { listening.insert(group) } else { listening.remove(&group) };
    }
}

impl Context {
    /// Publishes an event with this routing key, if anybody listens. An empty name stands for no virtual host.
    pub fn publish_event(&self, virtual_host: &[u8], key: &str, headers: impl FnOnce(Table) -> Table) {
        if !self.events.has_listeners() {
            return;
        }
        let groups = self.read_metadata(|metadata| [b"/", virtual_host].map(|name| metadata.group_of(name)));
        let groups = BTreeSet::from_iter(groups.into_iter().flatten().flatten());
        let groups = Vec::from_iter(groups.intersection(&self.events.listening.lock()).copied());
        let (now, mut records) = (self.platform.wall_millis(), Vec::new());
        let own = if virtual_host.is_empty() {
            Table::default()
        } else {
            Table::default().with_string("vhost", virtual_host)
        };
        let (headers, seconds) = (headers(own).with_integer("timestamp_in_ms", now as i64), (now / 1000).to_be_bytes());
        let properties = Properties::default()
            .with(Property::Headers, Some(headers.view().as_bytes()))
            .with(Property::DeliveryMode, Some(&[2]))
            .with(Property::Timestamp, Some(&seconds))
            .to_bytes();
        let (exchange, routing_key) = (EVENT_EXCHANGE.as_bytes(), key.as_bytes());
        let message =
            Message { past: Past::None, exchange, routing_key, properties: &properties, body: b"", original: None };
        put_own(&mut records, &message);
        for group in groups {
            match self.events.waiting.lock().entry(group).or_default() {
                waiting if waiting.len() < WAITING_BYTES_MAX => waiting.extend_from_slice(&records),
                _ => self.meters.dropped_events.add(1),
            }
            self.events.has_waiting.notify_one();
        }
    }

    /// Publishes an event that has the headers of a connection.
    pub fn publish_connection_event(&self, key: &str, facts: &ConnectionFacts, more: impl FnOnce(Table) -> Table) {
        self.publish_event(&facts.virtual_host, key, |headers| {
            let protocol = match facts.protocol {
                Protocol::Amqp091 => "{0,9,1}",
                Protocol::Amqp10 { .. } => "{1,0}",
                Protocol::Stream { .. } => "stream",
                Protocol::Mqtt(_) => "MQTT",
                Protocol::Stomp { .. } => "STOMP",
            };
            let texts: [(_, Name); 5] = [
                ("node", self.settings.name.as_str().into()),
                ("host", facts.local.ip().to_string().into()),
                ("peer_host", facts.remote.ip().to_string().into()),
                ("auth_mechanism", facts.mechanism.clone()),
                ("protocol", protocol.into()),
            ];
            let headers = texts.into_iter().fold(headers, |all, (name, text)| all.with_string(name, &*text));
            let headers = headers.with_integer("port", facts.local.port().into()).with_bool("ssl", facts.tls.is_some());
            more(headers.with_integer("peer_port", facts.remote.port().into()))
        });
    }
}
