//! One link's life: sessions with rests between them, and the winding up.

use super::crew::Orders;
use super::plan::{Order, Plan};
use super::session::{Ending, Link, Side, Trouble};
use super::status::{self, State};
use crate::plugin::{Context, Result};
use lockstep_protocol::Name;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

const RECONNECT_DELAY_MIN: Duration = Duration::from_millis(100);

/// For what is on its way when a link is changed or deleted.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const WIND_UP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn run(context: Context, epoch: u64, mut orders: Orders<Order>) -> Result {
    let current = |orders: &Orders<Order>| orders.borrow().as_ref().map(|order| order.plan.clone());
    while let Some(plan) = current(&orders) {
        let (status, report) = status::report(&context, plan.clone(), epoch);
        let mut link = Link::new(context.clone(), plan.clone(), orders.clone(), status);
        let is_superseded = |order: &Option<Order>| order.as_ref().is_none_or(|order| order.plan != plan);
        let superseded = async {
            let _ = orders.wait_for(is_superseded).await;
            sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            () = keep_running(&mut link) => {}
            () = superseded => {}
        }
        drop(report);
        let wound_up = timeout(WIND_UP_TIMEOUT, link.wind_up(current(&orders).as_deref())).await;
        if let Err(cause) =
            wound_up.map_err(|_| "there was no answer".into()).and_then(|it| it.map_err(|it| it.to_string()))
        {
            tracing::warn!("{plan} may have left something at its source: {}", Name::from(cause));
        }
    }
    Ok(())
}

/// Returns once the plan has been superseded.
async fn keep_running(link: &mut Link) {
    let (plan, mut failures) = (link.plan.clone(), 0);
    loop {
        let (began, forwarded) = (Instant::now(), link.status.lock().forwarded);
        let trouble = match link.run_session().await {
            Ok(Ending::Superseded) => return,
            Ok(Ending::Finished) => {
                tracing::info!("{plan} has moved all that it was to, and deletes itself");
                link.context.delete_parameter(&plan.parameter).await;
                return link.superseded().await;
            }
            Err(trouble) => trouble,
        };
        let has_worked =
            began.elapsed() > 2 * plan.pace.reconnect_delay_max || link.status.lock().forwarded > forwarded;
        failures = if has_worked { 0 } else { failures + 1 };
        note(link, &plan, &trouble);
        // Every URI has its turn before the rests grow.
        let rounds = failures / plan.source_uris.len().max(plan.destination_uris.len());
        tokio::select! {
            biased;
            () = link.superseded() => return,
            () = sleep(plan.pace.reconnect_delay_max.min(RECONNECT_DELAY_MIN * (1 << rounds.min(20)))) => {}
        }
    }
}

fn note(link: &Link, plan: &Plan, trouble: &Trouble) {
    let (mut status, cause) = (link.status.lock(), Name::from(trouble.to_string()).to_string());
    if status.state != State::Failed {
        tracing::warn!("{plan} has failed, and will try again: {cause}");
    }
    let uris = if trouble.side == Side::Source { &plan.source_uris } else { &plan.destination_uris };
    let choice = &mut status.choices[trouble.side as usize];
    *choice = (*choice + 1) % uris.len();
    (status.state, status.last_error, status.failures) = (State::Failed, Some(cause), status.failures + 1);
}
