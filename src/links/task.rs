//! One link's task: sessions with back-off between them, and the clean-up when its plan ends.

use super::ends::Ending;
use super::link::Link;
use super::plan::{Job, Named};
use super::status::{self, State};
use super::task_set::Updates;
use lockstep_actors::plugin::{Context, Result};
use lockstep_protocol::Name;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

/// How long messages in flight get to finish when a link is changed or deleted.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn run(context: Context, epoch: u64, mut jobs: Updates<Job>, named: watch::Receiver<Named>) -> Result {
    let current = |jobs: &Updates<Job>| jobs.borrow().as_ref().map(|job| job.plan.clone());
    while let Some(plan) = current(&jobs) {
        let (status, report) = status::report(&context, plan.clone(), epoch);
        let mut link = Link::new(context.clone(), plan.clone(), jobs.clone(), status);
        if plan.parameter.is_paused {
            link.status.lock().state = State::Paused;
            link.superseded().await;
            continue;
        }
        let is_superseded = |job: &Option<Job>| job.as_ref().is_none_or(|job| job.plan != plan);
        let superseded = async {
            let _ = jobs.wait_for(is_superseded).await;
            sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            () = keep_running(&mut link) => {}
            () = superseded => {}
        }
        drop(report);
        let is_named = named.borrow().contains(&(plan.id.name.clone(), plan.id.subject.clone().map(|(own, _)| own)));
        let cause = match timeout(CLEAN_UP_TIMEOUT, link.clean_up(current(&jobs).as_deref(), is_named)).await {
            Ok(Ok(())) => continue,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "there was no answer".into(),
        };
        tracing::warn!("{plan} may have left something at its source: {}", Name::from(cause));
    }
    Ok(())
}

/// Returns once the plan has been superseded.
async fn keep_running(link: &mut Link) {
    while !link.is_superseded() {
        match link.run_session().await {
            Ok(Ending::Superseded) => {}
            Ok(Ending::Idle) => link.seems_drained = true,
            Ok(Ending::Finished) => {
                tracing::info!("{} has moved all that it was to, and deletes itself", link.plan);
                link.context.delete_parameter(&link.plan.parameter).await;
                link.superseded().await;
            }
            Err(error) => link.wait_after(&error).await,
        }
    }
}
