//! A plugin that intercepts publishes, is an exchange type, follows events, and runs one service in the cluster.

use lockstep::plugin::{Context, Event, EventKind, Hooks, Plugin, Publish, Result, Route};
use lockstep::{Broker, Channel, Error, Exchange};

#[derive(Clone)]
struct Limits {
    body_bytes_max: usize,
}

struct Post {
    limits: Limits,
    channel: Channel,
}

impl Plugin for Post {
    const NAME: &str = "post";
    type Config = Limits;

    fn hooks(hooks: &mut Hooks<Self>, _: &Limits) {
        hooks.intercept(Self::weigh).exchange_type("x-by-size", Self::sort).events(Self::record);
    }

    async fn start(context: Context, limits: Limits) -> Result<Self> {
        let channel = context.channel().await?;
        channel.declare_queue("journal").await?;
        channel.declare_queue("notices").await?;
        // However many nodes have this plugin, it runs on one of them.
        context.spawn_singleton("postmaster", async |lease| {
            lease.channel().publish("", "notices", format!("open, in epoch {}", lease.epoch())).await?.await?;
            Ok(())
        });
        Ok(Self { limits, channel })
    }
}

impl Post {
    async fn weigh(&mut self, batch: &mut [Publish]) -> Result {
        for publish in batch {
            match publish.body().len() {
                bytes if bytes > self.limits.body_bytes_max => publish.refuse("it is too heavy"),
                bytes => publish.change(|message| message.with_header("weight", bytes as u32)),
            }
        }
        Ok(())
    }

    /// A binding's key is the most that its queue takes, and the tightest fit gets the message.
    async fn sort(&mut self, batch: &mut [Route]) -> Result {
        for route in batch {
            let exchange = route.exchange_info();
            let sizes = exchange.bindings.iter().filter_map(|it| Some((it.key.parse::<usize>().ok()?, &it.queue)));
            if let Some((_, queue)) = sizes.filter(|(size, _)| *size >= route.body().len()).min() {
                route.send_to(queue);
            }
        }
        Ok(())
    }

    async fn record(&mut self, events: &mut [Event]) -> Result {
        for event in events {
            if let EventKind::ExchangeDeclared { name, kind, .. } = &event.kind {
                self.channel.publish("", "journal", format!("{name} is an {kind} exchange")).await?;
            }
        }
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let broker = Broker::builder().plugin::<Post>(Limits { body_bytes_max: 100 }).start().await?;
    let channel = broker.channel().await?;
    channel.declare_exchange(Exchange::of_kind("counter", "x-by-size")).await?;
    for (queue, size) in [("letters", "10"), ("parcels", "100")] {
        channel.declare_queue(queue).await?;
        channel.bind(queue, "counter", size).await?;
    }

    for (queue, weight) in [("letters", 5), ("parcels", 50)] {
        channel.publish("counter", "", vec![0; weight as usize]).await?.await?;
        let item = channel.get(queue).await?.ok_or("it went elsewhere")?;
        assert_eq!(item.header("weight"), Some(weight.into()));
        item.ack();
    }
    let refused = channel.publish("counter", "", vec![0; 500]).await?.await;
    assert!(matches!(refused, Err(Error::Forbidden(reason)) if reason.ends_with("it is too heavy")));

    for (queue, expected) in [("journal", "counter is an x-by-size exchange"), ("notices", "open, in epoch 1")] {
        let entry = channel.consume(queue).await?.next().await.ok_or("the queue was deleted")??;
        assert_eq!(entry.body(), expected);
    }
    broker.shutdown().await;
    println!("the post was weighed, sorted and recorded");
    Ok(())
}
