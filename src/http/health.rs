//! Probes, and RabbitMQ's health checks.

use super::call::{Call, Host, blocking};
use super::json::{joined, without_nulls};
use super::problem::committed;
use super::{Api, Problem, Reply};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use lockstep_protocol::machine::Subject;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

/// The most queues that a failed check names.
const NAMED_QUEUES_MAX: usize = 100;

pub(super) async fn live() -> Response {
    verdict(true, "")
}

pub(super) async fn ready(State(api): State<Arc<Api>>) -> Response {
    readiness(&api)
}

/// Reports the alarms and readiness. Unlike the health checks, it succeeds whatever it finds.
pub(super) async fn summary(call: Call) -> Reply {
    let is_unavailable =
        |host: &&Host| !call.api.operator.is_serving(host.group) || !call.is_served_anywhere(host.group);
    let unavailable = Value::from_iter(call.hosts().await?.iter().filter(is_unavailable).map(|it| it.name.to_text()));
    let (ready, reason) = (is_ready(&call.api), call.api.operator.unreadiness());
    call.one(
        json!({ "alarms": alarms(&call, None), "ready": ready, "reason": reason, "unavailable_vhosts": unavailable }),
    )
}

/// Passes only if the virtual host can commit an entry.
pub(super) async fn aliveness(call: Call) -> Reply {
    committed(call.api.operator.barrier(call.host().await?.group)).await?;
    Ok(verdict(true, ""))
}

pub(super) async fn check(call: Call) -> Reply {
    let settings = call.api.operator.settings();
    let own = call.reports().find(|(name, _)| **name == settings.name).map(|(_, report)| report);
    let check = call.part("check").unwrap_or_default();
    Ok(match check.split_once('/').unwrap_or((check, "")) {
        (which @ ("alarms" | "local-alarms"), "") => match alarms(&call, (which != "alarms").then_some(&settings.name))
        {
            alarms if alarms.is_empty() => verdict(true, ""),
            alarms => verdict_with(false, "There are alarms in effect", json!({ "alarms": alarms })),
        },
        ("virtual-hosts" | "is-in-service" | "ready-to-serve-clients", "") => readiness(&call.api),
        // A request is let in only once the metadata is there.
        ("metadata-store", "initialized") => verdict(true, ""),
        ("metadata-store", "initialized/with-data") => {
            verdict(!call.metadata.virtual_hosts.is_empty(), "there is no virtual host")
        }
        ("reached-target-cluster-size", "") => {
            verdict(call.reports().count() == call.nodes.len(), "not every member of the cluster is running")
        }
        ("below-node-connection-limit", "") => {
            verdict(own.is_some_and(|own| own.connections < own.connections_max), "the limit on connections is reached")
        }
        ("node-is-quorum-critical", "") => {
            let is_spare = call.nodes.len() == 1 || !super::replicas::is_critical(&call, &settings.name);
            verdict_with(is_spare, "without this node there would be no majority", json!({ "queues": [] }))
        }
        ("certificate-expiration", within) => {
            let (count, unit) = within.split_once('/').unwrap_or_default();
            let days =
                [("days", 1), ("weeks", 7), ("months", 30), ("years", 365)].into_iter().find(|(name, _)| *name == unit);
            let seconds =
                count.parse::<u32>().ok().zip(days).map(|(count, (_, days))| u64::from(count) * days * 86_400);
            let seconds =
                seconds.ok_or_else(|| Problem::invalid("expected a number, and days, weeks, months or years"))?;
            let until = SystemTime::now() + Duration::from_secs(seconds);
            let expiry = settings.tls.as_ref().and_then(|tls| tls.expiry());
            verdict(expiry.is_none_or(|expiry| expiry > until), "the certificate expires by then")
        }
        ("port-listener", wanted) => {
            let port: u16 = wanted.parse().map_err(|_| Problem::invalid("expected the number of a port"))?;
            let ports = Vec::from_iter(settings.listeners.iter().map(|(_, address)| address.port()));
            let more = if ports.contains(&port) {
                json!({ "port": port })
            } else {
                json!({ "missing": port, "ports": ports })
            };
            verdict_with(ports.contains(&port), "No active listener", more)
        }
        ("protocol-listener", wanted) => {
            let protocols = Vec::from_iter(settings.listeners.iter().map(|(name, _)| name.as_str()));
            let missing = Vec::from_iter(wanted.split(',').filter(|name| !protocols.contains(&&*listener_name(name))));
            let more = json!({ "protocols": protocols, "missing": Some(&missing).filter(|it| !it.is_empty()) });
            verdict_with(missing.is_empty(), "No active listener", more)
        }
        _ => return Err(Problem::missing("there is no such check")),
    })
}

