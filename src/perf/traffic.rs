//! The pace of a run, and the producers and consumers that use AMQP 0-9-1.

use super::options::{PerfOptions, STAMP_BYTES};
use super::tally::Tally;
use crate::client::{Client, Error, Received};
use lockstep_protocol::Name;
use lockstep_protocol::message::{Properties, Property};
use lockstep_protocol::wire::amqp091::{ContentHeader, Method};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// Encoding pauses once this much is waiting for the socket.
const UNWRITTEN_BYTES_MAX: usize = 256 << 10;

pub(super) struct Run {
    pub options: PerfOptions,
    pub queue: String,
    /// Tells this run's messages from others', whose times mean nothing here.
    pub tag: [u8; 4],
    pub start: Instant,
    /// The counts since the last line was reported.
    pub tally: Mutex<Tally>,
    /// Why the broker has blocked a publisher, until that has been reported.
    pub blocked_by: Mutex<Option<Name>>,
    pub stops_producers: watch::Sender<bool>,
    pub stops_consumers: watch::Sender<bool>,
}

impl Run {
    pub fn micros(&self) -> u64 {
        self.start.elapsed().as_micros() as u64
    }

    /// A body that lacks only its time.
    pub fn body(&self) -> Vec<u8> {
        let mut body = vec![b'.'; self.options.size as usize];
        body[..4].copy_from_slice(&self.tag);
        body
    }

    /// When a body was due, if it is of this run.
    pub fn due_of(&self, body: &[u8]) -> Option<u64> {
        body.strip_prefix(&self.tag)?.first_chunk().copied().map(u64::from_be_bytes)
    }
}

/// When a producer may send.
pub(super) struct Pace<'a> {
    run: &'a Run,
    stop: watch::Receiver<bool>,
    pub sent: u64,
    /// The time and the count when the producer last woke.
    now: u64,
    sent_before: u64,
    is_stopped: bool,
    /// Since when the broker has held it up, if it does.
    busy_since: Option<u64>,
}

impl<'a> Pace<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self {
            run,
            stop: run.stops_producers.subscribe(),
            sent: 0,
            now: 0,
            sent_before: 0,
            is_stopped: false,
            busy_since: None,
        }
    }

    pub fn wake(&mut self) {
        (self.now, self.sent_before, self.is_stopped) = (self.run.micros(), self.sent, *self.stop.borrow_and_update());
        self.busy_since.get_or_insert(self.now);
    }

    fn due(&self) -> u64 {
        self.run.options.rate.map_or(self.now, |rate| (self.sent as f64 * 1e6 / rate) as u64)
    }

    fn is_done(&self) -> bool {
        self.is_stopped || self.run.options.pmessages == Some(self.sent)
    }

    /// How many messages may be sent now.
    pub fn room(&self, unwritten: usize, unconfirmed: usize) -> usize {
        let options = &self.run.options;
        let due = options.rate.map(|rate| ((self.now as f64 * rate / 1e6) as u64 + 1).saturating_sub(self.sent));
        let window = options.confirm.map(|window| u64::from(window).saturating_sub(unconfirmed as u64));
        let is_held = (self.is_stopped || unwritten >= UNWRITTEN_BYTES_MAX).then_some(0);
        let limits = [due, window, is_held, options.pmessages.map(|all| all - self.sent)];
        limits.into_iter().flatten().min().unwrap_or(u64::MAX) as usize
    }

    /// Counts a message, and returns its time. A wait for the broker counts as latency, and a timer's lateness does not.
    pub fn send(&mut self) -> u64 {
        let stamp = self.due().max(self.busy_since.unwrap_or(0));
        self.sent += 1;
        stamp
    }

    /// Ends a round of sending, and returns whether the producer has finished.
    pub fn pause(&mut self, unconfirmed: usize) -> bool {
        self.run.tally.lock().sent += self.sent - self.sent_before;
        if self.due() > self.now && self.run.options.confirm.is_none_or(|window| unconfirmed < window as usize) {
            self.busy_since = None;
        }
        self.is_done() && unconfirmed == 0
    }

    /// Waits until the next message is due, or the producer is told to stop.
    pub async fn is_due(&mut self) {
        let (due, is_early) = (self.run.start + Duration::from_micros(self.due()), self.due() >= self.now);
        let is_timed = self.run.options.rate.is_some() && is_early && !self.is_done();
        tokio::select! {
            _ = self.stop.changed() => {}
            () = sleep_until(due), if is_timed => {}
        }
    }
}

