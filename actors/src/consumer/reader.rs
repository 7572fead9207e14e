//! The reader actor, which goes through a stream's chunks on its own node. It puts nothing into the log, and pins nothing.

use super::Outlet;
use super::scanner::Judge;
use super::stream_cursor::{PAGE_BYTES, StreamCursor};
use crate::queue::{Body, BodyReader};
use crate::runtime::{Budget, OwnedTask, Watched};
use crate::shared::mailboxes::{Found, ToChannel};
use crate::shared::replica::Replica;
use lockstep_protocol::log::{Chunk, StreamState};
use lockstep_protocol::machine::Machine;
use lockstep_protocol::message::MessageRef;
use lockstep_protocol::peer::ReaderReport;
use lockstep_protocol::reading::{Form, Reading, Start};
use lockstep_protocol::selector::Condition;
use lockstep_protocol::{ConsumerId, Name, QueueId};
use ractor::ActorId;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How much all of a channel's readers may have found that the client has not taken.
pub(crate) const UNWRITTEN_BYTES_MAX: usize = 8 << 20;

/// How many chunks are looked up at a time.
const LOOKAHEAD: usize = 256;

/// How much is searched before other actors get a turn, when a filter takes none of it.
const SEARCHED_BYTES_MAX: usize = 1 << 20;

/// A channel's end of a reader. The actor ends when this is dropped.
#[derive(Default)]
pub(crate) struct Reader {
    pub reading: Reading,
    /// How many messages or chunks the client has been given, and how many of the messages it has settled.
    pub used: u64,
    pub settled: u64,
    /// Whether the reader is the active one, if it is in a reader group.
    pub is_active: Option<bool>,
    /// Counts the actors, so that what a stopped one has found is known.
    run: u64,
    actor: Option<OwnedTask>,
    control: Arc<Control>,
    /// The replica that lists the reader for as long as it has an actor, and its id there.
    listed: Option<(Arc<Replica>, ConsumerId)>,
}

#[derive(Default)]
struct Control {
    credit: Watched<Credit>,
    /// The offset up to which all that the reader wants has been passed on.
    offset: Arc<AtomicU64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Credit {
    through: u64,
    /// The client has asked for its allowance to be used up to here.
    drain: Option<u64>,
}

/// What a reader's actor needs of its channel.
pub(crate) struct Surroundings<'a> {
    pub outlet: &'a Arc<Outlet>,
    pub unwritten: Budget,
    pub consumer: ConsumerId,
    pub stream: (QueueId, &'a Name),
    pub selector: Option<Arc<Condition>>,
}

struct Actor {
    outlet: Arc<Outlet>,
    id: QueueId,
    control: Arc<Control>,
    cursor: StreamCursor,
    bodies: BodyReader,
    chunks: VecDeque<Chunk>,
    /// The records that were found collected. If the stream still has them, they are lost.
    missing: Option<MessageRef>,
}

struct Deleted;

impl Reader {
    pub fn new(reading: Reading) -> Self {
        let is_active = matches!(reading.form, Form::SingleActive { .. }).then_some(false);
        let mut reader = Self::default();
        (reader.reading, reader.is_active) = (reading, is_active);
        reader
    }

    pub fn set_credit(&self, through: u64) {
        self.control.credit.update(|credit| credit.through = through);
    }

    pub fn drain(&self, through: Option<u64>) {
        self.control.credit.update(|credit| credit.drain = through);
    }

    /// Notes where the reader would begin as of this state, so that nothing appended later is passed over.
    pub fn fix_start(&mut self, stream: &StreamState, wall_millis: u64) {
        let stored =
            stream.stored_offset.filter(|_| self.reading.form == Form::Messages && !self.reading.name.is_empty());
        let start = stored.map_or(self.reading.start, |offset| Start::Offset(offset.saturating_add(1)));
        let (offset, time) = start.resolve(stream, wall_millis);
        self.reading.start = if time > 0 { Start::Time(time) } else { Start::Offset(offset) };
        self.control.offset.store(offset, Relaxed);
    }

    pub fn start(&mut self, Surroundings { outlet, unwritten, consumer, stream: (id, name), selector }: Surroundings) {
        self.stop();
        if self.reading.form != Form::Nothing {
            outlet.replica.streams.readers.lock().insert(consumer, (id, self.control.offset.clone()));
            self.listed = Some((outlet.replica.clone(), consumer));
        }
        let mut cursor = StreamCursor::default();
        (cursor.stream, cursor.filter) = (name.clone(), self.reading.filter.clone());
        (cursor.is_chunked, cursor.judge) = (self.reading.form != Form::Messages, selector.map(Judge::new));
        let (bodies, control, chunks) =
            (BodyReader::new(outlet.replica.clone()), self.control.clone(), VecDeque::new());
        let mut actor = Actor { outlet: outlet.clone(), id, control, cursor, bodies, chunks, missing: None };
        let (channel, run, start, used) = (outlet.channel.clone(), self.run, self.reading.start, self.used);
        let actor = OwnedTask::spawn(&outlet.replica.supervisors.consumer, async move {
            let send = |found, permits: Option<_>| {
                channel.send(ToChannel::Read { consumer, run, found, guard: permits.map(|it| Box::new(it) as _) })
            };
            let signal = actor.outlet.replica.streams.signal(id);
            tokio::select! {
                biased;
                () = signal.is_deleted.wait(|is_deleted| is_deleted.then_some(())) => {}
                Err(Deleted) = actor.run(start, used, unwritten, send) => {}
            }
            send(Found::Deleted, None);
        });
        outlet.channel.monitor(self.actor.insert(actor).cell.clone());
    }

