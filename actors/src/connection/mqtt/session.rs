//! Taking a session up and leaving it: the CONNACK, the will, and the DISCONNECT.

use super::{ALIASES_MAX, Awaited, Done, Mqtt, RECEIVE_MAX};
use crate::channel::check_publishes;
use crate::connection::adapter::End;
use lockstep_protocol::channel::{Reply, Request};
use lockstep_protocol::log::{ChannelCommand, MqttCommand, Record, Records, SessionState, put_command};
use lockstep_protocol::peer::Protocol;
use lockstep_protocol::wire::mqtt::{Failure, Reason, property, put_connack};
use lockstep_protocol::{Cause, Fault, Name};

impl Mqtt {
    /// Asks for the session. A client whose own rights do not cover its will is refused first, and takes the session from nobody.
    pub(super) fn connect(&mut self) -> Result<(), Fault> {
        if let Some((will, _)) = &self.connect.will
            && let Some(Ok(Record::Publish(publish))) = Records::new(will).next()
        {
            self.io.broker.validate(&publish.message.parsed_properties(), publish.message.body.len() as u64)?;
            self.io.broker.publishing_rights().map_or(Ok(()), |rights| check_publishes(&rights, will).1)?;
        }
        self.ask(Request::SelectConfirms, Awaited::Success);
        self.ask_for_session(false);
        Ok(())
    }

    fn ask_for_session(&mut self, may_replace: bool) {
        let (client, is_clean, expiry) = (self.connect.client.clone(), self.connect.is_clean, self.connect.expiry);
        let connect = MqttCommand::Connect { client, user: Name::default(), is_clean, expiry, may_replace };
        self.ask_session(connect, Awaited::Session { may_replace });
    }

    /// Replacing a session takes a permission that most clients never need, so it is asked for only in a second try.
    pub(super) fn open_session(&mut self, may_replace: bool, outcome: Result<Reply, Fault>) -> Done {
        if !may_replace && outcome.as_ref().is_err_and(|fault| fault.cause == Cause::AccessRefused) {
            self.ask_for_session(true);
            return Ok(());
        }
        let Reply::Session(state) = outcome? else { unreachable!("a connect is answered with the session") };
        let is_present = state.is_some();
        let SessionState { subscriptions, received, releasing, withdrawn_qos } = *state.unwrap_or_default();
        self.publishes.received = received;
        self.deliveries.resume(releasing);
        match self.connect.will.take() {
            None => self.acknowledge(is_present),
            Some((will, delay)) => {
                let mut records = Vec::new();
                put_command(&mut records, ChannelCommand::from(MqttCommand::Will { delay }));
                records.extend(will);
                self.ask(Request::Transaction { records, settled: Vec::new() }, Awaited::Will(is_present));
            }
        }
        for (filter, options) in subscriptions {
            self.add_subscription(filter, options);
        }
        self.subscriptions.withdrawn_qos = withdrawn_qos;
        if withdrawn_qos > 0 {
            self.consume_own_queue();
        }
        Ok(())
    }

    pub(super) fn acknowledge(&mut self, is_present: bool) {
        let bytes_max = self.packet_bytes_max() as u32;
        let Protocol::Mqtt(stated) = &mut self.io.facts.protocol else { unreachable!("the port says the protocol") };
        put_connack(&mut self.io.output.bytes, stated.version, is_present, Reason::SUCCESS, |properties| {
            properties
                .u8(property::RECEIVE_MAXIMUM)
                .u16(RECEIVE_MAX)
                .u8(property::TOPIC_ALIAS_MAXIMUM)
                .u16(ALIASES_MAX);
            properties.u8(property::MAXIMUM_PACKET_SIZE).u32(bytes_max);
            if stated.client.is_empty() {
                properties.u8(property::ASSIGNED_CLIENT_ID).bytes(&self.connect.client);
            }
        });
        self.connect.is_acknowledged = true;
        **stated = self.connect.clone();
        self.release_again();
    }

    pub(super) fn disconnect(&mut self, reason: Reason, expiry: Option<u32>) -> End<Failure> {
        if self.connect.expiry == 0 && expiry.is_some_and(|seconds| seconds > 0) {
            let cause = "a DISCONNECT cannot give an expiry interval to a session that had none";
            return End::Failed(Reason::PROTOCOL_ERROR.because(cause));
        }
        let command = MqttCommand::Disconnect { keeps_will: reason != Reason::SUCCESS, expiry };
        self.requests.push(Request::Mqtt(command.into()));
        End::ClosedByClient
    }
}
