//! A channel's consumers of streams: starting their readers, their credit, and what becomes of their acks.

use super::outbox::Item;
use super::progress::Progress;
use super::submission::Unacked;
use super::{Channel, State};
use crate::consumer::{Reader, Surroundings, UNWRITTEN_BYTES_MAX};
use crate::runtime::{Budget, Guard};
use crate::shared::mailboxes::Found;
use bytes::Bytes;
use lockstep_protocol::channel::Event;
use lockstep_protocol::log::{Advance, ChannelCommand, Outcome, StreamCommand, StreamState, StreamUse};
use lockstep_protocol::peer::Activity;
use lockstep_protocol::reading::{Form, Reading, Start};
use lockstep_protocol::wire::stream::ChunkHeader;
use lockstep_protocol::{Cause, ConsumerId, Fault, Name};
use std::collections::{BTreeMap, BTreeSet};

/// The limit on a reader's unsettled deliveries where its client sets none. A stream may have billions.
const UNSETTLED_MAX: u64 = u16::MAX as u64;

#[derive(Default)]
pub(super) struct Readers {
    unwritten: Option<Budget>,
    /// The named readers' progress. It outlasts its reader until all that was delivered has been settled.
    progress: BTreeMap<ConsumerId, Progress>,
    /// The readers that have had a delivery settled since their credit and offsets were last brought up to date.
    settled: BTreeSet<ConsumerId>,
}

/// The command that finds a reader's stream, and checks the right to it.
pub(super) fn opening(stream: Name, consumer: ConsumerId, Reading { name, form, .. }: &Reading) -> ChannelCommand {
    let (name, purpose) = match form.clone() {
        Form::SingleActive { super_stream } => {
            return StreamCommand::Join { stream, name: name.clone(), consumer, super_stream }.into();
        }
        Form::Messages if !name.is_empty() => (name.clone(), StreamUse::Resume),
        Form::Messages | Form::Chunks => (Name::default(), StreamUse::Read),
        Form::Nothing => (Name::default(), StreamUse::Write),
    };
    StreamCommand::Inspect { stream, name, purpose }.into()
}

impl Channel {
    /// Takes the machine's answer to a consumer whose queue is a stream.
    pub(super) fn open_reader(&mut self, id: ConsumerId, stream: &StreamState) {
        let is_wanted = self.state == State::Open && self.consumers.active(id).is_some();
        let consumer = self.consumers.known(id);
        let drained = consumer.drained_through();
        let reader = consumer.reader.get_or_insert_default();
        reader.fix_start(stream, self.client.context.platform.wall_millis());
        (reader.used, consumer.queue) = (drained, Some(stream.id));
        if is_wanted && reader.reading.form == Form::Messages && !reader.reading.name.is_empty() {
            self.readers.progress.insert(id, Progress::new(reader.reading.name.clone(), stream));
        }
        if is_wanted && reader.is_active.is_none() {
            self.start_reader(id);
        }
    }

    pub(super) fn start_reader(&mut self, id: ConsumerId) {
        self.renew_credit(id);
        // An application takes from each of its consumers in its own time, so they must not wait for each other.
        let limit = if self.client.login.role.is_user() { UNWRITTEN_BYTES_MAX } else { usize::MAX };
        let unwritten = self.readers.unwritten.get_or_insert_with(|| Budget::new(limit)).clone();
        let consumer = self.consumers.known(id);
        if let Some((reader, queue)) = consumer.reader.as_mut().zip(consumer.queue) {
            let (stream, selector) = ((queue, &consumer.queue_name), consumer.selector.clone());
            reader.start(Surroundings { outlet: &self.outlet, unwritten, consumer: id, stream, selector });
        }
    }

    pub(super) fn renew_credit(&self, id: ConsumerId) {
        let Some(consumer) = self.consumers.active(id) else { return };
        let (Some(reader), subscription) = (&consumer.reader, &consumer.subscription) else { return };
        let prefetch = [subscription.prefetch, self.consumers.shared_prefetch].into_iter().find(|limit| *limit > 0);
        let limit = match reader.reading.form {
            Form::Nothing => 0,
            Form::Messages => reader.settled + prefetch.map_or(UNSETTLED_MAX, u64::from),
            _ => u64::MAX,
        };
        reader.set_credit(subscription.allowance.map_or(limit, |allowance| allowance.through.min(limit)));
    }

    pub(super) fn take_found(&mut self, id: ConsumerId, run: u64, found: Found, guard: Option<Guard>) {
        let is_current = |reader: &&mut Box<Reader>| self.state == State::Open && reader.is_running(run);
        let Some(consumer) = self.consumers.by_id.get_mut(&id) else { return };
        let Some(reader) = consumer.reader.as_mut().filter(is_current) else { return };
        match found {
            Found::Items(items) => {
                reader.used += items.len() as u64;
                reader.reading.start = items.last().map_or(reader.reading.start, |(next, _)| Start::Offset(*next));
                self.outbox.push(Item::Read(id, items, guard));
            }
            Found::Drained(through) => {
                // What is drained was never delivered, and so is not waiting to be settled.
                reader.settled += through.saturating_sub(std::mem::replace(&mut reader.used, through));
                self.outbox
                    .push(Event::Drained { consumer: consumer.subscription.tag.clone(), through: Some(through) });
            }
            Found::Deleted => self.end_consumer(id),
        }
    }