pub(super) async fn produce(mut client: Client, run: Arc<Run>) -> Result<(), Error> {
    let (options, mut pace) = (&run.options, Pace::new(&run));
    let (exchange, routing_key) = ("".into(), run.queue.as_str().into());
    let publish = Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false };
    let mode = [if options.flag.is_some() || options.quorum_queue || options.stream_queue { 2 } else { 1 }];
    let properties = Properties::default().with(Property::DeliveryMode, Some(&mode)).to_bytes();
    let (mut body, mut unconfirmed) = (run.body(), BTreeMap::new());
    loop {
        pace.wake();
        while pace.room(client.unwritten(), unconfirmed.len()) > 0 {
            let stamp = pace.send();
            body[4..STAMP_BYTES].copy_from_slice(&stamp.to_be_bytes());
            client.publish(&publish, &properties, &body)?;
            unconfirmed.extend(options.confirm.map(|_| (pace.sent, stamp)));
        }
        if pace.pause(unconfirmed.len()) {
            return Ok(client.close().await?);
        }
        tokio::select! {
            result = client.transfer(true) => result?,
            () = pace.is_due() => {}
        }
        let (now, mut tally) = (run.micros(), run.tally.lock());
        while let Some(received) = client.receive()? {
            let (tag, multiple, is_taken) = match received {
                Received::Method(Method::BasicAck { tag, multiple }) => (tag, multiple, true),
                Received::Method(Method::BasicNack { tag, multiple, .. }) => (tag, multiple, false),
                _ => continue,
            };
            for (_, due) in unconfirmed.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
                *if is_taken { &mut tally.confirmed } else { &mut tally.nacked } += 1;
                tally.confirm_latency += now.saturating_sub(due);
            }
        }
        if let Some(reason) = client.blocked_by.take() {
            *run.blocked_by.lock() = Some(reason);
        }
    }
}

pub(super) async fn consume(mut client: Client, run: Arc<Run>) -> Result<(), Error> {
    let mut stop = run.stops_consumers.subscribe();
    let (mut tag, mut missing, mut due, mut is_first_frame) = (0, 0, None, false);
    while !*stop.borrow_and_update() {
        {
            let (now, mut tally) = (run.micros(), run.tally.lock());
            while let Some(received) = client.receive()? {
                match received {
                    Received::Method(Method::BasicDeliver { tag: next, .. }) => {
                        (tag, due, is_first_frame) = (next, None, true);
                        continue;
                    }
                    Received::Method(_) | Received::Whole { .. } => continue,
                    Received::Header(header) => missing = ContentHeader::parse(header)?.body_len,
                    Received::Body(body) => {
                        if std::mem::take(&mut is_first_frame) {
                            due = run.due_of(body);
                        }
                        missing = missing.saturating_sub(body.len() as u64);
                    }
                }
                if missing == 0 {
                    tally.received += 1;
                    if let Some(due) = due {
                        tally.delivery_latency += now.saturating_sub(due);
                    }
                    if !run.options.autoack {
                        client.send(&Method::BasicAck { tag, multiple: false });
                    }
                }
            }
        }
        tokio::select! {
            result = client.transfer(true) => result?,
            _ = stop.changed() => {}
        }
    }
    Ok(client.close().await?)
}
