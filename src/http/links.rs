//! Routes for the status of links: in one form for all kinds, and in RabbitMQ's forms for shovels and federation.

use super::call::Call;
use super::json::{joined, without_nulls};
use super::login::Rank;
use super::{Problem, Reply, parameters};
use crate::client::Uri;
use crate::links::{Links, MIRROR, SHOVEL, UPSTREAM, uris_in, virtual_host_of};
use lockstep_actors::operator::Operator;
use lockstep_actors::plugin::Plugin;
use lockstep_protocol::Name;
use lockstep_protocol::log::ParameterKey;
use lockstep_protocol::machine::Metadata;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const FEDERATION: &str = "federation";

/// The fields that tell one link from another.
const IDENTITY: [&str; 7] = ["vhost", "kind", "name", "dest_queue", "dest_exchange", "src_queue", "src_exchange"];

pub(super) async fn list(call: Call) -> Reply {
    let (mut links, hosts) = (visible(&call).await?, call.hosts_seen_by(Rank::Monitoring).await?);
    for key in call.metadata.parameters.keys() {
        if let ParameterKey::OfHost { virtual_host, component, name } = key
            && **component == *UPSTREAM.as_bytes()
            && hosts.iter().any(|host| host.name == *virtual_host)
        {
            let state = if call.metadata.paused.contains(key) { "paused" } else { "unused" };
            let idle =
                json!({ "vhost": virtual_host.to_text(), "kind": FEDERATION, "name": name.to_text(), "state": state });
            let is_used = links.iter().any(|link| IDENTITY[..3].iter().all(|key| link[key] == idle[key]));
            links.extend((!is_used).then_some(idle));
        }
    }
    call.list(links)
}

/// Whether the link's `src` or `dest` is in this virtual host of this cluster.
pub(super) fn ends_in(link: &Value, side: &str, virtual_host: &Name) -> bool {
    let [own, kind] = ["vhost", "kind"].map(|key| link[key].as_str().unwrap_or_default());
    if side == "dest" && kind != SHOVEL {
        return Name::from_text(own) == *virtual_host;
    }
    let uri = link[format!("{side}_uri")].as_str().and_then(|text| Uri::parse(text).ok());
    uri.is_some_and(|uri| uri.address.is_none() && virtual_host_of(&uri, kind, &Name::from_text(own)) == *virtual_host)
}

pub(super) async fn shovels(call: Call) -> Reply {
    call.list(of_kind(&call, SHOVEL).await?.map(as_shovel))
}

pub(super) async fn shovel(call: Call) -> Reply {
    let found = of_kind(&call, SHOVEL).await?.find(|link| link["name"].as_str() == call.part("name"));
    call.one(as_shovel(found.ok_or_else(|| Problem::missing("there is no such shovel"))?))
}

pub(super) async fn delete_shovel(call: Call) -> Reply {
    let (virtual_host, name) = (call.host().await?.name, call.name("name"));
    parameters::remove(&call, ParameterKey::OfHost { virtual_host, component: SHOVEL.into(), name }).await
}

pub(super) async fn federation(call: Call) -> Reply {
    call.list(of_kind(&call, FEDERATION).await?.map(|link| as_federation_link(&call.metadata, link)))
}

pub(super) async fn plugin_reports(call: Call) -> Reply {
    let reports = reports(&call.api.operator, call.part("name").unwrap_or_default()).await;
    call.list(reports.map(|(node, report)| json!({ "node": node, "report": report })))
}

async fn reports(operator: &Operator, plugin: &str) -> impl Iterator<Item = (String, Value)> + use<> {
    let of_node = |(node, reports): (String, Option<Vec<String>>)| {
        reports.into_iter().flatten().filter_map(move |json| Some((node.clone(), serde_json::from_str(&json).ok()?)))
    };
    operator.reports(plugin).await.into_iter().flat_map(of_node)
}

