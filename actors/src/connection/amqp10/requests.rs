//! What the connection asks of its channel, and what it does with each answer.

use super::LinkId;
use crate::channel::{self, Gatherer};
use bytes::Bytes;
use lockstep_protocol::Name;
use lockstep_protocol::channel::{Label, Request};
use lockstep_protocol::log::Outcome;
use lockstep_protocol::wire::amqp10::{Failure, Verdict};
use std::collections::VecDeque;

/// What an annotation counts against its client's requests. The channel has to read and store the whole message for it,
/// and publishes that were read meanwhile would wait with their share of the budget of all publishers.
const ANNOTATION_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Requests {
    pub gatherer: Gatherer,
    /// Settlements are sent after the publishes, so that a client that alternates the two still makes runs of both.
    settlements: Vec<(u64, Outcome)>,
    pub awaited: VecDeque<Awaited>,
    pub unconfirmed: VecDeque<Unconfirmed>,

    /// Why the next publish to be confirmed went into no queue: a failure, or else no route.
    pub unrouted: Option<Option<Failure>>,
}

/// Publishes on one link, whose delivery ids follow each other.
#[derive(Clone, Copy)]
pub(super) struct Unconfirmed {
    pub link: LinkId,
    pub first_id: u32,
    pub count: u32,
    pub is_settled: bool,
}

/// What the management node's response needs of its request.
pub(super) struct Pending {
    pub link: LinkId,
    pub id: Vec<u8>,
    /// The queue that the response describes.
    pub queue: Name,
    pub is_declaration: bool,
    pub is_new: bool,
    /// The status and the text of a failure in an earlier step.
    pub failure: Option<(u16, String)>,
}

pub(super) enum Awaited {
    Nothing,
    /// A request that prepares the node of a link that is being attached.
    Step(LinkId),
    /// The steps of a management request that declares a queue, and the last step of any.
    Existence,
    Declaration,
    Response(Box<Pending>),
    Attach(LinkId, Box<Answer>),
    /// The client has asked for the link's state.
    Echo(LinkId),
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
    /// Notes a publish whose record has been added to the gatherer.
    #[inline]
    pub fn publish(&mut self, new: Unconfirmed) {
        let continues = |run: &&mut Unconfirmed| {
            (run.link, run.is_settled, run.first_id.checked_add(run.count))
                == (new.link, new.is_settled, Some(new.first_id))
        };
        match self.unconfirmed.back_mut().filter(continues) {
            Some(run) => run.count += 1,
            None => self.unconfirmed.push_back(new),
        }
    }

    #[inline]
    pub fn settle(&mut self, tag: u64, outcome: Outcome) {
        self.settlements.push((tag, outcome));
    }

    /// Sends a request that gets no reply.
    pub fn tell(&mut self, request: Request) {
        self.add_settlements();
        self.gatherer.push(request);
    }

    pub fn ask(&mut self, request: Request, awaited: Awaited) {
        self.ask_weighing(request, 0, awaited);
    }

    /// Like `ask`, for a request that keeps this many bytes in memory until it is answered.
    pub fn ask_weighing(&mut self, request: Request, bytes: usize, awaited: Awaited) {
        self.add_settlements();
        self.gatherer.push_labelled(request, Label::default(), bytes);
        self.awaited.push_back(awaited);
    }

    /// Adds annotations to a delivery whose settlement is yet to be sent.
    pub fn annotate(&mut self, tag: u64, annotations: Bytes) {
        let bytes = ANNOTATION_BYTES + annotations.len();
        self.gatherer.push_labelled(Request::Annotate { tag, annotations }, Label::default(), bytes);
    }

    pub fn ask_barrier(&mut self, awaited: Awaited) {
        self.ask(Request::Barrier, awaited);
    }

    pub fn take(&mut self) -> Option<channel::Requests> {
        self.add_settlements();
        self.gatherer.take()
    }

    fn add_settlements(&mut self) {
        for (tag, outcome) in std::mem::take(&mut self.settlements) {
            self.gatherer.push(Request::settle(tag, outcome));
        }
    }
}

/// What the broker's `attach` repeats of the client's.
pub(super) struct Answer {
    pub name: Vec<u8>,
    pub modes: [u8; 2],
    /// The client's terminus and then the broker's, as the client sent them.
    pub termini: Vec<u8>,
    /// The selector of a subscription that the client has asked for by its name alone.
    pub found_selector: Option<Name>,
    pub refusal: Option<Failure>,
}

pub(super) struct Enlisted {
    /// The delivery's session and its number there, for as long as the session lives.
    pub place: Option<(u16, u64)>,
    pub tag: u64,
    pub outcome: Outcome,
    pub annotations: Option<Bytes>,
}
