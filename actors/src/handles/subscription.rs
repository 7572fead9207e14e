//! Delivers a queue's messages to an application's actor.

use super::{Channel, Consumer, Delivery, Opener, Subscribe};
use crate::runtime::spawn_task;
use crate::shared::content::Error;
use ractor::ActorRef;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// For so many node timeouts, the exclusive consumer that is in the way may be the subscription's own on a lost node.
const EXCLUSION_TIMEOUTS: u32 = 4;

/// An actor's subscription to a queue. The subscription goes on if this handle is dropped.
#[derive(Debug)]
pub struct Subscription {
    cancel: Option<oneshot::Sender<()>>,
    result: Option<Result<(), Error>>,
    end: oneshot::Receiver<Result<(), Error>>,
}

impl Subscription {
    /// Resolves when the actor has died or the broker has cancelled the consumer, and its messages are requeued.
    pub async fn ended(&mut self) -> Result<(), Error> {
        if self.result.is_none() {
            self.result = (&mut self.end).await.ok().or(Some(Err(Error::Closed("the broker has stopped".into()))));
        }
        self.result.clone().expect("it has just been set")
    }

    /// Ends the subscription, and requeues what the actor has not settled.
    pub async fn cancel(mut self) -> Result<(), Error> {
        let _ = self.cancel.take().map(|cancel| cancel.send(()));
        self.ended().await
    }
}

impl Opener {
    pub async fn subscribe<M: ractor::Message>(
        &self,
        mut subscribe: Subscribe,
        actor: ActorRef<M>,
        wrap: impl Fn(Delivery) -> M + Send + Sync + 'static,
    ) -> Result<Subscription, Error> {
        let (opener, mut current) = (self.clone(), self.consume(&subscribe).await?);
        let ((cancel, cancelled), (ended, end)) = (oneshot::channel(), oneshot::channel());
        spawn_task(&self.root, async move {
            let (is_stream, began_before) = (current.1.began_before.is_some(), current.1.began_before);
            if let Some(next) = began_before {
                subscribe.fix_next(next);
            }
            let forward = async {
                loop {
                    match current.1.next().await {
                        Some(Ok(delivery)) => {
                            delivery
                                .offset()
                                .filter(|_| is_stream)
                                .into_iter()
                                .for_each(|it| subscribe.go_on_after(it));
                            // An actor that is stopping refuses the delivery, and would be offered it again at once.
                            if actor.cast(wrap(delivery)).is_err() {
                                std::future::pending::<()>().await;
                            }
                        }
                        // The replica has restarted, which the actor need not know.
                        Some(Err(_)) => current = opener.consume_again(&subscribe).await?,
                        None => return Ok(()),
                    }
                }
            };
            let result = tokio::select! {
                biased;
                _ = actor.wait(None) => Ok(()),
                Ok(()) = cancelled => Ok(()),
                result = forward => result,
            };
            // The subscription has its own channel, so closing it requeues even deliveries that outlive the actor.
            let closed = current.0.close().await;
            let _ = ended.send(result.and(closed));
        });
        Ok(Subscription { cancel: Some(cancel), result: None, end })
    }

    /// Keeps trying through a failover, unless the broker stops.
    async fn consume_again(&self, subscribe: &Subscribe) -> Result<(Channel, Consumer), Error> {
        let mut first_refusal = None;
        loop {
            let patience = EXCLUSION_TIMEOUTS * self.context.settings.node_timeout;
            match self.consume(subscribe).await {
                Err(Error::Closed(_) | Error::Unavailable(_)) => {}
                Err(Error::Forbidden(_)) if first_refusal.get_or_insert_with(Instant::now).elapsed() < patience => {}
                other => {
                    return other.inspect_err(|error| tracing::warn!("an actor's subscription has ended: {error}"));
                }
            }
            self.unless_stopped(async { Ok(()) }).await?;
            sleep(RETRY_DELAY).await;
        }
    }

    async fn consume(&self, subscribe: &Subscribe) -> Result<(Channel, Consumer), Error> {
        let channel = self.channel().await?;
        let consumer = Consumer::start(&channel, subscribe).await?;
        Ok((channel, consumer))
    }
}
