//! What the recorded data directories have since version 2: streams, MQTT, JMS, histories and tracing.

use super::content::{HOSTS, LONG, channel_to, escaped};
use crate::client::{Shorthand, table, text};
use crate::operations::amqp10::Wire;
use crate::operations::column;
use crate::operations::streams::replay;
use crate::operations::streams::stream_protocol::Client;
use crate::peer::Heard;
use crate::process::{Node, free_address};
use crate::{eventually, soon};
use lapin::BasicProperties;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub fn add_listeners(node: &mut Node) {
    node.flags = vec!["--mqtt-addr".into(), free_address(), "--stream-addr".into(), free_address()];
}

/// An MQTT client whose packets are all short.
struct Device(TcpStream);

impl Device {
    /// Connects over MQTT 3.1.1 with a persistent session, and also returns whether that was there.
    async fn connect(node: &Node, host: &str) -> (Self, bool) {
        Self::connect_with(node, host, &[b"\x04\xc0\0\0", &Self::text("lamp")]).await
    }

    /// Leaves an MQTT 5 session that never expires, with a will that waits for its delay.
    async fn leave_a_will(node: &Node, host: &str) {
        let (session, delay) = (b"\x05\xcc\0\0\x05\x11\xff\xff\xff\xff", ((LONG / 1000) as u32).to_be_bytes());
        let will = ["gone", "will"].map(Self::text).concat();
        Self::connect_with(node, host, &[session, &Self::text("valve"), b"\x05\x18", &delay, &will]).await;
    }

    /// `fields` are those between the protocol's name and the login.
    async fn connect_with(node: &Node, host: &str, fields: &[&[u8]]) -> (Self, bool) {
        let mut device = Self(TcpStream::connect(&node.flags[1]).await.unwrap());
        let login = [&format!("{host}:guest"), "guest"].map(Self::text).concat();
        device.send(0x10, &[b"\0\x04MQTT", &fields.concat(), &login]).await;
        let answer = device.hear(0x20).await;
        assert_eq!(answer[1], 0);
        (device, answer[0] == 1)
    }

    fn text(text: &str) -> Vec<u8> {
        [&[0, text.len() as u8], text.as_bytes()].concat()
    }

    async fn send(&mut self, head: u8, parts: &[&[u8]]) {
        let body = parts.concat();
        self.0.write_all(&[&[head, body.len() as u8][..], &body].concat()).await.unwrap();
    }

    async fn hear(&mut self, kind: u8) -> Vec<u8> {
        let [head, len] = soon(self.0.read_u16()).await.unwrap().to_be_bytes();
        let mut body = vec![0; len.into()];
        self.0.read_exact(&mut body).await.unwrap();
        assert_eq!(head & 0xf0, kind);
        body
    }
}

