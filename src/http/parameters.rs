//! Routes for runtime parameters. A plugin acts on those of its components, and the rest are only stored.

use super::call::{Call, done, saved};
use super::login::Rank;
use super::{Problem, Reply};
use crate::client::Uri;
use crate::input::{Invalid, Object};
use crate::links::{COMPONENTS, SHOVEL, uris_in, virtual_host_of, with_ends_of_first_release};
use lockstep_protocol::Name;
use lockstep_protocol::log::{MetadataCommand, ParameterKey, Setting};
use lockstep_protocol::machine::Metadata;
use serde_json::{Value, json};

const VALUE_BYTES_MAX: usize = 127 << 10;

/// RabbitMQ stores these three things as parameters, and so do its definitions files.
pub(super) const OPERATOR_POLICY: &str = "operator_policy";
pub(super) const HOST_LIMITS: &str = "vhost-limits";
pub(super) const CLUSTER_NAME: &str = "cluster_name";

/// The key that names the user as whom a link acts. RabbitMQ ignores it.
pub(super) const AUTHOR: &str = "user";

/// The key that marks a parameter as waiting to be resumed. An import keeps it paused.
pub(super) const PAUSED: &str = "paused";

pub(super) async fn list(call: Call) -> Reply {
    let hosts = call.hosts().await?;
    let is_wanted = |key: &ParameterKey| match key {
        ParameterKey::OfHost { virtual_host, component, .. } => {
            call.matches("component", component) && hosts.iter().any(|host| host.name == *virtual_host)
        }
        ParameterKey::Global(_) => false,
    };
    call.list(shown(&call, is_wanted))
}

pub(super) async fn list_global(call: Call) -> Reply {
    call.list(shown(&call, |key| matches!(key, ParameterKey::Global(_))).into_iter().chain(of_cluster(&call.metadata)))
}

pub(super) async fn get(call: Call) -> Reply {
    let is_named = |it: &Value| call.part("component").is_none() && it["name"].as_str() == call.part("name");
    match of_cluster(&call.metadata).find(is_named) {
        Some(parameter) => call.one(parameter),
        None => call.one(find(&call, &key(&call).await?)?),
    }
}

pub(super) async fn put(call: Call, body: Object) -> Reply {
    let key = key(&call).await?;
    let elsewhere = match &key {
        ParameterKey::Global(name) => (**name == *CLUSTER_NAME.as_bytes()).then_some("cluster-name"),
        ParameterKey::OfHost { component, .. } => match &*component.to_text() {
            OPERATOR_POLICY => Some("operator-policies"),
            HOST_LIMITS => Some("vhost-limits"),
            _ => None,
        },
    };
    elsewhere.map_or(Ok(()), |path| Err(Problem::invalid(format!("set it at /api/{path}"))))?;
    let setting = parse(&body, call.caller.internal_name().cloned())?;
    // A parameter without an author is acted on with no limit on its rights.
    if setting.author.is_none() && !call.caller.is(Rank::Administrator) && matches!(key, ParameterKey::OfHost { .. }) {
        return Err(Problem::denied("a user of an authentication back end needs the tag 'administrator' for this"));
    }
    if let Some(verdict) = call.api.operator.extensions().check_parameter(&call.metadata, &key, &setting) {
        verdict.map_err(|objection| Problem::invalid(objection.to_string()).at("Validation failed"))?;
        check_local_ends(&call, &key, &setting).await?;
    }
    let existed = call.metadata.parameters.contains_key(&key);
    call.register(&[MetadataCommand::Parameter { key, setting: Some(setting) }]).await.and(saved(existed))
}

pub(super) async fn delete(call: Call) -> Reply {
    remove(&call, key(&call).await?).await
}

pub(super) async fn resume(call: Call) -> Reply {
    let key = key(&call).await?;
    find(&call, &key)?;
    call.register(&[MetadataCommand::Pause { key, is_paused: false }]).await.and(done())
}

pub(super) async fn remove(call: &Call, key: ParameterKey) -> Reply {
    find(call, &key)?;
    call.register(&[MetadataCommand::Parameter { key, setting: None }]).await.and(done())
}

pub(super) fn parse(fields: &Object, author: Option<Name>) -> Reply<Setting> {
    match fields.0.get("value").ok_or_else(|| Invalid::missing("value"))?.to_string() {
        json if json.len() <= VALUE_BYTES_MAX => Ok(Setting { json, author }),
        _ => Err(Problem::invalid(format!("'value' is larger than the limit of {VALUE_BYTES_MAX} bytes"))),
    }
}

/// Returns a stored setting, rewritten so that it would mean the same if it were set today.
pub(super) fn current(metadata: &Metadata, key: &ParameterKey) -> Option<Setting> {
    let (setting, revision) = metadata.parameters.get(key)?;
    Some(if metadata.is_of_version_1(*revision) { of_first_release(key, setting.clone()) } else { setting.clone() })
}

