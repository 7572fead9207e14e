//! Routes for the limits on what a user or a virtual host may have.

use super::call::{Call, Host, done};
use super::login::Rank;
use super::{Problem, Reply};
use crate::input::{Integer, Object};
use lockstep_protocol::log::{Counted, Holder, Limit, MetadataCommand};
use lockstep_protocol::machine::Metadata;
use serde_json::{Value, json};

const NAMES: [(&str, Counted); 3] =
    [("max-connections", Counted::Connections), ("max-channels", Counted::Channels), ("max-queues", Counted::Queues)];

pub(super) async fn of_hosts(call: Call) -> Reply {
    let describe = |host: Host| json!({ "vhost": host.name.to_text(), "value": declared(&call.metadata, Holder::VirtualHost(host.name)) });
    call.list(call.hosts_seen_by(Rank::Monitoring).await?.into_iter().map(describe).filter(has_any))
}

pub(super) async fn of_users(call: Call) -> Reply {
    let is_seen = |name: &&_| {
        call.matches("user", name) && (call.caller.is(Rank::Monitoring) || **name == call.caller.authenticated.user)
    };
    let users = call.metadata.users.keys().filter(is_seen);
    let rows = users
        .map(|name| json!({ "user": name.to_text(), "value": declared(&call.metadata, Holder::User(name.clone())) }));
    call.list(rows.filter(has_any))
}

pub(super) async fn put(call: Call, body: Object) -> Reply {
    set(&call, body.require::<Integer>("value")?.0).await
}

pub(super) async fn delete(call: Call) -> Reply {
    set(&call, -1).await
}

async fn set(call: &Call, value: i64) -> Reply {
    let holder = match call.part("user") {
        Some(_) => call.user().map(|_| Holder::User(call.name("user")))?,
        None => Holder::VirtualHost(call.host().await?.name),
    };
    call.register(&[command(holder, call.part("name").unwrap_or_default(), value)?]).await.and(done())
}

/// Parses an object of limits by name.
pub(super) fn parse(limits: &Object, holder: &Holder) -> Reply<Vec<MetadataCommand>> {
    limits.0.keys().map(|name| command(holder.clone(), name, limits.get(name)?.map_or(-1, |Integer(it)| it))).collect()
}

/// Returns the command that sets a limit, or removes it if the value is negative.
fn command(holder: Holder, name: &str, value: i64) -> Reply<MetadataCommand> {
    match (NAMES.iter().find(|(known, _)| *known == name), &holder) {
        (Some((_, Counted::Queues)), Holder::User(_)) | (None, _) => Err(Problem::invalid(format!(
            "there is no limit {name:?}; there are max-connections, max-channels and, for a virtual host, max-queues"
        ))),
        (Some(&(_, counted)), _) => {
            Ok(MetadataCommand::Limit { limit: Limit { holder, counted }, value: value.try_into().ok() })
        }
    }
}

pub(super) fn declared(metadata: &Metadata, holder: Holder) -> Value {
    let value = |counted| metadata.limits.get(&Limit { holder: holder.clone(), counted }).copied();
    NAMES.into_iter().filter_map(|(name, counted)| Some((name, value(counted)?))).collect()
}

pub(super) fn has_any(row: &Value) -> bool {
    row["value"] != json!({})
}
