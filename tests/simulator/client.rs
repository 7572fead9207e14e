//! An AMQP client with one channel, which never waits: the world is stepped until it has heard something.

use crate::world::World;
use lockstep_actors::Socket;
use lockstep_protocol::Name;
use lockstep_protocol::message::Value;
use lockstep_protocol::message::{Properties, Table};
use lockstep_protocol::wire::amqp091::*;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const FRAME_MAX: usize = 4096;

pub struct Client {
    socket: Socket,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    /// A method whose content is still arriving, with the length of its body.
    partial: Option<(Method, Content, Option<u64>)>,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    Method(Method),
    Delivery(Delivery),
    Returned,
    Hangup,
}

#[derive(Debug, Default, PartialEq)]
pub struct Content {
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub struct Delivery {
    pub tag: u64,
    pub redelivered: bool,
    pub was_got: bool,
    pub content: Content,
}

impl Delivery {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.content.body).trim_end().into()
    }

    pub fn header(&self, name: &str) -> Option<Value<'_>> {
        Properties::parse(&self.content.properties).unwrap().headers().get(name)
    }
}

impl Client {
    /// Sends the whole handshake at once. Its last reply is `channel.open-ok`.
    pub fn dial(world: &World, host: usize) -> Option<Self> {
        Self::dial_into(world, host, "/")
    }

    pub fn dial_into(world: &World, host: usize, virtual_host: &str) -> Option<Self> {
        let (socket, mut unsent) = (world.connect(host)?, PROTOCOL_HEADER.to_vec());
        let capabilities =
            Table::default().with_bool("consumer_cancel_notify", true).with_bool("connection.blocked", true);
        let properties = Table::default().with("capabilities", capabilities.as_value());
        for method in [
            Method::ConnectionStartOk {
                properties,
                mechanism: "PLAIN".into(),
                response: b"\0guest\0guest".into(),
                locale: "".into(),
            },
            Method::ConnectionTuneOk { channel_max: 1, frame_max: FRAME_MAX as u32, heartbeat: 0 },
            Method::ConnectionOpen { virtual_host: virtual_host.into(), capabilities: "".into(), insist: false },
        ] {
            put_method(&mut unsent, 0, &method);
        }
        put_method(&mut unsent, 1, &Method::ChannelOpen);
        Some(Self { socket, unsent, unread: Vec::new(), partial: None })
    }

    /// What the broker knows it by.
    pub fn address(&self) -> std::net::SocketAddr {
        self.socket.local
    }

    pub fn send(&mut self, method: Method) {
        put_method(&mut self.unsent, 1, &method);
    }

    pub fn close_connection(&mut self) {
        put_method(
            &mut self.unsent,
            0,
            &Method::ConnectionClose { code: 200, text: Name::default(), class: 0, method: 0 },
        );
    }

    pub fn publish(&mut self, exchange: &str, key: &str, body: impl AsRef<[u8]>) {
        self.publish_with(exchange, key, &Properties::default(), body.as_ref());
    }

    pub fn publish_with(&mut self, exchange: &str, key: &str, properties: &Properties, body: &[u8]) {
        self.send(Method::BasicPublish {
            exchange: exchange.into(),
            routing_key: key.into(),
            mandatory: false,
            immediate: false,
        });
        put_content(&mut self.unsent, 1, &properties.to_bytes(), body, FRAME_MAX);
    }

    pub fn ack(&mut self, tag: u64) {
        self.send(Method::BasicAck { tag, multiple: false });
    }

    pub fn flush(&mut self) {
        write_some(&mut self.socket, &mut self.unsent);
    }

    pub fn has_sent_all(&self) -> bool {
        self.unsent.is_empty()
    }

    pub fn poll(&mut self) -> Option<Event> {
        self.flush();
        loop {
            let Some(frame) = Frame::parse(&self.unread, FRAME_MAX).unwrap() else {
                match read_some(&mut self.socket, &mut self.unread) {
                    Some(0) => return Some(Event::Hangup),
                    Some(_) => continue,
                    None => return None,
                }
            };
            let (len, event) = (frame.wire_len(), Self::take(&mut self.partial, frame));
            self.unread.drain(..len);
            if event.is_some() {
                return event;
            }
        }
    }