/// Returns the links of all virtual hosts, including the shovels and mirrors that no node runs.
pub(super) async fn all(operator: &Operator, metadata: &Metadata) -> Vec<Value> {
    let mut running: Vec<_> =
        reports(operator, Links::NAME).await.map(|(node, it)| joined(it, json!({ "node": node }))).collect();
    // A node that was cut off may not know yet that another has taken over.
    running.sort_by_key(|link| link["epoch"].as_u64());
    let identity = |link: &Value| {
        let count = if link["kind"] == FEDERATION { IDENTITY.len() } else { 3 };
        Vec::from_iter(IDENTITY[..count].iter().map(|key| link[*key].as_str().unwrap_or_default().to_owned()))
    };
    let mut running: BTreeMap<_, _> = running.into_iter().map(|link| (identity(&link), link)).collect();
    let mut all: BTreeMap<_, _> = running.extract_if(.., |_, link| link["kind"] == FEDERATION).collect();
    for (key, (setting, _)) in &metadata.parameters {
        if let ParameterKey::OfHost { virtual_host, component, name } = key
            && [SHOVEL, MIRROR].contains(&&*component.to_text())
        {
            let named = json!({ "vhost": virtual_host.to_text(), "kind": component.to_text(), "name": name.to_text() });
            let idle = || match operator.extensions().check_parameter(metadata, key, setting) {
                Some(Err(objection)) => json!({ "state": "failed", "last_error": objection.to_string() }),
                _ => json!({ "state": if metadata.paused.contains(key) { "paused" } else { "starting" } }),
            };
            all.insert(identity(&named), running.remove(&identity(&named)).unwrap_or_else(|| joined(named, idle())));
        }
    }
    all.into_values().collect()
}

pub(super) async fn visible(call: &Call) -> Reply<Vec<Value>> {
    if !call.caller.is(Rank::Monitoring) && !call.caller.is(Rank::Policymaker) {
        return Err(Problem::denied("this needs the tag 'monitoring' or 'policymaker'"));
    }
    let (hosts, mut links) =
        (call.hosts_seen_by(Rank::Monitoring).await?, all(&call.api.operator, &call.metadata).await);
    links.retain(|link| hosts.iter().any(|host| link["vhost"] == host.name.to_text()));
    Ok(links)
}

async fn of_kind(call: &Call, kind: &'static str) -> Reply<impl Iterator<Item = Value> + use<>> {
    Ok(visible(call).await?.into_iter().filter(move |link| link["kind"] == kind))
}

/// Returns RabbitMQ's word for the link's state, and the last error if the link has failed.
fn standing<'a>(link: &'a Value, failed: &'a str) -> (&'a str, &'a Value) {
    match link["state"].as_str() {
        Some("failed") => (failed, &link["last_error"]),
        Some(state @ ("starting" | "paused")) => (state, &Value::Null),
        _ => ("running", &Value::Null),
    }
}

fn as_shovel(link: Value) -> Value {
    let (state, reason) = standing(&link, "terminated");
    let more = json!({
        "type": "dynamic", "state": state, "reason": reason, "src_protocol": "amqp091", "dest_protocol": "amqp091",
        "blocked_status": if link["state"] == "blocked" { "blocked" } else { "running" },
    });
    without_nulls(joined(link, more))
}

/// Returns the link's URI as its upstream spells it, if that has no login or options to hide.
fn uri_as_given(metadata: &Metadata, link: &Value) -> Option<Value> {
    let [virtual_host, name] = ["vhost", "name"].map(|key| Name::from_text(link[key].as_str().unwrap_or_default()));
    let key = ParameterKey::OfHost { virtual_host, component: UPSTREAM.into(), name };
    let mut upstream = serde_json::from_str(&metadata.parameters.get(&key)?.0.json).ok()?;
    let is_same =
        |text: &str| !text.contains(['@', '?']) && Uri::parse(text).is_ok_and(|it| link["src_uri"] == it.to_string());
    uris_in(&mut upstream).find(|uri| uri.as_str().is_some_and(is_same)).cloned()
}

fn as_federation_link(metadata: &Metadata, link: Value) -> Value {
    let uri = uri_as_given(metadata, &link).unwrap_or_else(|| link["src_uri"].clone());
    let (status, error) = standing(&link, "error");
    let more = json!({
        "type": if link["dest_queue"].is_null() { "exchange" } else { "queue" },
        "id": format!("{:08x}", crc32fast::hash(Value::from_iter(IDENTITY.map(|key| link[key].clone())).to_string().as_bytes())),
        "upstream": link["name"], "uri": uri, "status": status, "error": error,
        "exchange": link["dest_exchange"], "upstream_exchange": link["src_exchange"],
        "queue": link["dest_queue"], "upstream_queue": link["src_queue"],
    });
    without_nulls(joined(link, more))
}
