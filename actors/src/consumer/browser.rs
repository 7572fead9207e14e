//! The browser actor, which gives a client copies of a queue's ready messages. It puts nothing into the log.
//!
//! It goes through the messages in the order of the log, and so passes each once however the queue changes.

use super::scanner::Judge;
use super::{Outlet, present};
use crate::queue::{Body, BodyReader};
use crate::runtime::{Budget, Guard, OwnedTask, Watched};
use crate::shared::mailboxes::ToChannel;
use bytes::Bytes;
use lockstep_protocol::channel::Event;
use lockstep_protocol::machine::{Machine, MessageState};
use lockstep_protocol::message::MessageRef;
use lockstep_protocol::selector::Condition;
use lockstep_protocol::{Cause, ConsumerId, Fault, Name, QueueId};
use std::collections::{BinaryHeap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

/// How many messages the first scan of the queue picks out. Each further scan takes twice as many, up to a share of the
/// queue, so that a long one is scanned only so often.
const LOOKAHEAD_MIN: usize = 16_384;
const SCANS_PER_QUEUE: u64 = 16;

const PAGE_BYTES: usize = 256 << 10;

/// How many pages all of a channel's browsers may have in memory. A page may be one large message.
pub(crate) const PAGES_MAX: usize = 8;

/// How often a queue that has been browsed to its end is checked for more.
const POLL: Duration = Duration::from_millis(200);
/// The pause after a scan for each message in the queue, which keeps scanning to a tenth of the time.
const POLL_PER_MESSAGE: Duration = Duration::from_nanos(200);

/// A channel's end of a browser. The actor ends when this is dropped.
pub(crate) struct Browser {
    pub id: ConsumerId,
    pub queue: Name,
    selector: Option<Arc<Condition>>,
    allowance: Arc<Watched<Allowance>>,
    /// The browser's actor, which is absent until the user's right to read the queue has been checked.
    pub actor: Option<OwnedTask>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Allowance {
    through: u64,
    is_draining: bool,
}

/// Messages that a scan has picked out, each with its number of returns.
type Picked = VecDeque<(MessageRef, u32)>;

struct Cursor {
    outlet: Arc<Outlet>,
    judge: Option<Judge>,
    name: Name,
    /// The queue for which the user's right was checked. A later queue of the same name is not browsed.
    queue: Option<QueueId>,
    last: Option<MessageRef>,
    next: Picked,
    /// How many messages the last scan picked out, and how many there were.
    picked: usize,
    length: u64,
    /// The queue's counts of arrivals and of delayed messages when it was found to have no more.
    exhausted_at: Option<(u64, u64)>,
}

impl Browser {
    pub fn new(id: ConsumerId, queue: Name, selector: Option<Arc<Condition>>) -> Self {
        Self { id, queue, selector, allowance: Arc::default(), actor: None }
    }

    pub fn allow(&self, through: u64, is_draining: bool) {
        self.allowance.update(|allowance| *allowance = Allowance { through, is_draining });
    }

    pub fn start(&mut self, consumer: Name, outlet: &Arc<Outlet>, pages: Budget) {
        let (id, name, allowance) = (self.id, self.queue.clone(), self.allowance.clone());
        let (queue, last, next, picked, length, exhausted_at) = Default::default();
        let judge = self.selector.clone().map(Judge::new);
        let mut cursor =
            Cursor { outlet: outlet.clone(), judge, name, queue, last, next, picked, length, exhausted_at };
        let channel = outlet.channel.clone();
        let actor = OwnedTask::spawn(&outlet.replica.supervisors.consumer, async move {
            let send = |event, guard| channel.send(ToChannel::Browsed(id, event, guard));
            let Err(fault) = browse(&mut cursor, &consumer, &allowance, pages, send).await;
            send(Event::Cancelled { consumer, fault: Some(fault) }, None);
        });
        outlet.channel.monitor(self.actor.insert(actor).cell.clone());
    }
}

async fn browse(
    cursor: &mut Cursor,
    consumer: &Name,
    allowance: &Watched<Allowance>,
    pages: Budget,
    send: impl Fn(Event, Option<Guard>),
) -> Result<Infallible, Fault> {
    let (mut used, unwritten) = (0, Budget::new(1));
    cursor.scan().await?;
    loop {
        unwritten.wait_for_room().await;
        let wanted = allowance.wait(|it| (it.through > used || it.is_draining).then_some(*it)).await;
        if cursor.next.is_empty() && cursor.picked < LOOKAHEAD_MIN && !wanted.is_draining {
            let pause = POLL_PER_MESSAGE.saturating_mul(cursor.length.try_into().unwrap_or(u32::MAX));
            tokio::time::sleep(if cursor.exhausted_at.is_some() { pause.max(POLL) } else { pause }).await;
        }
        pages.wait_for_room().await;
        let guard = Box::new([pages.take(1), unwritten.take(1)]);
        let messages = cursor.read_page(wanted.through.saturating_sub(used)).await?;
        used += messages.len() as u64;
        if !messages.is_empty() {
            send(Event::Browsed { consumer: consumer.clone(), messages }, Some(guard));
        } else if allowance.update(|it| *it == wanted && std::mem::take(&mut it.is_draining)) {
            used = used.max(wanted.through);
            send(Event::Drained { consumer: consumer.clone(), through: Some(used) }, None);
        }
    }
}

impl Cursor {
    /// Reads up to `count` messages. Returns none only at the end of the queue, or if none are wanted.
    async fn read_page(&mut self, count: u64) -> Result<Vec<(Bytes, bool)>, Fault> {
        let (mut messages, mut bytes, mut bodies) = (Vec::new(), 0, BodyReader::new(self.outlet.replica.clone()));
        while (messages.len() as u64) < count && bytes < PAGE_BYTES {
            if self.next.is_empty() && (!messages.is_empty() || !self.scan().await?) {
                break;
            }
            let (message, returns) = self.next[0];
            match bodies.get(message) {
                Body::Stored(stored)
                    if let Some(judge) = &mut self.judge
                        && !judge.takes(&stored, self.outlet.platform.wall_millis()) =>
                {
                    judge.share_time().await
                }
                Body::Stored(stored) => {
                    messages.push((present(stored, (returns > 0).then_some(returns)), returns > 0));
                    bytes += message.cost() as usize;
                }
                // The message has been consumed since the scan.
                Body::Collected => {}
                Body::OnDisk => {
                    let load = bodies.load(self.queue.unwrap_or_default(), self.next.iter().map(|(it, _)| *it));
                    bodies.loaded = load.await;
                    continue;
                }
            }
            self.next.pop_front();
        }
        Ok(messages)
    }

    /// Picks out the next messages, and returns whether there are any.
    async fn scan(&mut self) -> Result<bool, Fault> {
        let (name, id, known, last) = (self.name.clone(), self.queue, self.exhausted_at, self.last);
        let inspect = move |state: &Machine| {
            let info = state.host()?.queue_info(&name).filter(|info| id.is_none_or(|id| id == info.id))?;
            // A delayed message was counted when it came, and becomes ready later.
            let arrivals = (info.counters.enqueued, info.delayed);
            Some((
                info.id,
                info.stream.is_some(),
                arrivals,
                info.ready,
                (known != Some(arrivals)).then(|| state.clone()),
            ))
        };
        let gone = || Cause::NotFound.because(format!("the queue '{}' has been deleted", self.name));
        let (id, is_stream, arrivals, length, state) =
            self.outlet.replica.inspect_committed(inspect).await.flatten().ok_or_else(gone)?;
        if is_stream {
            return Err(
                Cause::PreconditionFailed.because(format!("queue '{}' is a stream; read it from an offset", self.name))
            );
        }
        self.queue = Some(id);
        if let Some(state) = state {
            let count = (2 * self.picked).min((length / SCANS_PER_QUEUE) as usize).max(LOOKAHEAD_MIN);
            let queue = self.name.clone();
            self.next = self.outlet.platform.blocking(move || earliest_after(&state, &queue, last, count)).await;
            (self.picked, self.length) = (self.next.len(), length);
        }
        self.last = self.next.back().map(|(message, _)| *message).or(last);
        self.exhausted_at = self.next.is_empty().then_some(arrivals);
        Ok(!self.next.is_empty())
    }
}

/// Returns the first `count` ready messages that follow `last` in the log, each with its number of returns.
fn earliest_after(state: &Machine, queue: &Name, last: Option<MessageRef>, count: usize) -> Picked {
    let ready = state.host().and_then(|host| host.browse(queue, MessageState::Ready));
    let mut earliest = BinaryHeap::new();
    for found in ready.into_iter().flatten().filter(|it| Some(it.message) > last).map(|it| (it.message, it.returns)) {
        if earliest.len() < count {
            earliest.push(found);
        } else if let Some(mut latest) = earliest.peek_mut().filter(|latest| found < **latest) {
            *latest = found;
        }
    }
    earliest.into_sorted_vec().into()
}