pub(super) fn of_first_release(key: &ParameterKey, setting: Setting) -> Setting {
    match key {
        ParameterKey::OfHost { virtual_host, component, .. } if COMPONENTS.contains(&&*component.to_text()) => {
            Setting { json: with_ends_of_first_release(&setting.json, &component.to_text(), virtual_host), ..setting }
        }
        _ => setting,
    }
}

/// Returns the parameters as a definitions file has them, passwords included.
pub(super) fn declared(metadata: &Metadata, is_wanted: impl Fn(&ParameterKey) -> bool) -> Vec<Value> {
    metadata.parameters.keys().filter(|key| is_wanted(key)).filter_map(|key| describe(metadata, key)).collect()
}

fn describe(metadata: &Metadata, key: &ParameterKey) -> Option<Value> {
    let setting = current(metadata, key)?;
    let value: Value = serde_json::from_str(&setting.json).unwrap_or_default();
    let (virtual_host, component, name) = match key {
        ParameterKey::Global(name) => return Some(json!({ "name": name.to_text(), "value": value })),
        ParameterKey::OfHost { virtual_host, component, name } => (virtual_host, component.to_text(), name),
    };
    let mut parameter =
        json!({ "vhost": virtual_host.to_text(), "component": component, "name": name.to_text(), "value": value });
    if let Some(author) = setting.author.filter(|_| COMPONENTS.contains(&&*component)) {
        parameter[AUTHOR] = author.to_text().into();
    }
    if metadata.paused.contains(key) {
        parameter[PAUSED] = true.into();
    }
    Some(parameter)
}

/// Returns the parameters for the caller. Only a link's author and administrators see its logins.
fn shown(call: &Call, is_wanted: impl Fn(&ParameterKey) -> bool) -> Vec<Value> {
    let mut parameters = declared(&call.metadata, is_wanted);
    for parameter in parameters.iter_mut().filter_map(Value::as_object_mut) {
        let is_own = parameter
            .remove(AUTHOR)
            .is_some_and(|author| call.caller.internal_name().is_some_and(|it| author == it.to_text()));
        let is_link = parameter.get("component").is_some_and(|it| COMPONENTS.iter().any(|known| it == known));
        if is_link && !is_own && !call.caller.is(Rank::Administrator) {
            parameter.get_mut("value").into_iter().flat_map(uris_in).for_each(hide_login);
        }
    }
    parameters
}

/// Returns the cluster's name and id, which RabbitMQ lists among the global parameters.
fn of_cluster(metadata: &Metadata) -> impl Iterator<Item = Value> {
    let known = [
        (CLUSTER_NAME, metadata.cluster_name.clone()),
        ("internal_cluster_id", metadata.cluster.map(|id| id.to_string())),
    ];
    let unstored =
        known.into_iter().filter(|(name, _)| !metadata.parameters.contains_key(&ParameterKey::Global((*name).into())));
    unstored.filter_map(|(name, value)| Some(json!({ "name": name, "value": value? })))
}

async fn key(call: &Call) -> Reply<ParameterKey> {
    let name = call.name("name");
    if call.part("component").is_none() {
        return Ok(ParameterKey::Global(name));
    }
    Ok(ParameterKey::OfHost { virtual_host: call.host().await?.name, component: call.name("component"), name })
}

fn find(call: &Call, wanted: &ParameterKey) -> Reply<Value> {
    shown(call, |key| key == wanted).pop().ok_or_else(|| Problem::missing("there is no such parameter"))
}

fn hide_login(uri: &mut Value) {
    *uri = uri.as_str().and_then(|text| Uri::parse(text).ok()).map_or("(hidden)".into(), |uri| uri.to_string().into());
}

/// Checks that the author may enter the link's local virtual hosts, so that they learn of a refusal at once.
async fn check_local_ends(call: &Call, key: &ParameterKey, setting: &Setting) -> Reply<()> {
    let ParameterKey::OfHost { virtual_host: own, component, .. } = key else { return Ok(()) };
    let Ok(mut value) = serde_json::from_str(&setting.json) else { return Ok(()) };
    let uris = uris_in(&mut value).filter_map(|uri| Uri::parse(uri.as_str()?).ok()).filter(|uri| uri.address.is_none());
    let mut hosts: Vec<_> = uris.map(|uri| virtual_host_of(&uri, &component.to_text(), own)).collect();
    hosts.extend((**component != *SHOVEL.as_bytes()).then(|| own.clone()));
    for host in hosts.iter().filter(|_| COMPONENTS.contains(&&*component.to_text())) {
        if call.metadata.group_of(host).is_none() {
            return Err(Problem::invalid(format!("a URI names vhost '{host}', which does not exist")));
        }
        call.enter(host).await?;
    }
    Ok(())
}