    fn take(partial: &mut Option<(Method, Content, Option<u64>)>, frame: Frame) -> Option<Event> {
        match (frame.kind, &mut *partial) {
            (FrameKind::Method, None) => match Method::parse(frame.payload).unwrap() {
                Method::ConnectionStart { .. } | Method::ConnectionTune { .. } | Method::ConnectionOpenOk => {}
                method @ (Method::BasicDeliver { .. } | Method::BasicGetOk { .. } | Method::BasicReturn { .. }) => {
                    *partial = Some((method, Content::default(), None));
                }
                method => return Some(Event::Method(method)),
            },
            (FrameKind::Header, Some((_, content, len @ None))) => {
                let header = ContentHeader::parse(frame.payload).unwrap();
                (content.properties, *len) = (header.properties.into(), Some(header.body_len));
            }
            (FrameKind::Body, Some((_, content, Some(_)))) => content.body.extend(frame.payload),
            (FrameKind::Heartbeat, _) => {}
            (kind, _) => panic!("the broker sent a {kind:?} frame out of turn"),
        }
        match partial.take_if(|(_, content, len)| *len == Some(content.body.len() as u64))? {
            (
                method @ (Method::BasicDeliver { tag, redelivered, .. } | Method::BasicGetOk { tag, redelivered, .. }),
                content,
                _,
            ) => {
                let was_got = matches!(method, Method::BasicGetOk { .. });
                Some(Event::Delivery(Delivery { tag, redelivered, was_got, content }))
            }
            _ => Some(Event::Returned),
        }
    }
}

pub fn write_some(socket: &mut Socket, unsent: &mut Vec<u8>) {
    let context = &mut Context::from_waker(Waker::noop());
    if !unsent.is_empty()
        && let Poll::Ready(Ok(count)) = Pin::new(&mut socket.writer).poll_write(context, unsent)
    {
        unsent.drain(..count);
    }
}

/// How many bytes have come, which is zero after a hang-up.
pub fn read_some(socket: &mut Socket, unread: &mut Vec<u8>) -> Option<usize> {
    let mut bytes = [const { std::mem::MaybeUninit::uninit() }; 4096];
    let (mut buffer, context) = (ReadBuf::uninit(&mut bytes), &mut Context::from_waker(Waker::noop()));
    let is_ready = Pin::new(&mut socket.reader).poll_read(context, &mut buffer).is_ready();
    unread.extend_from_slice(buffer.filled());
    is_ready.then_some(buffer.filled().len())
}

pub fn declare(queue: &str, passive: bool, arguments: Table) -> Method {
    let [exclusive, auto_delete, no_wait] = [false; 3];
    Method::QueueDeclare { queue: queue.into(), passive, durable: true, exclusive, auto_delete, no_wait, arguments }
}

pub fn declare_exchange(name: &str, kind: &str, arguments: Table) -> Method {
    let ([passive, auto_delete, internal, no_wait], exchange, kind) = ([false; 4], name.into(), kind.into());
    Method::ExchangeDeclare { exchange, kind, passive, durable: true, auto_delete, internal, no_wait, arguments }
}

pub fn consume(queue: &str, no_ack: bool) -> Method {
    let ([no_local, exclusive, no_wait], arguments) = ([false; 3], Table::default());
    Method::BasicConsume {
        queue: queue.into(),
        consumer_tag: queue.into(),
        no_local,
        no_ack,
        exclusive,
        no_wait,
        arguments,
    }
}

pub fn prefetch(prefetch_count: u16) -> Method {
    Method::BasicQos { prefetch_size: 0, prefetch_count, global: false }
}

pub fn close() -> Method {
    Method::ChannelClose { code: 200, text: Name::default(), class: 0, method: 0 }
}

