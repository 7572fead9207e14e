//! What a consumer has yet to deliver, in order. A message waits as a reference, and gets its body as it leaves.

use super::Outlet;
use super::presentation::present;
use crate::queue::{Body, BodyReader};
use crate::runtime::{BoxFuture, Guard, Permit};
use crate::shared::replica::{Batch, Loaded, Order};
use bytes::Bytes;
use lockstep_protocol::channel::Place;
use lockstep_protocol::limits::CONSUMER_CREDIT_BYTES;
use lockstep_protocol::log::{Event, HostCommand};
use lockstep_protocol::machine::{Checkout, Fed, FeedEvent, RETAINED_LEVEL};
use lockstep_protocol::message::MessageRef;
use lockstep_protocol::{ConsumerId, Epoch, Fault};
use std::collections::VecDeque;
use std::sync::Arc;

/// How much is passed on at a time, so that the client can write one chunk while the next is prepared.
pub(crate) const EVENT_BATCH_BYTES: usize = 256 << 10;
/// How much credit is renewed at a time. It is a good share, since each renewal is a command.
const RENEWAL_BYTES: u32 = CONSUMER_CREDIT_BYTES / 4;
/// Roughly what a delivery takes on the wire beside its stored message.
const DELIVERY_BYTES: usize = 64;

pub(crate) enum Job {
    Deliver(Checkout),
    Feed(Fed),
}

pub(crate) enum Prepared {
    /// Stored messages with consecutive delivery numbers, each with whether it is a redelivery.
    Messages {
        epoch: Epoch,
        first_number: u64,
        messages: Vec<(Bytes, bool)>,
        /// Empty unless the client asks for them.
        places: Vec<Place>,
        credit: Option<Guard>,
    },
    FeedEvents(Vec<u8>),
    /// The next message does not fit in the client's frames, and nothing after it is delivered.
    TooLarge(Fault),
}

pub(super) struct Backlog {
    outlet: Arc<Outlet>,
    id: Option<ConsumerId>,
    jobs: VecDeque<Job>,
    /// How many messages of the first job's checkout have been dealt with.
    done: usize,
    pub prepared: Vec<(Prepared, Permit)>,
    pub bodies: BodyReader,
    unrenewed_bytes: u32,
}

/// Why preparing stopped.
#[derive(PartialEq)]
pub(super) enum Stop {
    ChunkEnded,
    OnDisk,
}

/// Renews a consumer's credit when it is dropped, which is when the client has taken the deliveries.
struct Renewal(Arc<Outlet>, ConsumerId, u32);

impl Backlog {
    pub fn new(outlet: Arc<Outlet>, id: Option<ConsumerId>) -> Self {
        let bodies = BodyReader::new(outlet.replica.clone());
        Self { outlet, id, jobs: VecDeque::new(), done: 0, prepared: Vec::new(), bodies, unrenewed_bytes: 0 }
    }

    /// Adds a job. Returns whether it is the only one, in which case nobody is at work on the backlog.
    pub fn push(&mut self, job: Job) -> bool {
        self.jobs.push_back(job);
        self.jobs.len() == 1
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    pub fn clear(&mut self) {
        (self.jobs, self.done, self.prepared) = Default::default();
        self.bodies.release_all_but(None);
    }

    /// Prepares one chunk of the first job, as far as the client has room and the bodies are in memory.
    pub fn prepare(&mut self) -> Stop {
        let room = self.outlet.output.room().min(EVENT_BATCH_BYTES);
        let Some(mut job) = self.jobs.pop_front_if(|_| room > 0) else { return Stop::ChunkEnded };
        let (stop, is_finished) = match &mut job {
            Job::Deliver(checkout) => (self.deliver(checkout, room), self.done == checkout.messages.len()),
            Job::Feed(fed) => (self.feed(fed, room), fed.events.is_empty()),
        };
        match stop {
            Err(fault) => {
                self.prepared.push((Prepared::TooLarge(fault), self.outlet.output.take(0)));
                (self.jobs, self.done) = Default::default();
                return Stop::ChunkEnded;
            }
            Ok(_) if is_finished => self.done = 0,
            Ok(_) => self.jobs.push_front(job),
        }
        self.release_bodies();
        stop.unwrap_or(Stop::ChunkEnded)
    }

    /// Frees what has been read ahead, unless it can be used at once. Returns whether there are jobs.
    pub fn release_bodies(&mut self) -> bool {
        if self.jobs.is_empty() || !self.outlet.output.has_room() {
            let next = self.upcoming().next();
            self.bodies.release_all_but(next);
        }
        self.has_jobs()
    }

    pub fn load(&self) -> BoxFuture<'static, Loaded> {
        let (Job::Deliver(Checkout { queue, .. }) | Job::Feed(Fed { queue, .. })) = &self.jobs[0];
        self.bodies.load(*queue, self.upcoming())
    }

