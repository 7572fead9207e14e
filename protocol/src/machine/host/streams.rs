//! The commands and records that concern streams.

use super::{Caller, VirtualHost};
use crate::checkpoint::Target;
use crate::command::{Advance, Chunk, QueueDefinition, StreamCommand, StreamUpkeep, StreamUse};
use crate::limits::PARTITION_BINDINGS_MAX;
use crate::log::{Append, Record, Records, Rewrite};
use crate::machine::queue::no_queue;
use crate::machine::step::Step;
use crate::machine::stream::{Retention, Stream};
use crate::machine::{Answer, Effect, Notice};
use crate::message::{MessageRef, Table};
use crate::{Cause, ChannelKey, ConsumerId, Fault, LogTime, Name, QueueId};

/// The binding argument that orders the partitions of a super stream.
pub const PARTITION_ORDER: &str = "x-stream-partition-order";

/// The stream for the chunks that a repair finds, and whose own stream is no longer known.
pub const SALVAGE_STREAM: &str = "lockstep.salvaged-stream";

/// A stream as its readers and the stream worker see it.
#[derive(Clone, Copy)]
pub struct StreamView<'a> {
    pub id: QueueId,
    pub name: &'a Name,
    pub stream: &'a Stream,
    pub retention: &'a Retention,
}

