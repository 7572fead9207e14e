//! Runtime parameters. A plugin acts on those of its components, and the rest are kept for the tools that use them.

use super::call::{Call, done, saved};
use super::fields::{Fields, required};
use super::login::Rank;
use super::{Problem, Reply};
use crate::plugin::Objection;
use lockstep_actors::operator::Operator;
use lockstep_protocol::Name;
use lockstep_protocol::log::{ParameterKey, RegistryCommand, Setting};
use lockstep_protocol::machine::Registry;
use serde_json::{Value, json};

const VALUE_BYTES_MAX: usize = 127 << 10;

/// RabbitMQ keeps these as parameters, and its definitions files have them so.
pub(super) const OPERATOR_POLICY: &str = "operator_policy";
pub(super) const HOST_LIMITS: &str = "vhost-limits";
pub(super) const CLUSTER_NAME: &str = "cluster_name";

/// Names the user as whom a link acts. RabbitMQ passes over it.
pub(super) const AUTHOR: &str = "user";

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
    call.list(shown(&call, |key| matches!(key, ParameterKey::Global(_))))
}

pub(super) async fn get(call: Call) -> Reply {
    call.one(find(&call, &key(&call).await?)?)
}

pub(super) async fn put(call: Call, body: Fields) -> Reply {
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
    let setting = parse(&body, Some(call.caller.visitor.user.clone()))?;
    if let Some(verdict) = call.api.operator.check_parameter(&call.registry, &key, &setting) {
        verdict.map_err(|objection| Problem::invalid(objection.to_string()))?;
        super::link_parameters::check_local_ends(&call, &key, &setting).await?;
    }
    let existed = call.registry.parameters.contains_key(&key);
    call.register(&[RegistryCommand::Parameter { key, setting: Some(setting) }]).await.and(saved(existed))
}

pub(super) async fn delete(call: Call) -> Reply {
    remove(&call, key(&call).await?).await
}

pub(super) async fn remove(call: &Call, key: ParameterKey) -> Reply {
    find(call, &key)?;
    call.register(&[RegistryCommand::Parameter { key, setting: None }]).await.and(done())
}

pub(super) fn parse(fields: &Fields, author: Option<Name>) -> Reply<Setting> {
    match required("value", fields.0.get("value"))?.to_string() {
        json if json.len() <= VALUE_BYTES_MAX => Ok(Setting { json, author }),
        _ => Err(Problem::invalid(format!("'value' is larger than the limit of {VALUE_BYTES_MAX} bytes"))),
    }
}

/// For an import. Gives why nothing will come of it, if nothing will.
pub(super) fn idleness(
    operator: &Operator,
    registry: &Registry,
    key: &ParameterKey,
    setting: &Setting,
) -> Reply<Option<String>> {
    match operator.check_parameter(registry, key, setting) {
        None => Ok(Some("nothing here acts on it".into())),
        Some(Ok(())) => Ok(None),
        Some(Err(Objection::Unsupported(cause))) => Ok(Some(format!("it does not run: {cause}"))),
        Some(Err(objection)) => Err(Problem::invalid(objection.to_string())),
    }
}

/// As a definitions file has them, passwords and all.
pub(super) fn declared(registry: &Registry, is_wanted: impl Fn(&ParameterKey) -> bool) -> Vec<Value> {
    let describe = |(key, (setting, _)): (&ParameterKey, &(Setting, u64))| {
        let value: Value = serde_json::from_str(&setting.json).unwrap_or_default();
        let (virtual_host, component, name) = match key {
            ParameterKey::Global(name) => return json!({ "name": name.to_text(), "value": value }),
            ParameterKey::OfHost { virtual_host, component, name } => (virtual_host, component, name),
        };
        let mut parameter = json!({ "vhost": virtual_host.to_text(), "component": component.to_text(), "name": name.to_text(), "value": value });
        if let Some(author) =
            setting.author.as_ref().filter(|_| crate::links::COMPONENTS.contains(&&*component.to_text()))
        {
            parameter[AUTHOR] = author.to_text().into();
        }
        parameter
    };
    registry.parameters.iter().filter(|(key, _)| is_wanted(key)).map(describe).collect()
}

/// A link's logins are shown only to the user who set it, and to administrators.
fn shown(call: &Call, is_wanted: impl Fn(&ParameterKey) -> bool) -> Vec<Value> {
    let mut parameters = declared(&call.registry, is_wanted);
    for parameter in parameters.iter_mut().filter_map(Value::as_object_mut) {
        let is_own = parameter.remove(AUTHOR).is_some_and(|author| author == call.caller.visitor.user.to_text());
        let is_link =
            parameter.get("component").is_some_and(|it| crate::links::COMPONENTS.iter().any(|known| it == known));
        if is_link && !is_own && !call.caller.is(Rank::Administrator) {
            parameter
                .get_mut("value")
                .into_iter()
                .flat_map(super::link_parameters::uris_in)
                .for_each(super::link_parameters::hide_login);
        }
    }
    parameters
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
    shown(call, |key| key == wanted).pop().ok_or_else(|| Problem::missing("there is no such parameter"))
}
