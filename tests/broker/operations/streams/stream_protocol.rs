//! The stream protocol, by hand where a client library would refuse to misbehave.

use super::super::printed;
use super::{declare_stream, replay, subscribe};
use crate::client::{refusal, table, text};
use crate::process::{Node, free_address, lockstep};
use crate::soon;
use crate::start_up::complaint;
use lockstep_protocol::wire::stream::{Code, RESPONSE, Writer, key, put_frame};
use serde_json::Value;
use std::io::Write;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct Client(TcpStream);

impl Client {
    async fn open(address: &str, login: &str) -> Self {
        Self::open_in(address, login, "/").await
    }

    pub async fn open_in(address: &str, login: &str, host: &str) -> Self {
        let mut client = Self(TcpStream::connect(address).await.unwrap());
        let response = format!("\0{login}\0{login}");
        let code = client.call(key::SASL_AUTHENTICATE, |it| _ = it.string("PLAIN").bytes(response.as_bytes())).await;
        assert_eq!((code, client.next().await.unwrap().0), (Code::Ok as u16, key::TUNE));
        assert_eq!(client.call(key::OPEN, |it| _ = it.string(host)).await, Code::Ok as u16);
        client
    }

    async fn send(&mut self, key: u16, fill: impl FnOnce(&mut Writer)) {
        let mut frame = Vec::new();
        put_frame(&mut frame, key, fill);
        self.0.write_all(&frame).await.unwrap();
    }

    /// The next frame's key and fields, unless the broker has hung up.
    async fn next(&mut self) -> Option<(u16, Vec<u8>)> {
        let mut frame = vec![0; soon(self.0.read_u32()).await.ok()? as usize];
        self.0.read_exact(&mut frame).await.ok()?;
        Some((u16::from_be_bytes([frame[0], frame[1]]), frame.split_off(4)))
    }

    /// Returns the response's code.
    async fn call(&mut self, key: u16, fill: impl FnOnce(&mut Writer)) -> u16 {
        self.send(key, |fields| fill(fields.u32(7))).await;
        let (answered, fields) = self.next().await.unwrap();
        assert_eq!((answered, &fields[..4]), (key | RESPONSE, &7u32.to_be_bytes()[..]));
        u16::from_be_bytes([fields[4], fields[5]])
    }

    async fn declare_publisher(&mut self, stream: &str) -> u16 {
        self.call(key::DECLARE_PUBLISHER, |it| _ = it.u8(0).string("").string(stream)).await
    }

    /// Publishes as a named producer, with each id's digit as the body, and returns the ids as they are confirmed.
    pub async fn produce<const N: usize>(&mut self, stream: &str, ids: [u8; N]) -> Vec<u64> {
        assert_eq!(
            self.call(key::DECLARE_PUBLISHER, |it| _ = it.u8(0).string("p").string(stream)).await,
            Code::Ok as u16
        );
        let fill =
            |fields: &mut Writer| _ = fields.u8(0).array(ids, |it, id| it.u64(id.into()).raw(&content(&[b'0' + id])));
        self.send(key::PUBLISH, fill).await;
        self.confirmed_ids(N).await
    }

    /// Reads confirms until they come to this many ids.
    async fn confirmed_ids(&mut self, count: usize) -> Vec<u64> {
        let mut ids = Vec::new();
        while ids.len() < count {
            let (key, fields) = self.next().await.unwrap();
            assert_eq!(key, key::PUBLISH_CONFIRM);
            ids.extend(fields[5..].as_chunks().0.iter().map(|id| u64::from_be_bytes(*id)));
        }
        ids
    }

    /// Publishes a sub-batch of one message, and returns whether it is confirmed.
    async fn publish_batch(&mut self, compression: u8, unpacked_len: usize, packed: &[u8]) -> bool {
        let head = 0x80 | compression << 4;
        self.send(key::PUBLISH, |it| _ = it.u8(0).u32(1).u64(1).u8(head).u16(1).u32(unpacked_len as u32).bytes(packed))
            .await;
        self.next().await.unwrap().0 == key::PUBLISH_CONFIRM
    }
}

async fn stream_node() -> (Node, String) {
    let address = free_address();
    let node = Node::alone_with(&["--stream-addr", &address]);
    declare_stream(&node.channel().await.1, "s", []).await;
    (node, address)
}

