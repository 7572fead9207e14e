//! How an application's tests use a broker: each starts its own, and skips time in place of waiting.

use lockstep::{Broker, Queue};
use std::time::{Duration, Instant};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let began = Instant::now();
    // `Broker::throwaway()` also listens on a free port, for an application that uses an AMQP client.
    let broker = Broker::builder().start().await?;
    println!("the broker started in {:.1?}", began.elapsed());

    // An offer that nobody takes within a day goes to the queue "lapsed".
    let channel = broker.channel().await?;
    let offers = Queue::named("offers")
        .with_argument("x-message-ttl", 86_400_000)
        .with_argument("x-dead-letter-exchange", "")
        .with_argument("x-dead-letter-routing-key", "lapsed");
    channel.declare_queue(offers).await?;
    channel.declare_queue("lapsed").await?;
    channel.publish("", "offers", "10% off").await?.await?;

    broker.advance_clock(Duration::from_hours(23)).await?;
    assert_eq!(channel.stats("offers").await?.ready, 1);

    broker.advance_clock(Duration::from_hours(1)).await?;
    assert_eq!(channel.stats("offers").await?.ready, 0);
    assert_eq!(channel.get("lapsed").await?.ok_or("the offer has not lapsed")?.body(), "10% off");

    broker.shutdown().await;
    println!("a day passed in {:.1?}", began.elapsed());
    Ok(())
}
