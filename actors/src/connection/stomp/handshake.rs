//! The CONNECT, and its answer.

use super::{Failure, terms_of};
use crate::auth::GUEST;
use crate::connection::adapter::{End, Handshake, Identity, Need};
use lockstep_protocol::peer::{ConnectionFacts, Protocol};
use lockstep_protocol::wire::stomp::{Frame, Scanner, Writer, wire_len};
use lockstep_protocol::{Cause, Fault, Name};

/// The shortest interval of heart-beats that the broker agrees to, as in RabbitMQ.
const HEART_BEAT_MILLIS_MIN: u32 = 1000;

#[derive(Default)]
pub(in crate::connection) struct Connecting {
    scanner: Scanner,
    has_connected: bool,
}

impl Handshake<Failure> for Connecting {
    fn begin(_: &Identity, _: &ConnectionFacts, _: &mut Vec<u8>) -> Self {
        Self::default()
    }

    fn advance(
        &mut self,
        input: &mut &[u8],
        facts: &mut ConnectionFacts,
        _: &mut Vec<u8>,
    ) -> Result<Need, End<Failure>> {
        if self.has_connected {
            return Ok(Need::Open);
        }
        let Some(parts) = self.scanner.find(input, 1 << 10)? else { return Ok(Need::Input) };
        (*input, self.has_connected) = (&input[wire_len(parts)..], true);
        Ok(Need::Login(take_connect(&Frame::parse(parts, 0)?, facts)?))
    }

    fn take_login(
        &mut self,
        verdict: Result<(), Fault>,
        _: &ConnectionFacts,
        _: &mut Vec<u8>,
    ) -> Result<(), End<Failure>> {
        Ok(verdict?)
    }

    fn put_open(identity: &Identity, facts: &ConnectionFacts, is_accepted: bool, out: &mut Vec<u8>) {
        if is_accepted {
            let (minor, session, [own, of_client]) = terms_of(facts);
            let stated = |name| identity.properties.iter().find(|(own, _)| *own == name).map_or("", |(_, value)| value);
            let mut frame = Writer::begin(out, 0, "CONNECTED");
            frame.header("version", format!("1.{minor}")).header("heart-beat", format!("{own},{of_client}"));
            frame.header("session", &**session).header("server", [stated("product"), stated("version")].join("/"));
            frame.finish(b"");
        }
    }

    fn refusal_to_open(fault: Fault) -> Failure {
        fault.into()
    }
}

/// Notes what the CONNECT settles, and returns its login as a response of SASL.
fn take_connect(frame: &Frame, facts: &mut ConnectionFacts) -> Result<Vec<u8>, Fault> {
    let Protocol::Stomp { minor, heart_beat_millis, .. } = &mut facts.protocol else {
        unreachable!("the port says the protocol")
    };
    if !matches!(frame.command, b"CONNECT" | b"STOMP") {
        return Err(Cause::CommandInvalid.because("the first frame has to be a CONNECT"));
    }
    let list = |name, default| Name::from(frame.get(name).unwrap_or(default)).to_text();
    let versions = list("accept-version", b"1.0");
    let newest = (0..=2).rfind(|minor| versions.split(',').any(|it| it.trim() == format!("1.{minor}")));
    *minor = newest.ok_or_else(|| Cause::NotImplemented.because("the versions are 1.0, 1.1 and 1.2"))?;
    let agreed =
        |text: &str| text.trim().parse().ok().map(|it: u32| if it == 0 { 0 } else { it.max(HEART_BEAT_MILLIS_MIN) });
    let intervals =
        list("heart-beat", b"0,0").split_once(',').and_then(|(sent, wanted)| Some([agreed(wanted)?, agreed(sent)?]));
    *heart_beat_millis =
        intervals.ok_or_else(|| Cause::SyntaxError.because("header 'heart-beat' is not two numbers"))?;
    facts.heartbeat_seconds = (heart_beat_millis[1] / 1000).try_into().unwrap_or(u16::MAX);
    facts.virtual_host = frame.short("host")?.unwrap_or(b"/").into();

    let (user, password) = (frame.get("login"), frame.get("passcode"));
    let is_anonymous = user.is_none() && password.is_none();
    facts.mechanism = if is_anonymous && facts.certified().is_some() { "EXTERNAL" } else { "PLAIN" }.into();
    let default = if is_anonymous { GUEST.as_bytes() } else { b"" };
    Ok([&[], user.unwrap_or(default), password.unwrap_or(default)].join(&0))
}
