//! Passing messages on, and acknowledging them at the source once the destination has confirmed them.
//!
//! Everything is counted in the source's numbers: a feed's sequence numbers, or else delivery tags.

use super::arrival::Arrival;
use super::ends::{At, Ending, Side, SideError, unexpected, unexpected_content};
use super::intake::Binder;
use super::link::Link;
use super::outlet::{Delivery, Drain, Outlet, Start};
use super::plan::Kind;
use super::prefetch::Consumer;
use super::rewrite::Rewriter;
use super::status::State;
use crate::client::{Client, Failure, Received};
use lockstep_protocol::log::EventReader;
use lockstep_protocol::wire::amqp091::Method;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;
use tokio::time::{MissedTickBehavior, interval, timeout};

const LAG_INTERVAL: Duration = Duration::from_secs(1);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

type DemandWatch = Pin<Box<dyn Future<Output = Result<(), crate::Error>> + Send>>;

pub(super) struct Relay<'a> {
    link: &'a mut Link,
    source: Client,
    outlet: Outlet<'a>,
    binder: Option<Binder<'a>>,
    /// The consumer at a plain source. `None` if the source is a feed.
    consumer: Option<Consumer>,
    drain: Drain,
    is_flowing: bool,
    events: EventReader,
    delivery: Option<Arrival>,
    acknowledged: u64,
    /// The source's answer was that nothing is waiting, and nothing has come since.
    is_lag_settled: bool,
    is_lag_asked: bool,
}

impl<'a> Relay<'a> {
    pub fn new(
        link: &'a mut Link,
        [source, client]: [Client; 2],
        start: Start,
        rewriter: Rewriter<'a>,
        binder: Option<Binder<'a>>,
    ) -> Self {
        let outlet = Outlet::new(client, rewriter, &link.plan.target, &start);
        let Start { is_feed, is_flowing, acknowledged, last, drain, .. } = start;
        let consumer = (!is_feed).then(|| Consumer::new(last.clamp(1, link.plan.pace.prefetch.into()) as u16));
        Self {
            link,
            source,
            outlet,
            binder,
            consumer,
            drain,
            is_flowing,
            acknowledged,
            events: EventReader::default(),
            delivery: None,
            is_lag_settled: false,
            is_lag_asked: false,
        }
    }

    pub async fn run(mut self) -> Result<Ending, SideError> {
        if self.drain == Drain::Confirming {
            self.source.send(&Method::BasicGet { queue: self.link.plan.source.queue.name.clone(), no_ack: false });
        }
        let mut ending = match self.relay().await {
            // A queue with a single active consumer refuses every get, so its two counts of 0 have to be enough.
            Err(SideError { failure: Failure::ChannelClosed { code: 405, .. }, side: Side::Source })
                if self.drain == Drain::Confirming =>
            {
                Ok(Ending::Finished)
            }
            ending => ending,
        };
        // The source stays connected: giving messages back at each try would use up their delivery limit there.
        while let Err(error @ SideError { side: Side::Destination, .. }) = &ending
            && self.consumer.is_some()
        {
            self.acknowledge(true);
            self.source.beside(self.link.wait_after(error)).await;
            ending = match self.source.beside(self.link.reopen_destination()).await {
                _ if self.link.is_superseded() => Ok(Ending::Superseded),
                Ok(client) => {
                    self.outlet.start_over(client);
                    self.relay().await
                }
                Err(error) => Err(error),
            };
        }
        if ending.as_ref().is_err_and(|error| error.side == Side::Source) {
            return ending;
        }
        // Confirmed messages are acknowledged before closing, so that they are not sent again.
        self.acknowledge(true);
        let (closed, _) = tokio::join!(biased; timeout(CLOSE_TIMEOUT, self.source.close()), timeout(CLOSE_TIMEOUT, self.outlet.client.close()));
        match (ending, closed) {
            (Ok(Ending::Finished), Ok(Err(failure))) => Err(failure).at(Side::Source),
            (ending, _) => ending,
        }
    }

