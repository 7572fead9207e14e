//! A client that sends whatever it is told to.

use crate::process::Node;
use crate::{eventually, soon};
use lockstep_protocol::message::Table;
use lockstep_protocol::wire::amqp091::{
    ContentHeader, Frame, FrameKind, Method, PROTOCOL_HEADER, put_content, put_method,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Raw {
    socket: Box<dyn Stream>,
    input: Vec<u8>,
}

impl Raw {
    pub async fn connect(node: &Node) -> Self {
        let socket = eventually("the listener", async || TcpStream::connect(&node.amqp).await.ok()).await;
        Self::over(socket)
    }

    pub fn over(socket: impl Stream + 'static) -> Self {
        Self { socket: Box::new(socket), input: Vec::new() }
    }

    /// Gives the broker's answer to the credentials.
    pub async fn log_in(&mut self, mechanism: &str, response: &[u8], properties: Table) -> Method {
        self.write(PROTOCOL_HEADER).await;
        assert!(matches!(self.method().await, Method::ConnectionStart { .. }));
        let (mechanism, response, locale) = (mechanism.into(), response.into(), "en_US".into());
        self.ask(0, Method::ConnectionStartOk { properties, mechanism, response, locale }).await
    }

    /// Gives the broker's answer to `connection.open`.
    pub async fn enter(&mut self, properties: Table, heartbeat: u16) -> Method {
        self.log_in("PLAIN", b"\0guest\0guest", properties).await;
        self.tune_and_open(heartbeat, "/").await
    }

    pub async fn enter_as(&mut self, response: &[u8], virtual_host: &str) -> Method {
        self.log_in("PLAIN", response, Table::default()).await;
        self.tune_and_open(0, virtual_host).await
    }

    pub async fn tune_and_open(&mut self, heartbeat: u16, virtual_host: &str) -> Method {
        self.send(0, Method::ConnectionTuneOk { channel_max: 100, frame_max: 4096, heartbeat }).await;
        self.ask(
            0,
            Method::ConnectionOpen { virtual_host: virtual_host.into(), capabilities: "".into(), insist: false },
        )
        .await
    }

    /// With channel 1 open.
    pub async fn open(node: &Node) -> Self {
        Self::open_with(node, Table::default(), 0).await
    }

    pub async fn open_with(node: &Node, properties: Table, heartbeat: u16) -> Self {
        node.logs("serving clients").await;
        let mut raw = Self::connect(node).await;
        assert_eq!(raw.enter(properties, heartbeat).await, Method::ConnectionOpenOk);
        assert_eq!(raw.ask(1, Method::ChannelOpen).await, Method::ChannelOpenOk);
        raw
    }

    pub async fn write(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).await.and(self.socket.flush().await).unwrap();
    }

    pub async fn send(&mut self, channel: u16, method: Method) {
        let mut out = Vec::new();
        put_method(&mut out, channel, &method);
        self.write(&out).await;
    }

    pub async fn ask(&mut self, channel: u16, method: Method) -> Method {
        self.send(channel, method).await;
        self.method().await
    }

    pub async fn consume(&mut self, queue: &str) {
        let (queue, consumer_tag, arguments) = (queue.into(), "".into(), Table::default());
        let [no_local, no_ack, exclusive, no_wait] = [false; 4];
        let reply = self
            .ask(1, Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments })
            .await;
        assert!(matches!(reply, Method::BasicConsumeOk { .. }), "{reply:?}");
    }

    pub async fn publish(&mut self, queue: &str, body: &[u8]) {
        self.publish_with(queue, &[0, 0], body).await;
    }

    pub async fn publish_with(&mut self, queue: &str, properties: &[u8], body: &[u8]) {
        let (mut out, routing_key) = (Vec::new(), queue.into());
        put_method(
            &mut out,
            1,
            &Method::BasicPublish { exchange: "".into(), routing_key, mandatory: false, immediate: false },
        );
        put_content(&mut out, 1, properties, body, 4096);
        self.write(&out).await;
    }

    /// The next method, passing over content and heartbeats.
    pub async fn method(&mut self) -> Method {
        Method::parse(&self.payload(FrameKind::Method).await).unwrap()
    }

    pub async fn properties(&mut self) -> Vec<u8> {
        ContentHeader::parse(&self.payload(FrameKind::Header).await).unwrap().properties.into()
    }

    async fn payload(&mut self, kind: FrameKind) -> Vec<u8> {
        loop {
            let Some(frame) = Frame::parse(&self.input, 4096).unwrap() else {
                assert_ne!(soon(self.socket.read_buf(&mut self.input)).await.unwrap(), 0, "the broker hung up");
                continue;
            };
            let (payload, len) = ((frame.kind == kind).then(|| frame.payload.to_vec()), frame.wire_len());
            self.input.drain(..len);
            if let Some(payload) = payload {
                return payload;
            }
        }
    }

    /// All that the broker sends until it hangs up.
    pub async fn rest(mut self) -> Vec<u8> {
        let _ = soon(self.socket.read_to_end(&mut self.input)).await;
        self.input
    }
}

#[track_caller]
pub fn assert_closes_connection(method: &Method, expected: u16, words: &str) {
    let is_expected = matches!(method, Method::ConnectionClose { code, text, .. } if *code == expected && text.to_text().contains(words));
    assert!(is_expected, "expected {expected} with {words:?}, got {method:?}");
}
