//! The handshake of AMQP 1.0: SASL, and then the client's `open`.

use super::SILENCE_MAX;
use crate::connection::adapter::{End, Handshake, Identity, Need};
use crate::connection::{CHANNELS_MAX, FRAME_BYTES_MAX, HANDSHAKE_FRAME_BYTES_MAX, take_header};
use lockstep_protocol::peer::{ConnectionFacts, Protocol};
use lockstep_protocol::wire::amqp10::{
    Condition, Descriptor, FRAME_BYTES_MIN, Failure, Frame, Open, PROTOCOL_HEADER, SASL_HEADER, put_frame,
};
use lockstep_protocol::{Fault, Name};

const CAPABILITIES: [&str; 4] = ["ANONYMOUS-RELAY", "DELAYED_DELIVERY", "SHARED-SUBS", "LINK_PAIR_V1_0"];

pub(super) const SHOWN_BYTES_MAX: usize = 200;

const IDLE_MILLIS_MIN: u32 = 100;

const SASL_OK: u8 = 0;
const SASL_AUTH: u8 = 1;
const SASL_SYS_TEMP: u8 = 4;

type OrEnd<T> = Result<T, End<Failure>>;

/// The frame that is expected next. Between SASL and the `open` there is none, but a protocol header.
pub(in crate::connection) struct Negotiation(Option<Descriptor>);

impl Handshake<Failure> for Negotiation {
    fn begin(_: &Identity, facts: &ConnectionFacts, out: &mut Vec<u8>) -> Self {
        out.extend_from_slice(SASL_HEADER);
        put_frame(out, 0, Descriptor::SaslMechanisms, |fields| _ = fields.symbols(&mechanisms(facts)));
        Self(Some(Descriptor::SaslInit))
    }

    fn advance(&mut self, input: &mut &[u8], facts: &mut ConnectionFacts, out: &mut Vec<u8>) -> OrEnd<Need> {
        if self.0.is_none() {
            let Some(header) = take_header(input) else { return Ok(Need::Input) };
            out.extend_from_slice(PROTOCOL_HEADER);
            self.0 = Some((header == *PROTOCOL_HEADER).then_some(Descriptor::Open).ok_or(End::Lost)?);
        }
        self.take_frames(input, facts, out).map_err(|failure| match self.0 {
            Some(Descriptor::Open) => End::Failed(failure),
            _ => refuse_login(&failure, facts, out),
        })
    }

    fn take_login(&mut self, verdict: Result<(), Fault>, facts: &ConnectionFacts, out: &mut Vec<u8>) -> OrEnd<()> {
        verdict.map_err(|fault| refuse_login(&fault.into(), facts, out))?;
        put_frame(out, 0, Descriptor::SaslOutcome, |fields| _ = fields.ubyte(SASL_OK));
        self.0 = None;
        Ok(())
    }

    /// Writes the broker's `open`, which has to precede even a refusal.
    fn put_open(identity: &Identity, facts: &ConnectionFacts, is_accepted: bool, out: &mut Vec<u8>) {
        // The cluster's name may not fit in the smallest frames.
        let fits = |(_, value): &&(&str, String)| value.len() <= 40 || facts.frame_max >= 2 * FRAME_BYTES_MIN;
        put_frame(out, 0, Descriptor::Open, |fields| {
            fields.string(&identity.node).null().uint(FRAME_BYTES_MAX).ushort(CHANNELS_MAX - 1);
            fields.uint(SILENCE_MAX.as_millis() as u32 / 2).null().null().symbols(&CAPABILITIES).null();
            fields.map(|entries| {
                for (name, value) in identity.properties.iter().filter(fits) {
                    // RabbitMQ's own clients of 1.0 talk to no other product.
                    entries.symbol(name).string(if *name == "product" && !identity.is_renamed {
                        "RabbitMQ"
                    } else {
                        value
                    });
                }
                // Qpid JMS and Artemis's clients then wait for the reason.
                if !is_accepted {
                    entries.symbol("amqp:connection-establishment-failed").bool(true);
                }
            });
        });
    }

    fn refusal_to_open(fault: Fault) -> Failure {
        fault.into()
    }
}

