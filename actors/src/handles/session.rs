//! What a channel's handles share: it gathers their requests into batches, and hands each output to whoever waits for it.
//!
//! Nothing that is sent through here settles itself when it is dropped, so all of it may be dropped under the lock.

use super::Opener;
use super::confirm::{Confirm, Unconfirmed};
use crate::content::Error;
use crate::mailboxes::{Ending, Input, Output, ToClient};
use crate::runtime::{Budget, Guard, Watched, spawn_task};
use crate::visits::Line;
use bytes::Bytes;
use lockstep_protocol::amqp091::Method;
use lockstep_protocol::{GroupId, Name};
use parking_lot::{Mutex, MutexGuard};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::sync::{Notify, mpsc, oneshot};

/// A batch is sent on at this size without waiting for its turn.
const BATCH_BYTES: usize = 64 << 10;

/// How often the session gives way to a task that is still adding to the batch. tokio makes that yield now and then.
const GATHERING_TURNS_MAX: usize = 16;

/// Roughly what a request takes in memory.
const REQUEST_BYTES: usize = 128;

pub(super) struct Session {
    pub context: Arc<crate::context::Context>,
    pub group: GroupId,
    pub publishes: Budget,
    last_tag: AtomicU64,
    /// It fills up only behind a plugin that is slow.
    pub requests: Budget,
    state: Mutex<State>,
    has_input: Notify,
    /// Why the channel is over, and whether all that was asked of it was applied first.
    pub end: Watched<Option<(Error, bool)>>,
}

#[derive(Default)]
pub(super) struct State {
    /// Absent once the channel is closing.
    open: Option<Line>,
    inputs: Vec<Input>,
    records: Vec<u8>,
    publish_bytes: usize,
    /// Changes whenever a handle may have added something.
    uses: u64,
    unconfirmed: Unconfirmed,
    askers: VecDeque<oneshot::Sender<Result<Output, Error>>>,
    pub consumers: BTreeMap<Name, mpsc::UnboundedSender<Parcel>>,
    error: Option<Error>,
}

pub(super) struct Parcel {
    pub first_tag: u64,
    pub messages: Vec<(Bytes, bool)>,
    /// The consumer gets more once this is dropped.
    pub credit: Option<Guard>,
}

pub(super) type Answer = oneshot::Receiver<Result<Output, Error>>;

/// Fails all who still wait, however the session's task ends.
struct Farewell(Arc<Session>, Error, bool);

impl Session {
    pub fn open(opener: &Opener, group: GroupId, line: Line, inbox: mpsc::UnboundedReceiver<ToClient>) -> Arc<Self> {
        let (requests, publishes, dismissed) = (line.requests.clone(), line.publishes.clone(), line.dismissed());
        let state = State { open: Some(line), ..State::default() };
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
        session.state().tell(Input::Method(Method::ConfirmSelect { no_wait: true }));
        let listed = session.clone();
        opener.context.sessions.add(Arc::as_ptr(&session).addr(), move || listed.state.lock().flush());
        let farewell = Farewell(session.clone(), Error::Closed("the broker has stopped".into()), false);
        spawn_task(&opener.root, run(farewell, inbox, dismissed));
        session
    }

    /// For requests that are to stay together. They are sent on when the session's task next runs.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.uses += 1;
        if state.inputs.is_empty() && state.records.is_empty() {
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

    /// For a consumer.
    pub fn new_tag(&self) -> u64 {
        self.last_tag.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn error(&self) -> Option<Error> {
        self.state.lock().error.clone()
    }

    /// Closes the channel behind all that has been asked of it.
    pub fn close(&self) {
        self.state.lock().close(Error::Closed("the application closed it".into()));
    }
}

async fn run(
    mut farewell: Farewell,
    mut inbox: mpsc::UnboundedReceiver<ToClient>,
    dismissed: impl Future<Output = String>,
) {
    let session = farewell.0.clone();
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
            Some(ToClient::Outputs { outputs, .. }) => {
                let mut state = session.state();
                outputs.into_iter().for_each(|output| state.take(output));
            }
            Some(ToClient::Ended { ending: Ending::Closed, .. }) => {}
            Some(ToClient::Ended { ending: Ending::Failed(fault, _), .. } | ToClient::Close(fault)) => {
                break fault.cause;
            }
            Some(ToClient::Ended { ending: Ending::Lost, .. }) => break "its actor crashed".into(),
            Some(ToClient::Review | ToClient::Describe { .. }) => {}
            None => {
                farewell.2 = true;
                break "the application closed it".into();
            }
        }
    };
    farewell.1 = Error::Closed(cause);
}