pub fn numbered(numbers: std::ops::Range<usize>) -> Vec<String> {
    numbers.map(|number| number.to_string()).collect()
}

/// What a story does with a client, stepping the world until each is done.
impl World {
    pub fn client(&mut self, host: usize) -> Client {
        self.client_in(host, "/")
    }

    pub fn client_in(&mut self, host: usize, virtual_host: &str) -> Client {
        let mut attempt = None;
        self.find("a connection", |world| {
            let mut client = attempt.take().or_else(|| Client::dial_into(world, host, virtual_host))?;
            match client.poll() {
                Some(Event::Method(Method::ChannelOpenOk)) => return Some(client),
                Some(_) => {}
                None => attempt = Some(client),
            }
            None
        })
    }

    pub fn hear(&mut self, client: &mut Client) -> Event {
        self.find("a reply", |_| client.poll())
    }

    pub fn delivery(&mut self, client: &mut Client) -> Delivery {
        match self.hear(client) {
            Event::Delivery(delivery) => delivery,
            other => panic!("expected a delivery, got {other:?}"),
        }
    }

    pub fn ask(&mut self, client: &mut Client, method: Method) -> Method {
        client.send(method);
        match self.hear(client) {
            Event::Method(reply @ (Method::ChannelClose { .. } | Method::ConnectionClose { .. })) => {
                panic!("{reply:?}")
            }
            Event::Method(reply) => reply,
            other => panic!("expected a reply, got {other:?}"),
        }
    }

    pub fn get(&mut self, client: &mut Client, queue: &str) -> Delivery {
        client.send(Method::BasicGet { queue: queue.into(), no_ack: false });
        self.delivery(client)
    }

    /// Declares the queue and publishes to it, and returns once that has been applied.
    pub fn fill(
        &mut self,
        host: usize,
        queue: &str,
        arguments: Table,
        bodies: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) {
        let mut client = self.client(host);
        self.ask(&mut client, declare(queue, false, arguments));
        for body in bodies {
            client.publish("", queue, body);
        }
        self.ask(&mut client, close());
    }

    pub fn take_all(&mut self, host: usize, queue: &str) -> Vec<Delivery> {
        let client = self.client(host);
        self.take_all_with(client, queue)
    }

    pub fn take_all_with(&mut self, mut client: Client, queue: &str) -> Vec<Delivery> {
        let mut taken = Vec::new();
        client.send(consume(queue, false));
        client.send(declare(queue, true, Table::default()));
        loop {
            match self.hear(&mut client) {
                Event::Delivery(delivery) => taken.push(delivery),
                Event::Method(Method::BasicConsumeOk { .. }) => {}
                Event::Method(Method::QueueDeclareOk { messages: 0, .. }) => {
                    client.send(Method::BasicCancel { consumer_tag: queue.into(), no_wait: false });
                }
                Event::Method(Method::BasicCancelOk { .. }) => break,
                Event::Method(Method::QueueDeclareOk { .. }) => {
                    // The rest may be waiting behind their groups.
                    client.send(Method::BasicAck { tag: 0, multiple: true });
                    client.send(declare(queue, true, Table::default()));
                }
                other => panic!("draining '{queue}' met {other:?}"),
            }
        }
        client.send(Method::BasicAck { tag: 0, multiple: true });
        self.ask(&mut client, close());
        taken
    }

    pub fn delete_queues(&mut self, host: usize, queues: &[&str]) {
        let (mut client, [if_unused, if_empty, no_wait]) = (self.client(host), [false; 3]);
        queues
            .iter()
            .for_each(|name| client.send(Method::QueueDelete { queue: (*name).into(), if_unused, if_empty, no_wait }));
        queues
            .iter()
            .for_each(|_| assert!(matches!(self.hear(&mut client), Event::Method(Method::QueueDeleteOk { .. }))));
    }

    pub fn drain(&mut self, host: usize, queue: &str) -> Vec<String> {
        self.take_all(host, queue).iter().map(Delivery::text).collect()
    }
}
