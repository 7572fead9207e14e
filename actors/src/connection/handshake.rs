//! From the protocol header to `connection.open-ok`.

use super::End;
use super::socket::{Incoming, Outgoing};
use crate::auth::{self, Proof, Visitor};
use crate::census::Place;
use crate::channel::Login;
use crate::context::Context;
use crate::replication::Replica;
use crate::visits::{Venue, Wire, venue_where};
use crate::{Socket, Tls, Visitors};
use lockstep_protocol::amqp091::{LINKS_CAPABILITY, Method, MethodId, PROTOCOL_HEADER, Table, TableRef, Value};
use lockstep_protocol::peer::{Business, ConnectionFacts, TlsFacts};
use lockstep_protocol::{Code, Fault, Name, log::Counted};
use std::{net::SocketAddr, sync::Arc, time::Duration};
use tokio::time::timeout;

pub(super) const FRAME_BYTES_MAX: u32 = 128 << 10;
const FRAME_BYTES_MIN: u32 = 4 << 10;
const CHANNELS_MAX: u16 = 2047;
const HEARTBEAT_SECONDS: u16 = 60;

const CLIENT_PROPERTY_BYTES_MAX: usize = 4096;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a client is kept waiting for a majority. Less than the handshake's, so that it is told why.
const SERVICE_TIMEOUT: Duration = Duration::from_secs(4);

const CAPABILITIES: [&str; 10] = [
    LINKS_CAPABILITY,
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

pub(super) struct Ends {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub tls: Option<TlsFacts>,
    /// Who it is, if it is in this process and so need not log in.
    pub known: Option<Visitor>,
}

pub(super) enum Outcome {
    Opened(Opened),
    /// Another node has taken the connection of this name, and answers its `connection.open`.
    Relayed(Wire, String),
}

pub(super) struct Opened {
    pub replica: Arc<Replica>,
    pub login: Login,
    pub facts: Box<ConnectionFacts>,
    pub place: Place,
}

pub(super) async fn secure(tls: Option<Arc<dyn Tls>>, socket: Socket) -> Option<Socket> {
    let (Some(tls), remote) = (tls, socket.remote) else { return Some(socket) };
    let secured = timeout(HANDSHAKE_TIMEOUT, tls.accept(Visitors::Clients, socket)).await.ok()?;
    // A load balancer's check only connects and hangs up.
    if let Some(error) = secured.as_ref().err().filter(|error| error.kind() == std::io::ErrorKind::InvalidData) {
        tracing::warn!("closing the connection from {remote}: TLS failed: {error}");
    }
    secured.ok()
}

pub(super) async fn perform(
    context: &Arc<Context>,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
    ends: Ends,
) -> Result<Outcome, End> {
    timeout(HANDSHAKE_TIMEOUT, negotiate(context, incoming, outgoing, ends)).await.unwrap_or(Err(End::SocketLost))
}

async fn negotiate(
    context: &Arc<Context>,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
    Ends { remote, local, tls, known }: Ends,
) -> Result<Outcome, End> {
    read_header(incoming, outgoing).await?;
    let certified = tls.as_ref().and_then(|tls| tls.user.as_deref());
    let mechanisms = if certified.is_some() { "PLAIN AMQPLAIN EXTERNAL" } else { "PLAIN AMQPLAIN" }.into();
    let (properties, locales) = (server_properties(context), "en_US".into());
    outgoing.send(&Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms, locales }).await?;
    let (client_properties, mechanism, response) = match incoming.read_method().await? {
        Method::ConnectionStartOk { properties, mechanism, response, .. } => (properties, mechanism, response),
        other => return Err(unexpected("connection.start-ok", &other)),
    };
    let is_within = known.is_some();
    let visitor = match known {
        Some(visitor) => visitor,
        None => {
            let (user, proof) = credentials(&mechanism, &response, certified)?;
            let registry = timeout(SERVICE_TIMEOUT, context.registry()).await.map_err(|_| not_serving(context))?;
            let refused =
                |refusal| Code::AccessRefused.because(format!("Login was refused for user '{user}': {refusal}"));
            auth::authenticate(context, &registry, user.clone(), proof, remote).await.map_err(refused)?
        }
    };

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
    let missing = || End::Fault(Code::NotAllowed.because(format!("vhost {virtual_host} not found")), MethodId(10, 40));
    let group = timeout(SERVICE_TIMEOUT, context.group_of(&virtual_host)).await.map_err(|_| not_serving(context))?;
    let group = group.ok_or_else(missing)?;
    auth::admit(context, &visitor, &virtual_host)
        .await
        .map_err(|refusal| End::Fault(Code::NotAllowed.because(refusal.to_string()), MethodId(10, 40)))?;
    if context.is_drained() && !is_within {
        return Err(Code::ConnectionForced.because("this node is drained or stopping; connect to another").into());
    }
    let facts = ConnectionFacts {
        opened_wall_millis: context.platform.wall_millis(),
        user: visitor.user,
        client_properties,
        virtual_host,
        remote,
        local,
        mechanism,
        tls,
        channel_max,
        frame_max,
        heartbeat_seconds,
    };
    let business = || Business::Connection { facts: facts.clone().into(), is_listed: visitor.is_listed };
    // A new client is better off elsewhere than waiting here for a leader.
    let venue = timeout(SERVICE_TIMEOUT, venue_where(context, group, Replica::is_led, business)).await;
    match venue.map_err(|_| not_serving(context))? {
        Venue::Here(replica) => open(context, outgoing, replica, facts, visitor.is_listed).map(Outcome::Opened),
        Venue::There(wire) => Ok(Outcome::Relayed(wire, facts.name())),
    }
}