impl Drop for Farewell {
    fn drop(&mut self) {
        let Self(session, error, is_in_order) = self;
        let mut state = session.state.lock();
        state.close(error.clone());
        state.unconfirmed.decide_through(u64::MAX, Some(error));
        (state.askers, state.consumers) = Default::default();
        drop(state);
        session.context.sessions.remove(Arc::as_ptr(session).addr());
        session.end.update(|end| *end = Some((error.clone(), *is_in_order)));
    }
}

impl State {
    pub fn check_open(&self) -> Result<(), Error> {
        self.error.clone().map_or(Ok(()), Err)
    }

    pub fn publish(&mut self, write_record: impl FnOnce(&mut Vec<u8>)) -> Confirm {
        write_record(&mut self.records);
        if self.records.len() >= BATCH_BYTES {
            self.flush();
        }
        self.unconfirmed.push()
    }

    pub fn reply(&mut self, write_record: impl FnOnce(&mut Vec<u8>)) -> Confirm {
        let mut record = Vec::new();
        write_record(&mut record);
        self.publish_bytes += record.len();
        self.tell(Input::PublishesWithReplies(record));
        self.unconfirmed.push()
    }

    /// Sends what has no answer. On a closed channel there is nothing left to settle or cancel.
    pub fn tell(&mut self, input: Input) {
        if self.open.is_some() {
            self.end_run();
            match input {
                Input::Method(method) => Input::push_method(&mut self.inputs, method),
                input => self.inputs.push(input),
            }
        }
    }

    pub fn ask(&mut self, input: Input) -> Result<Answer, Error> {
        self.check_open()?;
        let (asker, answer) = oneshot::channel();
        self.askers.push_back(asker);
        self.tell(input);
        Ok(answer)
    }

    pub fn requeue(&mut self, tags: std::ops::Range<u64>) {
        tags.for_each(|tag| self.tell(Input::Method(Method::BasicNack { tag, multiple: false, requeue: true })));
    }

    fn end_run(&mut self) {
        if !self.records.is_empty() {
            self.publish_bytes += crate::replica::weight_of_publishes(&self.records);
            self.inputs.push(Input::Publishes(std::mem::take(&mut self.records)));
        }
    }

    pub fn flush(&mut self) {
        self.end_run();
        if let Some(line) = self.open.as_ref().filter(|_| !self.inputs.is_empty()) {
            let requested = self.inputs.len() * REQUEST_BYTES;
            line.send(std::mem::take(&mut self.inputs), requested, std::mem::take(&mut self.publish_bytes));
        }
    }

    fn close(&mut self, error: Error) {
        self.flush();
        self.open = None;
        self.error.get_or_insert(error);
    }

    fn take(&mut self, output: Output) {
        match output {
            Output::Method(Method::BasicAck { tag, .. }) => self.unconfirmed.decide_through(tag, None),
            Output::Method(Method::BasicNack { tag, .. }) => self.unconfirmed.decide_through(tag, Some(&Error::Full)),
            Output::Content(Method::BasicReturn { .. }, _) => self.unconfirmed.fail_next(Error::Unroutable),
            Output::Declined { fault, publishing: true } => self.unconfirmed.fail_next(Error::of(fault)),
            Output::Declined { fault, .. } => self.answer(Err(Error::of(fault))),
            Output::Method(Method::BasicCancel { consumer_tag, .. }) => drop(self.consumers.remove(&consumer_tag)),
            Output::Deliveries { consumer, first_tag, messages, credit } => {
                let tags = first_tag..first_tag + messages.len() as u64;
                let parcel = Parcel { first_tag, messages, credit };
                if self.consumers.get(&consumer).is_none_or(|consumer| consumer.send(parcel).is_err()) {
                    self.requeue(tags);
                }
            }
            reply => self.answer(Ok(reply)),
        }
    }

    fn answer(&mut self, answer: Result<Output, Error>) {
        let asker = self.askers.pop_front().expect("the channel answers only what it was asked");
        if let Err(Ok(Output::Content(Method::BasicGetOk { tag, .. }, _))) = asker.send(answer) {
            self.requeue(tag..tag + 1);
        }
    }
}
