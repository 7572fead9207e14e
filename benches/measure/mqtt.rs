//! MQTT: QoS 1 into a persistent session, a wide fan-out at QoS 0, and what an idle connection costs.

use crate::Result;
use crate::growth::SETTLING;
use crate::node::Node;
use lockstep_protocol::wire::mqtt::{Frame, Packet, Reason, kind, put_ack, put_packet};
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

const RUN: Duration = Duration::from_secs(5);
const BODY: [u8; 100] = [b'x'; 100];
/// The most messages that are published and have not reached every subscriber. Mosquitto drops what is past its own 1,000.
const WINDOW: u64 = 1000;
const SUBSCRIBERS: usize = 1000;
const IDLE_CONNECTIONS: usize = 10_000;

/// A client of MQTT 3.1.1.
struct Client {
    socket: TcpStream,
    input: Vec<u8>,
    output: Vec<u8>,
    acks: u64,
    messages: u64,
}

impl Client {
    async fn connect(address: &str, name: &str, is_clean: bool) -> std::io::Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let mut client = Self { socket, input: Vec::new(), output: Vec::new(), acks: 0, messages: 0 };
        put_packet(&mut client.output, kind::CONNECT, &[], |fields| {
            fields.bytes(b"MQTT").u8(4).u8(u8::from(is_clean) << 1).u16(0).bytes(name.as_bytes());
        });
        client.ask().await.map(|()| client)
    }

    async fn subscribed(mut self, filter: &str, qos: u8) -> std::io::Result<Self> {
        put_packet(&mut self.output, kind::SUBSCRIBE, &[], |fields| _ = fields.u16(1).bytes(filter.as_bytes()).u8(qos));
        self.ask().await.map(|()| self)
    }

    async fn ask(&mut self) -> std::io::Result<()> {
        while self.acks == 0 {
            self.exchange().await?;
        }
        self.acks = 0;
        Ok(())
    }

    fn publish(&mut self, topic: &str, qos: u8, number: u64) {
        put_packet(&mut self.output, kind::PUBLISH | qos << 1, &BODY, |fields| {
            fields.bytes(topic.as_bytes());
            if qos > 0 {
                fields.u16(1 + (number % 0xffff) as u16);
            }
        });
    }

    async fn flush(&mut self) -> std::io::Result<()> {
        self.socket.write_all(&self.output).await.map(|()| self.output.clear())
    }

    /// Writes all, reads once, and counts and acks what has come.
    async fn exchange(&mut self) -> std::io::Result<()> {
        self.flush().await?;
        self.input.reserve(if self.messages + self.acks == 0 { 64 } else { 64 << 10 });
        if self.socket.read_buf(&mut self.input).await? == 0 {
            return Err(std::io::ErrorKind::UnexpectedEof.into());
        }
        let mut taken = 0;
        while let Some(frame) = Frame::parse(&self.input[taken..], usize::MAX).map_err(std::io::Error::other)? {
            taken += frame.wire_len;
            *if frame.is_publish() { &mut self.messages } else { &mut self.acks } += 1;
            if frame.is_publish()
                && frame.first & 6 != 0
                && let Ok(Packet::Publish(message)) = Packet::parse(frame, 4)
            {
                put_ack(&mut self.output, 4, kind::PUBACK, message.id, Reason::SUCCESS);
            }
        }
        self.input.drain(..taken);
        self.flush().await
    }
}

/// Measures the broker that `MQTT_PORTS` names, or else one node and three.
pub async fn rates() -> Result {
    if let Ok(ports) = std::env::var("MQTT_PORTS") {
        return rates_of(&format!("127.0.0.1:{}", ports.split(',').next().unwrap_or_default())).await;
    }
    rates_of(&Node::cluster::<1>().await?[0].mqtt).await?;
    rates_of(&Node::cluster::<3>().await?[0].mqtt).await
}

async fn rates_of(address: &str) -> Result {
    let mut subscriber = Client::connect(address, "subscriber", false).await?.subscribed("one", 1).await?;
    let mut publisher = Client::connect(address, "publisher", true).await?;
    let (start, mut sent) = (Instant::now(), 0);
    while start.elapsed() < RUN {
        while sent - publisher.acks.min(subscriber.messages) < WINDOW {
            publisher.publish("one", 1, sent);
            sent += 1;
        }
        publisher.flush().await?;
        tokio::select! {
            result = publisher.exchange() => result?,
            result = subscriber.exchange() => result?,
        }
    }
    let passed = publisher.acks.min(subscriber.messages);
    println!("QoS 1 into a persistent session: {:.0} messages/s", passed as f64 / start.elapsed().as_secs_f64());

    let mut subscribers = Vec::new();
    for number in 0..SUBSCRIBERS {
        subscribers.push(Client::connect(address, &format!("fan-{number}"), true).await?.subscribed("all", 0).await?);
    }
    let (start, mut sent) = (Instant::now(), 0);
    while start.elapsed() < RUN {
        (0..WINDOW / 10).for_each(|number| publisher.publish("all", 0, number));
        publisher.flush().await?;
        sent += WINDOW / 10;
        let catch_up = |mut client: Client| async move {
            while client.messages < sent {
                client.exchange().await?;
            }
            std::io::Result::Ok(client)
        };
        let all = timeout(10 * RUN, JoinSet::from_iter(subscribers.into_iter().map(catch_up)).join_all()).await?;
        subscribers = all.into_iter().collect::<std::io::Result<_>>()?;
    }
    let rate = (sent * SUBSCRIBERS as u64) as f64 / start.elapsed().as_secs_f64();
    println!("QoS 0 to {SUBSCRIBERS} subscribers: {rate:.0} deliveries/s");
    Ok(())
}

/// Connects every device at once, each with its session. It subscribes if the session is new.
async fn connect_devices(addresses: &[&str], is_new: bool) -> Result<Vec<Client>> {
    let connect = |number: usize| {
        let (address, name) = (addresses[number % addresses.len()].to_owned(), format!("device-{number}"));
        async move {
            for _ in 0..20 {
                match Client::connect(&address, &name, false).await {
                    Ok(client) if is_new => return client.subscribed(&format!("devices/{name}/#"), 1).await,
                    Ok(client) => return Ok(client),
                    Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                }
            }
            Client::connect(&address, &name, false).await
        }
    };
    Ok(JoinSet::from_iter((0..IDLE_CONNECTIONS).map(connect))
        .join_all()
        .await
        .into_iter()
        .collect::<std::io::Result<_>>()?)
}

pub async fn connections() -> Result {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let mut nodes = Node::cluster::<3>().await?;
    let before = nodes[0].resident_bytes()?;
    let devices = connect_devices(&[&nodes[0].mqtt], true).await?;
    tokio::time::sleep(SETTLING).await;
    let each = (nodes[0].resident_bytes()? - before) / IDLE_CONNECTIONS as f64;
    println!("{IDLE_CONNECTIONS} idle subscribed connections: {:.1} KiB each", each / 1024.0);

    nodes[0].kill();
    drop(devices);
    let start = Instant::now();
    let _devices = connect_devices(&[&nodes[1].mqtt, &nodes[2].mqtt], false).await?;
    println!("all have resumed their sessions {:.1?} after their node's death", start.elapsed());
    Ok(())
}