pub(super) fn open(
    context: &Arc<Context>,
    outgoing: &mut Outgoing,
    replica: Arc<Replica>,
    mut facts: ConnectionFacts,
    is_listed: bool,
) -> Result<Opened, End> {
    let visitor = Visitor { user: facts.user.clone(), remote: facts.remote, is_listed };
    let login = login(&visitor, facts.virtual_host.clone(), &facts.client_properties);
    let place =
        Place::take(context, &login, Counted::Connections).map_err(|fault| End::Fault(fault, MethodId(10, 40)))?;
    outgoing.put(0, &Method::ConnectionOpenOk);
    facts.client_properties = shortened(facts.client_properties);
    Ok(Opened { replica, login, facts: facts.into(), place })
}

/// They are kept for as long as the connection, and listed with all the others.
fn shortened(properties: Table) -> Table {
    let mut bytes = 0;
    let fits = |(name, value): &(&[u8], Value)| {
        bytes += name.len() + value.as_bytes().len() + 6;
        bytes <= CLIENT_PROPERTY_BYTES_MAX
    };
    properties.view().iter().take_while(fits).collect()
}

async fn read_header(incoming: &mut Incoming, outgoing: &mut Outgoing) -> Result<(), End> {
    while incoming.buffer.len() < PROTOCOL_HEADER.len() {
        incoming.read_some().await?;
    }
    // Old clients of 0-9 send the second, and get on with 0-9-1.
    if [PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09"].iter().any(|header| incoming.buffer.starts_with(*header)) {
        incoming.buffer.drain(..PROTOCOL_HEADER.len());
        return Ok(());
    }
    outgoing.buffer.extend_from_slice(PROTOCOL_HEADER);
    outgoing.flush().await?;
    Err(End::SocketLost)
}

fn server_properties(context: &Context) -> Table {
    let capabilities = CAPABILITIES.iter().fold(Table::default(), |table, name| table.with_bool(name, true));
    Table::default()
        .with("capabilities", capabilities.as_value())
        .with_string("cluster_id", context.cluster_id().unwrap_or_default())
        .with_string("cluster_name", context.cluster_name())
        .with_string("platform", "Rust")
        .with_string("product", "Lockstep")
        .with_string("version", env!("CARGO_PKG_VERSION"))
}

fn login(visitor: &Visitor, virtual_host: Name, properties: &Table) -> Login {
    let capabilities = properties.get("capabilities").and_then(|value| value.as_table()).unwrap_or_default();
    let has = |name| capabilities.get(name).and_then(|value| value.as_bool()) == Some(true);
    // kombu, which runs on py-amqp, expects the specification's meaning from any broker that is not called RabbitMQ.
    let product = properties.get("product").and_then(|value| value.as_string());
    let resizes_consumers = product == Some(b"py-amqp");
    let (hears_cancels, hears_blocks) = (has("consumer_cancel_notify"), has("connection.blocked"));
    let is_link = has(LINKS_CAPABILITY);
    Login { hears_cancels, hears_blocks, resizes_consumers, is_link, ..Login::of_visitor(visitor, virtual_host) }
}

fn credentials<'a>(mechanism: &Name, response: &'a [u8], certified: Option<&str>) -> Result<(Name, Proof<'a>), Fault> {
    let found = match &**mechanism {
        b"EXTERNAL" => {
            let missing =
                || Code::AccessRefused.because("EXTERNAL needs TLS, with a client certificate that names a user");
            return Ok((certified.ok_or_else(missing)?.into(), Proof::Certificate));
        }
        b"PLAIN" => {
            let mut fields = response.splitn(3, |byte| *byte == 0).skip(1);
            fields.next().zip(fields.next())
        }
        b"AMQPLAIN" => TableRef::checked(response)
            .ok()
            .and_then(|table| table.get("LOGIN")?.as_string().zip(table.get("PASSWORD")?.as_string())),
        _ => return Err(Code::CommandInvalid.because(format!("unknown authentication mechanism '{mechanism}'"))),
    };
    let found = found.filter(|(user, _)| user.len() <= u8::MAX.into());
    let (user, password) = found.ok_or_else(|| Code::SyntaxError.because(format!("malformed {mechanism} response")))?;
    Ok((user.into(), Proof::Password(password)))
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

fn not_serving(context: &Context) -> Fault {
    let cause = match context.alarms.of(context.id).disk {
        true => "its disk may be full",
        false if context.is_alone() => "it is recovering; see its log",
        false => "it is catching up, or cannot reach a majority of its cluster",
    };
    Code::ConnectionForced.because(format!("this node is not serving: {cause}"))
}
