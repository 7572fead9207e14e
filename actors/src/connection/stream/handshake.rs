//! The handshake of the stream protocol, from the peers' properties to the client's open.

use super::FRAME_BYTES;
use crate::connection::HANDSHAKE_FRAME_BYTES_MAX;
use crate::connection::adapter::{End, Handshake, Identity, Need};
use lockstep_protocol::message::Table;
use lockstep_protocol::peer::{ConnectionFacts, Protocol};
use lockstep_protocol::wire::stream::{Code, Command, Frame, key, put_frame, put_response};
use lockstep_protocol::{Cause, Fault, Name};

const HEARTBEAT_SECONDS: u16 = 60;

pub(in crate::connection) struct Negotiation {
    properties: Vec<(&'static str, String)>,
    /// The correlation id of the login, once that has come. The handshake ends if it fails.
    login: Option<u32>,
}

impl Handshake<Fault> for Negotiation {
    fn begin(identity: &Identity, _: &ConnectionFacts, _: &mut Vec<u8>) -> Self {
        Self { properties: identity.properties.to_vec(), login: None }
    }

    fn advance(
        &mut self,
        input: &mut &[u8],
        facts: &mut ConnectionFacts,
        out: &mut Vec<u8>,
    ) -> Result<Need, End<Fault>> {
        while let Some(frame) = Frame::parse(input, HANDSHAKE_FRAME_BYTES_MAX as usize)? {
            *input = &input[frame.wire_len()..];
            let (id, command) = Command::parse(frame)?;
            let asker = (frame.key, id);
            match (command, self.login.is_some()) {
                (Command::PeerProperties(pairs), false) => {
                    let pairs = pairs.into_iter().filter(|(name, _)| name.len() <= u8::MAX.into());
                    facts.client_properties = Table::from_iter(
                        pairs.map(|(name, value)| (name, lockstep_protocol::message::Value::string(value))),
                    );
                    put_response(out, asker, Code::Ok, |fields| _ = fields.pairs(self.properties.clone()));
                }
                (Command::SaslHandshake, false) => {
                    let mechanisms = ["PLAIN", "AMQPLAIN"].into_iter().chain(facts.certified().map(|_| "EXTERNAL"));
                    put_response(out, asker, Code::Ok, |fields| {
                        _ = fields.array(mechanisms, |it, name| it.string(name))
                    });
                }
                (Command::SaslAuthenticate { mechanism, response }, false) => {
                    (facts.mechanism, self.login) = (mechanism[..mechanism.len().min(40)].into(), Some(id));
                    (facts.frame_max, facts.heartbeat_seconds) = (FRAME_BYTES, HEARTBEAT_SECONDS);
                    return Ok(Need::Login(response.into()));
                }
                (Command::Tune { frame_max, heartbeat_seconds }, true) => {
                    (facts.frame_max, facts.heartbeat_seconds) =
                        (frame_max, heartbeat_seconds.try_into().unwrap_or(u16::MAX));
                }
                (Command::Open(virtual_host), true) if let Protocol::Stream { open_id, .. } = &mut facts.protocol => {
                    (facts.virtual_host, *open_id) = (Name::from(virtual_host), Some(id));
                    return Ok(Need::Open);
                }
                (Command::Heartbeat, _) => {}
                (Command::Close, _) => {
                    put_response(out, asker, Code::Ok, |_| {});
                    return Err(End::ClosedByClient);
                }
                _ => {
                    return Err(Cause::CommandInvalid
                        .because(format!("command {:#06x} has no place here", frame.key))
                        .into());
                }
            }
        }
        Ok(Need::Input)
    }

    fn take_login(
        &mut self,
        verdict: Result<(), Fault>,
        _: &ConnectionFacts,
        out: &mut Vec<u8>,
    ) -> Result<(), End<Fault>> {
        let code = match verdict.as_ref().map_err(|fault| fault.cause) {
            Ok(()) => Code::Ok,
            Err(Cause::AccessRefused) => Code::AuthenticationFailure,
            Err(Cause::CommandInvalid) => Code::UnknownMechanism,
            Err(_) => Code::SaslError,
        };
        put_response(out, (key::SASL_AUTHENTICATE, self.login.unwrap_or(0)), code, |_| {});
        Ok(verdict
            .map(|()| put_frame(out, key::TUNE, |fields| _ = fields.u32(FRAME_BYTES).u32(HEARTBEAT_SECONDS.into())))?)
    }

    fn put_open(_: &Identity, facts: &ConnectionFacts, is_accepted: bool, out: &mut Vec<u8>) {
        let Protocol::Stream { open_id: Some(id), host, port } = &facts.protocol else { return };
        let properties = [("advertised_host", host.clone()), ("advertised_port", port.to_string())];
        let (code, count) = if is_accepted { (Code::Ok, 2) } else { (Code::VirtualHostRefused, 0) };
        put_response(out, (key::OPEN, *id), code, |fields| _ = fields.pairs(properties.into_iter().take(count)));
    }

    fn refusal_to_open(fault: Fault) -> Fault {
        fault
    }
}