    async fn relay(&mut self) -> Result<Ending, SideError> {
        let mut lag_timer = interval(LAG_INTERVAL);
        lag_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut demand, mut is_superseded) = (self.follow_demand().await?, self.follow_job());
        loop {
            if !is_superseded {
                self.take_from_source().at(Side::Source)?;
            }
            self.fit_prefetch();
            let before = self.outlet.confirmed;
            self.outlet.take_confirms().at(Side::Destination)?;
            self.outlet.send_waiting().at(Side::Source)?;
            // The acks make room for more, so the demand has to be checked first.
            if self.outlet.confirmed > before && self.is_flowing && demand.is_some() {
                demand = self.follow_demand().await?;
            }
            let is_drained = self.outlet.confirmed >= self.outlet.received.last().min(self.outlet.last);
            self.acknowledge(is_drained);
            if self.acknowledged >= self.outlet.last || self.drain == Drain::Confirmed {
                return Ok(Ending::Finished);
            } else if is_superseded && is_drained {
                return Ok(Ending::Superseded);
            }
            let may_read = !is_superseded && (self.consumer.is_some() || self.outlet.has_room());
            tokio::select! {
                biased;
                _ = self.link.jobs.changed(), if !is_superseded => is_superseded = self.follow_job(),
                _ = lag_timer.tick() => match self.drain {
                    Drain::Consuming if self.is_lag_settled => return Ok(Ending::Idle),
                    _ => self.ask_for_lag(),
                },
                Some(changed) = async { Some(demand.as_mut()?.await) } => {
                    changed.at(Side::Destination)?;
                    demand = self.follow_demand().await?;
                }
                moved = transfer(&mut self.source, may_read, &mut self.outlet.client) => moved?,
            }
        }
    }

    /// Applies any change of bindings, and returns whether the plan has been superseded.
    fn follow_job(&mut self) -> bool {
        let job = self.link.jobs.borrow().clone().filter(|job| job.plan == self.link.plan);
        if let Some((binder, job)) = self.binder.as_mut().zip(job.as_ref()) {
            binder.update(&mut self.source, &job.bindings);
        }
        job.is_none()
    }

    /// Lets a federated queue pull only while it has idle consumers. Returns a future for the next change of that.
    async fn follow_demand(&mut self) -> Result<Option<DemandWatch>, SideError> {
        let (Kind::FederatedQueue, Some((queue, _))) = (self.link.plan.id.kind, &self.link.plan.id.subject) else {
            self.set_flow(self.drain != Drain::Confirming);
            return Ok(None);
        };
        let (context, queue) = (self.link.context.clone(), queue.to_text());
        let has_demand = context.has_demand(&queue).await.at(Side::Destination)?;
        self.set_flow(has_demand);
        Ok(Some(Box::pin(async move { context.demand_changed(&queue, has_demand).await })))
    }

    fn set_flow(&mut self, active: bool) {
        if std::mem::replace(&mut self.is_flowing, active) == active {
            return;
        }
        match (&mut self.consumer, active) {
            (None, _) => self.source.send(&Method::FeedFlow { active }),
            (Some(consumer), false) => self.source.send(&consumer.cancellation()),
            (Some(consumer), true) => {
                consumer.start(&mut self.source, &self.link.plan.source, self.outlet.received.last())
            }
        }
    }

    fn fit_prefetch(&mut self) {
        let received = self.outlet.received.last();
        if let Some(consumer) = &mut self.consumer
            && self.is_flowing
            && consumer.is_replaceable(self.acknowledged, received)
            && let Some(bytes) = self.outlet.message_bytes(consumer.prefetch.into())
        {
            consumer.fit(&mut self.source, &self.link.plan.source, received, bytes);
        }
    }

    fn take_from_source(&mut self) -> Result<(), Failure> {
        while let Some(received) = self.source.receive()? {
            let lag = match (received, &mut self.delivery) {
                (Received::Method(Method::FeedEvents { bytes }), None) => {
                    self.events.feed(bytes);
                    while let Some((number, event)) = self.events.take()? {
                        self.outlet.take_event(number, &event)?;
                    }
                    None
                }
                (Received::Method(Method::BasicGetEmpty), None) if self.drain == Drain::Confirming => {
                    self.drain = Drain::Confirmed;
                    Some(0)
                }
                (
                    Received::Method(
                        Method::BasicDeliver { tag, exchange, routing_key, .. }
                        | Method::BasicGetOk { tag, exchange, routing_key, .. },
                    ),
                    None,
                ) => {
                    self.delivery = Some(Arrival::new(tag, exchange, routing_key));
                    None
                }
                (Received::Header(header), Some(arrival)) => arrival.take_header(header).and(Ok(None))?,
                (Received::Body(part), Some(arrival)) => arrival.take_body(part).and(Ok(None))?,
                (Received::Whole { tag, stored }, None) => {
                    self.outlet.take_delivery(Delivery { tag, stored }).and(Ok(None))?
                }
                (
                    Received::Method(Method::BasicConsumeOk { .. } | Method::BasicCancelOk { .. } | Method::BasicQosOk),
                    None,
                ) => None,
                (Received::Method(Method::FeedCountOk { unacknowledged }), None) => Some(unacknowledged),
                (Received::Method(Method::QueueDeclareOk { messages, .. }), None) => {
                    Some(u64::from(messages) + self.outlet.received.last() - self.acknowledged)
                }
                (Received::Method(method), _) => return Err(unexpected(&method)),
                _ => return Err(unexpected_content()),
            };
            (self.is_lag_settled, self.is_lag_asked) = (lag == Some(0), self.is_lag_asked && lag.is_none());
            if let Some(lag) = lag {
                self.link.status.lock().lag = Some(lag);
            }
            if let Some(arrival) = self.delivery.take_if(|arrival| arrival.is_whole()) {
                self.outlet.take_delivery(arrival.finish()?)?;
                if self.drain == Drain::Confirming {
                    self.drain = Drain::Consuming;
                    self.set_flow(true);
                }
            }
        }
        self.outlet.frame_events();
        Ok(())
    }

    /// Acknowledges whole batches, and with `all` the remainder too, so that none is left waiting for more to come.
    fn acknowledge(&mut self, all: bool) {
        let (safe, before) = (self.outlet.confirmed.min(self.outlet.received.last()), self.acknowledged);
        let pace = self.link.plan.pace;
        let lowered = self.consumer.as_ref().map(|it| it.prefetch).filter(|prefetch| *prefetch < pace.prefetch);
        let batch = lowered.map_or(pace.ack_batch, |prefetch| pace.ack_batch.min(prefetch.div_ceil(2).into()));
        while safe >= self.acknowledged + batch || all && safe > self.acknowledged {
            self.acknowledged = safe.min(self.acknowledged + batch);
            self.source.send(&match self.consumer {
                None => Method::FeedAck { through: self.acknowledged },
                Some(_) => Method::BasicAck { tag: self.acknowledged, multiple: true },
            });
        }
        let count = self.acknowledged - before;
        self.link.quota_left = self.link.quota_left.map(|left| left.saturating_sub(count));
        let mut status = self.link.status.lock();
        status.forwarded += count;
        status.state = if self.outlet.client.blocked_by.is_some() { State::Blocked } else { State::Running };
    }

    /// Asks the source how much is waiting. That is a write to a Lockstep source's log, so an idle link does not ask.
    /// AMQP 1.0 has no way to ask.
    fn ask_for_lag(&mut self) {
        if !self.is_lag_settled && self.is_flowing && !self.is_lag_asked && !self.source.speaks_amqp10() {
            self.is_lag_asked = true;
            self.source.send(&match self.consumer {
                None => Method::FeedCount,
                Some(_) => self.link.plan.source.queue.declaration(true),
            });
        }
    }
}

/// Polls both connections, so that neither starves the other. Safe to cancel.
async fn transfer(source: &mut Client, may_read: bool, destination: &mut Client) -> Result<(), SideError> {
    std::future::poll_fn(|context| {
        let to = destination.poll_transfer(context, true).map(|moved| moved.at(Side::Destination))?;
        let from = source.poll_transfer(context, may_read).map(|moved| moved.at(Side::Source))?;
        if to.is_ready() || from.is_ready() { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}
