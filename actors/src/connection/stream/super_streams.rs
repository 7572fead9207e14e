//! Creating and deleting super streams. One is a direct exchange, with a stream bound to it for each partition.

use super::questions::{Answers, FollowUp, Layout, SuperStream, definition_of, deletion, exists, new_name};
use super::{Asker, StreamProtocol, name_of};
use lockstep_protocol::channel::{Reply, Request};
use lockstep_protocol::log::{Binding, Destination, ExchangeDefinition};
use lockstep_protocol::machine::PARTITION_ORDER;
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::stream::{Code, Pairs};
use std::collections::BTreeSet;

impl Layout {
    /// The requests for the streams come first, in their order.
    fn declarations(&self) -> Vec<Request> {
        let arguments = Table::default().with_bool("x-super-stream", true);
        let definition =
            ExchangeDefinition { kind: "direct".into(), durable: true, auto_delete: false, internal: false, arguments };
        let streams =
            self.partitions.iter().map(|(name, _)| Request::declare_queue(name.clone(), self.definition.clone()));
        let bindings = self.partitions.iter().zip(0..).map(|((stream, key), order)| {
            let (destination, arguments) =
                (Destination::Queue(stream.clone()), Table::default().with_integer(PARTITION_ORDER, order));
            Request::Bind(Binding { source: self.name.clone(), destination, key: key.clone(), arguments }.into())
        });
        streams.chain([Request::DeclareExchange { name: self.name.clone(), definition }]).chain(bindings).collect()
    }
}

impl StreamProtocol {
    pub(super) fn create_super_stream(
        &mut self,
        asker: Asker,
        name: &[u8],
        partitions: &[&[u8]],
        keys: &[&[u8]],
        arguments: &Pairs,
    ) -> Result<(), Code> {
        if partitions.len() != keys.len() || BTreeSet::from_iter(partitions).len() != keys.len() {
            return Err(Code::PreconditionFailed);
        }
        let partitions = partitions.iter().zip(keys).map(|(stream, key)| Ok((new_name(stream)?, name_of(key)?)));
        let (name, partitions) = (new_name(name)?, partitions.collect::<Result<Vec<_>, Code>>()?);
        let checks = partitions.iter().map(|(stream, _)| Request::CheckQueue(stream.clone()));
        let checks = Vec::from_iter(checks.chain([Request::CheckExchange(name.clone())]));
        let layout = Layout { name, partitions, definition: definition_of(arguments)? };
        self.ask(asker, FollowUp::SuperStream(SuperStream::Checked(layout.into())), checks);
        Ok(())
    }

    pub(super) fn go_on_with(&mut self, asker: Asker, step: SuperStream, answers: Answers) -> Result<(), Code> {
        let (next, requests) = match step {
            SuperStream::Checked(_) if answers.iter().any(exists) => return Err(Code::StreamExists),
            SuperStream::Checked(layout) => {
                let declarations = layout.declarations();
                (FollowUp::SuperStream(SuperStream::Declared(layout)), declarations)
            }
            SuperStream::Declared(_) if answers.iter().all(Result::is_ok) => {
                self.respond(asker, Code::Ok, |_| {});
                return Ok(());
            }
            SuperStream::Declared(layout) => {
                // A stream that has messages by now is somebody else's.
                let made = layout.partitions.into_iter().zip(&answers).filter(|(_, answer)| answer.is_ok());
                let undone = made.map(|((name, _), _)| Request::DeleteQueue { name, if_unused: false, if_empty: true });
                self.ask(
                    asker,
                    FollowUp::Nothing,
                    undone.chain([Request::DeleteExchange { name: layout.name, if_unused: true }]),
                );
                return self.outcome(answers).map(drop);
            }
            SuperStream::Listed(name) => {
                let Reply::Partitions(partitions) = self.outcome(answers)? else { return Err(Code::InternalError) };
                let deletions = partitions.into_iter().map(|(stream, _)| deletion(stream));
                (FollowUp::SuperStream(SuperStream::PartitionsDeleted(name)), deletions.collect())
            }
            SuperStream::PartitionsDeleted(name) => {
                self.outcome(answers)?;
                (FollowUp::Respond, vec![Request::DeleteExchange { name, if_unused: false }])
            }
        };
        self.ask(asker, next, requests);
        Ok(())
    }
}
