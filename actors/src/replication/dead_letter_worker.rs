//! The dead-letter worker, which turns parked messages into dead letters while this replica leads.

use crate::runtime::{Address, Behaviour, Budget, spawn};
use crate::shared::context::Context;
use crate::shared::hooks::Principal;
use crate::shared::plugin_router::{PluginRouter, Unrouted};
use crate::shared::replica::{Batch, Order, Replica};
use bytes::Bytes;
use lockstep_protocol::log::{DeadLetter, Record, Records, put_dead_letter, put_routed_dead_letter};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::message::{Death, Message, MessageRef};
use lockstep_storage::Result;
use ractor::ActorCell;
use std::sync::Arc;

/// How much is read for one batch, and how much may be on its way to the log.
const BATCH_BYTES: usize = 1 << 20;
const IN_FLIGHT_BYTES: usize = 4 << 20;
/// A letter counts as at least this much, since a small one takes as long to route.
const LETTER_BYTES_MIN: usize = 2 << 10;

type Parked = (u64, Death, MessageRef);
type Unread = (u64, MessageRef);

struct DeadLetterWorker {
    context: Arc<Context>,
    replica: Arc<Replica>,
    in_flight: Budget,
    /// What is submitted gets applied whoever leads, so this worker answers no letter's id twice.
    last_answered: u64,
    router: PluginRouter,
}

pub(super) fn start(parent: &ActorCell, context: Arc<Context>, replica: Arc<Replica>) -> Address<u64> {
    let in_flight = Budget::new(context.settings.scaled(IN_FLIGHT_BYTES));
    spawn(Some(parent), |_| DeadLetterWorker {
        context,
        replica,
        in_flight,
        last_answered: 0,
        router: PluginRouter::default(),
    })
}

impl Behaviour for DeadLetterWorker {
    /// The id of the last parked dead letter.
    type Message = u64;

    async fn handle(&mut self, last: u64) {
        while self.last_answered < last {
            self.in_flight.wait_for_room().await;
            let (after, bytes) = (self.last_answered, self.context.settings.scaled(BATCH_BYTES));
            let parked =
                self.replica.inspect(move |machine| next_batch(machine, after, bytes)).await.unwrap_or_default();
            let Some((letter_id, ..)) = parked.last() else { return };
            self.last_answered = *letter_id;
            let least_bytes = parked.len() * LETTER_BYTES_MIN;
            let (replica, unix_seconds) = (self.replica.clone(), self.context.platform.wall_millis() / 1000);
            match self.context.platform.blocking(move || write_letters(&replica, &parked, unix_seconds)).await {
                Ok((records, unread)) => {
                    // An earlier leader moved any collected message. Any other would hold up all behind it.
                    let first_letter_id = |machine: &Machine| Some(machine.host()?.dead_letters().parked().next()?.0);
                    if let Some((letter_id, message)) = unread
                        && self.replica.inspect(first_letter_id).await.flatten().is_some_and(|first| first <= letter_id)
                    {
                        return self.replica.fail(self.replica.store.report_lost(message));
                    }
                    let records = self.with_plugins_choices(records).await;
                    let permit = self.in_flight.take(records.len().max(least_bytes));
                    self.replica.submit(Batch::of_records(records).in_order(Order::DeadLetters).guarded(permit));
                }
                Err(error) => return self.replica.fail(error),
            }
        }
    }
}

impl DeadLetterWorker {
    /// Adds the queues of the letters whose routes may pass a plugin's exchange. The machine keeps one that gets none.
    async fn with_plugins_choices(&mut self, records: Vec<u8>) -> Vec<u8> {
        let context = &self.context;
        if context.plugins.hooks.exchange_types.is_empty() {
            return records;
        }
        self.router.look_up(&self.replica, []).await;
        let records = Bytes::from(records);
        let letters = Vec::from_iter(Records::new(&records).filter_map(|record| match record {
            Ok(Record::DeadLetter(it)) => Some((it, self.router.concerns(it.letter.message.exchange))),
            _ => None,
        }));
        let messages = letters.iter().filter(|(_, asks)| *asks).map(|(it, _)| records.slice_ref(it.letter.stored));
        let principal = Principal::new(&Default::default(), &context.virtual_host_of(self.replica.group), None);
        let draw = (context.id, u64::from_be_bytes(context.platform.random()));
        let routes = self.router.route((&context.plugins, &self.replica, &principal), draw, messages.collect()).await;
        let (mut routes, mut out) = (routes.into_iter(), Vec::with_capacity(records.len()));
        for (DeadLetter { letter_id, letter }, asks) in letters {
            match asks.then(|| routes.next()).flatten() {
                Some(Ok(queues)) => put_routed_dead_letter(&mut out, letter_id, &queues, letter.stored),
                Some(Err(Unrouted::Refused(_))) => put_routed_dead_letter(&mut out, letter_id, &[], letter.stored),
                _ => put_dead_letter(&mut out, letter_id, |out| out.extend_from_slice(letter.stored)),
            }
        }
        out
    }
}

fn next_batch(machine: &Machine, after: u64, bytes_max: usize) -> Vec<Parked> {
    let mut bytes = 0;
    let parked = machine.host().into_iter().flat_map(|host| host.dead_letters().parked());
    let unanswered = parked.skip_while(|(letter_id, ..)| *letter_id <= after);
    let batch = unanswered.take_while(|(.., message)| {
        let has_room = bytes < bytes_max;
        bytes += LETTER_BYTES_MIN.max(message.cost() as usize);
        has_room
    });
    batch.map(|(letter_id, death, message)| (letter_id, death.clone(), message)).collect()
}

/// Returns the dead letters' records, and the last letter whose message could not be read.
fn write_letters(replica: &Replica, parked: &[Parked], unix_seconds: u64) -> Result<(Vec<u8>, Option<Unread>)> {
    let (mut records, mut unread) = (Vec::new(), None);
    for neighbours in parked.chunk_by(|left, right| left.2.span() == right.2.span()) {
        let bodies = replica.load_bodies(neighbours[0].2.span())?;
        for (letter_id, death, reference) in neighbours {
            match bodies.as_ref().and_then(|bodies| bodies.get(*reference)).as_deref().map(Message::parse) {
                Some(Ok(message)) => {
                    put_dead_letter(&mut records, *letter_id, |out| death.write_letter(&message, unix_seconds, out))
                }
                _ => unread = Some((*letter_id, *reference)),
            }
        }
    }
    Ok((records, unread))
}
