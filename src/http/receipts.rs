//! Receipts for messages that a `get` holds until its client settles them.

use super::{Problem, Reply};
use lockstep_actors::operator::ApiChannel;
use lockstep_protocol::Name;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::AbortHandle;
use uuid::Uuid;

/// How long the messages are held before they go back to their queue.
const HOLD_TIMEOUT: Duration = Duration::from_secs(60);
const HOLDS_MAX: usize = 1024;

#[derive(Default)]
pub(super) struct Receipts(Arc<Mutex<BTreeMap<Uuid, Hold>>>);

struct Hold {
    user: Name,
    channel: ApiChannel,
    timer: AbortHandle,
}

impl Receipts {
    /// Fails if no receipt can be issued. Call it before taking a message, since giving one back counts as a delivery.
    pub fn check_room(&self) -> Reply<()> {
        match self.0.lock().len() {
            ..HOLDS_MAX => Ok(()),
            _ => Err(Problem::unavailable(format!("{HOLDS_MAX} receipts are waiting to be settled on this node"))),
        }
    }

    pub fn issue(&self, user: Name, channel: ApiChannel) -> Uuid {
        let (receipt, holds) = (Uuid::new_v4(), self.0.clone());
        let timer = tokio::spawn(async move {
            tokio::time::sleep(HOLD_TIMEOUT).await;
            holds.lock().remove(&receipt);
        });
        self.0.lock().insert(receipt, Hold { user, channel, timer: timer.abort_handle() });
        receipt
    }

    pub fn take(&self, user: &Name, receipt: &str) -> Reply<ApiChannel> {
        let mut holds = self.0.lock();
        let receipt = receipt.parse().ok().filter(|it| holds.get(it).is_some_and(|hold| hold.user == *user));
        let hold = receipt.and_then(|receipt| holds.remove(&receipt)).ok_or_else(|| {
            let seconds = HOLD_TIMEOUT.as_secs();
            Problem::missing(format!(
                "this node has no such receipt; its messages go back to their queue after {seconds} s"
            ))
        })?;
        hold.timer.abort();
        Ok(hold.channel)
    }
}
