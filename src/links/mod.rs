//! Shovels, federation and mirrors: a plugin that relays messages between two AMQP connections.
//!
//! Parameters and policies yield [`Plan`](plan::Plan)s, and the node that holds a virtual host's lease runs a task for
//! each. A message must be acknowledged at its source only after its destination has confirmed it.
//! The plugin uses only the interface that every plugin has.

mod arrival;
mod ends;
mod federation;
mod intake;
mod keys;
mod link;
mod mirror;
mod outlet;
mod plan;
mod prefetch;
mod relay;
mod rewrite;
mod session;
mod shovel;
mod status;
mod task;
mod task_set;
mod uris;

pub(crate) use uris::{name_virtual_hosts, rename_own_ends, uris_in, virtual_host_of, with_ends_of_first_release};

use lockstep_actors::plugin::{Context, Governed, Hooks, Parameter, Plugin, Result};
use lockstep_protocol::Name;
use plan::{Id, Job, Named};
use std::collections::BTreeMap;
use std::time::Duration;
use task_set::{TaskSet, Updates};
use tokio::sync::watch;

pub(crate) const SHOVEL: &str = "shovel";
pub(crate) const MIRROR: &str = "mirror";
pub(crate) const UPSTREAM: &str = "federation-upstream";
pub(crate) const UPSTREAM_SET: &str = "federation-upstream-set";
pub(crate) const COMPONENTS: [&str; 4] = [SHOVEL, MIRROR, UPSTREAM, UPSTREAM_SET];

/// The delay between tries while a virtual host's replica restarts, or the virtual host is being deleted.
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// The plugin that runs shovels, federation and mirrors. `lockstep serve` always has it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Links;

impl Plugin for Links {
    const NAME: &str = "links";
    type Config = ();

    fn hooks(hooks: &mut Hooks<Self>, (): &()) {
        hooks
            .parameters(SHOVEL, |parameter| shovel::plan(parameter, "").map(drop))
            .parameters(MIRROR, |parameter| mirror::plan(parameter).map(drop))
            .parameters(UPSTREAM, federation::check_upstream)
            .parameters(UPSTREAM_SET, federation::check_set);
    }

    async fn start(context: Context, (): ()) -> Result<Self> {
        context.spawn(follow_parameters(context.clone()));
        Ok(Self)
    }
}

async fn follow_parameters(context: Context) -> Result {
    let node = context.clone();
    let mut hosts = TaskSet::new(move |name: &String, jobs| run_when_leased(node.in_virtual_host(name), jobs));
    let mut known = Vec::new();
    loop {
        known = tokio::select! {
            biased;
            parameters = context.parameters(&known) => parameters,
            finished = hosts.next_finished() => finished.map(|()| known.clone())?,
        };
        let mut by_host = BTreeMap::<_, Vec<_>>::new();
        for mut parameter in known.iter().cloned() {
            if parameter.is_of_first_release {
                let own = Name::from_text(&parameter.virtual_host);
                parameter.json = with_ends_of_first_release(&parameter.json, &parameter.component, &own);
            }
            by_host.entry(parameter.virtual_host.clone()).or_default().push(parameter);
        }
        hosts.assign(by_host);
    }
}

async fn run_when_leased(context: Context, mut parameters: Updates<Vec<Parameter>>) -> Result {
    loop {
        let lease = tokio::select! {
            biased;
            _ = parameters.wait_for(Option::is_none) => return Ok(()),
            lease = context.lease("owner") => lease,
        };
        if let Ok(lease) = lease {
            tokio::select! {
                biased;
                () = lease.lost() => {}
                done = run_links(&context, lease.epoch(), &mut parameters) => return done,
            }
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// Runs a virtual host's links, until it has no parameters left and all its links have been cleaned up.
async fn run_links(context: &Context, epoch: u64, parameters: &mut Updates<Vec<Parameter>>) -> Result {
    let (host, cluster_id, mut governed) = (context.clone(), context.cluster_id().await, Vec::new());
    let (naming, named) = watch::channel(Named::new());
    let mut links = TaskSet::new(move |_: &Id, jobs| task::run(host.clone(), epoch, jobs, named.clone()));
    loop {
        let current = parameters.borrow_and_update().clone().unwrap_or_default();
        let federates = current.iter().any(|parameter| parameter.component == UPSTREAM);
        governed.retain(|_| federates);
        let shovels = current.iter().filter(|it| it.component == SHOVEL).map(|it| (it.name.clone(), None));
        naming.send_replace(shovels.chain(federation::named(&current, &governed)).collect());
        links.assign(jobs(&current, &governed, &cluster_id));
        if current.is_empty() && links.is_empty() {
            return Ok(());
        }
        tokio::select! {
            biased;
            changed = parameters.changed() => changed?,
            finished = links.next_finished() => finished?,
            found = context.governed(UPSTREAM, &governed), if federates => match found {
                Ok(found) => governed = found,
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            },
        }
    }
}

/// Returns the links to run. An imported parameter that cannot run is skipped, and the API says why.
fn jobs(parameters: &[Parameter], governed: &[Governed], cluster_id: &str) -> BTreeMap<Id, Job> {
    let plans = parameters.iter().filter_map(|parameter| match &*parameter.component {
        SHOVEL => shovel::plan(parameter, cluster_id).ok(),
        MIRROR => mirror::plan(parameter).ok(),
        _ => None,
    });
    let federated = federation::jobs(parameters, governed, cluster_id);
    let all = plans.map(|plan| Job { plan: plan.into(), bindings: Default::default() }).chain(federated);
    all.map(|job| (job.plan.id.clone(), job)).collect()
}
