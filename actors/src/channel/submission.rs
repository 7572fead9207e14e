//! The records that a channel has made since it last submitted any. This is its one path to the log.

use super::Client;
use super::hook_runner::HookRunnerHandle;
use crate::runtime::{Budget, Permit};
use crate::shared::replica::Batch;
use lockstep_protocol::archive::Encode;
use lockstep_protocol::log::{ChannelCommand, Outcome, Sender, Settlement, put_command, put_sender, put_transaction};
use lockstep_protocol::{ConsumerId, Epoch};
use std::collections::BTreeMap;

/// The most runs in one settlement record, which is applied in one step. A run may be a single delivery.
const RUNS_PER_SETTLEMENT: usize = 4096;

pub(super) struct Submission {
    sender: Sender,
    hook_runner: Option<HookRunnerHandle>,
    batch: Batch,
    /// The records after the batch's last part.
    records: Vec<u8>,
    is_sender_stated: bool,
    settlements: Settlements,
    /// How many acks are among the settlements, and how many have been submitted and not yet applied.
    acks: usize,
    unapplied_acks: Budget,
    pub unapplied_amendments: Option<Budget>,
    /// Something has been submitted since the last command that gets an answer.
    pub has_unanswered: bool,
    transactions: u64,
}

/// Settlements that may be applied together, as runs of numbers.
#[derive(Default)]
pub(super) struct Settlements(BTreeMap<(Epoch, Outcome), Vec<(u64, u16)>>);

impl Settlements {
    pub fn add(&mut self, Held { epoch, number }: Held, outcome: Outcome) {
        Settlement::add_to(self.0.entry((epoch, outcome)).or_default(), number);
    }

    pub fn write(self, out: &mut Vec<u8>) {
        for ((epoch, outcome), runs) in self.0 {
            for runs in runs.chunks(RUNS_PER_SETTLEMENT) {
                put_command(out, ChannelCommand::Settle(Settlement { epoch, outcome, runs: runs.into() }));
            }
        }
    }
}

impl Submission {
    pub fn new(sender: Sender, hook_runner: Option<HookRunnerHandle>) -> Self {
        Self {
            sender,
            hook_runner,
            batch: Batch::default(),
            records: Vec::new(),
            is_sender_stated: false,
            settlements: Settlements::default(),
            acks: 0,
            unapplied_acks: Budget::new(usize::MAX),
            unapplied_amendments: None,
            has_unanswered: false,
            transactions: 0,
        }
    }

    pub fn has_hook_runner(&self) -> bool {
        self.hook_runner.is_some()
    }

    pub fn id(&self) -> lockstep_protocol::ChannelId {
        self.sender.channel
    }

    pub fn confirms(&self) -> bool {
        self.sender.confirms
    }

    pub fn start_confirming(&mut self) {
        (self.sender.confirms, self.is_sender_stated) = (true, false);
    }

    pub fn settle(&mut self, delivery: Held, outcome: Outcome) {
        self.has_unanswered = true;
        self.acks += usize::from(outcome == Outcome::Ack);
        self.settlements.add(delivery, outcome);
    }

    pub fn publishes(&mut self, records: Vec<u8>) {
        self.has_unanswered = true;
        let before = std::mem::take(self.next_record());
        self.batch.parts.extend([before, records]);
    }

    /// Adds a command that gets no answer.
    pub fn command(&mut self, command: ChannelCommand) {
        self.has_unanswered = true;
        self.put(command);
    }

    pub fn question(&mut self, command: ChannelCommand) {
        self.put(command);
        self.has_unanswered = false;
    }

    fn put(&mut self, command: ChannelCommand) {
        self.batch.version = self.batch.version.max(command.version());
        put_command(self.next_record(), command);
    }

    /// Adds a transaction, and returns its number among the channel's transactions.
    pub fn transaction(&mut self, records: &[u8]) -> u64 {
        put_transaction(self.next_record(), records);
        (self.has_unanswered, self.transactions) = (false, self.transactions + 1);
        self.transactions
    }

    pub fn guard(&mut self, guard: impl Send + 'static) {
        self.batch.guards.push(Box::new(guard));
    }

    /// Attaches a permit of the budget that publishers share.
    pub fn charge(&mut self, permit: Permit) {
        self.batch.permits.push(permit);
    }

    /// Submits the batch. Acks alone may wait to share a sync, while at most `spare_prefetch` are unapplied.
    pub fn submit(&mut self, client: &Client, spare_prefetch: usize) {
        if self.acks > 0 {
            let permit = self.unapplied_acks.take(std::mem::take(&mut self.acks));
            self.guard(permit);
            self.batch.can_wait = self.records.is_empty()
                && self.batch.parts.is_empty()
                && self.settlements.0.keys().all(|(_, outcome)| *outcome == Outcome::Ack)
                && self.unapplied_acks.used() <= spare_prefetch;
        }
        if !self.settlements.0.is_empty() {
            self.next_record();
        }
        let mut batch = std::mem::take(&mut self.batch);
        if !self.records.is_empty() {
            batch.parts.push(std::mem::take(&mut self.records));
        }
        match &self.hook_runner {
            _ if batch.parts.is_empty() => {}
            Some(hook_runner) if client.replica.runs(batch.version) => hook_runner.submit(client, batch),
            _ => client.submit(batch),
        }
        self.is_sender_stated = false;
    }

    fn next_record(&mut self) -> &mut Vec<u8> {
        if !std::mem::replace(&mut self.is_sender_stated, true) {
            put_sender(&mut self.records, self.sender);
        }
        std::mem::take(&mut self.settlements).write(&mut self.records);
        &mut self.records
    }
}

/// A delivery that the client knows by a tag.
#[derive(Clone, Copy, Debug)]
pub(super) enum Unacked {
    Held(Held),
    /// A stream's message, which the machine does not hold for anybody.
    Read {
        reader: ConsumerId,
        offset: u64,
    },
}

/// What the machine calls a delivery from a queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    pub epoch: Epoch,
    pub number: u64,
}