/// A sub-batch's content: one AMQP 1.0 message with this body.
fn content(body: &[u8]) -> Vec<u8> {
    let mut content = Vec::new();
    Writer(&mut content).u32(8 + body.len() as u32).raw(b"\x00\x53\x75\xb0").bytes(body);
    content
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

#[tokio::test]
async fn a_sub_batch_is_refused_if_it_is_not_what_it_claims_or_unpacks_past_the_limit() {
    let (node, address) = stream_node().await;
    let mut client = Client::open(&address, "guest").await;
    assert_eq!(client.declare_publisher("s").await, Code::Ok as u16);
    let (small, huge) = (content(b"fine"), content(&vec![0; 20 << 20]));
    let bomb = gzip(&huge);
    assert!(!client.publish_batch(1, huge.len(), &bomb).await);
    assert!(!client.publish_batch(1, small.len(), &bomb).await);
    assert!(!client.publish_batch(1, small.len(), b"not gzip").await);
    assert!(!client.publish_batch(7, small.len(), &small).await);
    assert!(!client.publish_batch(4, small.len(), &zstd::bulk::compress(&huge, 1).unwrap()).await);
    assert!(client.publish_batch(1, small.len(), &gzip(&small)).await);
    assert!(client.publish_batch(4, small.len(), &zstd::bulk::compress(&small, 1).unwrap()).await);
    assert_eq!(replay(&node.channel().await.1, "s").await, [(0, "fine".into()), (1, "fine".into())]);
}

#[tokio::test]
async fn a_named_producers_ids_that_do_not_rise_within_a_frame_are_confirmed_and_left_out() {
    let (node, address) = stream_node().await;
    let mut client = Client::open(&address, "guest").await;
    assert_eq!(client.produce("s", [3, 3, 1, 2, 5, 4]).await, [3, 5, 3, 1, 2, 4]);
    assert_eq!(replay(&node.channel().await.1, "s").await, [(0, "3".into()), (1, "5".into())]);
}

#[tokio::test]
async fn compaction_takes_single_messages_out_of_compressed_sub_batches() {
    const BATCHES: u64 = 6;
    let (node, address) = stream_node().await;
    declare_stream(&node.channel().await.1, "table", [("x-compaction-key", text("k"))]).await;
    let mut client = Client::open(&address, "guest").await;
    assert_eq!(client.declare_publisher("table").await, Code::Ok as u16);
    // Each loses its first message to the next, and so has its large one unpacked.
    let mut batch = Vec::new();
    Writer(&mut batch).bytes(b"\x00\x53\x74\xc1\x07\x02\xa1\x01k\xa1\x01v\x00\x53\x75\xa0\x01x");
    batch.extend(content(&vec![0; 600 << 10]));
    let (packed, mut frames) = (zstd::bulk::compress(&batch, 1).unwrap(), Vec::new());
    for id in 0..BATCHES {
        let fill = |it: &mut Writer| _ = it.u8(0).u32(1).u64(id).u8(0xc0).u16(2).u32(batch.len() as u32).bytes(&packed);
        put_frame(&mut frames, key::PUBLISH, fill);
    }
    client.0.write_all(&frames).await.unwrap();
    client.confirmed_ids(BATCHES as usize).await;
    node.queue_when("table", |stream| stream["messages"] == BATCHES + 1).await;
}

#[tokio::test]
async fn a_bad_frame_closes_only_its_connection_and_says_why() {
    let (_node, address) = stream_node().await;
    let frames: [(&[u8], Code); 3] = [
        (b"\x7f\xff\xff\xff", Code::FrameTooLarge),
        (b"\0\0\0\x08\x0f\x0f\0\x01\0\0\0\x01", Code::UnknownFrame),
        (b"\0\0\0\x0a\0\x0e\0\x01\0\0\0\x01\x01\0", Code::UnknownFrame),
    ];
    for (frame, code) in frames {
        let mut client = Client::open(&address, "guest").await;
        client.0.write_all(frame).await.unwrap();
        let (key, fields) = client.next().await.unwrap();
        assert_eq!((key, &fields[4..6]), (key::CLOSE, &(code as u16).to_be_bytes()[..]), "{frame:?}");
    }
}

#[tokio::test]
async fn each_command_needs_its_permission_and_a_refusal_leaves_the_connection_open() {
    let (node, address) = stream_node().await;
    node.add_user("ann", "").await;
    node.grant("ann", ["^ann", "^ann", "^ann"]).await;
    let mut client = Client::open(&address, "ann").await;
    let codes = [
        client.declare_publisher("s").await,
        client.call(key::SUBSCRIBE, |it| _ = it.u8(0).string("s").u16(1).u16(1)).await,
        client.call(key::QUERY_OFFSET, |it| _ = it.string("name").string("s")).await,
        client.call(key::STREAM_STATS, |it| _ = it.string("s")).await,
        client.call(key::CREATE, |it| _ = it.string("t").u32(0)).await,
        client.call(key::DELETE, |it| _ = it.string("s")).await,
    ];
    assert_eq!(codes, [Code::AccessRefused as u16; 6]);
    assert_eq!(client.declare_publisher("ann").await, Code::NoStream as u16);
    assert_eq!(client.call(key::CREATE, |it| _ = it.string("ann").u32(0)).await, Code::Ok as u16);
    assert_eq!(client.declare_publisher("ann").await, Code::Ok as u16);
}

#[tokio::test]
async fn the_load_tool_writes_and_replays_over_both_protocols() {
    let (node, address) = stream_node().await;
    let uris = [format!("rabbitmq-stream://{address}"), format!("amqp://{}", node.amqp)];
    let perf = |uri: &str, flags: &str| -> Value {
        let arguments = ["perf", "--json", "--stream-queue", "-u", "s", "-h", uri];
        serde_json::from_str(&printed(lockstep().args(arguments).args(flags.split(' ')))).unwrap()
    };
    for uri in &uris {
        let totals = perf(uri, "-y 2 -c 50 -C 1000");
        assert!(totals["confirmed"] == 1000 && totals["received"] == 2000, "{totals}");
    }
    for uri in &uris {
        assert_eq!(perf(uri, "-x 0 --stream-consumer-offset first -D 2000")["received"], 2000);
    }
}

#[tokio::test]
async fn an_offset_past_the_end_is_refused_to_an_operator_and_stops_a_reader_that_could_not_move_it() {
    let (node, address) = stream_node().await;
    assert!(complaint(&mut node.cli(&["streams", "set-offset", "s", "copier", "0"])).contains("past the stream's end"));
    let mut client = Client::open(&address, "guest").await;
    client.send(key::STORE_OFFSET, |it| _ = it.string("copier").string("s").u64(3)).await;
    assert_eq!(client.call(key::QUERY_OFFSET, |it| _ = it.string("copier").string("s")).await, Code::Ok as u16);
    let (_connection, channel) = node.channel().await;
    let (code, text) = refusal(subscribe(&channel, "s", table([("x-stream-reader-name", text("copier"))])).await);
    assert!(code == 406 && text.contains("past the stream's end"), "{text}");
}