/// Fails if a queue whose name matches the pattern is in a virtual host that has no leader.
pub(super) async fn leaders(call: Call) -> Reply {
    let pattern = regex::RegexBuilder::new(call.part("pattern").unwrap_or_default()).size_limit(1 << 20).build();
    let pattern = pattern.map_err(|error| Problem::invalid(format!("the pattern is not usable: {error}")))?;
    let mut hosts = call.hosts().await?;
    hosts.retain(|host| !call.is_led(host.group));
    let states = call.read_each(&hosts, |host| call.api.operator.look_at(host.group, Subject::Queues)).await;
    let is_all_read = states.len() == hosts.len();
    let find = move || {
        let queues = states.iter().flat_map(|(host, state)| state.queue_names().map(|it| (&host.name, it.to_text())));
        let queues = queues.filter(|(_, name)| pattern.is_match(name)).take(NAMED_QUEUES_MAX).map(|(host, name)| {
            let readable = format!("queue '{name}' in vhost '{host}'");
            json!({ "name": name, "virtual_host": host.to_text(), "readable_name": readable, "type": "quorum" })
        });
        Vec::from_iter(queues)
    };
    let queues = blocking(find).await;
    Ok(verdict_with(is_all_read && queues.is_empty(), "a virtual host has no leader", json!({ "queues": queues })))
}

/// Returns the name under which a protocol's listener is known, for any of the names that RabbitMQ accepts.
fn listener_name(protocol: &str) -> String {
    let protocol = protocol.to_lowercase();
    let name = match &*protocol {
        "amqp091" | "amqp0-9-1" | "amqp0.9.1" | "amqp10" | "amqp1.0" | "amqp1-0" => "amqp",
        "amqps" => "amqp/ssl",
        "streams" => "stream",
        "stream_tls" | "stream_ssl" | "stream/tls" => "stream/ssl",
        "mqtts" => "mqtt/ssl",
        "stomps" => "stomp/ssl",
        "web-mqtt" | "web_mqtt" | "webmqtt" => "http/web-mqtt",
        "web-stomp" | "web_stomp" | "webstomp" => "http/web-stomp",
        "web-amqp" | "web_amqp" | "webamqp" => "http/web-amqp",
        "http_api" | "management" | "management_ui" | "ui" => "http",
        "prometheus" => "http/prometheus",
        other => other,
    };
    name.into()
}

/// Returns the alarms of one node, or of all nodes.
pub(super) fn alarms(call: &Call, only: Option<&str>) -> Vec<Value> {
    let raised = call.reports().filter(|(node, _)| only.is_none_or(|only| only == *node)).flat_map(|(node, report)| {
        let is_diverged = report.replicas.iter().any(|(_, status)| status.is_diverged);
        let alarms = [
            ("disk", report.alarms.disk),
            ("memory", report.alarms.memory),
            ("divergence", is_diverged),
            ("certificate", report.certificate_alarm.is_some()),
        ];
        alarms.into_iter().filter(|(_, is_raised)| *is_raised).map(move |(resource, _)| {
            let reason = report.certificate_alarm.as_ref().filter(|_| resource == "certificate");
            without_nulls(json!({ "node": node, "resource": resource, "reason": reason }))
        })
    });
    raised.collect()
}

fn is_ready(api: &Api) -> bool {
    api.is_set_up.load(Ordering::Relaxed) && api.operator.is_ready()
}

fn readiness(api: &Api) -> Response {
    verdict(is_ready(api), api.operator.unreadiness().as_deref().unwrap_or("this node is starting"))
}

fn verdict(is_well: bool, reason: &str) -> Response {
    verdict_with(is_well, reason, Value::Null)
}

fn verdict_with(is_well: bool, reason: &str, more: Value) -> Response {
    let (status, body) = match is_well {
        true => (StatusCode::OK, json!({ "status": "ok" })),
        false => (StatusCode::SERVICE_UNAVAILABLE, json!({ "status": "failed", "reason": reason })),
    };
    (status, Json(without_nulls(joined(body, more)))).into_response()
}
