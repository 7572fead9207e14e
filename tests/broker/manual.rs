//! The manual's Rust examples. `tests/python/test_manual.py` checks that the pages have them as they are here.

use crate::soon;
use lockstep::{Broker, Channel, Error, Message, Queue, Subscribe};

mod first_program {
    use lockstep::{Broker, Message};

    #[tokio::main(flavor = "current_thread")]
    async fn main() -> Result<(), Box<dyn std::error::Error>> {
        let broker = Broker::builder().start().await?;
        let channel = broker.channel().await?;
        channel.declare_queue("jobs").await?;
        let confirm = channel.publish("", "jobs", Message::new("hello")).await?;
        confirm.await?;
        channel.get("jobs").await?.ok_or("there is no job")?.ack();
        broker.shutdown().await;
        Ok(())
    }

    #[test]
    fn passes_a_message() {
        main().unwrap();
    }
}

async fn work(channel: Channel) -> Result<(), Error> {
    channel.declare_queue(Queue::named("jobs").with_argument("x-message-ttl", 60_000)).await?;

    let confirm = channel.publish("", "jobs", Message::new("work").with_priority(3)).await?;
    confirm.await?;

    let mut jobs = channel.consume(Subscribe::to("jobs").with_prefetch(100)).await?;
    while let Some(job) = jobs.next().await {
        let job = job?;
        let mut transaction = channel.transaction();
        transaction.publish("", "results", job.body().clone())?;
        transaction.ack(job)?;
        transaction.commit().await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_worker_turns_a_job_into_a_result() {
    let broker = Broker::builder().start().await.unwrap();
    let channel = broker.channel().await.unwrap();
    channel.declare_queue("results").await.unwrap();
    let mut results = channel.consume("results").await.unwrap();
    tokio::select! {
        ended = work(broker.channel().await.unwrap()) => panic!("the worker ended with {ended:?}"),
        result = soon(results.next()) => assert_eq!(result.unwrap().unwrap().body(), "work"),
    }
}

#[tokio::test]
async fn the_first_plugin_stamps_a_message() -> Result<(), Box<dyn std::error::Error>> {
    use lockstep::plugin::{Context, Hooks, Plugin, Publish, Result};

    struct Stamp {
        region: String,
    }

    impl Plugin for Stamp {
        const NAME: &str = "stamp";
        type Config = String;

        fn hooks(hooks: &mut Hooks<Self>, _: &String) {
            hooks.intercept(Self::stamp);
        }

        async fn start(_: Context, region: String) -> Result<Self> {
            Ok(Self { region })
        }
    }

    impl Stamp {
        async fn stamp(&mut self, batch: &mut [Publish]) -> Result {
            for publish in batch {
                publish.change(|message| message.with_header("region", self.region.as_str()));
            }
            Ok(())
        }
    }

    let broker = lockstep::Broker::builder().plugin::<Stamp>("north".into()).start().await?;
    let channel = broker.channel().await?;
    channel.declare_queue("q").await?;
    channel.publish("", "q", "hello").await?.await?;
    assert_eq!(channel.get("q").await?.ok_or("there is no message")?.header("region"), Some("north".into()));
    Ok(())
}
