//! The broker's CPU time for a message that is sent, confirmed, delivered and acked, by client and protocol.

use crate::brokers::Broker;
use crate::node::{channel, cpu_seconds};
use crate::peer::{Heard, Peer};
use crate::{Result, peer, perf};
use fe2o3_amqp::link::receiver::CreditMode;
use fe2o3_amqp::types::messaging::{Data, Header, Message};
use fe2o3_amqp::{Connection, Receiver, Sender, Session};
use futures_lite::StreamExt;
use lapin::BasicProperties;
use lockstep_protocol::wire::amqp10::Descriptor;
use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

/// Of unconfirmed publishes, and of unacked deliveries.
const WINDOW: u16 = 1000;
const COUNT: u32 = 50_000;
const BARE_COUNT: u32 = 2_000_000;
const RUNS: usize = 3;

pub async fn protocols() -> Result {
    for broker in Broker::all() {
        let node = broker.start(1).await?;
        let (uri, pid) = (&node.uris[0], node.pids[0]);
        perf::rate(uri, "-u cpu -y 0 -c 1 --quorum-queue -C 0")?;
        for size in [16, 1024] {
            let label = |client| format!("{size} B, {broker:?}, {client}");
            report(label("0-9-1, lapin"), pid, COUNT, async || by_lapin(uri, size).await).await?;
            report(label("1.0, fe2o3"), pid, COUNT, async || by_fe2o3(uri, size).await).await?;
            if let (Broker::Lockstep, Some((_, address))) = (broker, uri.split_once('@')) {
                let flags = format!("-u cpu -s {size} -c {WINDOW} -q {WINDOW} --quorum-queue -C {BARE_COUNT}");
                report(label("0-9-1, perf"), pid, BARE_COUNT, async || perf::rate(uri, &flags).map(drop)).await?;
                report(label("1.0, bare"), pid, BARE_COUNT, async || by_peer(address, size)).await?;
            }
        }
    }
    Ok(())
}

/// Clients in other languages, whose packages are those of the tests.
pub async fn scripted_clients() -> Result {
    for broker in Broker::all() {
        let node = broker.start(1).await?;
        let (uri, pid) = (&node.uris[0], node.pids[0]);
        perf::rate(uri, "-u cpu -y 0 -c 1 --quorum-queue -C 0")?;
        for (client, program, script) in
            [("pika", "python3", "tests/python/load.py"), ("amqplib", "node", "tests/javascript/load.js")]
        {
            for size in [16, 1024] {
                let load = async || {
                    let numbers = [COUNT, size, WINDOW.into()].map(|number| number.to_string());
                    let status = Command::new(program).args([script, uri, "cpu"]).args(numbers).status()?;
                    Ok(status.success().then_some(()).ok_or(format!("{script} has failed"))?)
                };
                report(format!("{size} B, {broker:?}, 0-9-1, {client}"), pid, COUNT, load).await?;
            }
        }
    }
    Ok(())
}

async fn report(label: String, pid: u32, count: u32, load: impl AsyncFn() -> Result) -> Result {
    let mut micros = Vec::new();
    for _ in 0..RUNS {
        let before = cpu_seconds(pid)?;
        load().await?;
        micros.push((cpu_seconds(pid)? - before) * 1e6 / f64::from(count));
    }
    micros.sort_by(f64::total_cmp);
    println!("{label:<32} {:>7.2} µs a message, of {micros:.2?}", micros[RUNS / 2]);
    Ok(())
}

/// `send` gives what resolves to whether the broker took the message.
async fn send_all<Taken: Future<Output = bool>>(mut send: impl AsyncFnMut() -> Result<Taken>) -> Result {
    let mut unconfirmed = VecDeque::new();
    for left in (0..COUNT).rev() {
        unconfirmed.push_back(send().await?);
        while unconfirmed.len() >= WINDOW.into() || left == 0 {
            let Some(taken) = unconfirmed.pop_front() else { break };
            taken.await.then_some(()).ok_or("a message was not taken")?;
        }
    }
    Ok(())
}

