//! Links whose distribution-mode is `copy`. They read the replica's state, and put nothing into the log.

use super::deliveries::{Delivery, Waiting};
use super::link::LinkId;
use super::{Connection, Shared};
use crate::Platform;
use crate::replica::Replica;
use crate::runtime::{Budget, Permit};
use bytes::Bytes;
use lockstep_protocol::amqp10::{Condition, Failure};
use lockstep_protocol::log::MessageRef;
use lockstep_protocol::machine::{Machine, MessageState};
use lockstep_protocol::{Name, QueueId};
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// How many messages are picked out in the first look through the queue. Each further look takes twice as many, up to
/// a share of the queue, so that a long one is looked through only so often.
const LOOKAHEAD_MIN: usize = 16_384;
const LOOKS_PER_QUEUE: u64 = 16;

const PAGE_BYTES: usize = 256 << 10;

/// For all of a connection's links. A page may be one large message.
pub(super) const PAGES_MAX: usize = 8;

/// How often a queue that has been browsed to its end is checked for more.
const POLL: Duration = Duration::from_millis(200);
/// A look at a long queue is followed by a longer pause, which keeps the looking to a tenth of the time.
const POLL_PER_MESSAGE: Duration = Duration::from_nanos(200);

pub(super) struct Browsing {
    pub queue: Name,

    /// Absent while a page is being read.
    cursor: Option<Cursor>,
    /// That page's task. Its link may have gone, and another may have its handle.
    task: Option<tokio::task::Id>,
    /// How much of the link's credit its pages have taken.
    used: u64,
    /// Spent while its last page has not been written.
    unwritten: Budget,
}

/// It goes through the ready messages in the order of the log, and so passes each once however the queue changes.
#[derive(Default)]
struct Cursor {
    /// The user's right was checked for this queue, and not for a later one of its name.
    queue: Option<QueueId>,
    last: Option<MessageRef>,
    next: VecDeque<(MessageRef, u32)>,
    /// How many the last look picked out, and how many there were. Each comes with its number of returns.
    picked: usize,
    length: u64,
    /// The queue's count of arrivals when it was found to have no more.
    exhausted_at: Option<u64>,
}

pub(super) struct Page {
    link: LinkId,
    task: tokio::task::Id,
    cursor: Cursor,
    /// The credit that was being drained when it was begun.
    drains_through: Option<u64>,
    place: Permit,
    messages: Result<Vec<(Bytes, bool)>, Failure>,
}

impl Browsing {
    pub fn new(queue: Name) -> Self {
        Self { queue, cursor: Some(Cursor::default()), task: None, used: 0, unwritten: Budget::new(1) }
    }

    pub fn go_on(&mut self, link: LinkId, allowed_through: u64, is_draining: bool, shared: &mut Shared) {
        let count = allowed_through.saturating_sub(self.used);
        let Some(mut cursor) = self.cursor.take_if(|cursor| count > 0 || is_draining || cursor.queue.is_none()) else {
            return;
        };
        let (replica, platform) = (shared.client.replica.clone(), shared.client.context.platform.clone());
        let (queue, unwritten, in_memory) =
            (self.queue.clone(), self.unwritten.clone(), shared.pages_in_memory.clone());
        let task = shared.pages.spawn(async move {
            unwritten.wait_for_room().await;
            if cursor.next.is_empty() && cursor.queue.is_some() && cursor.picked < LOOKAHEAD_MIN && !is_draining {
                let pause = POLL_PER_MESSAGE.saturating_mul(cursor.length.try_into().unwrap_or(u32::MAX));
                tokio::time::sleep(if cursor.exhausted_at.is_some() { pause.max(POLL) } else { pause }).await;
            }
            in_memory.wait_for_room().await;
            let place = in_memory.take(1);
            let messages = cursor.read(replica, platform, queue, count).await;
            Page {
                link,
                task: tokio::task::id(),
                cursor,
                drains_through: is_draining.then_some(allowed_through),
                place,
                messages,
            }
        });
        self.task = Some(task.id());
    }
}

impl Cursor {
    /// It gives none only at the end of the queue, or if none are wanted.
    async fn read(
        &mut self,
        replica: Arc<Replica>,
        platform: Arc<dyn Platform>,
        queue: Name,
        count: u64,
    ) -> Result<Vec<(Bytes, bool)>, Failure> {
        if self.queue.is_none() {
            self.look(&replica, &*platform, &queue).await?;
        }
        let mut messages = Vec::new();
        while messages.is_empty() && count > 0 {
            let pin = replica.pins.take(1);
            if self.next.is_empty() && !self.look(&replica, &*platform, &queue).await? {
                break;
            }
            let (replica, mut next) = (replica.clone(), std::mem::take(&mut self.next));
            let (loaded, rest) = platform.blocking(move || (load(&replica, &mut next, count, pin), next)).await;
            (self.next, messages) = (rest, loaded?);
        }
        Ok(messages)
    }

