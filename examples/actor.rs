//! An application's own actor as a consumer. What it holds when it dies goes back to the queue.

use lockstep::ractor::{Actor, ActorProcessingErr, ActorRef};
use lockstep::{Broker, Delivery};

struct Worker;

impl Actor for Worker {
    type Msg = Delivery;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Delivery>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(&self, _: ActorRef<Delivery>, job: Delivery, (): &mut ()) -> Result<(), ActorProcessingErr> {
        if job.body() == "poison" {
            return Err("this job kills its worker".into());
        }
        job.ack();
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::builder().start().await?;
    let channel = broker.channel().await?;
    channel.declare_queue("jobs").await?;
    for job in ["done", "poison", "untouched"] {
        channel.publish("", "jobs", job).await?.await?;
    }

    let (worker, _) = Actor::spawn(None, Worker, ()).await?;
    broker.subscribe("jobs", worker, |delivery| delivery).await?.ended().await?;

    for expected in ["poison", "untouched"] {
        let job = channel.get("jobs").await?.ok_or("the job was not returned")?;
        assert_eq!(job.body(), expected);
        job.ack();
    }
    broker.shutdown().await;
    println!("the dead worker's jobs came back");
    Ok(())
}
