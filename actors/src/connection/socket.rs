//! The two directions of a socket, with buffers that are large only while they are busy.

use crate::runtime::Guard;
use std::io::{ErrorKind, Result};
use std::{pin::pin, task::Poll};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const READ_BYTES_MIN: usize = 2 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

/// Channels keep within their budget, so only the connection's own replies to a client that never reads come to this.
const UNBUDGETED_BYTES_MAX: usize = 1 << 20;

pub(super) struct Incoming {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    pub buffer: Vec<u8>,
    read_bytes: usize,
    pub total_bytes: u64,
}

pub(super) struct Outgoing {
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// Where frames are added, with the guards that wait for them to be written.
    pub buffer: Vec<u8>,
    pub guards: Vec<Guard>,
    unbudgeted_bytes: usize,
    /// What is being written, and how far that has got.
    front: Vec<u8>,
    front_guards: Vec<Guard>,
    written: usize,
    is_active: bool,
    pub total_bytes: u64,
}

pub(super) struct Progress {
    pub has_read: bool,
}

/// Waits until either direction moves, and gives both a turn so that neither starves the other. Safe to cancel.
pub(super) async fn transfer(incoming: &mut Incoming, may_read: bool, outgoing: &mut Outgoing) -> Result<Progress> {
    std::future::poll_fn(|context| {
        let has_written = !outgoing.is_empty() && pin!(outgoing.write_some()).poll(context)?.is_ready();
        let has_read = may_read && pin!(incoming.read_some()).poll(context)?.is_ready();
        if has_written || has_read { Poll::Ready(Ok(Progress { has_read })) } else { Poll::Pending }
    })
    .await
}

impl Incoming {
    pub fn new(reader: Box<dyn AsyncRead + Send + Unpin>) -> Self {
        Self { reader, buffer: Vec::new(), read_bytes: READ_BYTES_MIN, total_bytes: 0 }
    }

    pub async fn read_some(&mut self) -> Result<()> {
        if self.buffer.capacity() - self.buffer.len() < self.read_bytes / 2 {
            self.buffer.reserve_exact(self.read_bytes);
        }
        match self.reader.read_buf(&mut self.buffer).await? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => self.total_bytes += count as u64,
        }
        if self.buffer.len() == self.buffer.capacity() {
            self.read_bytes = READ_BYTES_MAX.min(self.read_bytes * 4);
        }
        Ok(())
    }

    /// What has been read and not yet taken, and the rest.
    pub fn into_parts(self) -> (Vec<u8>, Box<dyn AsyncRead + Send + Unpin>) {
        (self.buffer, self.reader)
    }

    pub fn shrink(&mut self) {
        self.read_bytes = READ_BYTES_MIN;
        self.buffer.shrink_to(READ_BYTES_MIN);
    }

    pub async fn read_header(&mut self) -> Result<[u8; 8]> {
        loop {
            if let Some(&header) = self.buffer.first_chunk::<8>() {
                self.buffer.drain(..header.len());
                return Ok(header);
            }
            self.read_some().await?;
        }
    }

    pub async fn skip_to_end(&mut self) {
        self.buffer.clear();
        while self.read_some().await.is_ok() {
            self.buffer.clear();
        }
    }
}

impl Outgoing {
    pub fn new(writer: Box<dyn AsyncWrite + Send + Unpin>) -> Self {
        let (buffer, guards, front, front_guards) = Default::default();
        Self {
            writer,
            buffer,
            guards,
            unbudgeted_bytes: 0,
            front,
            front_guards,
            written: 0,
            is_active: false,
            total_bytes: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.front.is_empty() && self.buffer.is_empty()
    }

    pub fn into_writer(self) -> Box<dyn AsyncWrite + Send + Unpin> {
        self.writer
    }

    pub fn is_clogged(&self) -> bool {
        self.unbudgeted_bytes > UNBUDGETED_BYTES_MAX
    }

    /// Adds frames of the connection's own.
    pub fn put_unbudgeted(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let before = self.buffer.len();
        write(&mut self.buffer);
        self.unbudgeted_bytes += self.buffer.len() - before;
    }

    /// Whether anything has been written since the last call. If not, the buffers are given back.
    pub fn take_activity(&mut self) -> bool {
        if !self.is_active {
            self.buffer.shrink_to_fit();
            self.front.shrink_to_fit();
        }
        std::mem::take(&mut self.is_active)
    }

    pub async fn flush(&mut self) -> Result<()> {
        while !self.is_empty() {
            self.write_some().await?;
        }
        Ok(())
    }

    async fn write_some(&mut self) -> Result<()> {
        if self.front.is_empty() {
            std::mem::swap(&mut self.front, &mut self.buffer);
            std::mem::swap(&mut self.front_guards, &mut self.guards);
            self.unbudgeted_bytes = 0;
        }
        if self.written < self.front.len() {
            match self.writer.write(&self.front[self.written..]).await? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => (self.written, self.total_bytes) = (self.written + count, self.total_bytes + count as u64),
            }
            // A heartbeat does not count, or the next pulse would leave one out.
            self.is_active |= self.front != lockstep_protocol::amqp091::HEARTBEAT_FRAME;
        }
        if self.written == self.front.len() {
            // TLS may have kept some of it.
            self.writer.flush().await?;
            self.written = 0;
            self.front.clear();
            self.front_guards.clear();
        }
        Ok(())
    }
}
