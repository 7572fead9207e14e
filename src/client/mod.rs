//! As much of an AMQP 0-9-1 client as links and the load tool need: one connection with one channel.
//! The clients of other protocols are in the modules below.
//!
//! Its buffers hold all partial reads and writes, so that waiting for a transfer is always safe to cancel.

mod amqp10;
pub(crate) mod api;
pub(crate) mod http;
mod stream_protocol;
mod tls;
mod uri;

pub(crate) use amqp10::Terminus;
pub(crate) use stream_protocol::StreamClient;
pub(crate) use tls::{NO_VERIFICATION, connector};
pub(crate) use uri::{TlsOptions, Uri};

use lockstep_protocol::archive::Malformed;
use lockstep_protocol::message::{Message, Table, Value};
use lockstep_protocol::wire::amqp10::EMPTY_FRAME;
use lockstep_protocol::wire::amqp091::{
    Frame, FrameKind, HEARTBEAT_FRAME, Method, ORIGINALS_CAPABILITY, PROTOCOL_HEADER, content_header_bytes,
    put_content, put_feed_events, put_method, put_whole_content,
};
use lockstep_protocol::{Fault, Name};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};

const CHANNEL: u16 = 1;
const FRAME_BYTES_MAX: u32 = 128 << 10;
const READ_BYTES: usize = 256 << 10;
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// An error for the operator: one line that says what to do.
pub(crate) type Error = Box<dyn std::error::Error + Send + Sync>;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// The broker closed the channel. The connection can still be used.
    #[error("the broker says {code} {text}")]
    ChannelClosed { code: u16, text: Name },
    #[error("{0}")]
    Other(String),
}

macro_rules! failures {
    ($($type:ty),*) => {$(
        impl From<$type> for Failure {
            fn from(cause: $type) -> Self {
                Self::Other(cause.to_string())
            }
        }
    )*};
}

failures!(&str, String, std::io::Error, Fault, Malformed, crate::Error, lockstep_protocol::wire::amqp10::Failure);

/// What the client tells the broker about itself.
pub(crate) struct Greeting {
    pub product: &'static str,
    pub connection_name: String,
    pub capabilities: &'static [&'static str],
    /// With this the client speaks AMQP 1.0, and has one link in place of its channel.
    pub terminus: Option<Terminus>,
    /// The heartbeat interval in seconds, unless the URI has one. Zero turns heartbeats off.
    pub heartbeat: u16,
}

pub(crate) struct Client {
    stream: Box<dyn Stream>,
    link: Option<Box<amqp10::Link>>,
    /// The broker's properties.
    broker: Table,
    /// Why the broker is not taking publishes.
    pub blocked_by: Option<Name>,
    frame_max: usize,
    input: Vec<u8>,
    taken: usize,
    output: Vec<u8>,
    written: usize,
    is_flushed: bool,
    ticker: Option<Interval>,
    silent_ticks: u32,
    silent_ticks_max: u32,
}

