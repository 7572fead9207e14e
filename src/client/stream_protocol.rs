//! As much of a client of RabbitMQ's stream protocol as the load tool needs. Waiting is always safe to cancel.

use super::{Failure, READ_BYTES, REPLY_TIMEOUT, Uri};
use lockstep_protocol::wire::stream::{Code, Frame, RESPONSE, Writer, key, put_frame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

pub(crate) struct StreamClient {
    socket: TcpStream,
    input: Vec<u8>,
    taken: usize,
    output: Vec<u8>,
    written: usize,
}

impl StreamClient {
    pub async fn connect(uri: &Uri) -> Result<Self, Failure> {
        let address = uri.address.as_deref().unwrap_or("localhost:5552");
        Self::open(address, uri).await.map_err(|error| format!("cannot connect to {address}: {error}").into())
    }

    async fn open(address: &str, uri: &Uri) -> Result<Self, Failure> {
        let socket =
            timeout(uri.connection_timeout, TcpStream::connect(address)).await.map_err(|_| "it does not answer")??;
        socket.set_nodelay(true)?;
        let mut client = Self { socket, input: Vec::new(), taken: 0, output: Vec::new(), written: 0 };
        let login = [&[][..], uri.user(), uri.login.as_ref().map_or(b"guest", |(_, password)| password)].join(&0);
        client.call(key::PEER_PROPERTIES, &[], |it| it.pairs([("product", "lockstep perf")])).await?;
        client.call(key::SASL_HANDSHAKE, &[], |it| it).await?;
        client.call(key::SASL_AUTHENTICATE, &[], |it| it.string("PLAIN").bytes(&login)).await?;
        client.send(key::TUNE | RESPONSE, |it| it.u32(1 << 20).u32(0));
        client.call(key::OPEN, &[], |it| it.string(uri.virtual_host.as_deref().unwrap_or(b"/"))).await?;
        Ok(client)
    }

    pub fn send(&mut self, key: u16, fill: impl for<'a, 'b> FnOnce(&'a mut Writer<'b>) -> &'a mut Writer<'b>) {
        put_frame(&mut self.output, key, |fields| _ = fill(fields));
    }

    pub fn unwritten(&self) -> usize {
        self.output.len() - self.written
    }

    /// Sends a request and waits for its response, which fails unless its code is OK or a tolerated one.
    pub async fn call(
        &mut self,
        key: u16,
        tolerated: &[Code],
        fill: impl for<'a, 'b> FnOnce(&'a mut Writer<'b>) -> &'a mut Writer<'b>,
    ) -> Result<(), Failure> {
        self.send(key, |fields| fill(fields.u32(1)));
        let answered = async {
            loop {
                match self.next_frame()? {
                    Some(mut frame) if frame.key == key | RESPONSE => {
                        break Ok(frame.fields.0.u32().and(frame.fields.0.u16())?);
                    }
                    Some(_) => {}
                    None => self.transfer().await?,
                }
            }
        };
        let code: Result<u16, Failure> = timeout(REPLY_TIMEOUT, answered).await.map_err(|_| "there was no response")?;
        match code? {
            code if [Code::Ok].iter().chain(tolerated).any(|it| *it as u16 == code) => Ok(()),
            code if code == Code::NoStream as u16 => Err("there is no such stream".into()),
            code if code == Code::AuthenticationFailure as u16 => Err("the login was refused".into()),
            code => Err(format!("the broker answers command {key:#04x} with code {code:#04x}").into()),
        }
    }

    pub async fn close(mut self) -> Result<(), Failure> {
        self.call(key::CLOSE, &[], |it| it.u16(Code::Ok as u16).string("")).await
    }

    fn next_frame(&mut self) -> Result<Option<Frame<'_>>, Failure> {
        let Some(mut frame) = Frame::parse(&self.input[self.taken..], u32::MAX as usize)? else { return Ok(None) };
        self.taken += frame.wire_len();
        match frame.key {
            key::CLOSE => {
                let reason = frame.fields.0.take(6).and(frame.fields.string())?;
                Err(format!("the broker closed the connection: {}", lockstep_protocol::Name::from(reason)).into())
            }
            _ => Ok(Some(frame)),
        }
    }

    /// Returns the next chunk, confirm or refusal that has been read.
    pub fn receive(&mut self) -> Result<Option<Frame<'_>>, Failure> {
        match self.next_frame()? {
            Some(frame) if ![key::DELIVER, key::PUBLISH_CONFIRM, key::PUBLISH_ERROR].contains(&frame.key) => {
                Err(format!("the stream is no longer available (command {:#04x})", frame.key).into())
            }
            frame => Ok(frame),
        }
    }

    /// Waits until something has been read or written.
    pub async fn transfer(&mut self) -> Result<(), Failure> {
        self.input.drain(..std::mem::take(&mut self.taken));
        self.input.reserve(READ_BYTES);
        if self.written >= self.unwritten() {
            self.output.drain(..std::mem::take(&mut self.written));
        }
        let ((mut reader, mut writer), unwritten) = (self.socket.split(), &self.output[self.written..]);
        tokio::select! {
            count = writer.write(unwritten), if !unwritten.is_empty() => self.written += count?,
            count = reader.read_buf(&mut self.input) => if count? == 0 {
                return Err("the broker hung up".into());
            },
        }
        Ok(())
    }
}
