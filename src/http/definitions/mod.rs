//! Definitions: everything but the messages, in RabbitMQ's file format. An invalid file must change nothing.

mod changes;
mod check;
mod export;
mod import;
mod plan;
mod prune;

pub(crate) use check::check;
pub(super) use export::export;

pub(crate) use plan::Scope;

use super::call::{Call, blocking, done};
use super::json::joined;
use super::{Problem, Reply, body};
use crate::input::Object;
use axum::extract::Request;
use axum::http::header;
use axum::response::IntoResponse;
use changes::{Items, Mentions};
use lockstep_protocol::machine::Subject;
use plan::Plan;
use prune::Pruning;
use serde_json::json;

/// Room for some 400,000 queues, each with a binding.
pub(crate) const FILE_BYTES_MAX: usize = 128 << 20;

pub(super) async fn get(call: Call) -> Reply {
    // Every virtual host has to answer, since a file that lacked one would look complete.
    let (mut states, is_whole) = (Vec::new(), call.part("vhost").is_none());
    for host in call.hosts().await? {
        states.push((host.clone(), call.api.state(host.group, Subject::Everything).await?));
    }
    let write = move || {
        let file = export(&call.metadata, states.iter().map(|(host, state)| (&host.name, state)), is_whole);
        joined(file, json!({ "original_cluster_name": call.api.operator.cluster_name() })).to_string()
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], blocking(write).await).into_response())
}

pub(super) async fn post(call: Call, request: Request) -> Reply {
    // What was meant as a dry run must not pass for a real import.
    let is_unclear = |(key, value): (&String, &String)| {
        key.to_lowercase().starts_with("dry") && (key != "dry_run" || !call.flag(key) && value != "false")
    };
    if call.query.iter().any(is_unclear) {
        return Err(Problem::invalid("a dry run is asked for with dry_run=true"));
    }
    let only = match call.part("vhost") {
        Some(_) => Some(call.host().await?.name),
        None => None,
    };
    let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let boundary = kind.strip_prefix("multipart/form-data").and_then(|rest| rest.split_once("boundary="));
    let boundary = boundary.map(|(_, boundary)| boundary.trim_matches('"').to_owned());
    let body = body::read_body(request.into_body(), FILE_BYTES_MAX).await?;
    let body = boundary.map_or(Ok(None), |boundary| uploaded(&body, &boundary).map(Some))?.unwrap_or(body);
    let file = blocking(move || Object::parse(&body)).await?;
    let scope = Scope { only, by: call.caller.internal_name().cloned(), ..Scope::default() };
    call.confirm_rank().await?;
    if call.flag("dry_run") || call.flag("prune") {
        return tokio::spawn(import_and_describe(call, file, scope)).await.expect("it does not panic");
    }
    // The import goes on if the client hangs up, so that it is not left half done.
    let api = call.api.clone();
    match tokio::spawn(async move { api.import(file, scope).await }).await.expect("it does not panic")? {
        not_honoured if not_honoured.is_empty() => done(),
        not_honoured => call.one(json!({ "not_honoured": not_honoured })),
    }
}

/// Imports, perhaps prunes, and answers with each change. A dry run only answers.
async fn import_and_describe(call: Call, file: Object, scope: Scope) -> Reply {
    let _turn = call.api.importing.lock().await;
    let ((metadata, states), extensions) = (call.api.present(&scope).await?, call.api.operator.extensions());
    let compare = move || {
        let (before, mentions) =
            (Items::of(&metadata, &states, scope.only.as_ref()), Mentions::of(&file.0, scope.only.as_ref()));
        let plan = Plan::of(file, scope, metadata.clone(), states.clone(), extensions)?;
        Reply::Ok((before.changes_to(&plan.outcome(&metadata)), plan, (before, mentions, states)))
    };
    let (mut changes, plan, (before, mentions, states)) = blocking(compare).await?;
    let is_real = !call.flag("dry_run");
    let not_honoured = if is_real { call.api.apply(plan).await? } else { plan.not_honoured };
    if call.flag("prune") {
        changes.extend(Pruning::new(&call, &states).run(&before, &mentions, is_real).await?);
    }
    call.one(json!({ "changes": changes, "not_honoured": not_honoured }))
}

/// Answers as an import would, and changes nothing.
pub(super) async fn try_out(call: Call, request: Request) -> Reply {
    let body = body::read_body(request.into_body(), FILE_BYTES_MAX).await?;
    let file = blocking(move || Object::parse(&body)).await?;
    let scope = Scope { by: Some(call.caller.authenticated.user.clone()), ..Scope::default() };
    call.one(json!({ "not_honoured": call.api.plan(file, scope).await?.not_honoured }))
}

/// Returns the part named `file` of a multipart form, which is how `curl -F` and RabbitMQ's page send it.
fn uploaded(form: &[u8], boundary: &str) -> Reply<Vec<u8>> {
    let pattern =
        format!(r#"(?s-u)name="?file"?(?:;[^\r]*)?\r\n(?:[^\r]+\r\n)*\r\n(.*?)\r\n--{}"#, regex::escape(boundary));
    let part = regex::bytes::Regex::new(&pattern).ok().and_then(|pattern| Some(pattern.captures(form)?[1].to_vec()));
    part.ok_or_else(|| Problem::invalid("the form has no part named 'file'"))
}
