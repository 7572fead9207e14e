//! The state that a channel's handles share. It gathers their requests, and hands each event to whoever waits for it.
//!
//! Nothing that is sent through here settles itself when it is dropped, so all of it may be dropped under the lock.

use super::Opener;
use super::confirm::{Confirm, Unconfirmed};
use crate::channel::Gatherer;
use crate::cluster::forward::ChannelRef;
use crate::runtime::{Budget, Guard, Watched, spawn_task};
use crate::shared::content::Error;
use crate::shared::mailboxes::{Ending, ToClient};
use bytes::Bytes;
use lockstep_protocol::channel::{Event, Reply, Request};
use lockstep_protocol::log::Outcome;
use lockstep_protocol::{GroupId, Name};
use parking_lot::{Mutex, MutexGuard};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::sync::{Notify, mpsc, oneshot};

/// A batch is sent on at this size without waiting for its turn.
const BATCH_BYTES: usize = 64 << 10;

/// How often the session yields to a task that is still adding to the batch. tokio makes that task yield now and then.
const GATHERING_TURNS_MAX: usize = 16;

pub(super) struct Session {
    pub context: Arc<crate::shared::context::Context>,
    pub group: GroupId,
    pub publishes: Budget,
    last_tag: AtomicU64,
    /// The budget for requests, which fills up only behind a slow plugin.
    pub requests: Budget,
    state: Mutex<State>,
    has_input: Notify,
    /// Why the channel is over, and whether all that was asked of it was applied first.
    pub end: Watched<Option<(Error, bool)>>,
}

#[derive(Default)]
pub(super) struct State {
    /// The channel, which is absent once it is closing.
    open: Option<ChannelRef>,
    gatherer: Gatherer,
    /// A counter that changes whenever a handle may have added a request.
    uses: u64,
    unconfirmed: Unconfirmed,
    askers: VecDeque<oneshot::Sender<Result<Reply, Error>>>,
    pub consumers: BTreeMap<Name, mpsc::UnboundedSender<Submission>>,
    error: Option<Error>,
}

pub(super) struct Submission {
    pub first_tag: u64,
    pub messages: Vec<(Bytes, bool)>,
    /// The consumer gets more messages once this is dropped.
    pub credit: Option<Guard>,
}

pub(super) type Answer = oneshot::Receiver<Result<Reply, Error>>;

/// Fails all who still wait, however the session's task ends.
struct FailOnDrop(Arc<Session>, Error, bool);

impl Session {
    pub fn open(
        opener: &Opener,
        group: GroupId,
        channel: ChannelRef,
        inbox: mpsc::UnboundedReceiver<ToClient>,
    ) -> Arc<Self> {
        let (requests, publishes, dismissed) =
            (channel.requests.clone(), channel.publishes.clone(), channel.dismissed());
        let state = State { open: Some(channel), ..State::default() };
        let session = Arc::new(Self {
            context: opener.context.clone(),
            group,
            publishes,
            last_tag: 0.into(),
            requests,
            state: state.into(),
            has_input: Notify::new(),
            end: Watched::default(),
        });
        session.state().ask_and_forget(Request::SelectConfirms);
        let listed = session.clone();
        let flush = Box::new(move || listed.state.lock().flush());
        opener.context.sessions.lock().insert(Arc::as_ptr(&session).addr(), flush);
        let on_end = FailOnDrop(session.clone(), Error::Closed("the broker has stopped".into()), false);
        spawn_task(&opener.root, run(on_end, inbox, dismissed));
        session
    }

    /// Locks the state, so that requests stay together. They are sent on when the session's task next runs.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.uses += 1;
        if state.gatherer.is_empty() {
            self.has_input.notify_one();
        }
        state
    }

    async fn gather(&self) {
        for _ in 0..GATHERING_TURNS_MAX {
            let before = self.state.lock().uses;
            tokio::task::yield_now().await;
            if self.state.lock().uses == before {
                return;
            }
        }
    }

    /// Returns a new consumer tag.
    pub fn new_tag(&self) -> u64 {
        self.last_tag.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn error(&self) -> Option<Error> {
        self.state.lock().error.clone()
    }

    /// Closes the channel after all that has been asked of it.
    pub fn close(&self) {
        self.state.lock().close(Error::Closed("the application closed it".into()));
    }
}

