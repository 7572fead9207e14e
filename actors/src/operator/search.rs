//! Searches a queue or a stream as it was at one moment, on a thread of its own and past the consumers' cache.
//!
//! As under a backup, none of the log is collected while a search runs.

use super::Operator;
use super::browse::{death_of, shown, stream_range};
use super::contents::{stopped, unreadable};
use super::criteria::Matcher;
use crate::cluster::forward::{ForwardTarget, PeerSocket, target};
use crate::shared::context::Context;
use crate::shared::replica::{Order, Replica, piece_of};
use lockstep_protocol::log::Item;
use lockstep_protocol::machine::{Browsed, Machine, MessageState, StreamView};
use lockstep_protocol::message::Message;
use lockstep_protocol::peer::{Found, Operation, Search, Shown};
use lockstep_protocol::reading::Start;
use lockstep_protocol::wire::stream::{for_each_message, stored_of};
use lockstep_protocol::{Cause, Fault, GroupId, Name};
use lockstep_storage::Bodies;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc;

/// The most searches that one node runs at a time. Each holds a thread, and an old copy of its queue.
pub(crate) const SEARCHES_MAX: usize = 8;

/// The most that is read in one stretch. Its matches have to fit into one transaction.
const STRETCH_MESSAGES: usize = 1000;
const STRETCH_BYTES: usize = 4 << 20;

/// How often a search that has nothing to show tells how far it has come.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Under a disk alarm, a search that has run for this long is ended.
const PIN_UNDER_ALARM_MAX: Duration = Duration::from_secs(10);

type Step = Result<Option<Found>, Fault>;

/// A running search. Dropping it ends the search.
pub struct Searching(Source);

enum Source {
    Here(mpsc::Receiver<Step>),
    There(Arc<Context>, Box<PeerSocket>),
}

impl Operator {
    pub async fn search(&self, group: GroupId, search: Search) -> Searching {
        Searching(match target(&self.0, group, || Operation::Search(search.clone().into())).await {
            ForwardTarget::Here(replica) => Source::Here(start(&self.0, replica, search).await),
            ForwardTarget::There(peer_socket) => Source::There(self.0.clone(), peer_socket),
        })
    }
}

impl Searching {
    /// Returns `None` once every message has been looked at.
    pub async fn next(&mut self) -> Step {
        match &mut self.0 {
            Source::Here(steps) => steps.recv().await.ok_or_else(stopped)?,
            Source::There(context, peer_socket) => peer_socket.answer(context).await.map_err(|_| stopped())?,
        }
    }
}

pub(crate) async fn serve_search(
    context: &Arc<Context>,
    replica: Arc<Replica>,
    search: Search,
    mut peer_socket: PeerSocket,
) -> std::io::Result<()> {
    let mut steps = start(context, replica, search).await;
    while let Some(step) = steps.recv().await {
        peer_socket.send(&step).await?;
    }
    Ok(())
}

async fn start(context: &Arc<Context>, replica: Arc<Replica>, search: Search) -> mpsc::Receiver<Step> {
    let pin = replica.pins.take(1);
    // This replica may be behind the one that the caller last heard from, and an idle log's time stands still.
    replica.caught_up(Order::Free).await;
    let (state, context) = (replica.inspect_committed(Machine::clone).await, context.clone());
    let (sender, steps) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let _pin = pin;
        let run = || {
            let busy = |_| Cause::ResourceError.because(format!("{SEARCHES_MAX} searches are running; try again soon"));
            let (_turn, wall_millis) = (context.searches.try_acquire().map_err(busy)?, context.platform.wall_millis());
            let (matcher, now) = (Matcher::new(search.criteria.clone(), wall_millis)?, Instant::now());
            let (found, deaths, sender) = (Found::default(), BTreeMap::new(), &sender);
            let (context, replica, search) = (&*context, &*replica, &search);
            let mut scan =
                Scan { context, replica, search, matcher, found, deaths, sender, began: now, told: now, rested: now };
            scan.run(state.as_ref().ok_or_else(stopped)?, wall_millis)
        };
        let _ = sender.blocking_send(run().map(|()| None));
    });
    steps
}

struct Scan<'a> {
    context: &'a Context,
    replica: &'a Replica,
    search: &'a Search,
    matcher: Matcher,
    found: Found,
    deaths: BTreeMap<(Name, Name), u64>,
    sender: &'a mpsc::Sender<Step>,
    began: Instant,
    told: Instant,
    rested: Instant,
}

