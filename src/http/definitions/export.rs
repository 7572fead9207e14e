//! Writing a definitions file.

use crate::http::RABBITMQ_VERSION;
use crate::http::json::joined;
use crate::http::{bindings, exchanges, limits, parameters, permissions, policies, queues, users, virtual_hosts};
use lockstep_protocol::Name;
use lockstep_protocol::log::{Destination, Holder, ParameterKey, PolicyKind};
use lockstep_protocol::machine::{Metadata, VirtualHost};
use serde_json::{Value, json};

/// Returns the definitions. Those of a single virtual host do not name it, so that they can be imported into another.
pub(in crate::http) fn export<'a>(
    metadata: &Metadata,
    states: impl Iterator<Item = (&'a Name, &'a VirtualHost)>,
    is_whole: bool,
) -> Value {
    let mut file = json!({
        "rabbit_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "product_name": "Lockstep",
        "product_version": env!("CARGO_PKG_VERSION"),
        "rabbitmq_definition_format": if is_whole { "cluster" } else { "single_virtual_host" },
        "parameters": [], "policies": [], "queues": [], "exchanges": [], "bindings": [],
    });
    for (name, state) in states {
        for (section, rows) in sections(metadata, name, state) {
            let placed = rows.into_iter().map(|mut row| {
                row["vhost"] = name.to_text().into();
                row.as_object_mut().filter(|_| !is_whole).map(|row| row.remove("vhost"));
                row
            });
            file[section].as_array_mut().expect("it was made so").extend(placed);
        }
    }
    if !is_whole {
        return file;
    }
    let mut globals = parameters::declared(metadata, |key| matches!(key, ParameterKey::Global(_)));
    globals.extend(metadata.cluster_name.iter().map(|name| json!({ "name": parameters::CLUSTER_NAME, "value": name })));
    let hosts = metadata.virtual_hosts.iter().map(|(name, host)| virtual_hosts::declared(name, &host.settings));
    let of_cluster = json!({
        "users": Value::from_iter(metadata.users.iter().map(|(name, user)| users::declared(metadata, name, user))),
        "vhosts": Value::from_iter(hosts),
        "permissions": Value::from_iter(permissions::all(metadata)),
        "topic_permissions": Value::from_iter(permissions::all_topics(metadata)),
        "global_parameters": globals,
    });
    joined(file, of_cluster)
}

/// Returns a virtual host's sections, without exclusive queues and the standard exchanges.
fn sections(metadata: &Metadata, name: &Name, state: &VirtualHost) -> [(&'static str, Vec<Value>); 5] {
    let shared = |queue: &Name| state.queue_info(queue).map(|info| info.definition).filter(|it| !it.exclusive);
    let queues = state.queue_names().filter_map(|name| {
        let definition = shared(name)?;
        let mut queue = queues::declared(name, &definition);
        // The default queue type may differ where the file is imported.
        queue["arguments"]["x-queue-type"] = Name::from(definition.kind()).to_text().into();
        Some(queue)
    });
    let exchanges = state.topology().exchanges().filter(|(name, _)| !name.starts_with(b"amq."));
    let bindings = bindings::all(state)
        .filter(|it| !matches!(&it.destination, Destination::Queue(queue) if shared(queue).is_none()));

    let is_own = |key: &ParameterKey| matches!(key, ParameterKey::OfHost { virtual_host, .. } if virtual_host == name);
    let mut parameters = parameters::declared(metadata, is_own);
    for mut policy in policies::declared(state, PolicyKind::Operator) {
        let name = policy.as_object_mut().and_then(|policy| policy.remove("name"));
        parameters.push(json!({ "component": parameters::OPERATOR_POLICY, "name": name, "value": policy }));
    }
    let value = limits::declared(metadata, Holder::VirtualHost(name.clone()));
    parameters.extend(
        Some(json!({ "component": parameters::HOST_LIMITS, "name": "limits", "value": value })).filter(limits::has_any),
    );
    [
        ("parameters", parameters),
        ("policies", policies::declared(state, PolicyKind::User).collect()),
        ("queues", queues.collect()),
        ("exchanges", exchanges.map(|(name, definition)| exchanges::declared(name, definition)).collect()),
        ("bindings", bindings.map(|binding| bindings::declared(&binding)).collect()),
    ]
}