    /// Whether there are more.
    async fn look(
        &mut self,
        replica: &Replica,
        platform: &(dyn Platform + 'static),
        queue: &Name,
    ) -> Result<bool, Failure> {
        let (name, id, known, last) = (queue.clone(), self.queue, self.exhausted_at, self.last);
        let inspect = move |state: &Machine| {
            let info = state.host()?.queue_info(&name).filter(|info| id.is_none_or(|id| id == info.id))?;
            let arrivals = info.counters.enqueued;
            Some((info.id, arrivals, info.ready, (known != Some(arrivals)).then(|| state.clone())))
        };
        let gone = || Condition::RESOURCE_DELETED.because(format!("the queue '{queue}' has been deleted"));
        let (id, arrivals, length, state) = replica.inspect(inspect).await.flatten().ok_or_else(gone)?;
        self.queue = Some(id);
        if let Some(state) = state {
            let count = (2 * self.picked).min((length / LOOKS_PER_QUEUE) as usize).max(LOOKAHEAD_MIN);
            let queue = queue.clone();
            self.next = platform.blocking(move || earliest_after(&state, &queue, last, count)).await;
            (self.picked, self.length) = (self.next.len(), length);
        }
        self.last = self.next.back().map(|(message, _)| *message).or(last);
        self.exhausted_at = self.next.is_empty().then_some(arrivals);
        Ok(!self.next.is_empty())
    }
}

fn earliest_after(
    state: &Machine,
    queue: &Name,
    last: Option<MessageRef>,
    count: usize,
) -> VecDeque<(MessageRef, u32)> {
    let (ready, mut earliest) =
        (state.host().and_then(|host| host.browse(queue, MessageState::Ready)), BinaryHeap::new());
    for found in ready.into_iter().flatten().filter(|it| Some(it.message) > last).map(|it| (it.message, it.returns)) {
        if earliest.len() < count {
            earliest.push(found);
        } else if let Some(mut latest) = earliest.peek_mut().filter(|latest| found < **latest) {
            *latest = found;
        }
    }
    earliest.into_sorted_vec().into()
}

/// One that has been collected since the look has been consumed, and is passed over.
fn load(
    replica: &Replica,
    next: &mut VecDeque<(MessageRef, u32)>,
    count: u64,
    _pin: Permit,
) -> Result<Vec<(Bytes, bool)>, Failure> {
    let (mut messages, mut bytes) = (Vec::new(), 0);
    while (messages.len() as u64) < count
        && bytes < PAGE_BYTES
        && let Some((message, returns)) = next.pop_front()
    {
        let stored =
            replica.load_message(message).map_err(|error| Condition::INTERNAL_ERROR.because(error.to_string()))?;
        messages
            .extend(stored.map(|stored| {
                (crate::channel::present(stored, Some(returns).filter(|count| *count > 0)), returns > 0)
            }));
        bytes += message.cost() as usize;
    }
    Ok(messages)
}

impl Connection {
    pub(super) fn take_page(&mut self, Page { link, task, cursor, drains_through, place, messages }: Page) {
        let (channel, handle) = link;
        let Some(session) = self.sessions.get_mut(&channel) else { return };
        let Some(outbound) = session.outbound(handle) else { return };
        let Some(browsing) = outbound.browsing.as_mut().filter(|browsing| browsing.task == Some(task)) else {
            return;
        };
        let messages = match messages {
            Ok(messages) => messages,
            Err(failure) => return self.fail_link(link, failure),
        };
        (browsing.cursor, browsing.used) = (Some(cursor), browsing.used + messages.len() as u64);
        let guard = Box::new([browsing.unwritten.take(1), place]);
        if messages.is_empty()
            && drains_through == Some(outbound.allowed_through)
            && std::mem::take(&mut outbound.is_draining)
        {
            browsing.used = browsing.used.max(outbound.allowed_through);
            let drained = Some(browsing.used);
            session.backlog.push_back(Waiting::Flow { handle, drained });
        }
        session.stirred.insert(handle);
        let copies = messages.into_iter().map(|(stored, is_redelivered)| Delivery {
            handle,
            tag: None,
            stored,
            is_redelivered,
            progress: None,
        });
        self.deliver(link, copies, Some(guard));
        self.sessions.get_mut(&channel).into_iter().for_each(|session| session.catch_up(&mut self.shared));
    }
}
