//! A broker inside an application: no socket, and no frames.

use lockstep::{Broker, Error, Exchange, Message, Queue};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // With `.data_dir("…")` it would keep its messages across restarts.
    let broker = Broker::builder().start().await?;
    let channel = broker.channel().await?;
    channel.declare_exchange(Exchange::topic("shop")).await?;
    channel.declare_queue(Queue::named("orders").with_argument("x-max-length", 10_000)).await?;
    channel.declare_queue("invoices").await?;
    channel.bind("orders", "shop", "order.*").await?;

    // Publishing does not wait for the disk. The confirm does.
    let mut confirms = Vec::new();
    for number in 0..100 {
        let order = Message::new(format!("order {number}")).with_header("number", number);
        confirms.push(channel.publish("shop", "order.placed", order).await?);
    }
    for confirm in confirms {
        confirm.await?;
    }

    // Each order becomes an invoice exactly once.
    let mut orders = channel.consume("orders").await?;
    for number in 0..100 {
        let order = orders.next().await.ok_or("the queue was deleted")??;
        assert_eq!(order.header("number"), Some(number.into()));
        let mut transaction = channel.transaction();
        transaction.publish("", "invoices", format!("invoice {number}"))?;
        transaction.ack(order)?;
        transaction.commit().await?;
    }

    // A delivery that is dropped goes back to its place.
    drop(channel.get("invoices").await?);
    let invoice = channel.get("invoices").await?.ok_or("there is no invoice")?;
    assert!(invoice.body() == "invoice 0" && invoice.is_redelivered());
    invoice.ack();
    assert_eq!(channel.stats("invoices").await?.ready, 99);

    // An error is a value, and the channel goes on.
    assert!(matches!(channel.get("no such queue").await, Err(Error::NotFound(_))));
    assert_eq!(channel.stats("orders").await?.unacked, 0);

    broker.shutdown().await;
    println!("100 orders became 100 invoices");
    Ok(())
}
