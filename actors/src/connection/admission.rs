//! Decides who a client is, whether it may use its virtual host, and which node serves it, for any protocol.

use super::adapter::Identity;
use crate::auth;
use crate::auth::{Authenticated, Proof};
use crate::channel::{Client, Login};
use crate::cluster::forward::{ForwardTarget, PeerSocket, target_where};
use crate::runtime::{Evictable, Permit};
use crate::shared::context::{Context, Listing, Place};
use crate::shared::credentials::Refusal;
use crate::shared::hooks::EventKind;
use crate::shared::mailboxes::ToClient;
use crate::shared::replica::Replica;
use crate::shared::settings::RABBITMQ_VERSION;
use lockstep_protocol::log::Counted;
use lockstep_protocol::message::{Table, TableRef, Value};
use lockstep_protocol::peer::{Authority, ConnectionFacts, Operation, Protocol};
use lockstep_protocol::{Cause, Fault, GroupId, Name, NodeId};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

const CLIENT_PROPERTY_BYTES_MAX: usize = 4096;

/// How long a client waits for a majority. It is less than the handshake's timeout, so that the client is told why.
const SERVICE_TIMEOUT: Duration = Duration::from_secs(4);

/// A connection's share of the node's room for connections, which it holds until this is dropped.
pub(super) enum Standing {
    /// The client is in this process, and so need not log in.
    Within(Authenticated),
    Pending(#[expect(dead_code, reason = "it is only held")] Evictable),
    Admitted(#[expect(dead_code, reason = "it is only held")] Permit),
}

pub(super) enum Outcome {
    Here(Admitted),
    /// Another node has taken the connection, and answers its open.
    Relayed(PeerSocket),
}

pub(super) struct Admitted {
    pub replica: Arc<Replica>,
    pub facts: Box<ConnectionFacts>,
    pub authority: Authority,
    pub relay: Option<NodeId>,
    /// Why this node cannot take a client that another has admitted.
    pub refusal: Option<Fault>,
}

pub(super) struct LocalClient {
    pub client: Arc<Client>,
    pub inbox: UnboundedReceiver<ToClient>,
    /// The connection is listed and counted until these are dropped.
    pub listing: (Listing, Place),
    pub presence: Presence,
}

pub(super) async fn log_in(
    context: &Context,
    standing: &Standing,
    facts: &ConnectionFacts,
    response: &[u8],
) -> Result<Authenticated, Fault> {
    if let Standing::Within(authenticated) = standing {
        return Ok(authenticated.clone());
    }
    let (user, proof) = match (&facts.protocol, &*facts.mechanism) {
        (Protocol::Amqp10 { .. }, b"ANONYMOUS") => (auth::GUEST.into(), Proof::Password(auth::GUEST.as_bytes())),
        _ => credentials(&facts.mechanism, response, facts.certified())?,
    };
    let metadata = timeout(SERVICE_TIMEOUT, context.metadata()).await.map_err(|_| not_serving(context))?;
    let refused = |refusal| match refusal {
        Refusal::Unavailable(reason) => Cause::ConnectionForced.because(reason),
        _ => Cause::AccessRefused.because(format!("Login was refused for user '{user}': {refusal}")),
    };
    let verdict = auth::authenticate(context, &metadata, user.clone(), proof, facts.remote).await;
    // Any site that is open in a browser on this machine connects over loopback.
    let verdict = verdict.and_then(|found| match *found.user == *auth::GUEST.as_bytes() && facts.origin.is_some() {
        true => Err(Refusal::Denied("a web page cannot log in as this user".into())),
        false => Ok(found),
    });
    let key = if verdict.is_ok() { "user.authentication.success" } else { "user.authentication.failure" };
    context.publish_connection_event(key, facts, |headers| {
        let headers = headers.with_string("connection_name", facts.name()).with_string("connection_type", "network");
        match &verdict {
            Ok(authenticated) => headers.with_string("name", &*authenticated.user),
            Err(refusal) => headers.with_string("name", &*user).with_string("error", refusal.to_string()),
        }
    });
    verdict.map_err(refused)
}

pub(super) async fn admit(
    context: &Arc<Context>,
    standing: &mut Standing,
    authenticated: &Authenticated,
    facts: &ConnectionFacts,
) -> Result<Outcome, Fault> {
    let (virtual_host, authority) = (&facts.virtual_host, || authenticated.authority.clone());
    let group = timeout(SERVICE_TIMEOUT, context.group_of(virtual_host)).await.map_err(|_| not_serving(context))?;
    let group = group.ok_or_else(|| Cause::NotAllowed.because(format!("vhost {virtual_host} not found")))?;
    let admitted = auth::admit(context, authenticated, virtual_host).await;
    admitted.map_err(|refusal| Cause::NotAllowed.because(refusal.to_string()))?;
    context.why_stopped(group).map_or(Ok(()), |reason| Err(Cause::ConnectionForced.because(reason)))?;
    if let Standing::Pending(_) = standing {
        if context.is_drained() {
            return Err(Cause::ConnectionForced.because("this node is drained or stopping; connect to another"));
        }
        let is_relayed = context.replica(group).is_none();
        *standing = Standing::Admitted(context.client_table.take_descriptors(1 + usize::from(is_relayed))?);
    }
    let operation = || Operation::Connection { facts: facts.clone().into(), authority: authority() };
    // A new client is better off elsewhere than waiting here for a leader.
    let target = timeout(SERVICE_TIMEOUT, target_where(context, group, Replica::is_led, operation)).await;
    Ok(match target.map_err(|_| not_serving(context))? {
        ForwardTarget::Here(replica) => Outcome::Here(Admitted {
            replica,
            facts: facts.clone().into(),
            authority: authority(),
            relay: None,
            refusal: None,
        }),
        ForwardTarget::There(peer_socket) => Outcome::Relayed(*peer_socket),
    })
}

impl Admitted {
    /// Attaches the client to the replica. `complete` adds to its login what the client has said that it understands.
    pub fn admit_here(
        &self,
        context: &Arc<Context>,
        complete: fn(Login, &ConnectionFacts) -> Login,
    ) -> Result<LocalClient, Fault> {
        let Self { replica, facts, authority, relay, refusal } = self;
        refusal.clone().map_or(Ok(()), Err)?;
        let authenticated =
            Authenticated { user: facts.user.clone(), remote: facts.remote, authority: authority.clone() };
        let login = Login::of_authenticated(&authenticated, facts.virtual_host.clone());
        let login = complete(Login { relay: *relay, connection: Some(facts.name().into()), ..login }, facts);
        let place = Place::take(context, &login.user, &login.virtual_host, Counted::Connections)?;
        let presence = Presence::begin(context.clone(), replica.group, login.user.clone(), facts.remote);
        let (client, inbox) = Client::attach(context.clone(), replica.clone(), login);
        Ok(LocalClient { listing: (client.list_as(facts.name()), place), client, inbox, presence })
    }
}

pub(super) fn identity(context: &Context) -> Identity {
    let properties = [
        ("cluster_id", context.cluster_id().unwrap_or_default().to_string()),
        ("cluster_name", context.cluster_name().to_string()),
        ("platform", "Rust".into()),
        ("product", context.settings.product_name.clone().unwrap_or("Lockstep".into())),
        ("version", RABBITMQ_VERSION.into()),
        ("lockstep_version", env!("CARGO_PKG_VERSION").into()),
        ("node", context.name_of(context.id)),
    ];
    Identity { node: context.name_of(context.id), properties, is_renamed: context.settings.product_name.is_some() }
}

/// Truncates a client's properties, since they are kept for as long as the connection and listed with all the others.
pub(super) fn shortened(properties: &Table) -> Table {
    let mut bytes = 0;
    let fits = |(name, value): &(&[u8], Value)| {
        bytes += name.len() + value.as_bytes().len() + 6;
        bytes <= CLIENT_PROPERTY_BYTES_MAX
    };
    properties.view().iter().take_while(fits).collect()
}

fn credentials<'a>(mechanism: &Name, response: &'a [u8], certified: Option<&str>) -> Result<(Name, Proof<'a>), Fault> {
    let found = match &**mechanism {
        b"EXTERNAL" => {
            let missing =
                || Cause::AccessRefused.because("EXTERNAL needs TLS, with a client certificate that names a user");
            return Ok((certified.ok_or_else(missing)?.into(), Proof::Certificate));
        }
        b"PLAIN" => {
            let mut fields = response.splitn(3, |byte| *byte == 0).skip(1);
            fields.next().zip(fields.next())
        }
        b"AMQPLAIN" => TableRef::checked(response)
            .ok()
            .and_then(|table| table.get("LOGIN")?.as_string().zip(table.get("PASSWORD")?.as_string())),
        _ => return Err(Cause::CommandInvalid.because(format!("unknown authentication mechanism '{mechanism}'"))),
    };
    let found = found.filter(|(user, _)| user.len() <= u8::MAX.into());
    let (user, password) =
        found.ok_or_else(|| Cause::SyntaxError.because(format!("malformed {mechanism} response")))?;
    Ok((user.into(), Proof::Password(password)))
}

fn not_serving(context: &Context) -> Fault {
    let cause = match context.alarms.of(context.id).disk {
        true => "its disk may be full",
        false if context.is_alone() => "it is recovering; see its log",
        false => "it is catching up, or cannot reach a majority of its cluster",
    };
    Cause::ConnectionForced.because(format!("this node is not serving: {cause}"))
}

/// Announces a connection to the plugins, and announces its end when this is dropped.
pub(crate) struct Presence {
    context: Arc<Context>,
    group: GroupId,
    user: Name,
    remote: SocketAddr,
}

impl Presence {
    pub fn begin(context: Arc<Context>, group: GroupId, user: Name, remote: SocketAddr) -> Self {
        context.plugins.announce(Some(group), || EventKind::ConnectionOpened { user: user.to_text(), remote });
        Self { context, group, user, remote }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let closed = || EventKind::ConnectionClosed { user: self.user.to_text(), remote: self.remote };
        self.context.plugins.announce(Some(self.group), closed);
    }
}