    /// Makes the event for what a reader has found. Messages get their tags here.
    pub(super) fn present_found(&mut self, id: ConsumerId, items: Vec<(u64, Bytes)>) -> Result<Event, Fault> {
        let subscriber = self.consumers.known(id);
        let (consumer, no_ack) = (subscriber.subscription.tag.clone(), subscriber.subscription.no_ack);
        if subscriber.reader.as_ref().is_some_and(|reader| reader.reading.form != Form::Messages) {
            let chunks = Vec::from_iter(items.into_iter().map(|(_, chunk)| chunk));
            self.count(Activity::DeliveredNoAck, chunks.iter().map(|chunk| ChunkHeader::messages_in(chunk)).sum());
            return Ok(Event::Chunks { consumer, chunks });
        }
        for (next, stored) in &items {
            let place =
                |fault: Fault| format!("{fault}; it has offset {} in stream '{}'", next - 1, subscriber.queue_name);
            self.outlet.format.check_message(stored).map_err(|fault| fault.cause.because(place(fault)))?;
        }
        self.count(if no_ack { Activity::DeliveredNoAck } else { Activity::Delivered }, items.len());
        let (first_tag, mut messages) = (self.unacked.last_number() + 1, Vec::with_capacity(items.len()));
        for (next, stored) in items {
            let delivery = Unacked::Read { reader: id, offset: next - 1 };
            if let Some(progress) = self.readers.progress.get_mut(&id) {
                progress.deliver(next - 1);
            }
            self.hold_or_ack(delivery, no_ack);
            messages.push((stored, false));
        }
        Ok(Event::Delivered { consumer, first_tag, messages })
    }

    pub(super) fn settle_read(&mut self, id: ConsumerId, offset: u64, outcome: Outcome) {
        self.readers.settled.insert(id);
        if let Some(progress) = self.readers.progress.get_mut(&id) {
            progress.settle(offset, outcome);
        }
        if let Some(it) = self.consumers.by_id.get_mut(&id).and_then(|it| it.reader.as_mut()) {
            it.settled += 1;
        }
    }

    /// Keeps a named reader's stored offset from passing a message whose transaction was refused.
    pub(super) fn unsettle_read(&mut self, id: ConsumerId, offset: u64) {
        if let Some(progress) = self.readers.progress.get_mut(&id) {
            progress.settle(offset, Outcome::Requeue);
        }
    }

    /// Renews the credit of the readers whose deliveries have been settled, and returns how their offsets move on.
    fn take_advances(&mut self) -> Vec<Advance> {
        let settled = std::mem::take(&mut self.readers.settled);
        settled.iter().for_each(|id| self.renew_credit(*id));
        let advances = Vec::from_iter(settled.iter().filter_map(|id| self.readers.progress.get_mut(id)?.advance()));
        for id in settled {
            self.forget_progress(id);
        }
        advances
    }

    #[inline]
    pub(super) fn store_offsets(&mut self) {
        if !self.readers.settled.is_empty() && self.state == State::Open {
            for it in self.take_advances() {
                self.submission.command(StreamCommand::Advance(it).into());
            }
        }
    }

    /// Settles a transaction's deliveries from streams, and returns the offsets that it stores.
    pub(super) fn settle_reads(&mut self, reads: &[(ConsumerId, u64, Outcome)]) -> Result<Vec<Advance>, Fault> {
        self.store_offsets();
        reads.iter().for_each(|&(id, offset, outcome)| self.settle_read(id, offset, outcome));
        let is_ahead =
            |(id, offset, outcome): &&_| self.readers.progress.get(id).is_some_and(|it| it.is_ahead(*offset, *outcome));
        let Some((_, offset, _)) = reads.iter().find(is_ahead) else { return Ok(self.take_advances()) };
        reads.iter().for_each(|&(id, offset, _)| self.unsettle_read(id, offset));
        let cause =
            format!("the transaction acks offset {offset} of a named reader, and an earlier delivery is not acked");
        Err(Cause::PreconditionFailed.because(cause))
    }

    pub(super) fn forget_progress(&mut self, id: ConsumerId) {
        let is_over = |progress: &Progress| progress.is_settled() && !self.consumers.by_id.contains_key(&id);
        if self.readers.progress.get(&id).is_some_and(is_over) && !self.readers.settled.contains(&id) {
            self.readers.progress.remove(&id);
        }
    }

    /// Tells a consumer whether it is the active one. A member of a reader group is stopped until it has answered.
    pub(super) fn give_turn(&mut self, id: ConsumerId, is_active: bool) {
        let Some(consumer) = self.consumers.active(id).map(|it| it.subscription.tag.clone()) else { return };
        if let Some(reader) = &mut self.consumers.known(id).reader {
            reader.is_active = Some(is_active);
            reader.stop();
        } else if !self.outlet.format.shows_turns {
            return;
        }
        self.outbox.push(Event::Turn { consumer, is_active });
    }

    pub(super) fn take_turn(&mut self, tag: &Name, is_active: bool, start: Option<Start>) {
        let Some(id) = self.consumers.id_of(tag) else { return };
        match self.consumers.known(id).reader.as_mut().filter(|reader| reader.is_active == Some(is_active)) {
            Some(reader) if is_active => {
                reader.reading.start = start.unwrap_or(reader.reading.start);
                self.start_reader(id);
            }
            Some(_) => self.submission.command(StreamCommand::StepDown(id).into()),
            None => {}
        }
    }
}
