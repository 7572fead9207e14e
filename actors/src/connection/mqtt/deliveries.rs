//! Deliveries to the client.
//!
//! A packet id follows from the message's place in the session's queue, so any node sends it again under the same id.
//! At QoS 2 the ack and the note that the id awaits its release are one transaction, and only then is the PUBREL sent.

use super::{ALIASES_MAX, Awaited, Done, Mqtt, client_bytes_max};
use crate::runtime::Guard;
use crate::shared::content::parse;
use bytes::Bytes;
use lockstep_protocol::Name;
use lockstep_protocol::channel::{Place, Request};
use lockstep_protocol::log::{ChannelCommand, MqttCommand, Outcome, put_command};
use lockstep_protocol::message::Message;
use lockstep_protocol::topic::{TOPIC_EXCHANGE, is_shared, is_topic, matches, pattern_of, topic_of};
use lockstep_protocol::wire::mqtt::{Departure, Reason, kind, property, put_packet};
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// The ids up to this one are for the session's queue, and the others for shared subscriptions.
const OWN_IDS: u16 = 0xc000;

/// How many deliveries a client may have unfinished, unless it asks for fewer.
const IN_FLIGHT_MAX: u16 = 1024;

#[derive(Default)]
pub(super) struct Deliveries {
    /// The places of the messages in the next event.
    pub places: Vec<Place>,
    /// The messages that wait for the client to finish others. Their consumers' credit bounds them.
    waiting: VecDeque<Waiting>,
    in_flight: BTreeMap<u16, InFlight>,
    shared_count: u16,
    aliases: BTreeMap<Vec<u8>, u16>,
}

struct Waiting {
    tag: u64,
    stored: Bytes,
    is_redelivered: bool,
    place: Place,
    /// The filter of a shared subscription.
    shared: Option<Name>,
    guard: Option<Guard>,
}

#[derive(Clone, Copy)]
enum InFlight {
    Unacked { tag: u64, qos: u8 },
    Releasing,
}

/// How a message is sent, by the subscriptions that match it.
#[derive(Default)]
struct Terms {
    qos: u8,
    retain: bool,
    subscription_ids: Vec<u32>,
}

impl Deliveries {
    pub fn resume(&mut self, releasing: BTreeSet<u16>) {
        self.in_flight = releasing.into_iter().map(|id| (id, InFlight::Releasing)).collect();
    }

    /// The message's packet id, unless an earlier delivery still has that.
    fn id_for(&mut self, message: &Waiting) -> Option<u16> {
        let shared_ids = std::iter::repeat_with(|| {
            self.shared_count = (self.shared_count + 1) % (u16::MAX - OWN_IDS);
            OWN_IDS + 1 + self.shared_count
        });
        let own_id = 1 + (message.place.number.wrapping_sub(1) % u64::from(OWN_IDS)) as u16;
        let is_free = |id: &u16| !self.in_flight.contains_key(id);
        if message.shared.is_some() { { shared_ids }.find(is_free) } else { Some(own_id).filter(is_free) }
    }
}

impl Mqtt {
    pub(super) fn deliver(
        &mut self,
        consumer: Name,
        first_tag: u64,
        messages: Vec<(Bytes, bool)>,
        guard: Option<Guard>,
    ) {
        let (shared, places) = (Some(consumer).filter(|it| is_shared(it)), std::mem::take(&mut self.deliveries.places));
        for (((stored, is_redelivered), place), tag) in messages.into_iter().zip(places).zip(first_tag..) {
            let shared = shared.clone();
            self.deliveries.waiting.push_back(Waiting { tag, stored, is_redelivered, place, shared, guard: None });
        }
        if let Some(last) = self.deliveries.waiting.back_mut() {
            last.guard = guard;
        }
        self.send_waiting();
    }

    pub(super) fn send_waiting(&mut self) {
        while let Some(message) = self.deliveries.waiting.pop_front() {
            match self.send(&message) {
                Sent::Later => return self.deliveries.waiting.push_front(message),
                Sent::Settled(outcome) => self.requests.push(Request::settle(message.tag, outcome)),
                Sent::InFlight => {}
            }
            self.io.output.guards.extend(message.guard);
        }
    }

    fn send(&mut self, waiting: &Waiting) -> Sent {
        let message = parse(&waiting.stored);
        let (topic, departure) = (topic_of(message.routing_key), Departure::of(&message));
        let terms = match self.terms_of(waiting, (&message, &departure), &topic) {
            Ok(terms) => terms,
            Err(outcome) => return Sent::Settled(outcome),
        };
        let has_room = self.deliveries.in_flight.len() < IN_FLIGHT_MAX.min(self.connect.receive_max).into();
        let id = match terms.qos {
            0 => None,
            _ if has_room && let id @ Some(_) = self.deliveries.id_for(waiting) => id,
            _ => return Sent::Later,
        };

        let (aliases, broker, out) = (&mut self.deliveries.aliases, &self.io.broker, &mut self.io.output.bytes);
        let known = aliases.get(&topic).copied();
        let fresh = Some(aliases.len() as u16 + 1).filter(|it| *it <= ALIASES_MAX.min(self.connect.topic_alias_max));
        let is_duplicate = waiting.is_redelivered && waiting.shared.is_none();
        let (start, first) =
            (out.len(), kind::PUBLISH | u8::from(is_duplicate) << 3 | terms.qos << 1 | u8::from(terms.retain));
        put_packet(out, first, lockstep_protocol::wire::amqp10::plain_body(&message), |fields| {
            fields.bytes(if known.is_some() { &[] } else { &topic });
            if let Some(id) = id {
                fields.u16(id);
            }
            fields.properties(self.connect.version, |properties| {
                if let Some(alias) = known.or(fresh) {
                    properties.u8(property::TOPIC_ALIAS).u16(alias);
                }
                for id in &terms.subscription_ids {
                    properties.u8(property::SUBSCRIPTION_ID).varint(*id);
                }
                departure.put_properties(properties, || broker.wall_millis());
            });
        });
        if out.len() - start > client_bytes_max(&self.io.facts) {
            out.truncate(start);
            return Sent::Settled(Outcome::Discard);
        }
        if let (None, Some(alias)) = (known, fresh) {
            aliases.insert(topic, alias);
        }
        let Some(id) = id else { return Sent::Settled(Outcome::Ack) };
        self.deliveries.in_flight.insert(id, InFlight::Unacked { tag: waiting.tag, qos: terms.qos });
        Sent::InFlight
    }

