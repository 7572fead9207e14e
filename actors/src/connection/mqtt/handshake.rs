//! The CONNECT. It is answered only later, by the node that has got the session.

use crate::auth::GUEST;
use crate::connection::adapter::{End, Handshake, Identity, Need};
use lockstep_protocol::log::NEVER_EXPIRES;
use lockstep_protocol::peer::{ConnectionFacts, MqttConnect, Protocol};
use lockstep_protocol::topic::CLIENT_ID_BYTES_MAX;
use lockstep_protocol::wire::mqtt::{Connect, Failure, Frame, Origin, Reason, kind, property};
use lockstep_protocol::{Cause, Fault};

/// Room for a will of the largest size that the protocol has, and for a token.
const CONNECT_BYTES_MAX: usize = 96 << 10;

pub(in crate::connection) struct Connecting {
    has_connected: bool,
}

impl Handshake<Failure> for Connecting {
    fn begin(_: &Identity, _: &ConnectionFacts, _: &mut Vec<u8>) -> Self {
        Self { has_connected: false }
    }

    fn advance(
        &mut self,
        input: &mut &[u8],
        facts: &mut ConnectionFacts,
        _: &mut Vec<u8>,
    ) -> Result<Need, End<Failure>> {
        if self.has_connected {
            return Ok(Need::Open);
        } else if input.first().is_some_and(|first| *first != kind::CONNECT) {
            return Err(End::Failed(Reason::MALFORMED.because("its first packet is not a CONNECT of MQTT")));
        }
        let Some(frame) = Frame::parse(input, CONNECT_BYTES_MAX).map_err(End::Failed)? else { return Ok(Need::Input) };
        (*input, self.has_connected) = (&input[frame.wire_len..], true);
        take_connect(frame, facts).map(Need::Login).map_err(End::Failed)
    }

    fn take_login(
        &mut self,
        verdict: Result<(), Fault>,
        _: &ConnectionFacts,
        _: &mut Vec<u8>,
    ) -> Result<(), End<Failure>> {
        verdict.map_err(|fault| match fault.cause {
            Cause::AccessRefused | Cause::SyntaxError => End::Failed(Reason::BAD_LOGIN.because(fault.text)),
            _ => fault.into(),
        })
    }

    fn put_open(_: &Identity, _: &ConnectionFacts, _: bool, _: &mut Vec<u8>) {}

    fn refusal_to_open(fault: Fault) -> Failure {
        fault.into()
    }
}

/// Notes what the CONNECT settles, and returns its login as a response of SASL.
fn take_connect(frame: Frame, facts: &mut ConnectionFacts) -> Result<Vec<u8>, Failure> {
    let Protocol::Mqtt(stated) = &mut facts.protocol else { unreachable!("the port says the protocol") };
    let Connect { is_clean, keep_alive_seconds, properties, client, will, user, password } =
        Connect::parse(frame, &mut stated.version)?;
    facts.heartbeat_seconds = keep_alive_seconds;
    facts.frame_max = properties.number(property::MAXIMUM_PACKET_SIZE).unwrap_or(0);
    let version = stated.version;
    if properties.has(property::AUTHENTICATION_METHOD) {
        return Err(Reason::BAD_AUTHENTICATION_METHOD.because("log in with a password, a token or a certificate"));
    } else if client.len() > CLIENT_ID_BYTES_MAX {
        return Err(Reason::INVALID_CLIENT_ID.because(format!("a client id has at most {CLIENT_ID_BYTES_MAX} bytes")));
    } else if client.is_empty() && !is_clean && version < 5 {
        return Err(Reason::INVALID_CLIENT_ID.because("a session that is not clean needs a client id"));
    }
    let mut record = Vec::new();
    if let Some(will) = will {
        will.put_record(&mut record, Origin::default(), |_, _| Ok(()))?;
    }
    let lasts = version < 5 && !is_clean;
    **stated = MqttConnect {
        version,
        client: client.into(),
        is_clean,
        expiry: properties.number(property::SESSION_EXPIRY).unwrap_or(if lasts { NEVER_EXPIRES } else { 0 }),
        receive_max: properties.number(property::RECEIVE_MAXIMUM).map_or(u16::MAX, |count| count as u16),
        topic_alias_max: properties.number(property::TOPIC_ALIAS_MAXIMUM).unwrap_or(0) as u16,
        will: will.map(|will| (record, will.properties.number(property::WILL_DELAY).unwrap_or(0))),
        is_acknowledged: false,
    };

    // As in RabbitMQ, the user's name may follow that of a virtual host and a colon.
    let mut parts = user.unwrap_or_default().rsplitn(2, |byte| *byte == b':');
    let (user, virtual_host) = (parts.next().unwrap_or_default(), parts.next().unwrap_or(b"/"));
    let is_anonymous = user.is_empty() && password.is_none();
    facts.virtual_host = virtual_host.into();
    facts.mechanism = if is_anonymous && facts.certified().is_some() { "EXTERNAL" } else { "PLAIN" }.into();
    let (user, password) =
        if is_anonymous { (GUEST.as_bytes(), GUEST.as_bytes()) } else { (user, password.unwrap_or_default()) };
    Ok([&[], user, password].join(&0))
}
