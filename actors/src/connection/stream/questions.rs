//! Turns a client's requests into the channel's, and their answers into its responses.

use super::{Asker, StreamProtocol, name_of};
use lockstep_protocol::channel::{Reply, Request};
use lockstep_protocol::log::{QueueDefinition, StreamState, StreamUse};
use lockstep_protocol::message::Table;
use lockstep_protocol::peer::Protocol;
use lockstep_protocol::wire::stream::{Code, Command, Pairs, RESPONSE, key};
use lockstep_protocol::{Cause, Fault, Name};

/// The arguments of a create that are passed on, with whether each is a number. Others are ignored, as in RabbitMQ.
const ARGUMENTS: [(&str, bool); 8] = [
    ("max-age", false),
    ("max-length-bytes", true),
    ("compaction-key", false),
    ("tombstone-max-age", false),
    ("stream-max-segment-size-bytes", true),
    ("stream-filter-size-bytes", true),
    ("initial-cluster-size", true),
    ("queue-leader-locator", false),
];

pub(super) type Answers = Vec<Result<Reply, Fault>>;

/// Requests whose answers are acted on together.
pub(super) struct Question {
    asker: Asker,
    follow_up: FollowUp,
    count: usize,
    answers: Answers,
}

/// What is done with the answers.
pub(super) enum FollowUp {
    Nothing,
    /// The first error is the response, or else what the last answer holds.
    Respond,
    DeclarePublisher(u8),
    Subscribe(u8),
    /// The answers are to a check of the name, and to the declaration.
    Create,
    /// The stream has been looked for, since a queue of another type must not be deleted.
    Delete(Name),
    Metadata(Vec<Vec<u8>>),
    Route(Name),
    SuperStream(SuperStream),
}

/// What has just been asked for, of a super stream.
pub(super) enum SuperStream {
    /// Whether any of the names is taken.
    Checked(Box<Layout>),
    Declared(Box<Layout>),
    Listed(Name),
    PartitionsDeleted(Name),
}

/// A super stream that is to be created.
pub(super) struct Layout {
    pub name: Name,
    /// Each stream, with the key of its binding.
    pub partitions: Vec<(Name, Name)>,
    pub definition: QueueDefinition,
}

pub(super) fn definition_of(given: &Pairs) -> Result<QueueDefinition, Code> {
    let mut arguments = Table::default().with_string("x-queue-type", "stream");
    for (name, is_number) in ARGUMENTS {
        let Some((_, value)) = given.iter().find(|(key, _)| *key == name.as_bytes()) else { continue };
        let (name, number) = (format!("x-{name}"), || std::str::from_utf8(value).ok()?.parse().ok());
        arguments = match is_number {
            true => arguments.with_integer(&name, number().ok_or(Code::PreconditionFailed)?),
            false => arguments.with_string(&name, value),
        };
    }
    Ok(QueueDefinition { durable: true, arguments, ..QueueDefinition::default() })
}

/// Returns a name that a new stream may have.
pub(super) fn new_name(bytes: &[u8]) -> Result<Name, Code> {
    let name = name_of(bytes)?.without_line_breaks();
    if name.is_empty() || name.starts_with(b"amq.") { Err(Code::PreconditionFailed) } else { Ok(name) }
}

pub(super) fn exists(answer: &Result<Reply, Fault>) -> bool {
    !answer.as_ref().is_err_and(|fault| fault.cause == Cause::NotFound)
}

pub(super) fn deletion(name: Name) -> Request {
    Request::DeleteQueue { name, if_unused: false, if_empty: false }
}

fn inspection(stream: &[u8], name: &[u8], purpose: StreamUse) -> Result<Request, Code> {
    Ok(Request::InspectStream { stream: name_of(stream)?, name: name_of(name)?, purpose })
}

impl StreamProtocol {
    pub(super) fn ask(&mut self, asker: Asker, follow_up: FollowUp, requests: impl IntoIterator<Item = Request>) {
        let mut count = requests.into_iter().map(|request| self.requests.push(request)).count();
        if count == 0 {
            self.requests.push(Request::Flush);
            count = 1;
        }
        self.questions.push_back(Question { asker, follow_up, count, answers: Vec::new() });
    }

    /// Makes a request of which the client hears nothing.
    pub(super) fn ask_unanswered(&mut self, request: Request) {
        self.ask(Asker::default(), FollowUp::Nothing, [request]);
    }

