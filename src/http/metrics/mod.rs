//! The routes that Prometheus scrapes. They answer even without a majority, which is when metrics are needed most.

mod exposition;
mod own;
mod rabbitmq;

use super::call::{blocking, statuses};
use super::findings::{self, Finding};
use super::offsets::Readers;
use super::problem::served;
use super::{Api, Problem, Reply};
use axum::extract::{Query, State};
use axum::http::{Uri, header};
use axum::response::IntoResponse;
use exposition::{Exposition, label};
use lockstep_actors::operator::Answers;
use lockstep_protocol::machine::{Metadata, QueueInfo, Routed, Subject, Summary, VirtualHost};
use lockstep_protocol::peer::{ConnectionReport, NodeReport};
use lockstep_protocol::{GroupId, Name};
use serde_json::Value;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
enum Endpoint {
    Aggregated,
    PerObject,
    Detailed,
}

/// What one scrape asks for, and what has been gathered for it.
struct Scrape {
    api: Arc<Api>,
    endpoint: Endpoint,
    query: Vec<(String, String)>,
    nodes: Answers<NodeReport>,
    metadata: Arc<Metadata>,
    hosts: Vec<ScrapedHost>,
    links: Vec<Value>,
    findings: Arc<Vec<Finding>>,
    /// The connections to this node.
    connections: Vec<ConnectionReport>,
    /// What its clients have published to each exchange, with the labels.
    exchanges: Vec<(String, Routed)>,
}

struct ScrapedHost {
    label: String,
    /// Whether this node is the one that reports its queues under RabbitMQ's names.
    is_led: bool,
    summary: Summary,
    state: Option<VirtualHost>,
    readers: Readers,
}

pub(super) async fn get(State(api): State<Arc<Api>>, uri: Uri) -> Reply {
    let Query(query) = Query::try_from_uri(&uri).map_err(|error| Problem::invalid(error.body_text()))?;
    let endpoint = match uri.path() {
        "/metrics/per-object" => Endpoint::PerObject,
        "/metrics/detailed" => Endpoint::Detailed,
        _ => Endpoint::Aggregated,
    };
    let (nodes, metadata) = (api.operator.nodes().await, served(api.operator.metadata()).await.unwrap_or_default());
    let (hosts, links, findings, connections, exchanges) = Default::default();
    let mut scrape = Scrape { api, endpoint, query, nodes, metadata, hosts, links, findings, connections, exchanges };
    scrape.gather().await;
    let write = move || {
        let mut out = Exposition::default();
        if endpoint != Endpoint::Detailed {
            own::write(&mut out, &scrape);
        }
        rabbitmq::write(&mut out, &scrape);
        out.text
    };
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], blocking(write).await).into_response())
}

impl Scrape {
    async fn gather(&mut self) {
        let (operator, is_detailed) = (&self.api.operator, self.endpoint == Endpoint::Detailed);
        for (name, host) in &self.metadata.virtual_hosts {
            let is_led = self.leads(host.group);
            if (!is_detailed || is_led && self.covers(name))
                && operator.is_serving(host.group)
                && let Ok(Some((_, summary))) = served(operator.summary(host.group, false)).await
            {
                // A leader's replica is here, so its state is whole whatever the subject.
                let needs_state = self.has_own_queues() || is_led && self.endpoint != Endpoint::Aggregated;
                let state = if needs_state { self.api.state(host.group, Subject::Queues).await.ok() } else { None };
                self.hosts.push(ScrapedHost {
                    label: label("vhost", name),
                    is_led,
                    summary,
                    state,
                    readers: Readers::of(&self.nodes, host.group),
                });
            }
        }
        if !is_detailed {
            self.links = super::links::all(operator, &self.metadata).await;
            self.findings = findings::all(&self.api, &self.nodes, &self.metadata).await;
        }
        if self.endpoint != Endpoint::Aggregated {
            let own = operator.routed().await.into_iter().filter(|(node, _)| *node == operator.settings().name);
            let rows = own.flat_map(|(_, rows)| rows).flatten().filter_map(|(group, name, routed)| {
                let host = self.metadata.name_of(group).filter(|host| self.covers(host))?;
                Some((format!("{},{}", label("vhost", host), label("exchange", &name)), routed))
            });
            self.exchanges = rows.collect();
        }
        if rabbitmq::needs_connections(self) {
            let own = Vec::from_iter(self.nodes.iter().filter(|(name, _)| *name == operator.settings().name).cloned());
            let reports = operator.connections(&own, true).await.into_iter().flat_map(|(_, it)| it).flatten();
            self.connections = reports.filter(|report| self.covers(&report.facts.virtual_host)).collect();
        }
    }

    /// Whether this node leads the Raft group, and no node that answers knows of a later term.
    fn leads(&self, group: GroupId) -> bool {
        let (statuses, name) = (statuses(&self.nodes, &self.metadata, group), &self.api.operator.settings().name);
        let term = statuses.iter().filter_map(|(_, status)| Some((*status)?.term)).max().unwrap_or(0);
        self.api.operator.status(group).is_some_and(|own| own.leader.as_ref() == Some(name) && own.term >= term)
    }

    fn values(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |(name, _)| name == key).map(|(_, value)| &**value)
    }

    /// Whether the scrape is to have the virtual host. Only a detailed one can choose.
    fn covers(&self, virtual_host: &Name) -> bool {
        let is_for_all = self.endpoint != Endpoint::Detailed || self.values("vhost").next().is_none();
        is_for_all || self.values("vhost").any(|name| Name::from_text(name) == *virtual_host)
    }

    /// Whether each queue is reported under Lockstep's names.
    fn has_own_queues(&self) -> bool {
        self.endpoint != Endpoint::Detailed && self.values("queues").all(|value| value != "false")
    }

    fn own_report(&self) -> Option<&NodeReport> {
        self.nodes.iter().find(|(name, _)| *name == self.api.operator.settings().name)?.1.as_ref()
    }
}

impl ScrapedHost {
    fn queues(&self) -> impl Iterator<Item = (String, QueueInfo)> {
        self.state.iter().flat_map(move |state| {
            let labels = move |name: &Name| format!("{},{}", self.label, label("queue", name));
            state
                .queue_names()
                .filter_map(move |name| Some((labels(name), self.readers.added_to(state.queue_info(name)?))))
        })
    }
}
