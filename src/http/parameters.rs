//! Runtime parameters. They are stored for the tools that keep their own state in them; none changes what Lockstep does.

use super::call::{Call, done, saved};
use super::fields::{Fields, required};
use super::{Problem, Reply};
use lockstep_protocol::log::{ParameterKey, RegistryCommand};
use lockstep_protocol::machine::Registry;
use serde_json::{Value, json};

const VALUE_BYTES_MAX: usize = 127 << 10;

/// RabbitMQ keeps these as parameters, and its definitions files have them so.
pub(super) const OPERATOR_POLICY: &str = "operator_policy";
pub(super) const HOST_LIMITS: &str = "vhost-limits";
pub(super) const CLUSTER_NAME: &str = "cluster_name";

pub(super) async fn list(call: Call) -> Reply {
    let hosts = call.hosts().await?;
    let is_wanted = |key: &ParameterKey| match key {
        ParameterKey::OfHost { virtual_host, component, .. } => {
            call.matches("component", component) && hosts.iter().any(|host| host.name == *virtual_host)
        }
        ParameterKey::Global(_) => false,
    };
    call.list(declared(&call.registry, is_wanted))
}

pub(super) async fn list_global(call: Call) -> Reply {
    call.list(declared(&call.registry, |key| matches!(key, ParameterKey::Global(_))))
}

pub(super) async fn get(call: Call) -> Reply {
    call.one(find(&call, &key(&call).await?)?)
}

pub(super) async fn put(call: Call, body: Fields) -> Reply {
    let key = key(&call).await?;
    match &key {
        ParameterKey::Global(name) if **name == *CLUSTER_NAME.as_bytes() => {
            return Err(Problem::invalid("set it at /api/cluster-name"));
        }
        ParameterKey::OfHost { component, .. } => {
            if let Some(lacks) = lacks(&component.to_text()) {
                return Err(Problem::invalid(lacks));
            }
        }
        ParameterKey::Global(_) => {}
    }
    let existed = call.registry.parameters.contains_key(&key);
    call.register(&[parse(&body, key)?]).await.and(saved(existed))
}

pub(super) async fn delete(call: Call) -> Reply {
    let key = key(&call).await?;
    find(&call, &key)?;
    call.register(&[RegistryCommand::Parameter { key, json: None }]).await.and(done())
}

/// For a component from which a user would expect more than storage.
pub(super) fn lacks(component: &str) -> Option<&'static str> {
    match component {
        OPERATOR_POLICY => Some("set it at /api/operator-policies"),
        HOST_LIMITS => Some("set it at /api/vhost-limits"),
        "shovel" | "federation-upstream" | "federation-upstream-set" => Some("Lockstep has no shovels or federation"),
        _ => None,
    }
}

pub(super) fn parse(fields: &Fields, key: ParameterKey) -> Reply<RegistryCommand> {
    match required("value", fields.0.get("value"))?.to_string() {
        json if json.len() <= VALUE_BYTES_MAX => Ok(RegistryCommand::Parameter { key, json: Some(json) }),
        _ => Err(Problem::invalid(format!("'value' is larger than the limit of {VALUE_BYTES_MAX} bytes"))),
    }
}

pub(super) fn declared(registry: &Registry, is_wanted: impl Fn(&ParameterKey) -> bool) -> Vec<Value> {
    let describe = |(key, json): (&ParameterKey, &String)| {
        let value: Value = serde_json::from_str(json).unwrap_or_default();
        match key {
            ParameterKey::Global(name) => json!({ "name": name.to_text(), "value": value }),
            ParameterKey::OfHost { virtual_host, component, name } => {
                json!({ "vhost": virtual_host.to_text(), "component": component.to_text(), "name": name.to_text(), "value": value })
            }
        }
    };
    registry.parameters.iter().filter(|(key, _)| is_wanted(key)).map(describe).collect()
}

async fn key(call: &Call) -> Reply<ParameterKey> {
    let name = call.name("name");
    Ok(match call.part("component") {
        Some(component) => {
            ParameterKey::OfHost { virtual_host: call.host().await?.name, component: component.into(), name }
        }
        None => ParameterKey::Global(name),
    })
}

fn find(call: &Call, wanted: &ParameterKey) -> Reply<Value> {
    declared(&call.registry, |key| key == wanted).pop().ok_or_else(|| Problem::missing("there is no such parameter"))
}
