//! Findings: one list of what is wrong now, each with its cause and the next step.

mod nodes;
mod queues;

use super::call::{Call, blocking};
use super::history::Scope;
use super::login::Rank;
use super::problem::served;
use super::{Api, Reply, links};
use lockstep_actors::operator::Answers;
use lockstep_protocol::Name;
use lockstep_protocol::machine::{Metadata, Subject};
use lockstep_protocol::peer::NodeReport;
use serde::Serialize;
use serde_json::json;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// Finding takes a look at every queue, so requests that follow each other this closely share one list.
const KEPT_FOR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Severity {
    /// Clients are not being served, or soon will not be.
    Error,
    Warning,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub severity: Severity,
    pub kind: &'static str,
    pub vhost: Option<String>,
    /// The queue, link or node.
    pub name: String,
    pub cause: String,
    pub next_step: &'static str,
}

impl Finding {
    fn new(severity: Severity, kind: &'static str, name: &str, cause: String, next_step: &'static str) -> Self {
        Self { severity, kind, vhost: None, name: name.into(), cause, next_step }
    }

    fn within(self, virtual_host: &Name) -> Self {
        Self { vhost: Some(virtual_host.to_text()), ..self }
    }
}

#[derive(Default)]
pub(super) struct Latest(tokio::sync::Mutex<Option<(Instant, Arc<Vec<Finding>>)>>);

/// Lists what the caller may see. Nodes and links need the tag `monitoring`.
pub(super) async fn list(call: Call) -> Reply {
    let hosts = Vec::from_iter(call.hosts_seen_by(Rank::Monitoring).await?.iter().map(|host| host.name.to_text()));
    let is_seen = |it: &&Finding| {
        call.caller.is(Rank::Monitoring)
            || it.kind != LINK && it.vhost.as_ref().is_some_and(|host| hosts.contains(host))
    };
    call.list(Vec::from_iter(
        all(&call.api, &call.nodes, &call.metadata).await.iter().filter(is_seen).map(|it| json!(it)),
    ))
}

const LINK: &str = "link_failing";

/// Returns the findings of the whole cluster, the errors first.
pub(super) async fn all(api: &Arc<Api>, nodes: &Answers<NodeReport>, metadata: &Metadata) -> Arc<Vec<Finding>> {
    let mut latest = api.findings.0.lock().await;
    if let Some((_, found)) = latest.as_ref().filter(|(made, _)| made.elapsed() < KEPT_FOR) {
        return found.clone();
    }
    let (mut found, operator) = (nodes::findings(api, nodes, metadata), &api.operator);
    for (name, host) in &metadata.virtual_hosts {
        let is_down = found
            .iter()
            .any(|it| [nodes::NO_LEADER, nodes::ENTRY_FAILING].contains(&it.kind) && it.vhost == Some(name.to_text()));
        let read = async {
            tokio::join!(operator.look_at(host.group, Subject::Everything), operator.summary(host.group, false))
        };
        if !is_down
            && operator.is_serving(host.group)
            && let Ok((Some(state), Some((_, summary)))) = served(read).await
        {
            let (api, scope) = (api.clone(), Scope::Host(host.group));
            let of_host = blocking(move || queues::findings(&api.rates, scope, &state, &summary)).await;
            found.extend(of_host.into_iter().map(|it| it.within(name)));
        }
    }
    for link in links::all(operator, metadata).await.iter().filter(|link| link["state"] == "failed") {
        let [vhost, kind, name, error] =
            ["vhost", "kind", "name", "last_error"].map(|key| link[key].as_str().unwrap_or_default());
        let step = "Mend the end that the error names. The link tries again by itself.";
        let finding = Finding::new(Severity::Warning, LINK, name, format!("The {kind} is failing: {error}"), step);
        found.push(finding.within(&Name::from_text(vhost)));
    }
    found.sort_by_key(|it| it.severity);
    latest.insert((Instant::now(), found.into())).1.clone()
}
