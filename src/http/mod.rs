//! The HTTP API, in the shape of RabbitMQ's, with the metrics and the web page.
//!
//! Every route under `/api` must require a tag, and no refusal may quote a password.

mod audit;
mod backup;
mod bindings;
mod body;
mod browse;
mod call;
mod clients;
mod cluster;
pub(crate) mod definitions;
mod exchanges;
mod features;
mod findings;
mod health;
mod history;
mod jobs;
mod limits;
mod links;
mod listing;
mod load_test;
mod login;
mod messages;
mod metrics;
mod migration;
mod mqtt;
mod nodes;
mod offsets;
mod overview;
mod page;
mod parameters;
mod permissions;
mod policies;
mod problem;
mod queues;
mod rates;
mod receipts;
mod repairs;
mod replicas;
mod restore;
mod routes;
mod routing;
mod server;
mod single_sign_on;
mod stalls;
mod statistics;
mod streams;
mod users;
mod virtual_hosts;

pub(crate) use definitions::Scope;
pub(crate) use server::Port;

use crate::auth::OAuth2;
use crate::json;
use lockstep_actors::RABBITMQ_VERSION;
use lockstep_actors::operator::Operator;
use problem::{Problem, Reply};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// What all requests share.
pub(crate) struct Api {
    pub operator: Operator,
    /// Until the definitions that the node was started with are in place, it is not ready.
    pub is_set_up: AtomicBool,
    rates: rates::Rates,
    findings: findings::Latest,
    receipts: receipts::Receipts,
    audit: audit::Audit,
    oauth2: Option<Arc<OAuth2>>,
    /// An import is checked against the state before it, so two must not overlap.
    importing: tokio::sync::Mutex<()>,
    /// Held by the migration or the load test that is running.
    job: Arc<tokio::sync::Mutex<()>>,
}

impl Api {
    pub fn new(operator: Operator, oauth2: Option<Arc<OAuth2>>) -> Arc<Self> {
        let (is_set_up, rates, findings, receipts, audit, importing, job) = Default::default();
        Arc::new(Self { operator, is_set_up, rates, findings, receipts, audit, oauth2, importing, job })
    }

    /// Serves the ports and samples the rates. Never returns.
    pub async fn serve(self: Arc<Self>, ports: Vec<Port>) {
        let mut tasks = tokio::task::JoinSet::new();
        for port in ports {
            let router = if port.is_for_metrics { routes::for_metrics(&self) } else { routes::all(&self) };
            tasks.spawn(server::accept(port, router, self.operator.settings().proxies.clone()));
        }
        self.rates.sample(&self.operator).await;
    }
}