    /// Returns how the message is sent, or else what becomes of it.
    fn terms_of(
        &mut self,
        waiting: &Waiting,
        (message, departure): (&Message, &Departure),
        topic: &[u8],
    ) -> Result<Terms, Outcome> {
        if !is_topic(topic) {
            return Err(Outcome::Discard);
        }
        let is_by_topic = message.exchange == TOPIC_EXCHANGE.as_bytes();
        let matching = match &waiting.shared {
            None => self.subscriptions.matching(topic),
            Some(filter) if is_by_topic && !matches(pattern_of(filter), topic) => return Err(Outcome::Ack),
            Some(filter) => std::slice::from_ref(self.subscriptions.shared.get(filter).ok_or(Outcome::Release)?),
        };
        let is_own = departure.publisher == Some(&self.connect.client);
        let mut terms = None;
        for options in matching.iter().filter(|options| !(options.no_local && is_own)) {
            let Terms { qos, retain, subscription_ids } = terms.get_or_insert_default();
            *qos = options.qos.min(departure.qos).max(*qos);
            *retain |= waiting.place.is_retained || options.retain_as_published && departure.retain;
            subscription_ids.extend(options.id);
        }
        if matching.is_empty() && !is_by_topic {
            // Another exchange has routed it here.
            terms = Some(Terms { qos: departure.qos.min(1), ..Terms::default() });
        } else if matching.is_empty() && waiting.is_redelivered && !topic.starts_with(b"$") {
            terms = Some(Terms::default());
        }
        let mut terms: Terms = terms.ok_or(Outcome::Ack)?;
        if !waiting.is_redelivered {
            return if departure.has_expired(|| self.io.broker.wall_millis()) {
                Err(Outcome::Discard)
            } else {
                Ok(terms)
            };
        } else if waiting.shared.is_none() {
            // A delivery that has begun has to be finished, also if its subscription has changed since.
            terms.qos = terms.qos.max(departure.qos.min(self.subscriptions.withdrawn_qos));
        }
        // It may have been sent before, and QoS 0 is at most once.
        if terms.qos == 0 { Err(Outcome::Ack) } else { Ok(terms) }
    }

    /// Takes a PUBACK, a PUBREC or a PUBCOMP. One that fits no delivery is a repeat, and changes nothing.
    pub(super) fn take_ack(&mut self, kind: u8, id: u16, reason: Reason) -> Done {
        let in_flight = &mut self.deliveries.in_flight;
        match (kind, in_flight.get(&id).copied()) {
            (kind::PUBREC, Some(InFlight::Unacked { tag, qos: 2 })) if !reason.is_failure() => {
                in_flight.insert(id, InFlight::Releasing);
                let mut records = Vec::new();
                put_command(&mut records, ChannelCommand::from(MqttCommand::Releasing(id)));
                let release = Awaited::Ack { kind: kind::PUBREL, id, reason: Reason::SUCCESS };
                self.ask(Request::Transaction { records, settled: vec![(tag, Outcome::Ack)] }, release);
            }
            (kind::PUBACK, Some(InFlight::Unacked { tag, qos: 1 }))
            | (kind::PUBREC, Some(InFlight::Unacked { tag, qos: 2 })) => {
                in_flight.remove(&id);
                self.requests
                    .push(Request::settle(tag, if reason.is_failure() { Outcome::Discard } else { Outcome::Ack }));
            }
            (kind::PUBREC, state) if !reason.is_failure() => {
                let reason = if state.is_some() { Reason::SUCCESS } else { Reason::PACKET_ID_NOT_FOUND };
                self.in_turn(Awaited::Ack { kind: kind::PUBREL, id, reason });
            }
            (kind::PUBCOMP, Some(InFlight::Releasing)) => {
                in_flight.remove(&id);
                self.requests.push(Request::Mqtt(MqttCommand::Completed(id).into()));
            }
            _ => {}
        }
        Ok(())
    }

    /// Sends the PUBRELs that the session's last connection left unanswered.
    pub(super) fn release_again(&mut self) {
        for id in Vec::from_iter(self.deliveries.in_flight.keys().copied()) {
            self.put_ack(kind::PUBREL, id, Reason::SUCCESS);
        }
    }
}

enum Sent {
    InFlight,
    Settled(Outcome),
    Later,
}
