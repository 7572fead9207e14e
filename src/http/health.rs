//! Probes, and RabbitMQ's health checks.

use super::call::{Call, Host};
use super::json::without_nulls;
use super::problem::committed;
use super::{Api, Problem, Reply};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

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
    call.one(json!({ "alarms": alarms(&call, None), "ready": is_ready(&call.api), "unavailable_vhosts": unavailable }))
}

/// Passes only if the virtual host can commit an entry.
pub(super) async fn aliveness(call: Call) -> Reply {
    committed(call.api.operator.barrier(call.host().await?.group)).await?;
    Ok(verdict(true, ""))
}

pub(super) async fn check(call: Call) -> Reply {
    let settings = call.api.operator.settings();
    let own = call.reports().find(|(name, _)| **name == settings.name).map(|(_, report)| report);
    let listens = |is_wanted: &dyn Fn(&str, u16) -> bool| {
        verdict(settings.listeners.iter().any(|(name, address)| is_wanted(name, address.port())), "No active listener")
    };
    let check = call.part("check").unwrap_or_default();
    Ok(match check.split_once('/').unwrap_or((check, "")) {
        (which @ ("alarms" | "local-alarms"), "") => match alarms(&call, (which != "alarms").then_some(&settings.name))
        {
            alarms if alarms.is_empty() => verdict(true, ""),
            alarms => {
                let body = json!({ "status": "failed", "reason": "There are alarms in effect", "alarms": alarms });
                (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
            }
        },
        ("virtual-hosts" | "is-in-service" | "ready-to-serve-clients", "") => readiness(&call.api),
        ("below-node-connection-limit", "") => {
            verdict(own.is_some_and(|own| own.connections < own.connections_max), "the limit on connections is reached")
        }
        ("node-is-quorum-critical", "") => {
            let is_spare = call.nodes.len() == 1 || !super::replicas::is_critical(&call, &settings.name);
            verdict(is_spare, "without this node there would be no majority")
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
        ("port-listener", wanted) => listens(&|_, port| wanted.parse() == Ok(port)),
        ("protocol-listener", wanted) => {
            let wanted = match wanted {
                "amqp091" | "amqp0-9-1" => "amqp",
                "amqps" => "amqp/ssl",
                other => other,
            };
            listens(&|name, _| name == wanted)
        }
        _ => return Err(Problem::missing("there is no such check")),
    })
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
    if is_well {
        return Json(json!({ "status": "ok" })).into_response();
    }
    (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "status": "failed", "reason": reason }))).into_response()
}