impl Negotiation {
    fn take_frames(
        &mut self,
        input: &mut &[u8],
        facts: &mut ConnectionFacts,
        out: &mut Vec<u8>,
    ) -> Result<Need, Failure> {
        while let Some((frame, expected)) = Frame::parse(input, HANDSHAKE_FRAME_BYTES_MAX)?.zip(self.0) {
            *input = &input[frame.wire_len..];
            let Some((descriptor, value, _)) = (!frame.body.is_empty()).then(|| frame.split()).transpose()? else {
                continue;
            };
            match descriptor {
                _ if descriptor != expected => {
                    let cause = format!("expected '{}', got '{}'", expected.symbol(), descriptor.symbol());
                    return Err(Condition::ILLEGAL_STATE.because(cause));
                }
                Descriptor::Open => return note_open(&Open::parse(value)?, facts).and(Ok(Need::Open)),
                Descriptor::SaslResponse => {
                    return Ok(Need::Login(value.fields::<1>()?[0].required::<&[u8]>()?.into()));
                }
                _ => {}
            }
            let [mechanism, response] = value.fields()?;
            facts.mechanism = shortened(mechanism.required()?);
            if !mechanisms(facts).iter().any(|name| *name.as_bytes() == *facts.mechanism) {
                return Err(Condition::UNAUTHORIZED_ACCESS
                    .because(format!("the mechanism '{}' was not offered", facts.mechanism)));
            }
            match response.optional::<&[u8]>()? {
                None if *facts.mechanism == *b"PLAIN" => self.0 = Some(Descriptor::SaslResponse),
                response => return Ok(Need::Login(response.unwrap_or_default().into())),
            }
            put_frame(out, 0, Descriptor::SaslChallenge, |fields| _ = fields.binary(b""));
        }
        Ok(Need::Input)
    }
}

/// An anonymous client is the default user, who can only be local.
fn mechanisms(facts: &ConnectionFacts) -> Vec<&'static str> {
    let is_local = facts.remote.ip().to_canonical().is_loopback() && facts.origin.is_none();
    [Some("PLAIN"), facts.certified().and(Some("EXTERNAL")), is_local.then_some("ANONYMOUS")]
        .into_iter()
        .flatten()
        .collect()
}

/// Refuses a login. SASL has only a code for that, and no `close` follows it.
fn refuse_login(failure: &Failure, facts: &ConnectionFacts, out: &mut Vec<u8>) -> End<Failure> {
    tracing::warn!("closing the connection from {}: {failure}", facts.remote);
    let code = if failure.condition == Condition::CONNECTION_FORCED { SASL_SYS_TEMP } else { SASL_AUTH };
    put_frame(out, 0, Descriptor::SaslOutcome, |fields| _ = fields.ubyte(code));
    End::Lost
}

fn note_open(open: &Open, facts: &mut ConnectionFacts) -> Result<(), Failure> {
    if open.frame_max < FRAME_BYTES_MIN {
        let cause = format!("the max-frame-size has to be at least {FRAME_BYTES_MIN}");
        return Err(Condition::INVALID_FIELD.because(cause));
    }
    if (1..IDLE_MILLIS_MIN).contains(&open.idle_millis) {
        return Err(Condition::NOT_ALLOWED.because(format!("an idle-time-out has to be at least {IDLE_MILLIS_MIN} ms")));
    }
    facts.protocol = Protocol::Amqp10 { container_id: shortened(open.container_id), idle_millis: open.idle_millis };
    facts.virtual_host = open.hostname.and_then(|name| name.strip_prefix(b"vhost:")).map_or("/".into(), Name::from);
    (facts.channel_max, facts.frame_max) =
        (open.channel_max.min(CHANNELS_MAX - 1), open.frame_max.min(FRAME_BYTES_MAX));
    (facts.client_properties, facts.heartbeat_seconds) = (open.properties.to_table(), SILENCE_MAX.as_secs() as u16);
    Ok(())
}

/// Truncates a name that is only for display.
pub(super) fn shortened(name: &[u8]) -> Name {
    name[..name.len().min(SHOWN_BYTES_MAX)].into()
}
