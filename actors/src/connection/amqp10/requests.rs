//! What the connection asks of its channel, and what it does with each answer.

use super::link::LinkId;
use crate::channel::{ChannelHandle, Client};
use crate::mailboxes::Input;
use lockstep_protocol::amqp10::{Failure, Verdict};
use lockstep_protocol::amqp091::Method;
use lockstep_protocol::log::Outcome;
use std::collections::VecDeque;
use std::sync::Arc;

/// Roughly what a request takes in memory.
const REQUEST_BYTES: usize = 256;

const RESERVE_BYTES_MAX: usize = 256 << 10;

pub(super) struct Requests {
    pub channel: ChannelHandle,
    inputs: Vec<Input>,
    records: Vec<u8>,
    /// They follow the records, so that a client that settles and sends in turn still makes runs of both.
    settlements: Vec<Input>,
    /// The connection has sent a direct reply, so its publishes need a closer look.
    pub has_replies: bool,
    publish_bytes: usize,
    /// The size of the last run of publishes, as a guess at the next.
    last_run_bytes: usize,
    pub awaited: VecDeque<Awaited>,
    pub unconfirmed: VecDeque<Unconfirmed>,
    pub last_confirmed: u64,
    /// Why the next publish to be confirmed went into no queue: a failure, or else no route.
    pub mishap: Option<Option<Failure>>,
}

/// Publishes on one link, whose delivery ids follow each other.
#[derive(Clone, Copy)]
pub(super) struct Unconfirmed {
    pub link: LinkId,
    pub first_id: u32,
    pub count: u32,
    pub is_settled: bool,
}

pub(super) enum Awaited {
    Nothing,
    /// A dynamic node has been made.
    Node(LinkId),
    Attach(LinkId, Box<Answer>),
    /// The link's state is to be told. It has been drained up to `drained`.
    Flow {
        link: LinkId,
        drained: Option<u64>,
    },
    Settled {
        channel: u16,
        ids: [u32; 2],
        verdict: Option<Verdict<'static>>,
    },
    Discharge {
        link: LinkId,
        delivery_id: u32,
        enlisted: Vec<Enlisted>,
    },
    Detach {
        link: LinkId,
        failure: Option<Failure>,
        is_closing: bool,
    },
    End {
        channel: u16,
        failure: Option<Failure>,
    },
}

impl Requests {
    pub fn open(client: &Arc<Client>) -> Self {
        let (records, settlements, awaited, unconfirmed) = Default::default();
        Self {
            channel: client.open_channel(0),
            inputs: vec![Input::Method(Method::ConfirmSelect { no_wait: true })],
            records,
            settlements,
            has_replies: false,
            publish_bytes: 0,
            last_run_bytes: 0,
            awaited,
            unconfirmed,
            last_confirmed: 0,
            mishap: None,
        }
    }

    /// `write` adds one record, or fails and adds nothing.
    #[inline]
    pub fn publish(
        &mut self,
        new: Unconfirmed,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        if self.records.capacity() == 0 {
            self.records.reserve(self.last_run_bytes);
        }
        write(&mut self.records)?;
        match self.unconfirmed.back_mut() {
            Some(run)
                if (run.link, run.is_settled, run.first_id.checked_add(run.count))
                    == (new.link, new.is_settled, Some(new.first_id)) =>
            {
                run.count += 1;
            }
            _ => self.unconfirmed.push_back(new),
        }
        Ok(())
    }

    #[inline]
    pub fn settle(&mut self, tag: u64, outcome: Outcome) {
        match outcome {
            Outcome::Ack => Input::push_method(&mut self.settlements, Method::BasicAck { tag, multiple: false }),
            _ => self.settlements.push(Input::Settle(tag, outcome)),
        }
    }

    pub fn tell(&mut self, input: Input) {
        self.end_run();
        self.inputs.push(input);
    }

    pub fn ask(&mut self, method: Method, awaited: Awaited) {
        self.ask_with(Input::Method(method), awaited);
    }

    pub fn ask_barrier(&mut self, awaited: Awaited) {
        self.ask_with(Input::Barrier, awaited);
    }

    pub fn ask_with(&mut self, input: Input, awaited: Awaited) {
        self.tell(input);
        self.awaited.push_back(awaited);
    }

    pub fn is_waiting(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn dispatch(&mut self, client: &Client) {
        self.end_run();
        if !self.inputs.is_empty() {
            let requested = client.requests.take(self.inputs.len() * REQUEST_BYTES);
            let published = client.replica.publish_budget.take(std::mem::take(&mut self.publish_bytes));
            self.channel.send(std::mem::take(&mut self.inputs), [requested, published]);
        }
    }

    fn end_run(&mut self) {
        let records = std::mem::take(&mut self.records);
        if !records.is_empty() {
            self.last_run_bytes = RESERVE_BYTES_MAX.min(records.len());
            self.publish_bytes += crate::replica::weight_of_publishes(&records);
            self.inputs.push(if self.has_replies {
                Input::PublishesWithReplies(records)
            } else {
                Input::Publishes(records)
            });
        }
        self.inputs.append(&mut self.settlements);
    }
}

/// What the broker's `attach` repeats of the client's.
pub(super) struct Answer {
    pub name: Vec<u8>,
    pub modes: [u8; 2],
    /// The client's terminus and then the broker's, as the client sent them.
    pub termini: Vec<u8>,
    pub refusal: Option<Failure>,
}

pub(super) struct Enlisted {
    /// Its session's channel and its number there, for as long as that lives.
    pub place: Option<(u16, u64)>,
    pub tag: u64,
    pub outcome: Outcome,
}
