//! Just enough of an AMQP 0-9-1 client to load a broker: one connection with one channel.

use super::uri::Uri;
use crate::cli::Complaint;
use lockstep_protocol::Name;
use lockstep_protocol::amqp091::{Frame, FrameKind, Method, PROTOCOL_HEADER, Table, put_content, put_method};
use std::{io::ErrorKind, time::Duration};
use tokio::{io::Interest, net::TcpStream, time::timeout};

const CHANNEL: u16 = 1;
const FRAME_BYTES_MAX: u32 = 128 << 10;
const READ_BYTES: usize = 256 << 10;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Client {
    socket: TcpStream,
    frame_max: usize,
    input: Vec<u8>,
    taken: usize,
    output: Vec<u8>,
    written: usize,
}

pub(super) enum Heard<'a> {
    Method(Method),
    Header(&'a [u8]),
    Body(&'a [u8]),
}

impl Client {
    pub async fn connect(uri: &Uri) -> Result<Self, Complaint> {
        let opened = timeout(REPLY_TIMEOUT, Self::open(uri)).await.unwrap_or_else(|_| Err("it does not answer".into()));
        opened.map_err(|error| format!("cannot connect to {}: {error}", uri.address).into())
    }

    async fn open(uri: &Uri) -> Result<Self, Complaint> {
        let socket = TcpStream::connect(&uri.address).await?;
        socket.set_nodelay(true)?;
        let (input, output) = (Vec::new(), PROTOCOL_HEADER.to_vec());
        let mut client = Self { socket, frame_max: FRAME_BYTES_MAX as usize, input, taken: 0, output, written: 0 };
        client.reply().await?;
        let capabilities = ["authentication_failure_close", "consumer_cancel_notify", "connection.blocked"];
        let capabilities = capabilities.iter().fold(Table::default(), |table, name| table.with_bool(name, true));
        let properties =
            Table::default().with_string("product", "lockstep perf").with("capabilities", capabilities.as_value());
        let response = [&[][..], &uri.user, &uri.password].join(&0);
        let login =
            Method::ConnectionStartOk { properties, mechanism: "PLAIN".into(), response, locale: "en_US".into() };
        put_method(&mut client.output, 0, &login);
        let Method::ConnectionTune { frame_max, .. } = client.reply().await? else {
            return Err("it wants more than a password".into());
        };
        let frame_max = if frame_max == 0 { FRAME_BYTES_MAX } else { frame_max.clamp(4096, FRAME_BYTES_MAX) };
        client.frame_max = frame_max as usize;
        put_method(&mut client.output, 0, &Method::ConnectionTuneOk { channel_max: CHANNEL, frame_max, heartbeat: 0 });
        let (virtual_host, capabilities) = (uri.virtual_host[..].into(), Name::default());
        put_method(&mut client.output, 0, &Method::ConnectionOpen { virtual_host, capabilities, insist: false });
        client.reply().await?;
        client.call(&Method::ChannelOpen).await?;
        Ok(client)
    }

    pub fn send(&mut self, method: &Method) {
        put_method(&mut self.output, CHANNEL, method);
    }

    pub fn send_content(&mut self, properties: &[u8], body: &[u8]) {
        put_content(&mut self.output, CHANNEL, properties, body, self.frame_max);
    }

    pub fn unwritten(&self) -> usize {
        self.output.len() - self.written
    }

    pub async fn call(&mut self, method: &Method) -> Result<Method, Complaint> {
        self.send(method);
        timeout(REPLY_TIMEOUT, self.reply()).await.map_err(|_| format!("there was no reply to {}", method.name()))?
    }

    /// Returns once the broker has taken all that was sent.
    pub async fn close(mut self) -> Result<(), Complaint> {
        let close = Method::ConnectionClose { code: 200, text: Name::default(), class: 0, method: 0 };
        put_method(&mut self.output, 0, &close);
        let closed = async {
            while self.reply().await? != Method::ConnectionCloseOk {}
            Ok(())
        };
        timeout(REPLY_TIMEOUT, closed).await.map_err(|_| "there was no reply to connection.close")?
    }

    async fn reply(&mut self) -> Result<Method, Complaint> {
        loop {
            match self.hear()? {
                Some(Heard::Method(method)) => return Ok(method),
                Some(_) => {}
                None => self.transfer().await?,
            }
        }
    }

    /// The next frame that has been read. The broker's closing anything is an error.
    pub fn hear(&mut self) -> Result<Option<Heard<'_>>, Complaint> {
        while let Some(frame) = Frame::parse(&self.input[self.taken..], self.frame_max)? {
            self.taken += frame.wire_len();
            return Ok(Some(match frame.kind {
                FrameKind::Heartbeat => continue,
                FrameKind::Header => Heard::Header(frame.payload),
                FrameKind::Body => Heard::Body(frame.payload),
                FrameKind::Method => match Method::parse(frame.payload)? {
                    Method::ConnectionClose { code, text, .. } | Method::ChannelClose { code, text, .. } => {
                        return Err(format!("the broker says {code} {text}").into());
                    }
                    Method::BasicCancel { .. } => return Err("the broker cancelled a consumer".into()),
                    Method::ConnectionBlocked { reason } => {
                        eprintln!("the broker has blocked a publisher: {reason}");
                        continue;
                    }
                    Method::ConnectionUnblocked => continue,
                    method => Heard::Method(method),
                },
            }));
        }
        Ok(None)
    }

    /// Waits until something has been read or written. Safe to cancel.
    pub async fn transfer(&mut self) -> Result<(), Complaint> {
        tokio::task::consume_budget().await;
        let interest = if self.unwritten() > 0 { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        self.socket.ready(interest).await?;
        let unless_busy = |result: std::io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            result => result.map(Some),
        };
        if self.unwritten() > 0 {
            self.written += unless_busy(self.socket.try_write(&self.output[self.written..]))?.unwrap_or(0);
        }
        if self.written >= self.unwritten() {
            self.output.drain(..std::mem::take(&mut self.written));
        }
        self.input.drain(..std::mem::take(&mut self.taken));
        self.input.reserve(READ_BYTES);
        match unless_busy(self.socket.try_read_buf(&mut self.input))? {
            Some(0) => Err("the broker hung up".into()),
            _ => Ok(()),
        }
    }
}