    pub(super) fn take_question(&mut self, asker: Asker, command: Command) -> Result<(), Code> {
        let (follow_up, requests) = match command {
            Command::QueryOffset { name, stream } => {
                (FollowUp::Respond, vec![inspection(stream, name, StreamUse::Read)?])
            }
            Command::QuerySequence { name, stream } => {
                (FollowUp::Respond, vec![inspection(stream, name, StreamUse::Write)?])
            }
            Command::StreamStats(stream) => (FollowUp::Respond, vec![inspection(stream, b"", StreamUse::Read)?]),
            Command::StoreOffset { name, stream, offset } => (
                FollowUp::Respond,
                vec![Request::StoreOffset { stream: name_of(stream)?, name: name_of(name)?, offset: Some(offset) }],
            ),
            Command::Create { stream, arguments } => {
                let (name, definition) = (new_name(stream)?, definition_of(&arguments)?);
                (FollowUp::Create, vec![Request::CheckQueue(name.clone()), Request::declare_queue(name, definition)])
            }
            Command::Delete(stream) => {
                (FollowUp::Delete(name_of(stream)?), vec![inspection(stream, b"", StreamUse::Locate)?])
            }
            Command::Metadata(streams) => {
                let requests =
                    streams.iter().map(|name| inspection(name, b"", StreamUse::Locate).unwrap_or(Request::Flush));
                (FollowUp::Metadata(streams.iter().map(|name| name.to_vec()).collect()), requests.collect())
            }
            Command::Partitions(name) => (FollowUp::Respond, vec![Request::Partitions(name_of(name)?)]),
            Command::Route { key, super_stream } => {
                (FollowUp::Route(key.into()), vec![Request::Partitions(name_of(super_stream)?)])
            }
            Command::DeleteSuperStream(name) => {
                (FollowUp::SuperStream(SuperStream::Listed(name_of(name)?)), vec![Request::Partitions(name_of(name)?)])
            }
            _ => unreachable!("`take_command` has dealt with the others"),
        };
        self.ask(asker, follow_up, requests);
        Ok(())
    }

    pub(super) fn take_answer(&mut self, answer: Result<Reply, Fault>) {
        self.questions.front_mut().expect("the channel answers only what it was asked").answers.push(answer);
        if let Some(Question { asker, follow_up, answers, .. }) =
            self.questions.pop_front_if(|it| it.answers.len() == it.count)
        {
            self.conclude(asker, follow_up, answers).unwrap_or_else(|code| self.refuse(asker, code));
        }
    }

    /// Returns the last answer, or the code of the first error.
    pub(super) fn outcome(&self, answers: Answers) -> Result<Reply, Code> {
        answers.into_iter().try_fold(Reply::Done, |_, answer| answer).map_err(|fault| self.code_of(&fault))
    }

    fn conclude(&mut self, asker: Asker, follow_up: FollowUp, mut answers: Answers) -> Result<(), Code> {
        match follow_up {
            FollowUp::Nothing => return Ok(()),
            FollowUp::Respond => {}
            FollowUp::DeclarePublisher(id) => self.open_publisher(id, answers[0].is_ok()),
            FollowUp::Subscribe(id) => self.open_subscription(id, answers[0].is_ok()),
            FollowUp::Create if exists(&answers.remove(0)) && answers[0].is_ok() => return Err(Code::StreamExists),
            FollowUp::Create => {}
            FollowUp::Delete(name) => {
                self.outcome(answers).map_err(|_| Code::NoStream)?;
                self.ask(asker, FollowUp::Respond, [deletion(name)]);
                return Ok(());
            }
            FollowUp::Metadata(streams) => {
                self.put_metadata(asker.1, streams, answers);
                return Ok(());
            }
            FollowUp::Route(key) if let Ok(Reply::Partitions(all)) = &mut answers[0] => {
                all.retain(|(_, own)| *own == key)
            }
            FollowUp::Route(_) => {}
            FollowUp::SuperStream(step) => return self.go_on_with(asker, step, answers),
        }
        match (asker.0, self.outcome(answers)?) {
            (key::STORE_OFFSET, _) => {}
            (key::QUERY_OFFSET, Reply::Stream(stream)) => {
                let offset = stream.stored_offset.ok_or(Code::NoOffset)?;
                self.respond(asker, Code::Ok, |fields| _ = fields.u64(offset));
            }
            (key::QUERY_SEQUENCE, Reply::Stream(stream)) => {
                self.respond(asker, Code::Ok, |fields| _ = fields.u64(stream.sequence.unwrap_or(0)));
            }
            (key::STREAM_STATS, Reply::Stream(stream)) => {
                self.respond(asker, Code::Ok, |fields| {
                    _ = fields.array(stats(stream), |it, (name, value)| it.string(name).u64(value))
                });
            }
            (_, Reply::Partitions(all)) => {
                self.respond(asker, Code::Ok, |fields| _ = fields.array(all, |it, (stream, _)| it.string(&*stream)));
            }
            _ => self.respond(asker, Code::Ok, |_| {}),
        }
        Ok(())
    }

    fn put_metadata(&mut self, id: u32, streams: Vec<Vec<u8>>, answers: Answers) {
        let Protocol::Stream { host, port, .. } = self.io.facts.protocol.clone() else { return };
        let are_found = || answers.iter().map(|answer| matches!(answer, Ok(Reply::Stream(_))));
        let brokers = are_found().find(|is_found| *is_found);
        self.put(key::METADATA | RESPONSE, |fields| {
            fields.u32(id).array(brokers, |it, _| it.u16(0).string(&host).u32(port.into()));
            fields.array(streams.iter().zip(are_found()), |it, (stream, is_found)| {
                let (code, leader) = if is_found { (Code::Ok, 0) } else { (Code::NoStream, u16::MAX) };
                it.string(stream).u16(code as u16).u16(leader).u32(0)
            });
        });
    }
}

/// A stream's offsets under RabbitMQ's names. Each is -1 while the stream is empty.
fn stats(StreamState { first, next, last_append, .. }: StreamState) -> [(&'static str, u64); 4] {
    let last_chunk = last_append.max(first);
    [
        ("first_chunk_id", first),
        ("committed_chunk_id", last_chunk),
        ("last_chunk_id", last_chunk),
        ("committed_offset", next.wrapping_sub(1)),
    ]
    .map(|(name, offset)| (name, if first < next { offset } else { u64::MAX }))
}