async fn by_lapin(uri: &str, size: usize) -> Result {
    let ((first, sender), (second, receiver), body) = (channel(uri).await?, channel(uri).await?, vec![0; size]);
    sender.confirm_select(Default::default()).await?;
    receiver.basic_qos(WINDOW, Default::default()).await?;
    let mut consumer = receiver.basic_consume("cpu".into(), "".into(), Default::default(), Default::default()).await?;
    let sending = send_all(async || {
        let properties = BasicProperties::default().with_delivery_mode(2);
        let confirm = sender.basic_publish("".into(), "cpu".into(), Default::default(), &body, properties).await?;
        Ok(async { confirm.await.is_ok_and(|it| it.is_ack()) })
    });
    let receiving = async {
        for _ in 0..COUNT {
            consumer.next().await.ok_or("the consumer was cancelled")??.ack(Default::default()).await?;
        }
        Ok(())
    };
    tokio::try_join!(sending, receiving)?;
    for connection in [first, second] {
        connection.close(200, "".into()).await?;
    }
    Ok(())
}

async fn by_fe2o3(uri: &str, size: usize) -> Result {
    let (mut first, mut second) = (Connection::open("first", uri).await?, Connection::open("second", uri).await?);
    let (mut outward, mut inward) = (Session::begin(&mut first).await?, Session::begin(&mut second).await?);
    let mut sender = Sender::attach(&mut outward, "sender", "/queues/cpu").await?;
    let receiver = Receiver::builder().name("receiver").source("/queues/cpu");
    let mut receiver = receiver.credit_mode(CreditMode::Auto(WINDOW.into())).attach(&mut inward).await?;
    let sending = send_all(async || {
        let message = Message::builder().header(Header::builder().durable(true).build()).data(vec![0; size]).build();
        let outcome = sender.send_batchable(message).await?;
        Ok(async { outcome.await.is_ok_and(|it| it.is_accepted()) })
    });
    let receiving = async {
        for _ in 0..COUNT {
            let delivery = receiver.recv::<Data>().await?;
            receiver.accept(&delivery).await?;
        }
        Ok(())
    };
    tokio::try_join!(sending, receiving)?;
    Ok(receiver.close().await?)
}

/// A client that does next to nothing, so that the broker's batches are as large as `perf` makes them.
fn by_peer(address: &str, size: usize) -> Result {
    let payload = peer::encode(|sections| {
        sections.describe(Descriptor::Header).list(|fields| _ = fields.bool(true));
        sections.describe(Descriptor::Data).binary(&vec![0; size]);
    });
    let (window, [mut allowed, mut sent, mut accepted, mut received]) = (u32::from(WINDOW), [0; 4]);
    let send = |peer: &mut Peer, heard| {
        match heard {
            Heard::Begun => peer.sender(0, "cpu"),
            Heard::Settled(ids, Some(Descriptor::Accepted), _) => accepted = ids.end() + 1,
            Heard::Flow { count, credit, .. } => allowed = count + credit,
            _ => {}
        }
        while sent < BARE_COUNT.min(allowed).min(accepted + window) {
            sent = peer.send(0, None, &payload) + 1;
        }
        accepted == BARE_COUNT
    };
    let receive = |peer: &mut Peer, heard| {
        match heard {
            Heard::Begun => peer.receiver(0, "cpu"),
            Heard::Attached(_) => peer.flow(Some((0, 0, window, false))),
            Heard::Message(message) => {
                peer.settle(message.id, Descriptor::Accepted, None);
                received += 1;
                match received {
                    BARE_COUNT => peer.detach(0),
                    _ if received % (window / 10) == 0 => peer.flow(Some((0, received, window, false))),
                    _ => {}
                }
            }
            _ => return matches!(heard, Heard::Detached(..)),
        }
        false
    };
    std::thread::scope(|scope| {
        let sending = scope.spawn(|| converse(address, send));
        converse(address, receive)?;
        Ok(sending.join().map_err(|_| "the sender failed")??)
    })
}

/// Until `react` says that it is done.
fn converse(address: &str, mut react: impl FnMut(&mut Peer, Heard) -> bool) -> std::io::Result<()> {
    let (mut socket, mut peer) = (TcpStream::connect(address)?, Peer::new("guest:guest", 0, 1 << 20));
    socket.set_nodelay(true)?;
    let mut buffer = vec![0; 256 << 10];
    loop {
        socket.write_all(&std::mem::take(&mut peer.unsent))?;
        match socket.read(&mut buffer)? {
            0 => return Err(std::io::ErrorKind::UnexpectedEof.into()),
            len => peer.arrived.extend(&buffer[..len]),
        }
        while let Some(heard) = peer.next() {
            if react(&mut peer, heard) {
                return Ok(());
            }
        }
    }
}