    pub fn stop(&mut self) {
        self.run += 1;
        if let Some((replica, id)) = self.listed.take() {
            replica.streams.readers.lock().remove(&id);
        }
        self.actor = None;
    }

    pub fn is_running(&self, run: u64) -> bool {
        self.run == run
    }

    pub fn has_actor(&self, id: ActorId) -> bool {
        self.actor.as_ref().is_some_and(|actor| actor.cell.get_id() == id)
    }

    pub fn describe(&self) -> ReaderReport {
        ReaderReport {
            name: self.reading.name.clone(),
            offset: self.control.offset.load(Relaxed),
            is_active: self.is_active,
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Actor {
    async fn run(
        &mut self,
        start: Start,
        mut used: u64,
        of_channel: Budget,
        send: impl Fn(Found, Option<[crate::runtime::Permit; 2]>),
    ) -> Result<Infallible, Deleted> {
        let (id, control, own) = (self.id, self.control.clone(), Budget::new(2 * PAGE_BYTES));
        let signal = self.outlet.replica.streams.signal(id);
        let state = self.inspect(move |machine| Some(machine.host()?.stream(id)?.stream.state(id, b""))).await?;
        (self.cursor.offset, self.cursor.time) = start.resolve(&state, self.outlet.platform.wall_millis());
        loop {
            if control.credit.read(|credit| credit.through <= used) || !own.has_room() {
                self.bodies.release_all_but(self.chunks.front().map(|chunk| chunk.records));
            }
            own.wait_for_room().await;
            let credit = control.credit.wait(|it| (it.through > used || it.drain.is_some()).then_some(*it)).await;
            of_channel.wait_for_room().await;
            let (mut permit, changes) = (of_channel.take(PAGE_BYTES), signal.changes.read(|count| *count));
            let wanted = usize::try_from(credit.through.saturating_sub(used)).unwrap_or(usize::MAX);
            let is_at_end = wanted == 0 || self.cursor.ready.is_empty() && !self.refill(wanted).await?;
            let found = self.cursor.take(wanted);
            let passed = found.last().filter(|_| !self.cursor.ready.is_empty()).map(|(next, _)| *next);
            if wanted > 0 {
                control.offset.store(passed.unwrap_or(self.cursor.offset), Relaxed);
            }
            if !found.is_empty() {
                used += found.len() as u64;
                permit.resize(found.iter().map(|(_, bytes)| bytes.len() + 64).sum());
                let own = own.take(permit.bytes());
                send(Found::Items(found), Some([own, permit]));
            } else if let Some(through) = credit.drain.filter(|_| is_at_end) {
                if control.credit.update(|it| *it == credit && it.drain.take().is_some()) {
                    used = used.max(through);
                    send(Found::Drained(used), None);
                }
            } else if is_at_end {
                drop(permit);
                self.bodies.release_all_but(None);
                tokio::select! {
                    biased;
                    () = signal.changes.wait(|count| (*count != changes).then_some(())) => {}
                    _ = control.credit.wait(|credit| credit.drain) => {}
                }
            }
            tokio::task::yield_now().await;
        }
    }

    async fn inspect<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Machine) -> Option<T> + Send + 'static,
    ) -> Result<T, Deleted> {
        let replica = &self.outlet.replica;
        // No reader may see an offset that a crash could reuse.
        let Some(found) = replica.inspect_committed(read).await else {
            // The replica has stopped, and its channels are being dismissed.
            return std::future::pending().await;
        };
        found.ok_or(Deleted).inspect_err(|_| replica.streams.notify(self.id, true))
    }

    /// Moves the cursor on. Returns false if it is at the end of the stream.
    async fn refill(&mut self, wanted: usize) -> Result<bool, Deleted> {
        if self.chunks.is_empty() && !self.look_ahead().await? {
            return Ok(false);
        }
        let mut searched = 0;
        self.cursor.begin_turn(self.outlet.platform.wall_millis());
        while let Some(chunk) =
            self.chunks.front().filter(|_| searched < SEARCHED_BYTES_MAX && !self.cursor.is_full(wanted))
        {
            match self.bodies.get(chunk.records) {
                Body::Stored(records) if self.cursor.read(chunk, &records, wanted) => {
                    searched += records.len();
                    self.chunks.pop_front();
                }
                Body::OnDisk if self.cursor.ready.is_empty() => {
                    let load = self.bodies.load(self.id, self.chunks.iter().map(|chunk| chunk.records));
                    self.bodies.loaded = load.await;
                }
                Body::Stored(_) | Body::OnDisk => break,
                // The chunk has been dropped or rewritten since it was looked up.
                Body::Collected => (self.missing, self.chunks) = (Some(chunk.records), VecDeque::new()),
            }
        }
        Ok(true)
    }

    async fn look_ahead(&mut self) -> Result<bool, Deleted> {
        let (id, offset, time) = (self.id, self.cursor.offset, self.cursor.time);
        let look = move |machine: &Machine| {
            let stream = machine.host()?.stream(id)?.stream;
            let chunks = stream.chunks_from(offset.max(stream.offset_before(time))).take(LOOKAHEAD);
            Some((VecDeque::from_iter(chunks.copied()), stream.totals().next))
        };
        let next;
        (self.chunks, next) = self.inspect(look).await?;
        match self.chunks.front().map(|chunk| chunk.records) {
            None => self.cursor.offset = next,
            Some(records) if self.missing == Some(records) => {
                self.outlet.replica.fail(self.outlet.replica.store.report_lost(records));
                std::future::pending().await
            }
            Some(_) => {}
        }
        Ok(!self.chunks.is_empty())
    }
}