impl VirtualHost {
    pub fn stream(&self, id: QueueId) -> Option<StreamView<'_>> {
        let queue = self.queues.get(id)?;
        Some(StreamView {
            id,
            name: queue.name(),
            stream: queue.stream()?,
            retention: queue.settings().retention.as_ref()?,
        })
    }

    pub fn stream_named(&self, name: &[u8]) -> Option<StreamView<'_>> {
        self.stream(self.queues.id_of(name)?)
    }

    pub fn streams(&self) -> impl Iterator<Item = StreamView<'_>> {
        self.queues.streams().filter_map(|id| self.stream(id))
    }

    /// The streams that are bound to an exchange, each with its binding's key, in the order of a super stream.
    pub fn partitions(&self, exchange: &Name) -> Vec<(Name, Name)> {
        let bound = self.topology.bindings_from(exchange).filter_map(|(key, target, arguments)| {
            let (Target::Queue(id), order) = (target, arguments.get(PARTITION_ORDER)) else { return None };
            Some((order.and_then(|it| it.as_number()).unwrap_or(i64::MAX), self.stream(*id)?.name.clone(), key.clone()))
        });
        let mut bound = Vec::from_iter(bound);
        bound.sort();
        bound.into_iter().map(|(_, stream, key)| (stream, key)).collect()
    }

    fn find_stream(&mut self, name: &[u8]) -> Result<(QueueId, &mut Stream), Fault> {
        let id = self.queues.id_of(name).ok_or_else(|| no_queue(name))?;
        let not_a_stream =
            || Cause::PreconditionFailed.because(format!("queue '{}' is not a stream", Name::from(name)));
        Ok((id, self.stream_mut(id).ok_or_else(not_a_stream)?))
    }

    fn stream_mut(&mut self, id: QueueId) -> Option<&mut Stream> {
        self.queues.get_mut(id)?.stream_mut()
    }

    pub(super) fn append(
        &mut self,
        caller: Caller,
        (record, append): (MessageRef, &Append),
        step: &mut Step,
    ) -> Result<(), Fault> {
        let (id, _) = self.find_stream(append.stream)?;
        self.queues.change(id).map_or(Ok(()), |queue| queue.append(record, append, step))?;
        if caller.confirms {
            step.send(caller.channel, Effect::Confirmed(1));
        }
        Ok(())
    }

    pub(super) fn rewrite(&mut self, record: MessageRef, rewrite: &Rewrite, step: &mut Step) {
        if let Ok((id, stream)) = self.find_stream(&rewrite.head.stream) {
            stream.rewrite(id, record, rewrite, step);
            self.queues.change(id);
        } else if rewrite.head.replaces.is_none() {
            // A backup's stream has been deleted during the restore.
            self.adopt(rewrite.head.chunk(record), step);
        }
    }

    pub(super) fn apply_upkeep(&mut self, command: StreamUpkeep) {
        match command {
            StreamUpkeep::Compacted { stream, compaction } => {
                if let Some(it) = self.stream_mut(stream) {
                    it.end_compaction(compaction);
                }
            }
            StreamUpkeep::Restore { stream, next, offsets, sequences } => {
                if let Ok((_, stream)) = self.find_stream(&stream) {
                    stream.restore_names(next, offsets, sequences);
                }
            }
        }
    }

    pub(super) fn apply_stream_command(
        &mut self,
        key: ChannelKey,
        command: StreamCommand,
        step: &mut Step,
    ) -> Result<(), Fault> {
        let answer = match command {
            StreamCommand::Inspect { stream, name, purpose } => {
                self.dispatch(step);
                let (id, stream) = self.find_stream(&stream)?;
                if purpose == StreamUse::Resume {
                    stream.check_resumable(&name)?;
                }
                Answer::Stream(stream.state(id, &name))
            }
            StreamCommand::Join { stream, name, consumer, super_stream } => {
                return self.join((key, consumer), &stream, name, super_stream, step);
            }
            StreamCommand::Store { stream, name, offset } => {
                self.find_stream(&stream)?.1.store_offset(&name, offset).and(Ok(Answer::Done))?
            }
            StreamCommand::Partitions(exchange) => {
                self.topology.check_exchange(&exchange)?;
                Answer::Partitions(self.charged_partitions(&exchange, step)?)
            }
            StreamCommand::Advance(advance) => {
                self.advance(advance);
                return Ok(());
            }
            StreamCommand::StepDown(consumer) => {
                if let Some((id, name)) = self.sessions.reader_group((key, consumer)).cloned()
                    && let Some(it) = self.stream_mut(id)
                {
                    it.step_down(&name, (key, consumer), step);
                }
                return Ok(());
            }
        };
        step.send(key, Effect::Answered(answer));
        Ok(())
    }

    fn charged_partitions(&self, exchange: &Name, step: &mut Step) -> Result<Vec<(Name, Name)>, Fault> {
        let count = self.topology.bindings_from(exchange).take(PARTITION_BINDINGS_MAX + 1).count();
        step.cost += 8 * count as u64;
        if count > PARTITION_BINDINGS_MAX {
            let cause =
                format!("exchange '{exchange}' has more than a super stream's {PARTITION_BINDINGS_MAX} bindings");
            return Err(Cause::PreconditionFailed.because(cause));
        }
        Ok(self.partitions(exchange))
    }

    fn join(
        &mut self,
        member: (ChannelKey, ConsumerId),
        stream: &Name,
        name: Name,
        super_stream: Option<Name>,
        step: &mut Step,
    ) -> Result<(), Fault> {
        let partitions =
            super_stream.map(|exchange| self.charged_partitions(&exchange, step)).transpose()?.unwrap_or_default();
        let partition = partitions.iter().position(|(partition, _)| partition == stream).map(|place| place as u64);
        self.leave_reader_group(member, step);
        let (id, stream) = self.find_stream(stream)?;
        stream.join(&name, member, partition)?;
        step.send(member.0, Effect::Answered(Answer::Stream(stream.state(id, &name))));
        stream.choose_active(&name, step);
        self.sessions.join_reader_group(member, id, name);
        Ok(())
    }

    pub(super) fn leave_reader_group(&mut self, member: (ChannelKey, ConsumerId), step: &mut Step) {
        if let Some((id, name)) = self.sessions.leave_reader_group(member)
            && let Some(stream) = self.stream_mut(id)
        {
            stream.leave(&name, member, step);
        }
    }

    /// Ends the readers of a stream that has been deleted. Those in no group hear of it through their replicas.
    pub(super) fn end_readers(&mut self, id: QueueId, stream: &Stream, step: &mut Step) {
        step.effects.announce(Notice::Stream { id, is_deleted: true });
        for member @ (channel, consumer) in stream.grouped_readers() {
            self.sessions.leave_reader_group(member);
            step.send(channel, Effect::Cancelled(consumer));
        }
    }

    pub(super) fn advance(&mut self, advance: Advance) {
        if let Some(stream) = self.stream_mut(advance.stream) {
            stream.advance(advance);
        }
    }

    /// Fails unless the stored offset is where the transaction's reader left it.
    pub(super) fn check_advance(&self, Advance { stream, name, after, .. }: &Advance) -> Result<(), String> {
        match self.stream(*stream) {
            Some(view) if view.stream.state(view.id, name).stored_offset == *after => Ok(()),
            Some(view) => {
                Err(format!("the offset '{name}' of stream '{}' is not where this reader left it", view.name))
            }
            None => Err("the transaction acks messages of a stream that has been deleted".into()),
        }
    }

    /// Appends payloads after a hole in the log, which may have held their stream's declaration.
    pub(super) fn salvage_append(&mut self, record: MessageRef, append: &Append, step: &mut Step) {
        let id = self.stream_or_new(append.stream).or_else(|| self.stream_or_new(SALVAGE_STREAM.as_bytes()));
        if let Some(queue) = id.and_then(|id| self.queues.change(id)) {
            _ = queue.append(record, append, step);
        }
    }

    /// Keeps what a repair has found if it is a chunk, and returns whether it is. Its messages get new offsets.
    pub(in crate::machine) fn adopt_chunk(&mut self, found: MessageRef, bytes: &[u8], step: &Step) -> bool {
        let has_messages = |it: &Record| it.message().is_some() || matches!(it, Record::Append(_) | Record::Rewrite(_));
        let Some(Ok(first)) = Records::new(bytes).next() else { return false };
        if !Records::new(bytes).all(|record| record.is_ok_and(|it| has_messages(&it))) {
            return false;
        }

        let time = if let Record::Rewrite(rewrite) = first { rewrite.head.first_time } else { 0 };
        self.adopt(Chunk::found(found, bytes, time), step);
        true
    }

    fn adopt(&mut self, chunk: Chunk, step: &Step) {
        let id = self.stream_or_new(SALVAGE_STREAM.as_bytes());
        let stream = id.and_then(|id| self.queues.change(id)?.stream_mut());
        if let Some(stream) = stream {
            stream.put_at_end(Chunk { appended: step.now.0 as i64, ..chunk });
        }
    }

    /// Returns the stream of this name, which is declared if it is missing. `None` if the name is a queue's.
    fn stream_or_new(&mut self, name: &[u8]) -> Option<QueueId> {
        let id = self.queues.id_of(name).unwrap_or_else(|| {
            let arguments = Table::default().with_string("x-queue-type", "stream");
            let definition = QueueDefinition { durable: true, arguments, ..Default::default() };
            self.add_queue(name.into(), definition, None, LogTime::NEVER)
        });
        self.stream(id).map(|_| id)
    }
}
