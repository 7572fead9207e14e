//! Following events.

use super::{broker_with, connect};
use crate::soon;
use lockstep::plugin::{Context, Event, EventKind, Hooks, Plugin, Result};
use lockstep::{Exchange, Queue};
use std::time::Duration;
use tokio::sync::mpsc;

struct Relay(mpsc::Sender<Event>);

impl Plugin for Relay {
    const NAME: &str = "relay";
    type Config = mpsc::Sender<Event>;

    fn hooks(hooks: &mut Hooks<Self>, _: &Self::Config) {
        hooks.events(Self::pass_on).timeout(Duration::from_secs(600));
    }

    async fn start(_: Context, sender: Self::Config) -> Result<Self> {
        Ok(Self(sender))
    }
}

impl Relay {
    async fn pass_on(&mut self, events: &mut [Event]) -> Result {
        for event in events {
            self.0.send(event.clone()).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn events_come_in_order_and_only_for_what_changed() {
    let (sender, mut events) = mpsc::channel(100);
    let (broker, channel) = broker_with::<Relay>(sender).await;
    channel.declare_exchange(Exchange::topic("x").auto_delete()).await.unwrap();
    for key in ["a", "a", "b"] {
        channel.declare_queue("q").await.unwrap();
        channel.bind("q", "x", key).await.unwrap();
    }
    channel.unbind("q", "x", "a").await.unwrap();
    channel.delete_queue("q").await.unwrap();
    connect(&broker, "guest:guest").await.unwrap().close(200, "".into()).await.unwrap();
    for expected in [
        r#"LeaderChanged { leader: Some("lockstep"), term: 1 }"#,
        r#"QueueDeclared { name: "q" }"#,
        r#"ExchangeDeclared { name: "x", kind: "topic" }"#,
        r#"Bound { source: "x", destination: Queue("q"), key: "a" }"#,
        r#"Bound { source: "x", destination: Queue("q"), key: "b" }"#,
        r#"Unbound { source: "x", destination: Queue("q"), key: "a" }"#,
        r#"QueueDeleted { name: "q" }"#,
        r#"ExchangeDeleted { name: "x" }"#,
        r#"ConnectionOpened { user: "guest", remote: 127.0.0.1:"#,
        r#"ConnectionClosed { user: "guest", remote: 127.0.0.1:"#,
    ] {
        let event = soon(events.recv()).await.unwrap();
        assert!(format!("{:?}", event.kind).starts_with(expected), "{event:?} is not {expected}");
        assert_eq!(event.virtual_host.as_deref(), Some("/"));
    }
}

#[tokio::test]
async fn a_follower_that_falls_behind_holds_nothing_up_and_is_told_how_much_it_missed() {
    const QUEUES: u64 = 68_000;
    let (sender, mut events) = mpsc::channel(1);
    let (_broker, channel) = broker_with::<Relay>(sender).await;
    for number in 0..QUEUES {
        futures_lite::future::poll_once(channel.declare_queue(Queue::named(number.to_string()))).await;
    }
    soon(channel.stats("q")).await.unwrap();
    let mut declared = 0;
    let missed = loop {
        match soon(events.recv()).await.unwrap().kind {
            EventKind::QueueDeclared { name, .. } if name != "q" => declared += 1,
            EventKind::Missed { count, .. } => break count.unwrap(),
            _ => {}
        }
    };
    assert_eq!(declared + missed, QUEUES);
}
