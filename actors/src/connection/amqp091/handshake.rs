//! The handshake of AMQP 0-9-1, from `connection.start` to `connection.open`.

use super::Exception;
use crate::connection::adapter::{End, Handshake, Identity, Need};
use crate::connection::{CHANNELS_MAX, FRAME_BYTES_MAX, HANDSHAKE_FRAME_BYTES_MAX};
use lockstep_protocol::message::Table;
use lockstep_protocol::peer::ConnectionFacts;
use lockstep_protocol::wire::amqp091::{
    FEED_IDS_CAPABILITY, FEEDS_CAPABILITY, Frame, FrameKind, Method, MethodId, ORIGINALS_CAPABILITY, put_method,
};
use lockstep_protocol::{Cause, Fault};

const FRAME_BYTES_MIN: u32 = 4 << 10;
const HEARTBEAT_SECONDS: u16 = 60;

const CAPABILITIES: [&str; 12] = [
    ORIGINALS_CAPABILITY,
    FEEDS_CAPABILITY,
    FEED_IDS_CAPABILITY,
    "exchange_exchange_bindings",
    "consumer_priorities",
    "direct_reply_to",
    "publisher_confirms",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "authentication_failure_close",
    "per_consumer_qos",
];

/// The name of the method that is expected next.
pub(in crate::connection) struct Negotiation(&'static str);

const START_OK: &str = "connection.start-ok";
const TUNE_OK: &str = "connection.tune-ok";
const OPEN: &str = "connection.open";

type OrEnd<T> = Result<T, End<Exception>>;

impl Handshake<Exception> for Negotiation {
    fn begin(identity: &Identity, facts: &ConnectionFacts, out: &mut Vec<u8>) -> Self {
        let capabilities = CAPABILITIES.iter().fold(Table::default(), |table, name| table.with_bool(name, true));
        let properties = Table::default().with("capabilities", capabilities.as_value());
        let properties = identity.properties.iter().fold(properties, |all, (name, value)| all.with_string(name, value));
        let mechanisms = if facts.certified().is_some() { "PLAIN AMQPLAIN EXTERNAL" } else { "PLAIN AMQPLAIN" }.into();
        let start = Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms, locales: "en_US".into() };
        put_method(out, 0, &start);
        Self(START_OK)
    }

    fn advance(&mut self, input: &mut &[u8], facts: &mut ConnectionFacts, _: &mut Vec<u8>) -> OrEnd<Need> {
        while let Some(frame) = Frame::parse(input, HANDSHAKE_FRAME_BYTES_MAX as usize)? {
            *input = &input[frame.wire_len()..];
            let method = match (frame.kind, frame.channel) {
                (FrameKind::Heartbeat, 0) => continue,
                (FrameKind::Method, 0) => Method::parse(frame.payload)?,
                _ => return Err(Cause::UnexpectedFrame.because("the connection is not open yet").into()),
            };
            let (id, name) = (method.id(), method.name());
            let refuse = |fault| End::Failed(Exception(fault, id));
            match (self.0, method) {
                (_, Method::ConnectionClose { .. }) => return Err(End::ClosedByClient),
                (START_OK, Method::ConnectionStartOk { properties, mechanism, response, .. }) => {
                    (facts.client_properties, facts.mechanism, self.0) = (properties, mechanism, TUNE_OK);
                    return Ok(Need::Login(response));
                }
                (TUNE_OK, Method::ConnectionTuneOk { channel_max, frame_max, heartbeat }) => {
                    (facts.channel_max, facts.frame_max) = tune(channel_max, frame_max).map_err(refuse)?;
                    (facts.heartbeat_seconds, self.0) = (heartbeat, OPEN);
                }
                (OPEN, Method::ConnectionOpen { virtual_host, .. }) => {
                    facts.virtual_host = virtual_host;
                    return Ok(Need::Open);
                }
                (expected, _) => {
                    return Err(refuse(Cause::CommandInvalid.because(format!("expected '{expected}', got '{name}'"))));
                }
            }
        }
        Ok(Need::Input)
    }

    fn take_login(&mut self, verdict: Result<(), Fault>, _: &ConnectionFacts, out: &mut Vec<u8>) -> OrEnd<()> {
        let (channel_max, frame_max, heartbeat) = (CHANNELS_MAX, FRAME_BYTES_MAX, HEARTBEAT_SECONDS);
        Ok(verdict.map(|()| put_method(out, 0, &Method::ConnectionTune { channel_max, frame_max, heartbeat }))?)
    }

    fn put_open(_: &Identity, _: &ConnectionFacts, is_accepted: bool, out: &mut Vec<u8>) {
        is_accepted.then(|| put_method(out, 0, &Method::ConnectionOpenOk));
    }

    fn refusal_to_open(fault: Fault) -> Exception {
        if fault.cause == Cause::NotAllowed { Exception(fault, MethodId::CONNECTION_OPEN) } else { fault.into() }
    }
}

/// Checks the client's limits. Zero asks for no limit, and gets the broker's.
fn tune(channel_max: u16, frame_max: u32) -> Result<(u16, u32), Fault> {
    if frame_max != 0 && !(FRAME_BYTES_MIN..=FRAME_BYTES_MAX).contains(&frame_max) {
        return Err(Cause::NotAllowed
            .because(format!("negotiated frame_max = {frame_max} is outside {FRAME_BYTES_MIN} to {FRAME_BYTES_MAX}")));
    }
    if channel_max > CHANNELS_MAX {
        let cause = format!("negotiated channel_max = {channel_max} is above {CHANNELS_MAX}");
        return Err(Cause::NotAllowed.because(cause));
    }
    let channel_max = if channel_max == 0 { CHANNELS_MAX } else { channel_max };
    Ok((channel_max, if frame_max == 0 { FRAME_BYTES_MAX } else { frame_max }))
}
