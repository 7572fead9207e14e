//! Any record that concerns a stream.

use super::dice::Dice;
use crate::archive::Cursor;
use crate::log::*;
use crate::message::Table;
use crate::{ConsumerId, QueueId};

impl Dice<'_> {
    pub fn put_stream_record(&mut self, out: &mut Vec<u8>) {
        let (stream, name, consumer) = (self.name(), self.name(), ConsumerId(self.id()));
        let command = match self.below(16) {
            0..3 => {
                let definition =
                    QueueDefinition { durable: true, arguments: self.stream_arguments(), ..Default::default() };
                return put_command(
                    out,
                    ChannelCommand::DeclareQueue { name, definition, generated: false, queues_max: None },
                );
            }
            3..6 => {
                let (mut draft, is_named) = (AppendDraft::default(), self.flag());
                for _ in 0..self.below(4) {
                    draft.push(is_named.then(|| self.number()), self.key().as_bytes(), self.payload());
                }
                return draft.finish(out, &stream, if is_named { &name } else { b"" });
            }
            6..8 => return self.rewrite().finish(out),
            8 => return put_command(out, HostCommand::Stream(self.upkeep().into())),
            9 => StreamCommand::Inspect { stream, name, purpose: StreamUse::Resume },
            10 | 11 => StreamCommand::Join { stream, name, consumer, super_stream: self.maybe(Self::name) },
            12 => StreamCommand::Store { stream, name, offset: self.maybe(Self::number) },
            13 => StreamCommand::Partitions(name),
            14 => self.advance(),
            _ => StreamCommand::StepDown(consumer),
        };
        put_command(out, ChannelCommand::from(command));
    }

    pub fn advance(&mut self) -> StreamCommand {
        let (stream, name) = (QueueId(self.number()), self.name());
        StreamCommand::Advance(Advance { stream, name, after: self.maybe(Self::number), offset: self.number() })
    }

    fn stream_arguments(&mut self) -> Table {
        let arguments = Table::default().with_string("x-queue-type", "stream");
        match self.below(4) {
            0 => arguments.with_string("x-max-age", self.pick(&["0s", "1s", "500000000Y"])),
            1 => arguments.with_integer("x-max-length-bytes", self.number() as i64),
            _ => arguments,
        }
    }

    /// A message, or a sub-batch of two.
    fn payload(&mut self) -> Payload<'static> {
        let choices: [&[u8]; 2] = [b"\0\0\0\x01m", b"\x80\0\x02\0\0\0\x08\0\0\0\x08\0\0\0\0\0\0\0\0"];
        Payload::read(&mut Cursor(self.pick(&choices))).unwrap()
    }

    fn rewrite(&mut self) -> RewriteDraft {
        let (mut draft, first) = (RewriteDraft::default(), self.number());
        for gap in 0..self.below(3) as u64 {
            let content = Content::Payload { payload: self.payload(), filter: b"" };
            draft.push(Item { offset: first.saturating_add(2 * gap), time: self.number(), content });
        }
        let (stream, offsets) = (QueueId(self.number()), first..self.number());
        draft.head.replaces =
            self.maybe(|dice| Replaced { stream, offsets, revision: 0, next_revision: dice.below(2) as u64 });
        draft.head.stream = self.name();
        draft
    }

    fn upkeep(&mut self) -> StreamUpkeep {
        let (name, number) = (self.name(), self.number());
        let names = vec![(self.name(), self.number())];
        match self.flag() {
            true => StreamUpkeep::Restore { stream: name, next: number, offsets: names.clone(), sequences: names },
            false => {
                let compaction = Compaction { key: name, end: number, oldest_tombstone: self.maybe(Self::number) };
                StreamUpkeep::Compacted { stream: QueueId(self.number()), compaction }
            }
        }
    }
}