pub(crate) enum Received<'a> {
    Method(Method),
    Header(&'a [u8]),
    Body(&'a [u8]),
    /// A delivery from a broker of AMQP 1.0.
    Whole {
        tag: u64,
        stored: Vec<u8>,
    },
}

impl Client {
    pub async fn connect<S: Stream + 'static>(
        dial: impl Future<Output = std::io::Result<S>>,
        uri: &Uri,
        virtual_host: &[u8],
        greeting: Greeting,
    ) -> Result<Self, Failure> {
        let open = async {
            let mut stream: Box<dyn Stream> = Box::new(dial.await?);
            if let Some((options, address)) = uri.tls.clone().zip(uri.address.as_ref()) {
                stream = tls::secure(stream, address, options).await?;
            }
            let mut client = Self {
                stream,
                link: None,
                broker: Table::default(),
                blocked_by: None,
                frame_max: FRAME_BYTES_MAX as usize,
                input: Vec::new(),
                taken: 0,
                output: Vec::new(),
                written: 0,
                is_flushed: true,
                ticker: None,
                silent_ticks: 0,
                silent_ticks_max: 0,
            };
            match greeting.terminus.clone() {
                Some(terminus) => client.open_amqp10(uri, terminus, &greeting).await?,
                None => client.open(uri, virtual_host, greeting).await?,
            }
            Ok::<_, Failure>(client)
        };
        let opened = timeout(uri.connection_timeout, open).await.unwrap_or_else(|_| Err("it does not answer".into()));
        opened.map_err(|error| format!("cannot connect to {uri}: {error}").into())
    }

    async fn open_amqp10(&mut self, uri: &Uri, terminus: Terminus, greeting: &Greeting) -> Result<(), Failure> {
        self.link = Some(amqp10::Link::open(uri, terminus, greeting, &mut self.output).into());
        self.reply().await?;
        let link = self.link.as_mut().expect("it has just been made");
        let interval = Duration::from_secs(link.idle_seconds.into());
        let theirs = Some(link.remote_idle_millis)
            .filter(|millis| *millis > 0)
            .map(|it| Duration::from_millis(it.max(100).into()));
        self.broker = std::mem::take(&mut link.properties);
        self.start_heartbeats(interval, interval.min(theirs.unwrap_or(interval)) / 2);
        Ok(())
    }

    /// Sends a heartbeat in each period. The broker may miss two of its own, which are an interval apart.
    fn start_heartbeats(&mut self, interval: Duration, period: Duration) {
        self.silent_ticks_max = (2 * interval).div_duration_f32(period).ceil() as u32;
        self.ticker
            .insert(interval_at(Instant::now() + period, period))
            .set_missed_tick_behavior(MissedTickBehavior::Delay);
    }

    async fn open(&mut self, uri: &Uri, virtual_host: &[u8], greeting: Greeting) -> Result<(), Failure> {
        self.output.extend_from_slice(PROTOCOL_HEADER);
        match self.reply().await {
            Ok(Method::ConnectionStart { properties, .. }) => self.broker = properties,
            Err(failure) if self.input.is_empty() => return Err(failure),
            _ => return Err("it does not speak AMQP 0-9-1; check the port, and amqp:// against amqps://".into()),
        }
        let capabilities = ["authentication_failure_close", "consumer_cancel_notify", "connection.blocked"];
        let capabilities = capabilities.iter().chain(greeting.capabilities);
        let capabilities = capabilities.fold(Table::default(), |all, name| all.with_bool(name, true));
        let properties = Table::default()
            .with_string("product", greeting.product)
            .with_string("connection_name", greeting.connection_name)
            .with("capabilities", capabilities.as_value());
        let (mechanism, response) = uri.credentials();
        let login =
            Method::ConnectionStartOk { properties, mechanism: mechanism.into(), response, locale: "en_US".into() };
        put_method(&mut self.output, 0, &login);
        let Method::ConnectionTune { frame_max, .. } = self.reply().await? else {
            return Err("it wants more than a password".into());
        };
        let frame_max = if frame_max == 0 { FRAME_BYTES_MAX } else { frame_max.clamp(4096, FRAME_BYTES_MAX) };
        let heartbeat = uri.heartbeat.filter(|seconds| *seconds > 0).unwrap_or(greeting.heartbeat);
        self.frame_max = frame_max as usize;
        put_method(&mut self.output, 0, &Method::ConnectionTuneOk { channel_max: CHANNEL, frame_max, heartbeat });
        let (virtual_host, capabilities) = (virtual_host.into(), Name::default());
        put_method(&mut self.output, 0, &Method::ConnectionOpen { virtual_host, capabilities, insist: false });
        self.reply().await?;
        if heartbeat > 0 {
            let interval = Duration::from_secs(heartbeat.into());
            self.start_heartbeats(interval, interval / 2);
        }
        self.call(&Method::ChannelOpen).await.map(drop)
    }

    /// Returns one of the broker's properties, or an empty string.
    pub fn broker_property(&self, name: &str) -> String {
        self.broker.get(name).and_then(Value::as_string).map(Name::from).unwrap_or_default().to_text()
    }

    pub fn broker_can(&self, capability: &str) -> bool {
        self.broker.get("capabilities").and_then(|all| all.as_table()?.get(capability)?.as_bool()) == Some(true)
    }

    pub fn speaks_amqp10(&self) -> bool {
        self.link.is_some()
    }

    /// Why the broker last refused a message, if its protocol says that.
    pub fn take_refusal(&mut self) -> Option<String> {
        self.link.as_mut()?.refusal.take()
    }

    pub fn send(&mut self, method: &Method) {
        self.send_on(CHANNEL, method);
    }

    fn send_on(&mut self, channel: u16, method: &Method) {
        match &mut self.link {
            Some(link) => link.send(method, &mut self.output),
            None => put_method(&mut self.output, channel, method),
        }
    }

    /// Like `publish`, but a message of AMQP 1.0 stays whole if the broker can take it so.
    pub fn pass_on(&mut self, method: &Method, message: &Message) -> Result<(), Failure> {
        if let Some(link) = &mut self.link {
            link.publish(message, &mut self.output);
        } else if message.original.is_some() && self.broker_can(ORIGINALS_CAPABILITY) {
            self.check_frame("a message's properties", content_header_bytes(message.properties))?;
            self.send(method);
            put_whole_content(&mut self.output, CHANNEL, message, self.frame_max);
        } else {
            self.publish(method, message.properties, message.body)?;
        }
        Ok(())
    }

    /// Buffers a publish. Fails and sends nothing if the properties do not fit in a frame.
    pub fn publish(&mut self, method: &Method, properties: &[u8], body: &[u8]) -> Result<(), Failure> {
        self.check_frame("a message's properties", content_header_bytes(properties))?;
        self.send(method);
        put_content(&mut self.output, CHANNEL, properties, body, self.frame_max);
        Ok(())
    }

    fn check_frame(&self, what: &str, bytes: usize) -> Result<(), Failure> {
        if bytes <= self.frame_max {
            return Ok(());
        }
        Err(format!("a frame for {what} takes {bytes} bytes, and the broker's frame_max is {}", self.frame_max).into())
    }

    pub fn send_events(&mut self, bytes: &[u8]) {
        put_feed_events(&mut self.output, CHANNEL, bytes, self.frame_max);
    }

    pub fn unwritten(&self) -> usize {
        self.output.len() - self.written
    }

    /// How much has yet to be written, with what waits for the broker's credit.
    pub fn unsent(&self) -> usize {
        self.unwritten() + self.link.as_ref().map_or(0, |link| link.waiting_bytes())
    }

    /// Sends a method and waits for its reply. Messages that come before the reply are dropped.
    pub async fn call(&mut self, method: &Method) -> Result<Method, Failure> {
        let before = self.output.len();
        self.send(method);
        self.check_frame(method.name(), self.output.len() - before).inspect_err(|_| self.output.truncate(before))?;
        timeout(REPLY_TIMEOUT, self.reply()).await.map_err(|_| format!("there was no reply to {}", method.name()))?
    }

    /// Sends a passive declaration, and returns whether the queue or exchange exists.
    pub async fn finds(&mut self, declaration: &Method) -> Result<bool, Failure> {
        match self.call(declaration).await {
            Err(Failure::ChannelClosed { code: 404, .. }) => self.call(&Method::ChannelOpen).await.map(|_| false),
            answer => answer.map(|_| true),
        }
    }

    pub async fn renew_channel(&mut self) -> Result<(), Failure> {
        self.call(&Method::ChannelClose { code: 200, text: Name::default(), class: 0, method: 0 }).await?;
        self.call(&Method::ChannelOpen).await.map(drop)
    }

    /// Closes the connection, and returns once the broker has taken all that was sent.
    pub async fn close(mut self) -> Result<(), Failure> {
        let close = Method::ConnectionClose { code: 200, text: Name::default(), class: 0, method: 0 };
        self.send_on(0, &close);
        let closed = async {
            while self.reply().await? != Method::ConnectionCloseOk {}
            Ok(())
        };
        timeout(REPLY_TIMEOUT, closed).await.map_err(|_| "there was no reply to connection.close")?
    }

    /// Runs `work` while sending heartbeats and reading, since RabbitMQ drops a client that does not read.
    pub async fn beside<T>(&mut self, work: impl Future<Output = T>) -> T {
        let keep_alive = async {
            while self.transfer(true).await.is_ok() {}
            std::future::pending().await
        };
        tokio::select! {
            biased;
            done = work => done,
            never = keep_alive => never,
        }
    }

    async fn reply(&mut self) -> Result<Method, Failure> {
        loop {
            match self.receive()? {
                Some(Received::Method(Method::BasicDeliver { .. } | Method::FeedEvents { .. })) => {}
                Some(Received::Method(method)) => return Ok(method),
                Some(_) => {}
                None => self.transfer(true).await?,
            }
        }
    }

    /// Returns the next frame that has been read. It is an error if the broker closes the channel or the connection.
    pub fn receive(&mut self) -> Result<Option<Received<'_>>, Failure> {
        if let Some(link) = &mut self.link {
            let mut rest = &self.input[self.taken..];
            let received = link.receive(&mut rest, &mut self.output);
            self.taken = self.input.len() - rest.len();
            return received;
        }
        while let Some(frame) = Frame::parse(&self.input[self.taken..], FRAME_BYTES_MAX as usize)? {
            self.taken += frame.wire_len();
            return Ok(Some(match frame.kind {
                FrameKind::Heartbeat => continue,
                FrameKind::Header => Received::Header(frame.payload),
                FrameKind::Body => Received::Body(frame.payload),
                FrameKind::Method => match Method::parse(frame.payload)? {
                    Method::ConnectionClose { code, text, .. } => {
                        return Err(Failure::ChannelClosed { code, text }.to_string().into());
                    }
                    Method::ChannelClose { code, text, .. } => {
                        put_method(&mut self.output, CHANNEL, &Method::ChannelCloseOk);
                        return Err(Failure::ChannelClosed { code, text });
                    }
                    Method::BasicCancel { .. } => return Err("the broker cancelled a consumer".into()),
                    Method::ConnectionBlocked { reason } => {
                        self.blocked_by = Some(reason);
                        continue;
                    }
                    Method::ConnectionUnblocked => {
                        self.blocked_by = None;
                        continue;
                    }
                    method => Received::Method(method),
                },
            }));
        }
        Ok(None)
    }

    /// Waits until something has been read or written. Safe to cancel.
    pub async fn transfer(&mut self, may_read: bool) -> Result<(), Failure> {
        std::future::poll_fn(|context| self.poll_transfer(context, may_read)).await
    }

    pub fn poll_transfer(&mut self, context: &mut Context, may_read: bool) -> Poll<Result<(), Failure>> {
        while self.ticker.as_mut().is_some_and(|ticker| ticker.poll_tick(context).is_ready()) {
            self.silent_ticks = if may_read { self.silent_ticks + 1 } else { 0 };
            if self.unwritten() == 0 {
                self.output.extend_from_slice(if self.link.is_some() { EMPTY_FRAME } else { HEARTBEAT_FRAME });
            }
        }
        let has_written = self.poll_write(context)?.is_ready();
        self.input.drain(..std::mem::take(&mut self.taken));
        self.input.reserve(READ_BYTES);
        let read = if may_read { pin!(self.stream.read_buf(&mut self.input)).poll(context)? } else { Poll::Pending };
        match read {
            Poll::Ready(0) => return Poll::Ready(Err("the broker hung up".into())),
            Poll::Ready(_) => self.silent_ticks = 0,
            Poll::Pending if self.silent_ticks > self.silent_ticks_max => {
                return Poll::Ready(Err("the broker has missed two heartbeats".into()));
            }
            Poll::Pending if !has_written => return Poll::Pending,
            Poll::Pending => {}
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(&mut self, context: &mut Context) -> Poll<std::io::Result<()>> {
        let mut progress = Poll::Pending;
        if self.unwritten() > 0
            && let Poll::Ready(count) = Pin::new(&mut self.stream).poll_write(context, &self.output[self.written..])?
        {
            (self.written, self.is_flushed, progress) = (self.written + count, false, Poll::Ready(Ok(())));
        }
        if self.written >= self.unwritten() {
            self.output.drain(..std::mem::take(&mut self.written));
        }
        // The TLS layer may still hold some of the output.
        self.is_flushed = self.is_flushed || Pin::new(&mut self.stream).poll_flush(context)?.is_ready();
        progress
    }
}