pub async fn populate(node: &Node, host: &str) {
    let queue = |name, arguments| json!({ "name": name, "durable": true, "arguments": arguments });
    let definitions = json!({
        "exchanges": [
            { "name": "history", "type": "x-recent-history", "durable": true },
            { "name": "random", "type": "x-random", "durable": true },
        ],
        "queues": [
            queue("log", json!({ "x-queue-type": "stream", "x-max-age": format!("{}s", LONG / 1000) })),
            queue("table", json!({ "x-queue-type": "stream", "x-compaction-key": "key" })),
            queue("selected", json!({})),
            queue("wills", json!({})),
        ],
        "bindings": [
            {
                "source": "amq.fanout", "destination_type": "queue", "destination": "selected", "routing_key": "",
                "arguments": { "x-selector": "key = 'wanted'" },
            },
            { "source": "amq.topic", "destination_type": "queue", "destination": "wills", "routing_key": "gone" },
        ],
    });
    let path = escaped(host);
    node.call("POST", &format!("definitions/{path}"), definitions).await;
    node.call("PUT", &format!("vhosts/{path}"), json!({ "tracing": true })).await;
    let (_connection, channel) = channel_to(node, host).await;
    for (exchange, key, body) in [("", "log", "0"), ("", "log", "1"), ("", "table", "a"), ("history", "", "past")] {
        channel.send_with(exchange, key, body, keyed(body)).await.await.unwrap();
    }
    node.call("PUT", &format!("queues/{path}/log/offsets/billing"), json!({ "offset": 0 })).await;
    produce(node, host, [7]).await;
    if host == "/" {
        subscribe_durably(node).await;
        channel.send_with("amq.topic", "news", "missed", keyed("wanted")).await.await.unwrap();
    }

    Device::leave_a_will(node, host).await;
    let (mut device, _) = Device::connect(node, host).await;
    device.send(0x33, &[&Device::text("state"), b"\0\x01retained"]).await;
    device.hear(0x40).await;
    device.send(0x82, &[b"\0\x02", &Device::text("orders/+"), b"\x01"]).await;
    device.hear(0x90).await;
    device.send(0xe0, &[]).await;
    let sessions = async || node.fetch(&format!("mqtt/sessions/{path}")).await;
    eventually("their ends", async || (column(&sessions().await, "connected") == json!([false, false])).then_some(()))
        .await;
    channel.send("amq.topic", "orders.1", "missed").await.await.unwrap();
}

/// Publishes to a stream as a named producer.
async fn produce<const N: usize>(node: &Node, host: &str, ids: [u8; N]) {
    Client::open_in(&node.flags[3], "guest", host).await.produce("log", ids).await;
}

async fn subscribe_durably(node: &Node) -> Wire {
    let mut wire = Wire::open(node).await;
    wire.peer.select(0, "topic://news", "key = 'wanted'", 2);
    assert_eq!(wire.hear().await, Heard::Attached(0));
    wire
}

fn keyed(key: &str) -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2).with_headers(table([("key", text(key))]))
}

pub async fn shown(node: &Node) -> Value {
    let mut shown = json!({
        "retained": node.fetch("mqtt/retained?columns=vhost,name,payload_bytes").await,
        "sessions": node.fetch("mqtt/sessions?columns=vhost,name,user,subscriptions").await,
        "traced": node.fetch("vhosts?columns=name,tracing").await,
    });
    for host in HOSTS.map(escaped) {
        shown[&host] = node.fetch(&format!("queues/{host}/log?columns=first_offset,last_offset,stored_offsets")).await;
    }
    shown
}

pub async fn assert_works_as_it_did(node: &Node) {
    let mut subscriber = subscribe_durably(node).await;
    subscriber.peer.flow(Some((0, 0, 1, false)));
    assert_eq!(subscriber.message().await.text(), "missed");
    for host in HOSTS {
        let (_connection, channel) = channel_to(node, host).await;
        for key in ["other", "wanted"] {
            channel.send_with("amq.fanout", "", key, keyed(key)).await.await.unwrap();
        }
        channel.bind("selected", "history", "").await;
        eventually("the history", async || (channel.count("selected").await.unwrap() == 2).then_some(())).await;
        assert_eq!(channel.drain("selected").await, ["wanted", "past"]);

        produce(node, host, [7, 8]).await;
        assert_eq!(Vec::from_iter(replay(&channel, "log").await.into_iter().map(|it| it.1)), ["0", "1", "7", "8"]);

        // A clean start ends the session, which is the other time at which a will is due.
        Device::connect_with(node, host, &[b"\x04\xc2\0\0", &Device::text("valve")]).await;
        eventually("the will", async || (channel.count("wills").await.unwrap() == 1).then_some(())).await;
        assert_eq!(channel.drain("wills").await, ["will"]);

        let (mut device, had_session) = Device::connect(node, host).await;
        assert!(had_session && device.hear(0x30).await.ends_with(b"missed"));
        device.send(0x82, &[b"\0\x03", &Device::text("state"), b"\0"]).await;
        device.hear(0x90).await;
        assert!(device.hear(0x30).await.ends_with(b"retained"));
    }
}
