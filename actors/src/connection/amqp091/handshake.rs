//! From `connection.start` to `connection.open`.

use super::End;
use crate::channel::Login;
use crate::connection::admission::{Ends, Outcome, identity};
use crate::connection::socket::{Incoming, Outgoing};
use crate::connection::{CHANNELS_MAX, FRAME_BYTES_MAX};
use crate::context::Context;
use lockstep_protocol::amqp091::{LINK_IDS_CAPABILITY, LINKS_CAPABILITY, Method, MethodId, Table};
use lockstep_protocol::peer::{ConnectionFacts, Protocol};
use lockstep_protocol::{Code, Fault};
use std::sync::Arc;

const FRAME_BYTES_MIN: u32 = 4 << 10;
const HEARTBEAT_SECONDS: u16 = 60;

const CAPABILITIES: [&str; 11] = [
    LINKS_CAPABILITY,
    LINK_IDS_CAPABILITY,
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

pub(super) async fn perform(
    context: &Arc<Context>,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
    ends: &mut Ends,
) -> Result<Outcome, End> {
    let mechanisms = if ends.certified().is_some() { "PLAIN AMQPLAIN EXTERNAL" } else { "PLAIN AMQPLAIN" }.into();
    let (properties, locales) = (server_properties(context), "en_US".into());
    outgoing.send(&Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms, locales }).await?;
    let (client_properties, mechanism, response) = match incoming.read_method().await? {
        Method::ConnectionStartOk { properties, mechanism, response, .. } => (properties, mechanism, response),
        other => return Err(unexpected("connection.start-ok", &other)),
    };
    let visitor = ends.log_in(context, &mechanism, &response).await?;

    let (channel_max, frame_max, heartbeat) = (CHANNELS_MAX, FRAME_BYTES_MAX, HEARTBEAT_SECONDS);
    outgoing.send(&Method::ConnectionTune { channel_max, frame_max, heartbeat }).await?;
    let (channel_max, frame_max, heartbeat_seconds) = match incoming.read_method().await? {
        Method::ConnectionTuneOk { channel_max, frame_max, heartbeat } => {
            tune(channel_max, frame_max, heartbeat).map_err(|fault| End::Fault(fault, MethodId(10, 31)))?
        }
        other => return Err(unexpected("connection.tune-ok", &other)),
    };
    let virtual_host = match incoming.read_method().await? {
        Method::ConnectionOpen { virtual_host, .. } => virtual_host,
        other => return Err(unexpected("connection.open", &other)),
    };
    let facts = ConnectionFacts {
        opened_wall_millis: context.platform.wall_millis(),
        user: visitor.user.clone(),
        protocol: Protocol::Amqp091,
        client_properties,
        virtual_host,
        remote: ends.remote,
        local: ends.local,
        mechanism,
        tls: ends.tls.clone(),
        channel_max,
        frame_max,
        heartbeat_seconds,
    };
    ends.admit(context, &visitor, facts).await.map_err(refusal_to_open)
}

pub(super) fn refusal_to_open(fault: Fault) -> End {
    if fault.code == Code::NotAllowed { End::Fault(fault, MethodId(10, 40)) } else { fault.into() }
}

fn server_properties(context: &Context) -> Table {
    let capabilities = CAPABILITIES.iter().fold(Table::default(), |table, name| table.with_bool(name, true));
    let properties = Table::default().with("capabilities", capabilities.as_value());
    identity(context).iter().fold(properties, |properties, (name, value)| properties.with_string(name, value))
}

pub(super) fn describe(login: Login, properties: &Table) -> Login {
    let capabilities = properties.get("capabilities").and_then(|value| value.as_table()).unwrap_or_default();
    let has = |name| capabilities.get(name).and_then(|value| value.as_bool()) == Some(true);
    // kombu, which runs on py-amqp, expects the specification's meaning from any broker that is not called RabbitMQ.
    let product = properties.get("product").and_then(|value| value.as_string());
    let resizes_consumers = product == Some(b"py-amqp");
    let (hears_cancels, hears_blocks) = (has("consumer_cancel_notify"), has("connection.blocked"));
    let is_link = has(LINKS_CAPABILITY);
    Login { hears_cancels, hears_blocks, resizes_consumers, is_link, ..login }
}

/// Zero asks for no limit, and gets the broker's.
fn tune(channel_max: u16, frame_max: u32, heartbeat: u16) -> Result<(u16, u32, u16), Fault> {
    if frame_max != 0 && !(FRAME_BYTES_MIN..=FRAME_BYTES_MAX).contains(&frame_max) {
        return Err(Code::NotAllowed
            .because(format!("negotiated frame_max = {frame_max} is outside {FRAME_BYTES_MIN} to {FRAME_BYTES_MAX}")));
    }
    if channel_max > CHANNELS_MAX {
        return Err(Code::NotAllowed.because(format!("negotiated channel_max = {channel_max} is above {CHANNELS_MAX}")));
    }
    let channel_max = if channel_max == 0 { CHANNELS_MAX } else { channel_max };
    Ok((channel_max, if frame_max == 0 { FRAME_BYTES_MAX } else { frame_max }, heartbeat))
}

fn unexpected(expected: &str, got: &Method) -> End {
    End::Fault(Code::CommandInvalid.because(format!("expected '{expected}', got '{}'", got.name())), got.id())
}
