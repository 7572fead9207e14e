//! A link's status, which is reported to the API.

use super::plan::{Kind, Plan, Target};
use lockstep_actors::plugin::{Context, Report};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::Arc;

#[derive(Default, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    #[default]
    Starting,
    /// The link was restored from a backup, and has not been resumed yet.
    Paused,
    Running,
    /// The destination is not taking publishes.
    Blocked,
    /// The link has failed, and will try again.
    Failed,
}

#[derive(Default)]
pub(super) struct Status {
    pub state: State,
    /// The latest error, which stays after the link has recovered.
    pub last_error: Option<String>,
    /// How many messages were unacknowledged when the source last reported.
    pub lag: Option<u64>,
    /// The messages forwarded since the link started on this node.
    pub forwarded: u64,
    pub failures: u64,
    pub is_exactly_once: Option<bool>,
    /// Which of the source's URIs and of the destination's are in use, or are tried next.
    pub choices: [usize; 2],
}

pub(super) fn report(context: &Context, plan: Arc<Plan>, epoch: u64) -> (Arc<Mutex<Status>>, Report) {
    let status = Arc::<Mutex<Status>>::default();
    let shared = status.clone();
    (status, context.report(move || describe(&plan, epoch, &shared.lock()).to_string()))
}

fn describe(plan: &Plan, epoch: u64, status: &Status) -> Value {
    let exchange = plan.source.intake.as_ref().map(|intake| intake.exchange().to_text());
    let (queue, target) = match &plan.target {
        Target::Queue(super::plan::Queue { name, .. }) | Target::Copy(name) | Target::Address(name) => {
            (Some(name.to_text()), None)
        }
        Target::Exchange { exchange, .. } => (None, exchange.as_ref().map(|name| name.to_text())),
    };
    json!({
        "kind": plan.id.kind.word(),
        "name": plan.id.name,
        "vhost": plan.parameter.virtual_host,
        "epoch": epoch,
        "state": status.state,
        "last_error": status.last_error,
        "lag": status.lag,
        "forwarded": status.forwarded,
        "failures": status.failures,
        "exactly_once": status.is_exactly_once.or((plan.id.kind == Kind::Mirror).then_some(true)),
        "src_uri": plan.source_uris[status.choices[0]].to_string(),
        "src_queue": exchange.is_none().then(|| plan.source.queue.name.to_text()),
        "src_exchange": exchange,
        "dest_uri": plan.destination_uris[status.choices[1]].to_string(),
        "dest_queue": queue,
        "dest_exchange": target,
    })
}
