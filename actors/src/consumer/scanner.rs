//! The scanner actor, which finds the messages that were in a queue before a consumer and match its selector.
//!
//! It reads a copy of the machine, and each body once. The machine itself judges what arrives later.

use super::Outlet;
use crate::queue::{Body, BodyReader};
use crate::runtime::{Budget, OwnedTask};
use crate::shared::content::parse;
use crate::shared::replica::{Batch, Order};
use lockstep_protocol::log::{HostCommand, Matches};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::selector::{Condition, Fields};
use lockstep_protocol::{ChannelKey, ConsumerId};
use ractor::ActorId;
use std::sync::Arc;

/// So many messages are put in the order of the log at a time, in which their bodies are cheapest to read.
const LOOKAHEAD: usize = 8192;
const MATCHES_PER_COMMAND: usize = 1024;
/// After so much work, which is about half a millisecond, other actors get a turn.
pub(super) const WORK_PER_TURN: u64 = 50_000;

/// A channel's end of a scanner. The actor ends when this is dropped.
pub(crate) struct Scanner {
    /// The number by which the machine knows the scan.
    pub scan: u64,
    actor: OwnedTask,
}

/// A selector, and the work that it has done since its actor last let others run.
pub(super) struct Judge {
    condition: Arc<Condition>,
    pub work: u64,
}

impl Judge {
    pub fn new(condition: Arc<Condition>) -> Self {
        Self { condition, work: 0 }
    }

    pub fn takes(&mut self, stored: &[u8], wall_millis: u64) -> bool {
        let fields = Fields::of(&parse(stored), wall_millis);
        self.work += fields.work();
        self.condition.matches(&fields, &mut self.work)
    }

    pub async fn share_time(&mut self) {
        if self.work >= WORK_PER_TURN {
            self.work = 0;
            tokio::task::yield_now().await;
        }
    }
}

impl Scanner {
    pub fn start(outlet: &Arc<Outlet>, consumer: ConsumerId, scan: u64, condition: Arc<Condition>) -> Self {
        let found = Matches { channel: outlet.channel_id, consumer, scan, messages: Vec::new(), is_last: false };
        let task = run(outlet.clone(), Judge::new(condition), found);
        let actor = OwnedTask::spawn(&outlet.replica.supervisors.consumer, async { _ = task.await });
        outlet.channel.monitor(actor.cell.clone());
        Self { scan, actor }
    }

    pub fn has_actor(&self, id: ActorId) -> bool {
        self.actor.cell.get_id() == id
    }
}

/// Returns `None` if the consumer has gone.
async fn run(outlet: Arc<Outlet>, mut judge: Judge, mut found: Matches) -> Option<()> {
    let (replica, unapplied) = (&outlet.replica, Budget::new(1));
    let submit = |matches: Matches| {
        replica.submit(Batch::of(HostCommand::Matches(matches.into())).in_order(Order::Free).guarded(unapplied.take(1)))
    };
    let state = replica.inspect(Machine::clone).await?;
    let key = (ChannelKey { node: outlet.node, id: found.channel }, found.consumer);
    let ((id, mut unjudged), mut bodies) = (state.host()?.to_scan(key)?, BodyReader::new(replica.clone()));
    loop {
        let (mut next, wall_millis) =
            (Vec::from_iter(unjudged.by_ref().take(LOOKAHEAD)), outlet.platform.wall_millis());
        if next.is_empty() {
            submit(Matches { is_last: true, ..found });
            return Some(());
        }
        next.sort_unstable();
        let mut rest = &next[..];
        while let [candidate @ (message, ..), later @ ..] = rest {
            match bodies.get(*message) {
                Body::Stored(stored) if judge.takes(&stored, wall_millis) => found.messages.push(*candidate),
                Body::Stored(_) | Body::Collected => {}
                Body::OnDisk => {
                    let load = bodies.load(id, rest.iter().map(|(message, ..)| *message));
                    bodies.loaded = load.await;
                    continue;
                }
            }
            if found.messages.len() == MATCHES_PER_COMMAND {
                submit(Matches { messages: std::mem::take(&mut found.messages), ..found });
                unapplied.wait_for_room().await;
            }
            judge.share_time().await;
            rest = later;
        }
    }
}