async fn run(
    mut on_end: FailOnDrop,
    mut inbox: mpsc::UnboundedReceiver<ToClient>,
    dismissed: impl Future<Output = String>,
) {
    let session = on_end.0.clone();
    let mut dismissed = std::pin::pin!(dismissed);
    let cause = loop {
        let message = tokio::select! {
            biased;
            reason = &mut dismissed => break reason,
            () = session.has_input.notified() => {
                session.gather().await;
                session.state.lock().flush();
                continue;
            }
            message = inbox.recv() => message,
        };
        match message {
            Some(ToClient::Events { events, .. }) => {
                let mut state = session.state();
                for (event, credit) in events {
                    state.take(event, credit);
                }
            }
            Some(ToClient::Ended { ending: Ending::Closed, .. }) => {}
            Some(ToClient::Ended { ending: Ending::Failed(fault, _), .. } | ToClient::Close(fault)) => {
                break fault.text;
            }
            Some(ToClient::Ended { ending: Ending::Lost, .. }) => break "its actor crashed".into(),
            Some(ToClient::Review | ToClient::Alarm | ToClient::Describe { .. }) => {}
            None => {
                on_end.2 = true;
                break "the application closed it".into();
            }
        }
    };
    on_end.1 = Error::Closed(cause);
}

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        let Self(session, error, is_in_order) = self;
        let mut state = session.state.lock();
        state.close(error.clone());
        state.unconfirmed.decide(u64::MAX, Some(error));
        (state.askers, state.consumers) = Default::default();
        drop(state);
        session.context.sessions.lock().remove(&Arc::as_ptr(session).addr());
        session.end.update(|end| *end = Some((error.clone(), *is_in_order)));
    }
}

impl State {
    pub fn check_open(&self) -> Result<(), Error> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub fn publish(&mut self, write_record: impl FnOnce(&mut Vec<u8>)) -> Confirm {
        write_record(self.gatherer.records());
        if self.gatherer.records().len() >= BATCH_BYTES {
            self.flush();
        }
        self.unconfirmed.push()
    }

    pub fn reply(&mut self, write_record: impl FnOnce(&mut Vec<u8>)) -> Confirm {
        let mut records = Vec::new();
        write_record(&mut records);
        self.tell(Request::Publish { records, has_replies: true });
        self.unconfirmed.push()
    }

    /// Sends a request that gets no reply. On a closed channel there is nothing left to settle or cancel.
    pub fn tell(&mut self, request: Request) {
        if self.open.is_some() {
            self.gatherer.push(request);
        }
    }

    pub fn ask(&mut self, request: Request) -> Result<Answer, Error> {
        self.check_open()?;
        let (asker, answer) = oneshot::channel();
        self.askers.push_back(asker);
        self.tell(request);
        Ok(answer)
    }

    pub fn ask_and_forget(&mut self, request: Request) {
        let _ = self.ask(request);
    }

    pub fn requeue(&mut self, first: u64, count: usize) {
        if count > 0 {
            self.tell(Request::Settle { first, count: count as u64, outcome: Outcome::Requeue });
        }
    }

    pub fn flush(&mut self) {
        if let Some((channel, requests)) = self.open.as_ref().zip(self.gatherer.take()) {
            channel.send(requests);
        }
    }

    fn close(&mut self, error: Error) {
        self.flush();
        self.open = None;
        self.error.get_or_insert(error);
    }

    fn take(&mut self, event: Event, credit: Option<Guard>) {
        match event {
            Event::Confirmed { count, is_taken } => self.unconfirmed.decide(count, (!is_taken).then_some(&Error::Full)),
            Event::Returned(_) => self.unconfirmed.fail_next(Error::Unroutable),
            Event::PublishDeclined(fault) => self.unconfirmed.fail_next(Error::of(fault)),
            Event::Reply(reply) => self.answer(Ok(reply)),
            Event::Declined(fault) => self.answer(Err(Error::of(fault))),
            Event::Cancelled { consumer, .. } => drop(self.consumers.remove(&consumer)),
            Event::Delivered { consumer, first_tag, messages } => {
                let (count, submission) = (messages.len(), Submission { first_tag, messages, credit });
                if self.consumers.get(&consumer).is_none_or(|consumer| consumer.send(submission).is_err()) {
                    self.requeue(first_tag, count);
                }
            }
            Event::Browsed { .. }
            | Event::Drained { .. }
            | Event::FeedEvents(_)
            | Event::Chunks { .. }
            | Event::Turn { .. }
            | Event::Placed(_) => unreachable!("none is asked for"),
        }
    }

    fn answer(&mut self, answer: Result<Reply, Error>) {
        let asker = self.askers.pop_front().expect("the channel answers only what it was asked");
        if let Err(Ok(Reply::Got(Some(got)))) = asker.send(answer) {
            self.requeue(got.tag, 1);
        }
    }
}
