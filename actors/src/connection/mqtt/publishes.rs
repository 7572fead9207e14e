//! The client's publishes. One at QoS 2 is a transaction, which also notes its packet id in the session.

use super::{ALIASES_MAX, Awaited, Done, Mqtt, RECEIVE_MAX};
use crate::auth::Rights;
use crate::channel::check_publishes;
use lockstep_protocol::channel::Request;
use lockstep_protocol::log::{ChannelCommand, MqttCommand, put_command};
use lockstep_protocol::wire::mqtt::{Failure, Origin, Publish, Reason, kind, property};
use lockstep_protocol::{Cause, Fault, Name};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Publishes {
    /// The ids of the publishes at QoS 2 that have not been released.
    pub received: BTreeSet<u16>,
    /// Why the next publish was refused.
    pub refusal: Option<Fault>,
    aliases: BTreeMap<u32, Name>,
}

impl Publishes {
    pub fn take_refusal(&mut self) -> Fault {
        self.refusal.take().unwrap_or_else(|| Cause::ResourceError.because("a full queue has refused a message"))
    }

    /// Notes a new alias, or returns the topic that one stands for.
    fn resolve_alias(&mut self, publish: &Publish) -> Result<Option<Name>, Failure> {
        let Some(alias) = publish.properties.number(property::TOPIC_ALIAS) else { return Ok(None) };
        if !(1..=ALIASES_MAX.into()).contains(&alias) {
            return Err(Reason::INVALID_TOPIC_ALIAS.because(format!("a topic alias is from 1 to {ALIASES_MAX}")));
        } else if !publish.topic.is_empty() {
            self.aliases.insert(alias, publish.topic.into());
            return Ok(None);
        }
        let unknown = || Reason::PROTOCOL_ERROR.because(format!("topic alias {alias} has not been set"));
        self.aliases.get(&alias).cloned().map(Some).ok_or_else(unknown)
    }
}

fn ack_kind(qos: u8) -> u8 {
    if qos == 1 { kind::PUBACK } else { kind::PUBREC }
}

impl Mqtt {
    pub(super) fn publish(&mut self, publish: Publish, rights: Option<&Rights>) -> Done {
        let aliased = self.publishes.resolve_alias(&publish)?;
        let publish @ Publish { qos, id, .. } =
            Publish { topic: aliased.as_deref().unwrap_or(publish.topic), ..publish };
        if qos == 2 && self.publishes.received.contains(&id) {
            self.in_turn(Awaited::Ack { kind: kind::PUBREC, id, reason: Reason::SUCCESS });
            return Ok(());
        } else if qos == 2 && self.connect.version == 5 && self.publishes.received.len() >= RECEIVE_MAX.into() {
            return Err(Reason::RECEIVE_MAXIMUM_EXCEEDED.because(format!("{RECEIVE_MAX} publishes are unfinished")));
        }

        let (broker, mut own_records) = (&self.io.broker, Vec::new());
        let origin = Origin {
            client: self.subscriptions.has_had_no_local.then_some(&*self.connect.client),
            wall_millis: publish.properties.has(property::MESSAGE_EXPIRY).then(|| broker.wall_millis()),
        };
        let records = if qos == 2 { &mut own_records } else { self.requests.records() };
        let start = records.len();
        let written = publish.put_record(records, origin, |properties, len| broker.validate(properties, len));
        let check = |rights| check_publishes(rights, &records[start..]).1.map_err(Failure::from);
        if let Err(failure) = written.and_then(|()| rights.map_or(Ok(()), check)) {
            records.truncate(start);
            return self.refuse(qos, id, failure);
        }
        if qos == 2 {
            put_command(&mut own_records, ChannelCommand::from(MqttCommand::Received(id)));
            let (bytes, request) =
                (own_records.len(), Request::Transaction { records: own_records, settled: Vec::new() });
            self.requests.push_labelled(request, Default::default(), bytes);
            self.publishes.received.insert(id);
        }
        self.awaited.push_back(Awaited::Publish { qos, id });
        Ok(())
    }

    /// Only MQTT 5 can say that a publish was refused, and only above QoS 0. Any other client loses its connection.
    fn refuse(&mut self, qos: u8, id: u16, failure: Failure) -> Done {
        let reason = self.reason_to_give(qos, failure)?;
        self.in_turn(Awaited::Ack { kind: ack_kind(qos), id, reason });
        Ok(())
    }

    fn reason_to_give(&mut self, qos: u8, failure: Failure) -> Result<Reason, Failure> {
        let can_be_told = qos > 0 && self.connect.version == 5 && failure.reason != Reason::PROTOCOL_ERROR;
        if can_be_told { Ok(self.note_refusal(failure)) } else { Err(failure) }
    }

    pub(super) fn end_publish(&mut self, qos: u8, id: u16, failure: Option<Failure>) -> Done {
        let reason = match failure {
            // QoS 0 allows a message to be dropped for want of room.
            Some(Failure { reason: Reason::QUOTA_EXCEEDED, .. }) | None if qos == 0 => return Ok(()),
            None => Reason::SUCCESS,
            Some(failure) => self.reason_to_give(qos, failure)?,
        };
        if qos == 2 && reason.is_failure() {
            self.publishes.received.remove(&id);
        }
        self.put_ack(ack_kind(qos), id, reason);
        Ok(())
    }

    /// The PUBCOMP waits for the log, or a failover could make a new message with this id look like a duplicate.
    pub(super) fn release(&mut self, id: u16) -> Done {
        let reason = if self.publishes.received.remove(&id) { Reason::SUCCESS } else { Reason::PACKET_ID_NOT_FOUND };
        self.ask_session(MqttCommand::Released(id), Awaited::Ack { kind: kind::PUBCOMP, id, reason });
        Ok(())
    }
}
