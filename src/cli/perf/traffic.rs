//! The producers and the consumers.

use super::PerfOptions;
use super::tally::Tally;
use crate::cli::CliError;
use crate::client::{Client, Received};
use lockstep_protocol::message::{Properties, Property};
use lockstep_protocol::wire::amqp091::{ContentHeader, Method};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// A body begins with the run's tag and the time at which it was due.
pub(super) const STAMP_BYTES: usize = 12;

/// Encoding pauses once this much is waiting for the socket.
const UNWRITTEN_BYTES_MAX: usize = 256 << 10;

pub(super) struct Run {
    pub options: PerfOptions,
    pub queue: String,
    /// Tells this run's messages from others', whose times mean nothing here.
    pub tag: [u8; 4],
    pub start: Instant,
    /// The counts since the last line was printed.
    pub tally: Mutex<Tally>,
    pub stops_producers: watch::Sender<bool>,
    pub stops_consumers: watch::Sender<bool>,
}

impl Run {
    fn micros(&self) -> u64 {
        self.start.elapsed().as_micros() as u64
    }
}

pub(super) async fn produce(mut client: Client, run: Arc<Run>) -> Result<(), CliError> {
    let (options, mut stop) = (&run.options, run.stops_producers.subscribe());
    let (exchange, routing_key) = ("".into(), run.queue.as_str().into());
    let publish = Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false };
    let mode = [if options.flag.is_some() || options.quorum_queue { 2 } else { 1 }];
    let properties = Properties::default().with(Property::DeliveryMode, Some(&mode)).to_bytes();
    let (mut body, mut sent, mut unconfirmed) = (vec![b'.'; options.size as usize], 0, BTreeMap::new());
    body[..4].copy_from_slice(&run.tag);
    let (mut awake_since, mut was_idle) = (0, true);
    loop {
        let (now, before, is_stopped) = (run.micros(), sent, *stop.borrow_and_update());
        awake_since = if was_idle { now } else { awake_since };
        let is_done = |sent| is_stopped || options.pmessages == Some(sent);
        let due = |sent: u64| options.rate.map_or(now, |rate| (sent as f64 * 1e6 / rate) as u64);
        while !is_done(sent)
            && due(sent) <= now
            && client.unwritten() < UNWRITTEN_BYTES_MAX
            && options.confirm.is_none_or(|window| unconfirmed.len() < window as usize)
        {
            // The time for which the broker held a message up counts as latency. A timer's lateness does not.
            let stamp = due(sent).max(awake_since);
            body[4..STAMP_BYTES].copy_from_slice(&stamp.to_be_bytes());
            client.publish(&publish, &properties, &body)?;
            unconfirmed.extend(options.confirm.map(|_| (sent + 1, stamp)));
            sent += 1;
        }
        run.tally.lock().sent += sent - before;
        was_idle = due(sent) > now && options.confirm.is_none_or(|window| unconfirmed.len() < window as usize);
        if is_done(sent) && unconfirmed.is_empty() {
            return Ok(client.close().await?);
        }
        tokio::select! {
            result = client.transfer(true) => result?,
            _ = stop.changed() => {}
            () = sleep_until(run.start + Duration::from_micros(due(sent))), if due(sent) > now && !is_done(sent) => {}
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
            eprintln!("the broker has blocked a publisher: {reason}");
        }
    }
}

pub(super) async fn consume(mut client: Client, run: Arc<Run>) -> Result<(), CliError> {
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
                    Received::Method(_) => continue,
                    Received::Header(header) => missing = ContentHeader::parse(header)?.body_len,
                    Received::Body(body) => {
                        if std::mem::take(&mut is_first_frame) {
                            let stamp = body.strip_prefix(&run.tag).and_then(<[u8]>::first_chunk);
                            due = stamp.copied().map(u64::from_be_bytes);
                        }
                        missing = missing.saturating_sub(body.len() as u64);
                    }
                }
                if missing == 0 {
                    tally.received += 1;
                    due.into_iter().for_each(|due| tally.delivery_latency += now.saturating_sub(due));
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
