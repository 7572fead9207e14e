//! Routes for virtual hosts.

use super::call::{Call, Host, done, saved};
use super::json::joined;
use super::login::Rank;
use super::overview::Totals;
use super::problem::committed;
use super::users::Tags;
use super::{Problem, Reply};
use crate::input::{Flag, Integer, Object};
use axum::http::{Method, StatusCode};
use lockstep_protocol::Name;
use lockstep_protocol::limits::{MEMBERS_MAX, VIRTUAL_HOSTS_MAX};
use lockstep_protocol::log::{Grant, HostSettings, MetadataCommand};
use lockstep_protocol::machine::Metadata;
use serde_json::{Value, json};

const DESCRIPTION_BYTES_MAX: usize = 4096;

#[derive(serde::Deserialize)]
struct VirtualHostKeys {
    description: Option<String>,

    default_queue_type: Option<String>,
    protected_from_deletion: Option<Flag>,
    replicas: Option<Integer>,
    tags: Option<Tags>,
}

pub(super) async fn list(call: Call) -> Reply {
    let mut rows = Vec::new();
    for host in call.hosts_seen_by(Rank::Monitoring).await? {
        rows.push(describe(&call, host).await);
    }
    call.list(rows)
}

pub(super) async fn get(call: Call) -> Reply {
    call.one(describe(&call, call.host().await?).await)
}

pub(super) async fn put(call: Call, body: Object) -> Reply {
    let (name, operator) = (call.name("vhost"), &call.api.operator);
    let existed = call.metadata.virtual_hosts.contains_key(&name);
    let (command, lacks) = parse(&body, &call.metadata, name.clone())?;
    lacks.map_or(Ok(()), |lacks| Err(Problem::invalid(lacks)))?;
    if let Some(group) = call.metadata.group_of(&name) {
        let mut after = Metadata::clone(&call.metadata);
        after.change(command.clone());
        let wanted = &after.placements.groups[&group].wanted;
        if *wanted != call.metadata.placements.groups[&group].wanted {
            call.check_majorities(group, wanted)?;
        }
    }
    let grant = call.caller.internal_name().filter(|_| !existed).map(|user| granted_to(user, &name));
    call.register(&Vec::from_iter([command].into_iter().chain(grant).chain(tracing(&body, &name)?))).await?;
    committed(operator.barrier(operator.metadata().await.group_of(&name).ok_or_else(too_many)?)).await?;
    saved(existed)
}

pub(super) async fn delete(call: Call) -> Reply {
    let name = call.host().await?.name;
    if call.metadata.virtual_hosts[&name].settings.is_protected_from_deletion {
        let reason = format!("vhost '{name}' is protected from deletion");
        return Err(Problem::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", reason));
    }
    call.register(&[MetadataCommand::VirtualHost { name, settings: None }]).await.and(done())
}

pub(super) async fn protect(call: Call, method: Method) -> Reply {
    let name = call.host().await?.name;
    let old = call.metadata.virtual_hosts[&name].settings.clone();
    let settings = Some(HostSettings { is_protected_from_deletion: method == Method::POST, ..old });
    call.register(&[MetadataCommand::VirtualHost { name, settings }]).await.and(done())
}

/// Returns the grant for whoever adds a virtual host, who may then use it, as in RabbitMQ.
pub(super) fn granted_to(user: &Name, virtual_host: &Name) -> MetadataCommand {
    MetadataCommand::Grant { user: user.clone(), virtual_host: virtual_host.clone(), grant: Some(Grant::everything()) }
}

/// Returns the command that switches the firehose on or off, if the object says which.
pub(super) fn tracing(given: &Object, name: &Name) -> Reply<Option<MetadataCommand>> {
    Ok(given.get("tracing")?.map(|Flag(is_on)| MetadataCommand::Trace { virtual_host: name.clone(), is_on }))
}

/// Returns the command, and the reason if a setting is not supported. Settings that are not given stay as they are.
pub(super) fn parse(given: &Object, metadata: &Metadata, name: Name) -> Reply<(MetadataCommand, Option<&'static str>)> {
    let old = match metadata.virtual_hosts.get(&name) {
        None if metadata.virtual_hosts.len() >= VIRTUAL_HOSTS_MAX => return Err(too_many()),
        host => host.map(|host| host.settings.clone()).unwrap_or_default(),
    };
    let Object(nested) = given.get("metadata")?.unwrap_or_default();
    let keys: VirtualHostKeys = Object(nested.into_iter().chain(given.0.clone()).collect()).read()?;
    let description = keys.description.unwrap_or(old.description);
    if description.len() > DESCRIPTION_BYTES_MAX {
        return Err(Problem::invalid(format!("'description' is longer than {DESCRIPTION_BYTES_MAX} bytes")));
    }
    let mut lacks = None;
    let defaults_to_quorum = match keys.default_queue_type.as_deref() {
        None => old.defaults_to_quorum,
        Some("quorum" | "rabbit_quorum_queue") => true,
        Some("classic" | "rabbit_classic_queue" | "undefined" | "") => false,
        Some(_) => {
            lacks = Some("the default queue type can only be classic or quorum");
            old.defaults_to_quorum
        }
    };
    let is_protected_from_deletion = keys.protected_from_deletion.map_or(old.is_protected_from_deletion, |it| it.0);
    let replicas = match keys.replicas.map(|count| count.0) {
        Some(count) if !(1..=MEMBERS_MAX as i64).contains(&count) => {
            return Err(Problem::invalid(format!("'replicas' has to be from 1 to {MEMBERS_MAX}")));
        }
        count => count.map(|count| count as u8),
    };
    let tags = keys.tags.map_or(old.tags, |tags| tags.0);
    let settings = HostSettings { replicas, description, tags, defaults_to_quorum, is_protected_from_deletion };
    Ok((MetadataCommand::VirtualHost { name, settings: Some(settings) }, lacks))
}

/// Returns the virtual host as a definitions file has it.
pub(super) fn declared(name: &Name, settings: &HostSettings) -> Value {
    let metadata = json!({
        "description": settings.description,
        "tags": settings.tags,
        "default_queue_type": if settings.defaults_to_quorum { "quorum" } else { "classic" },
        "protected_from_deletion": settings.is_protected_from_deletion,
    });
    joined(json!({ "name": name.to_text(), "metadata": metadata }), metadata)
}

async fn describe(call: &Call, host: Host) -> Value {
    let totals = Totals::of(call, std::slice::from_ref(&host)).await;
    let states = call.statuses(host.group).into_iter().map(|(node, status)| {
        (node, status.map_or("nodedown", |status| if status.is_serving { "running" } else { "stopped" }))
    });
    let state = json!({ "replicas": call.metadata.placements.groups[&host.group].count, "tracing": call.metadata.traced.contains(&host.name), "cluster_state": Value::from_iter(states), "message_stats": totals.message_stats() });
    joined(joined(declared(&host.name, &call.metadata.virtual_hosts[&host.name].settings), totals.depth()), state)
}

fn too_many() -> Problem {
    Problem::invalid(format!("a cluster has at most {VIRTUAL_HOSTS_MAX} virtual hosts"))
}
