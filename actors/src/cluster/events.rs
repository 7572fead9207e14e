//! Puts this node's events into the logs of the virtual hosts that listen to them.

use super::forward;
use crate::shared::context::Context;
use crate::shared::replica::Batch;
use lockstep_protocol::machine::Subject;
use lockstep_protocol::message::EVENT_EXCHANGE;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How often a node that has no replica of `/` asks whether anybody listens there.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// After this long, a virtual host without a majority no longer holds up the others' events.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn publish_events(context: Arc<Context>) {
    let publish = async {
        loop {
            context.events.has_waiting.notified().await;
            let waiting = std::mem::take(&mut *context.events.waiting.lock());
            for (group, records) in waiting {
                let commit = forward::commit(&context, group, || Batch::of_records(records.clone()));
                if timeout(COMMIT_TIMEOUT, commit).await.is_err() {
                    context.meters.dropped_events.add(lockstep_protocol::log::split_records(&records).count() as u64);
                }
            }
        }
    };
    tokio::join!(biased; publish, watch_default_host(&context));
}

async fn watch_default_host(context: &Arc<Context>) {
    loop {
        let elsewhere = context.directory.wait(|directory| {
            let (metadata, id) = (directory.metadata.as_ref()?, context.id);
            metadata
                .group_of(b"/")
                .filter(|group| metadata.placements.groups.get(group).is_some_and(|it| !it.is_home(id)))
        });
        let group = elsewhere.await;
        let state =
            timeout(POLL_INTERVAL, forward::look_at(context, group, Subject::BindingsFrom(EVENT_EXCHANGE.into())));
        if let (Ok(Some(state)), None) = (state.await, context.replica(group)) {
            context.events.set_listening(group, state.topology().has_bindings(EVENT_EXCHANGE));
        }
        sleep(POLL_INTERVAL).await;
    }
}
