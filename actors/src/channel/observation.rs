//! What a channel tells those who watch the broker: its events, and the firehose's copies of its messages.

use super::Channel;
use crate::consumer::Subscriber;
use crate::shared::context::ACTING_USER;
use crate::shared::replica::Batch;
use lockstep_protocol::limits::RECORD_BYTES_MAX;
use lockstep_protocol::log::{Record, Records, put_own};
use lockstep_protocol::message::{Message, Past, Properties, Property, TRACE_EXCHANGE, Table, Value};
use lockstep_protocol::{ConsumerId, Name};
use std::sync::atomic::Ordering;

/// Nothing holds deliveries back for their copies, so these are dropped once this much waits to be applied.
const UNAPPLIED_BYTES_MAX: usize = 64 << 20;

impl Channel {
    /// Publishes an event of the channel itself. The broker's own channels have none.
    pub(super) fn publish_event(&self, key: &str, more: impl FnOnce(Table, String) -> Table) {
        let (login, number) = (&self.client.login, self.end_notice.number);
        if let Some(connection) = &login.connection {
            self.client.context.publish_event(&login.virtual_host, key, |headers| {
                let headers = headers.with_string("user", &*login.user).with_string(ACTING_USER, &*login.user);
                let headers = headers.with_string("connection", &**connection).with_integer("number", number.into());
                more(headers, format!("{connection} ({number})"))
            });
        }
    }

    pub(super) fn publish_consumer_event(&self, key: &str, id: ConsumerId) {
        let Some(Subscriber { queue_name, subscription, .. }) =
            self.consumers.by_id.get(&id).map(Box::as_ref).filter(|it| !it.is_watcher())
        else {
            return;
        };
        self.publish_event(key, |headers, channel| {
            let headers = headers.with_string("channel", channel).with_string("consumer_tag", &*subscription.tag);
            let headers = headers.with_string("queue", &**queue_name).with_bool("exclusive", subscription.exclusive);
            headers
                .with_bool("ack_required", !subscription.no_ack)
                .with_integer("prefetch_count", subscription.prefetch.into())
        });
    }

    /// Whether the firehose is on and has a binding. It pauses while publishers are blocked.
    #[inline]
    pub(super) fn is_traced(&self) -> bool {
        let (context, virtual_host) = (&self.client.context, &self.client.login.virtual_host);
        self.client.replica.has_trace_bindings.load(Ordering::Relaxed)
            && context.read_metadata(|metadata| metadata.traced.contains(virtual_host)) == Some(true)
            && context.alarms.reason().is_none()
    }

    pub(super) fn trace_publishes(&self, records: &[u8]) {
        for record in Records::new(records) {
            if let Ok(Record::Publish(publish)) = record {
                self.trace(&[b"publish.", publish.message.exchange].concat(), &publish.message, Table::default());
            }
        }
    }

    pub(super) fn trace_delivery(&self, queue: &Name, stored: &[u8], is_redelivered: bool) {
        // A copy of a copy would never end.
        let is_copy = |message: &Message| {
            let first = message.parsed_properties().headers().get("x-first-death-exchange").and_then(Value::as_string);
            [Some(message.exchange), first].contains(&Some(TRACE_EXCHANGE.as_bytes()))
        };
        if let Some(message) = Message::parse(stored).ok().filter(|it| !is_copy(it)) {
            let headers = Table::default().with_integer("redelivered", is_redelivered.into());
            self.trace(&[b"deliver.", &**queue].concat(), &message, headers);
        }
    }

    fn trace(&self, key: &[u8], message: &Message, headers: Table) {
        let (login, replica) = (&self.client.login, &self.client.replica);
        let keys = std::iter::once(message.routing_key).chain(message.copy_keys("CC"));
        let headers = headers
            .with_string("exchange_name", message.exchange)
            .with_array("routing_keys", keys.map(Value::string))
            .with("properties", message.parsed_properties().to_table().as_value())
            .with_string("node", &self.client.context.settings.name)
            .with_string("vhost", &*login.virtual_host)
            .with_string("connection", login.connection.as_deref().unwrap_or_default())
            .with_integer("channel", self.end_notice.number.into())
            .with_string("user", &*login.user);
        let properties = &Properties::default().with(Property::Headers, Some(headers.view().as_bytes())).to_bytes();
        let (exchange, routing_key, mut records) = (TRACE_EXCHANGE.as_bytes(), &key[..key.len().min(255)], Vec::new());
        put_own(
            &mut records,
            &Message { past: Past::None, exchange, routing_key, properties, body: message.body, original: None },
        );
        if records.len() > RECORD_BYTES_MAX || replica.publish_budget.used() > UNAPPLIED_BYTES_MAX {
            self.client.context.meters.dropped_events.add(1);
        } else {
            replica.submit(Batch::charged(records, &replica.publish_budget));
        }
    }
}