impl Scan<'_> {
    fn run(&mut self, state: &Machine, wall_millis: u64) -> Result<(), Fault> {
        self.found.index = state.position().index;
        let (name, host) = (&self.search.queue, state.host().ok_or_else(stopped)?);
        let queue = host.queue_info(name).ok_or_else(|| Cause::NotFound.because(format!("no queue '{name}'")))?;
        if let Some(view) = host.stream_named(name) {
            self.scan_stream(view, wall_millis)?;
            return self.tell();
        } else if self.search.start.is_some() {
            return Err(super::browse::has_no_offsets(name));
        }
        let count = |state: &MessageState| match state {
            MessageState::Ready => queue.ready,
            MessageState::Delayed => queue.delayed,
            MessageState::Unacked => queue.unacked,
            MessageState::Undelivered => queue.undelivered,
        };
        self.found.total = self.search.states.iter().map(count).sum();
        let (mut stretch, mut bytes) = (Vec::new(), 0);
        for facts in self.search.states.iter().filter_map(|wanted| host.browse(name, *wanted)).flatten() {
            self.found.scanned += 1;
            if self.matcher.may_match(&facts) {
                bytes += facts.message.len as usize;
                stretch.push(facts);
            }
            if stretch.len() == STRETCH_MESSAGES || bytes >= STRETCH_BYTES {
                self.scan_stretch(state, std::mem::take(&mut stretch))?;
                bytes = 0;
                self.pause()?;
            }
        }
        self.scan_stretch(state, stretch)?;
        self.tell()
    }

    /// Reads the messages in the log's order, so that each entry is read once, and judges them in the queue's.
    fn scan_stretch(&mut self, state: &Machine, stretch: Vec<Browsed>) -> Result<(), Fault> {
        let mut all = BTreeMap::from_iter(stretch.iter().map(|facts| (facts.message, None)));
        let mut bodies = None::<Bodies>;
        for (reference, stored) in &mut all {
            if bodies.as_ref().is_none_or(|bodies| !bodies.covers(reference.span())) {
                bodies = self.replica.peek_bodies(reference.span()).map_err(unreadable)?;
            }
            // The copy keeps a small message from holding its whole entry in memory.
            *stored = bodies.as_ref().and_then(|bodies| bodies.get(*reference)).map(|stored| stored.to_vec());
        }
        for facts in stretch {
            if let Some(Some(stored)) =
                all.get(&facts.message).filter(|it| it.as_ref().is_some_and(|it| self.takes(&facts, it)))
            {
                self.found.shown.push(shown(state, facts, stored));
            }
        }
        Ok(())
    }

    fn scan_stream(&mut self, view: StreamView, wall_millis: u64) -> Result<(), Fault> {
        let (first, time) = stream_range(&view, self.search.start.unwrap_or(Start::First), wall_millis);
        let (replica, mut next) = (self.replica, first);
        self.found.total = view.stream.chunks_from(first).map(|chunk| u64::from(chunk.messages)).sum();
        while let piece @ [.., last] = &piece_of(view.stream.chunks_from(next), STRETCH_BYTES / 4)[..] {
            let facts = Browsed::new(last.records, MessageState::Ready);
            let judge = |item: Item| {
                for_each_message(item, |message| {
                    self.found.scanned += 1;
                    if message.offset >= first && message.time >= time && self.matcher.may_match(&facts) {
                        let (stored, place) =
                            (stored_of(message.content, view.name), Some((message.offset, message.time)));
                        if self.takes(&facts, &stored) {
                            self.found.shown.push(Shown {
                                facts,
                                wait: None,
                                held_since: None,
                                place,
                                stored: stored.into(),
                            });
                        }
                    }
                })
            };
            replica.read_chunks(piece, judge).map_err(unreadable)?.then_some(()).ok_or_else(stopped)?;
            next = last.end;
            self.pause()?;
        }
        Ok(())
    }

    /// Counts the message if it matches, and returns whether it is also to be shown.
    fn takes(&mut self, facts: &Browsed, stored: &[u8]) -> bool {
        let Ok(message) = Message::parse(stored) else { return false };
        let death = death_of(&self.search.queue, facts, &message).map(|(queue, reason, _)| (queue, reason));
        if !self.matcher.matches(facts, &message, death) {
            return false;
        }
        death
            .into_iter()
            .for_each(|(queue, reason)| *self.deaths.entry((queue.into(), reason.into())).or_default() += 1);
        self.found.matched += 1;
        self.found.matched.checked_sub(self.search.offset).is_some_and(|place| (1..=self.search.count).contains(&place))
    }

    /// Rests for as long as the stretch has taken, which leaves the clients most of a core and of the disk.
    fn pause(&mut self) -> Result<(), Fault> {
        std::thread::sleep(self.rested.elapsed().min(PROGRESS_INTERVAL));
        if !self.found.shown.is_empty() || self.told.elapsed() > PROGRESS_INTERVAL {
            self.tell()?;
        }
        self.rested = Instant::now();
        if self.began.elapsed() > PIN_UNDER_ALARM_MAX && self.context.alarms.of(self.context.id).disk {
            return Err(Cause::ResourceError.because("the node is short of disk, and frees none while a search runs"));
        }
        self.replica.is_serving().then_some(()).ok_or_else(stopped)
    }

    fn tell(&mut self) -> Result<(), Fault> {
        let deaths =
            std::mem::take(&mut self.deaths).into_iter().map(|((queue, reason), count)| (queue, reason, count));
        let found = Found { shown: std::mem::take(&mut self.found.shown), deaths: deaths.collect(), ..self.found };
        self.told = Instant::now();
        self.sender.blocking_send(Ok(Some(found))).map_err(|_| stopped())
    }
}
