//! An AMQP 0-9-1 client that does next to nothing, so that it can ask as much as the broker takes.

use crate::Result;
use lockstep_protocol::Name;
use lockstep_protocol::message::{Properties, Table};
use lockstep_protocol::wire::amqp091::{Frame, FrameKind, Method, PROTOCOL_HEADER, put_content, put_method};
use std::io::{Read, Write};
use std::net::TcpStream;

const FRAME_MAX: usize = 128 << 10;

pub struct Raw {
    socket: TcpStream,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    taken: usize,
}

impl Raw {
    /// With channel 1 open.
    pub fn open(address: &str) -> Result<Self> {
        let mut raw =
            Self { socket: TcpStream::connect(address)?, unsent: PROTOCOL_HEADER.into(), unread: Vec::new(), taken: 0 };
        raw.socket.set_nodelay(true)?;
        let (properties, locale, capabilities) = Default::default();
        for method in [
            Method::ConnectionStartOk {
                properties,
                mechanism: "PLAIN".into(),
                response: b"\0guest\0guest".into(),
                locale,
            },
            Method::ConnectionTuneOk { channel_max: 0, frame_max: FRAME_MAX as u32, heartbeat: 0 },
            Method::ConnectionOpen { virtual_host: "/".into(), capabilities, insist: false },
        ] {
            raw.send_on(0, method)?;
        }
        raw.send(Method::ChannelOpen)?;
        raw.until(|method| *method == Method::ChannelOpenOk).map(|_| raw)
    }

    pub fn send(&mut self, method: Method) -> Result {
        self.send_on(1, method)
    }

    pub fn send_on(&mut self, channel: u16, method: Method) -> Result {
        put_method(&mut self.unsent, channel, &method);
        if self.unsent.len() < FRAME_MAX { Ok(()) } else { self.flush() }
    }

    /// Its body is empty.
    pub fn publish(&mut self, exchange: &str, key: &str, properties: &Properties) -> Result {
        let (exchange, routing_key) = (exchange.into(), key.into());
        self.send(Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false })?;
        put_content(&mut self.unsent, 1, &properties.to_bytes(), b"", FRAME_MAX);
        Ok(())
    }

    pub fn declare(&mut self, queue: &str, exclusive: bool, arguments: Table) -> Result {
        let (queue, [passive, auto_delete], [durable, no_wait]) = (queue.into(), [false; 2], [true; 2]);
        self.send(Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments })
    }

    pub fn bind(&mut self, queue: &str, exchange: &str, key: &str, arguments: Table) -> Result {
        let [queue, exchange, routing_key] = [queue, exchange, key].map(Name::from);
        self.send(Method::QueueBind { queue, exchange, routing_key, no_wait: true, arguments })
    }

    /// The queue's ready messages, once all that has been sent is applied.
    pub fn count(&mut self, queue: &str) -> Result<usize> {
        let (queue, arguments, [durable, exclusive, auto_delete, no_wait]) =
            (queue.into(), Table::default(), [false; 4]);
        self.send(Method::QueueDeclare { queue, passive: true, durable, exclusive, auto_delete, no_wait, arguments })?;
        loop {
            if let Method::QueueDeclareOk { messages, .. } = self.until(|_| true)? {
                return Ok(messages as usize);
            }
        }
    }

    pub fn close(mut self) -> Result {
        self.send_on(0, Method::ConnectionClose { code: 200, text: Name::default(), class: 0, method: 0 })?;
        self.until(|method| *method == Method::ConnectionCloseOk).map(drop)
    }

    /// Reads up to a method that passes. The broker's closing anything is an error.
    pub fn until(&mut self, mut is_last: impl FnMut(&Method) -> bool) -> Result<Method> {
        self.flush()?;
        loop {
            let Some(frame) = Frame::parse(&self.unread[self.taken..], FRAME_MAX)? else {
                self.unread.drain(..std::mem::take(&mut self.taken));
                let mut buffer = [0; 64 << 10];
                match self.socket.read(&mut buffer)? {
                    0 => return Err("the broker hung up".into()),
                    count => self.unread.extend_from_slice(&buffer[..count]),
                }
                continue;
            };
            self.taken += frame.wire_len();
            match (frame.kind == FrameKind::Method).then(|| Method::parse(frame.payload)).transpose()? {
                Some(Method::ChannelClose { text, .. } | Method::ConnectionClose { text, .. }) => {
                    return Err(text.to_text().into());
                }
                Some(method) if is_last(&method) => return Ok(method),
                _ => {}
            }
        }
    }

    fn flush(&mut self) -> Result {
        self.socket.write_all(&self.unsent)?;
        self.unsent.clear();
        Ok(())
    }
}
