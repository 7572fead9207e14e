//! Exactly-once processing over AMQP, on three nodes whose leader is killed again and again.
//!
//! The publisher sends again whatever was not confirmed, and the queue leaves the duplicates out. The worker publishes its
//! result and acks its input in one transaction, so a crash keeps both or neither.

use futures_lite::StreamExt;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

const ORDERS: usize = 600;
const ORDERS_PER_KILL: usize = 150;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

async fn publish(channel: &Channel, confirmed: &AtomicUsize) -> Result {
    channel.confirm_select(Default::default()).await?;
    while let number @ ..ORDERS = confirmed.load(Relaxed) {
        let (id, options) = (number.to_string(), Default::default());
        let properties = BasicProperties::default().with_message_id(id.as_str().into());
        if channel.basic_publish("".into(), "orders".into(), options, id.as_bytes(), properties).await?.await?.is_ack()
        {
            confirmed.fetch_add(1, Relaxed);
        }
    }
    Ok(())
}

async fn work(channel: &Channel) -> Result {
    channel.tx_select().await?;
    let mut orders = channel.basic_consume("orders".into(), "".into(), Default::default(), Default::default()).await?;
    while let Some(order) = orders.try_next().await? {
        let (options, properties) = Default::default();
        channel.basic_publish("".into(), "invoices".into(), options, &order.data, properties).await?;
        order.ack(Default::default()).await?;
        channel.tx_commit().await?;
    }
    Err("the connection was lost".into())
}

/// Runs the job on one node after another, until it succeeds.
async fn persist<T>(nodes: &[String], job: impl AsyncFn(&Channel) -> Result<T>) -> T {
    for node in nodes.iter().cycle() {
        let attempt = async {
            let connection = Connection::connect(&format!("amqp://{node}"), Default::default()).await?;
            let channel = connection.create_channel().await?;
            let lost = async {
                while connection.status().connected() {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                Err("the connection was lost".into())
            };
            futures_lite::future::or(job(&channel), lost).await
        };
        match attempt.await {
            Ok(done) => return done,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
    unreachable!("there are three nodes")
}

async fn count(channel: &Channel, queue: &str) -> Result<usize> {
    let mut arguments = FieldTable::default();
    if queue == "orders" {
        arguments.insert("x-deduplication-window".into(), AMQPValue::LongInt(600_000));
    }
    Ok(channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await?.message_count() as usize)
}

/// This program is also the broker.
struct Node(Command, Child);

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.1.kill().and_then(|()| self.1.wait());
    }
}

fn leader(http: &str) -> Option<usize> {
    let output =
        Command::new(std::env::current_exe().ok()?).args(["replicas", "--json", "--url", http]).output().ok()?;
    serde_json::from_slice::<serde_json::Value>(&output.stdout).ok()?[0]["leader"].as_str()?.parse().ok()
}

#[tokio::main(flavor = "current_thread")]
async fn demonstrate() -> Result {
    let listeners = Vec::from_iter((0..9).flat_map(|_| std::net::TcpListener::bind("127.0.0.1:0")));
    let addresses = Vec::from_iter(listeners.into_iter().flat_map(|it| it.local_addr()).map(|it| it.to_string()));
    let (amqp, http, peers, directory) = (&addresses[..3], &addresses[3..6], &addresses[6..], tempfile::tempdir()?);
    let mut nodes = Vec::new();
    for number in 0..3 {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "serve",
            "--node",
            &number.to_string(),
            "--amqp-addr",
            &amqp[number],
            "--http-addr",
            &http[number],
        ]);
        command.args(["--peers", &format!("0={},1={},2={}", peers[0], peers[1], peers[2]), "--log", "error"]);
        command.arg("--data-dir").arg(directory.path().join(number.to_string())).stdout(Stdio::null());
        let child = command.env("LOCKSTEP_CLUSTER_SECRET", "only for this example").spawn()?;
        nodes.push(Node(command, child));
    }
    persist(amqp, async |channel| count(channel, "orders").await.and(count(channel, "invoices").await)).await;

    let confirmed = AtomicUsize::new(0);
    let kill_leaders = async {
        for round in 1..ORDERS / ORDERS_PER_KILL {
            let number = loop {
                tokio::time::sleep(Duration::from_millis(10)).await;
                if let Some(number) =
                    (confirmed.load(Relaxed) >= round * ORDERS_PER_KILL).then(|| leader(&http[0])).flatten()
                {
                    break number;
                }
            };
            println!("killing node {number}, which leads");
            let Node(command, child) = &mut nodes[number];
            child.kill().and_then(|()| child.wait())?;
            *child = command.spawn()?;
        }
        while persist(amqp, async |channel| count(channel, "invoices").await).await < ORDERS {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Result::Ok(())
    };
    tokio::select! {
        () = persist(amqp, work) => unreachable!("it never succeeds"),
        ((), killed) = async { tokio::join!(persist(amqp, async |channel| publish(channel, &confirmed).await), kill_leaders) } => killed?,
    }

    let read_all = async |channel: &Channel| {
        let mut numbers = Vec::new();
        while let Some(invoice) = channel.basic_get("invoices".into(), BasicGetOptions::default()).await? {
            numbers.push(std::str::from_utf8(&invoice.data)?.parse::<usize>()?);
        }
        Ok((numbers, count(channel, "orders").await?))
    };
    let (mut invoices, left) = persist(amqp, read_all).await;
    invoices.sort();
    assert_eq!((invoices, left), (Vec::from_iter(0..ORDERS), 0));
    println!("{ORDERS} orders became {ORDERS} invoices, each exactly once");
    Ok(())
}

fn main() -> Result<ExitCode> {
    if std::env::args().len() > 1 { Ok(lockstep::Cli::new().run()) } else { demonstrate().map(|()| ExitCode::SUCCESS) }
}
