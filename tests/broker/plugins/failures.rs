//! Plugins that panic, fail, hang and block.

use super::{broker_with, confirming, connect};
use crate::client::{Shorthand, refusal};
use crate::{embedded::drain, soon};
use lockstep::plugin::{Access, Context, Hooks, Login, Plugin, Publish, Result, Route};
use lockstep::{Broker, Error, Exchange};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use tokio::{sync::mpsc, time::Instant};

/// Does what a message or a user's name tells it to.
#[derive(Clone)]
struct Fragile {
    /// A hook that blocks its thread waits here.
    release: Arc<Barrier>,
}

impl Plugin for Fragile {
    const NAME: &str = "fragile";
    type Config = Self;

    fn hooks(hooks: &mut Hooks<Self>, _: &Self) {
        hooks
            .intercept(Self::publish)
            .authenticate(Self::login)
            .authorize(Self::access)
            .timeout(Duration::from_secs(1));
    }

    async fn start(_: Context, config: Self) -> Result<Self> {
        Ok(config)
    }
}

impl Fragile {
    async fn obey(&self, order: &[u8]) -> Result {
        match order {
            b"panic" => panic!("as it was told to"),
            b"fail" => return Err("as it was told to".into()),
            b"hang" => std::future::pending().await,
            b"block" => drop(self.release.wait()),
            _ => {}
        }
        Ok(())
    }

    async fn publish(&mut self, batch: &mut [Publish]) -> Result {
        self.obey(batch[0].body()).await
    }

    async fn login(&mut self, batch: &mut [Login]) -> Result {
        batch[0].accept();
        self.obey(batch[0].user().as_bytes()).await
    }

    async fn access(&mut self, batch: &mut [Access]) -> Result {
        self.obey(batch[0].routing_key().unwrap_or_default().as_bytes()).await
    }
}

/// The runtime has one thread, so a hook that blocked it would stop the test.
#[tokio::test]
async fn whatever_goes_wrong_in_a_hook_nothing_is_let_through_and_the_plugin_comes_back() {
    let release = Arc::new(Barrier::new(2));
    let (broker, handle) = broker_with::<Fragile>(Fragile { release: release.clone() }).await;
    let connection = connect(&broker, "ali:any").await.unwrap();
    let channel = confirming(&connection).await;
    for order in ["panic", "fail", "hang", "block"] {
        assert!(soon(channel.send("", "q", order).await).await.unwrap().is_nack());
        channel.fill("q", ["well again"]).await;
    }
    release.wait();
    for order in ["panic", "hang"] {
        let (code, reason) = refusal(connect(&broker, &format!("{order}:any")).await);
        assert!(code == 403 && reason.contains("the plugin 'fragile' failed, or did not answer in time"), "{reason}");
        connect(&broker, "ali:any").await.unwrap();
        assert!(soon(channel.send("", order, "").await).await.unwrap().is_nack());
        channel.fill("q", ["well again"]).await;
    }
    assert!(matches!(handle.publish("", "q", "panic").await.unwrap().await, Err(Error::Unavailable(_))));
    assert_eq!(drain(&handle, "q").await, ["well again"; 6]);
}

struct Stuck;

impl Plugin for Stuck {
    const NAME: &str = "stuck";
    type Config = ();

    fn hooks(hooks: &mut Hooks<Self>, (): &()) {
        hooks.exchange_type("x-stuck", Self::route).timeout(Duration::from_secs(3600));
    }

    async fn start(_: Context, (): ()) -> Result<Self> {
        Ok(Self)
    }
}

impl Stuck {
    async fn route(&mut self, _: &mut [Route]) -> Result {
        std::future::pending().await
    }
}

#[tokio::test]
async fn a_publisher_that_waits_for_a_plugin_is_held_back_alone() {
    let (broker, channel) = broker_with::<Stuck>(()).await;
    channel.declare_exchange(Exchange::of_kind("tar", "x-stuck")).await.unwrap();
    let (stuck, mut accepted) = (broker.channel().await.unwrap(), 0);
    for _ in 0..30 {
        let publish = futures_lite::future::poll_once(stuck.publish("tar", "", vec![0; 1 << 20]));
        accepted += usize::from(publish.await.is_some());
        soon(soon(channel.publish("", "q", "passes")).await.unwrap()).await.unwrap();
    }
    assert!((1..=8).contains(&accepted), "{accepted} MiB are waiting");
}

#[tokio::test]
async fn shutdown_keeps_the_acks_that_wait_behind_a_publish_which_a_plugin_never_answers() {
    let directory = tempfile::tempdir().unwrap();
    let builder = Broker::builder().data_dir(directory.path()).plugin::<Stuck>(());
    let broker = builder.clone().start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.declare_queue("q").await.unwrap();
    channel.declare_exchange(Exchange::of_kind("tar", "x-stuck")).await.unwrap();
    channel.publish("", "q", "acked").await.unwrap();
    let delivery = channel.get("q").await.unwrap().unwrap();
    channel.publish("tar", "", "").await.unwrap();
    delivery.ack();
    broker.shutdown().await;
    let broker = builder.start().await.unwrap();
    assert!(drain(&broker.channel().await.unwrap(), "q").await.is_empty());
}

/// Takes a message, and then its service fails.
struct Doomed;

impl Plugin for Doomed {
    const NAME: &str = "doomed";
    type Config = mpsc::UnboundedSender<(Instant, lockstep::Delivery)>;

    async fn start(context: Context, starts: Self::Config) -> Result<Self> {
        let channel = context.channel().await?;
        channel.declare_queue("q").await?;
        context.spawn(async move {
            let held = channel.consume("q").await?.next().await.ok_or("it was cancelled")??;
            let is_first = !held.is_redelivered();
            starts.send((Instant::now(), held))?;
            if is_first { Err("it cannot go on".into()) } else { panic!("it cannot go on") }
        });
        Ok(Self)
    }
}

#[tokio::test]
async fn a_failing_service_is_restarted_ever_more_slowly_and_what_it_held_goes_back() {
    let (sender, mut starts) = mpsc::unbounded_channel();
    let (_broker, channel) = broker_with::<Doomed>(sender).await;
    channel.publish("", "q", "held").await.unwrap();
    let mut seen = vec![soon(starts.recv()).await.unwrap()];
    for millis in [50, 100, 200, 400] {
        let start = soon(starts.recv()).await.unwrap();
        assert!(start.0 - seen.last().unwrap().0 >= Duration::from_millis(millis) && start.1.body() == "held");
        seen.push(start);
    }
}

struct Flusher(mpsc::UnboundedSender<&'static str>);

impl Plugin for Flusher {
    const NAME: &str = "flusher";
    type Config = mpsc::UnboundedSender<&'static str>;

    async fn start(_: Context, events: Self::Config) -> Result<Self> {
        events.send("started")?;
        Ok(Self(events))
    }

    async fn stop(self) -> Result {
        Ok(self.0.send("stopped")?)
    }
}

#[tokio::test]
async fn a_plugin_is_stopped_before_the_shutdown_ends() {
    let (sender, mut events) = mpsc::unbounded_channel();
    let (broker, _channel) = broker_with::<Flusher>(sender).await;
    assert_eq!(soon(events.recv()).await, Some("started"));
    broker.shutdown().await;
    assert_eq!(events.try_recv(), Ok("stopped"));
}
