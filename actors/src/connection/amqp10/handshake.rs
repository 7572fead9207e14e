//! SASL, and the client's `open`.

use super::{End, SILENCE_MAX};
use crate::Visitor;
use crate::connection::admission::{Ends, Outcome, identity};
use crate::connection::socket::{Incoming, Outgoing};
use crate::connection::{CHANNELS_MAX, FRAME_BYTES_MAX, HANDSHAKE_FRAME_BYTES_MAX};
use crate::context::Context;
use lockstep_protocol::amqp10::{
    Condition, Descriptor, FRAME_BYTES_MIN, Failure, Frame, Open, PROTOCOL_HEADER, SASL_HEADER, Value, put_frame,
};
use lockstep_protocol::peer::{ConnectionFacts, Protocol};
use lockstep_protocol::{Code, Name};
use std::sync::Arc;

const CAPABILITIES: [&str; 2] = ["ANONYMOUS-RELAY", "DELAYED_DELIVERY"];

const IDLE_MILLIS_MIN: u32 = 100;

const SASL_OK: u8 = 0;
const SASL_AUTH: u8 = 1;
const SASL_SYS_TEMP: u8 = 4;

/// A failure is one to be told in a `close`. One in SASL has been told already, and ends as a lost socket.
pub(super) async fn perform(
    context: &Arc<Context>,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
    ends: &mut Ends,
) -> Result<Outcome, End> {
    let login = log_in(context, incoming, outgoing, ends).await;
    let code = match &login {
        Ok(_) => SASL_OK,
        Err(End::Failed(failure)) => {
            tracing::warn!("closing the connection from {}: {failure}", ends.remote);
            if failure.condition == Condition::CONNECTION_FORCED { SASL_SYS_TEMP } else { SASL_AUTH }
        }
        Err(_) => return Err(End::SocketLost),
    };
    put_frame(&mut outgoing.buffer, 0, Descriptor::SaslOutcome, |fields| _ = fields.ubyte(code));
    outgoing.flush().await?;
    let (visitor, mechanism) = login.map_err(|_| End::SocketLost)?;
    let header = incoming.read_header().await?;
    outgoing.buffer.extend_from_slice(PROTOCOL_HEADER);
    outgoing.flush().await?;
    if header != *PROTOCOL_HEADER {
        return Err(End::SocketLost);
    }
    let describe = |open: Value| facts(context, ends, &visitor, mechanism, &Open::parse(open)?);
    let facts = read(incoming, Descriptor::Open, describe).await?;
    Ok(ends.admit(context, &visitor, facts).await.map_err(Failure::from)?)
}

async fn log_in(
    context: &Context,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
    ends: &Ends,
) -> Result<(Visitor, Name), End> {
    let offered = if ends.certified().is_some() { &["PLAIN", "EXTERNAL"][..] } else { &["PLAIN"] };
    outgoing.buffer.extend_from_slice(SASL_HEADER);
    put_frame(&mut outgoing.buffer, 0, Descriptor::SaslMechanisms, |fields| _ = fields.symbols(offered));
    outgoing.flush().await?;
    let (mechanism, response) = read(incoming, Descriptor::SaslInit, |init| {
        let [mechanism, response] = init.fields()?;
        Ok((shortened(mechanism.required()?), response.optional::<&[u8]>()?.map(Vec::from)))
    })
    .await?;
    if !offered.iter().any(|name| *name.as_bytes() == *mechanism) {
        let fault = Code::AccessRefused.because(format!("the mechanism '{mechanism}' was not offered"));
        return Err(End::Failed(fault.into()));
    }
    let response = match response {
        None if *mechanism == *b"PLAIN" => {
            put_frame(&mut outgoing.buffer, 0, Descriptor::SaslChallenge, |fields| _ = fields.binary(b""));
            outgoing.flush().await?;
            read(incoming, Descriptor::SaslResponse, |it| Ok(it.fields::<1>()?[0].required::<&[u8]>()?.into())).await?
        }
        response => response.unwrap_or_default(),
    };
    Ok((ends.log_in(context, &mechanism, &response).await.map_err(Failure::from)?, mechanism))
}

async fn read<T>(
    incoming: &mut Incoming,
    expected: Descriptor,
    take: impl FnOnce(Value) -> Result<T, Failure>,
) -> Result<T, End> {
    loop {
        let Some(frame) = Frame::parse(&incoming.buffer, HANDSHAKE_FRAME_BYTES_MAX)? else {
            incoming.read_some().await?;
            continue;
        };
        let len = frame.wire_len;
        if frame.body.is_empty() {
            incoming.buffer.drain(..len);
            continue;
        }
        let (descriptor, value, _) = frame.split()?;
        if descriptor != expected {
            let cause = format!("expected '{}', got '{}'", expected.symbol(), descriptor.symbol());
            return Err(Condition::ILLEGAL_STATE.because(cause).into());
        }
        let taken = take(value);
        incoming.buffer.drain(..len);
        return Ok(taken?);
    }
}

fn facts(
    context: &Context,
    ends: &Ends,
    visitor: &Visitor,
    mechanism: Name,
    open: &Open,
) -> Result<ConnectionFacts, Failure> {
    if open.frame_max < FRAME_BYTES_MIN {
        return Err(
            Condition::INVALID_FIELD.because(format!("the max-frame-size has to be at least {FRAME_BYTES_MIN}"))
        );
    }
    if (1..IDLE_MILLIS_MIN).contains(&open.idle_millis) {
        return Err(Condition::NOT_ALLOWED.because(format!("an idle-time-out has to be at least {IDLE_MILLIS_MIN} ms")));
    }
    Ok(ConnectionFacts {
        protocol: Protocol::Amqp10 { container_id: shortened(open.container_id), idle_millis: open.idle_millis },
        user: visitor.user.clone(),
        virtual_host: open.hostname.and_then(|name| name.strip_prefix(b"vhost:")).map_or("/".into(), Name::from),
        remote: ends.remote,
        local: ends.local,
        mechanism,
        tls: ends.tls.clone(),
        client_properties: open.properties.to_table(),
        channel_max: open.channel_max.min(CHANNELS_MAX - 1),
        frame_max: open.frame_max.min(FRAME_BYTES_MAX),
        heartbeat_seconds: SILENCE_MAX.as_secs() as u16,
        opened_wall_millis: context.platform.wall_millis(),
    })
}

/// For a name that is only shown.
pub(super) fn shortened(name: &[u8]) -> Name {
    name[..name.len().min(200)].into()
}

/// A refusal too has to follow an `open`.
pub(super) fn put_open(context: &Context, outgoing: &mut Outgoing, frame_max: u32, is_accepted: bool) {
    // The cluster's name may not fit in the smallest frames.
    let fits = |(_, value): &&(&str, String)| value.len() <= 40 || frame_max >= 2 * FRAME_BYTES_MIN;
    put_frame(&mut outgoing.buffer, 0, Descriptor::Open, |fields| {
        fields.string(context.name_of(context.id)).null().uint(FRAME_BYTES_MAX).ushort(CHANNELS_MAX - 1);
        fields.uint(SILENCE_MAX.as_millis() as u32 / 2).null().null().symbols(&CAPABILITIES).null().map(|entries| {
            identity(context).iter().filter(fits).for_each(|(name, value)| _ = entries.symbol(name).string(value));
            // Qpid JMS and Artemis's clients then wait for the reason.
            if !is_accepted {
                entries.symbol("amqp:connection-establishment-failed").bool(true);
            }
        });
    });
}