    fn upcoming(&self) -> impl Iterator<Item = MessageRef> {
        self.jobs.iter().enumerate().flat_map(|(place, job)| {
            let (deliveries, events) = match job {
                Job::Deliver(checkout) => (&checkout.messages[if place == 0 { self.done } else { 0 }..], None),
                Job::Feed(fed) => (&[][..], Some(&fed.events)),
            };
            let of_event = |event: &FeedEvent| if let FeedEvent::Message(it) = event { Some(*it) } else { None };
            deliveries.iter().map(|it| it.message).chain(events.into_iter().flatten().filter_map(of_event))
        })
    }

    fn deliver(&mut self, checkout: &Checkout, room: usize) -> Result<Stop, Fault> {
        let (mut messages, mut bytes, format) = (Vec::new(), 0, self.outlet.format);
        let stop = loop {
            let Some(delivery) = checkout.messages.get(self.done).filter(|_| bytes < room) else {
                break Ok(Stop::ChunkEnded);
            };
            match self.bodies.get(delivery.message) {
                Body::OnDisk => break Ok(Stop::OnDisk),
                // The message was requeued, and the effect that says so is on its way. The gap ends the run of numbers.
                Body::Collected if messages.is_empty() => {}
                Body::Collected => break Ok(Stop::ChunkEnded),
                Body::Stored(stored) => {
                    let stored = present(stored, format.count_to_show(checkout, delivery));
                    if let Err(fault) = format.check_message(&stored) {
                        break Err(fault);
                    }
                    bytes += stored.len() + DELIVERY_BYTES;
                    messages.push((stored, checkout.is_redelivery(delivery)));
                }
            }
            self.done += 1;
            self.unrenewed_bytes = self.unrenewed_bytes.saturating_add(delivery.message.cost());
        };
        let is_due = self.unrenewed_bytes >= RENEWAL_BYTES;
        let renew = |id| Box::new(Renewal(self.outlet.clone(), id, std::mem::take(&mut self.unrenewed_bytes))) as Guard;
        if !messages.is_empty() {
            let first_number = checkout.first_number + (self.done - messages.len()) as u64;
            let credit = self.id.filter(|_| is_due).map(renew);
            let shown =
                checkout.messages[self.done - messages.len()..self.done].iter().take_while(|_| format.shows_places);
            let places = shown.map(|it| Place { number: it.place, is_retained: it.level == RETAINED_LEVEL }).collect();
            let messages = Prepared::Messages { epoch: checkout.epoch, first_number, messages, places, credit };
            self.prepared.push((messages, self.outlet.output.take(bytes)));
        }
        stop
    }

    fn feed(&mut self, fed: &mut Fed, room: usize) -> Result<Stop, Fault> {
        let (mut out, mut stop) = (Vec::new(), Stop::ChunkEnded);
        while out.len() < room
            && let Some(event) = fed.events.front_mut()
        {
            let mut write = |event: Event| event.write(fed.first_number, &mut out);
            match event {
                FeedEvent::Ids(ids) => write(Event::Ids(std::mem::take(ids))),
                FeedEvent::Removed(serials) => write(Event::Removed(std::mem::take(serials))),
                FeedEvent::Message(message) => match self.bodies.get(*message) {
                    Body::Stored(stored) => write(Event::Message((*message).into(), &present(stored, None))),
                    // Another reader has taken over, and this one will notice the gap.
                    Body::Collected => {}
                    Body::OnDisk => {
                        stop = Stop::OnDisk;
                        break;
                    }
                },
            }
            fed.events.pop_front();
            fed.first_number += 1;
        }
        let permit = self.outlet.output.take(out.len());
        self.prepared.extend((!out.is_empty()).then_some((Prepared::FeedEvents(out), permit)));
        Ok(stop)
    }
}

impl Drop for Renewal {
    fn drop(&mut self) {
        let Self(outlet, consumer, bytes) = self;
        let credit = HostCommand::Credit { channel: outlet.channel_id, consumer: *consumer, bytes: *bytes };
        outlet.replica.submit(Batch::of(credit).in_order(Order::Free));
    }
}
