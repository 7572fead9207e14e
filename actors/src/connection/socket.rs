//! Both directions of a client's socket, with buffers that are large only while they are busy.

use super::adapter::Output;
use std::io::{ErrorKind, Result};
use std::{pin::pin, task::Poll};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const READ_BYTES_MIN: usize = 2 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

pub(super) struct Duplex {
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// What has been read and not yet taken.
    pub input: Vec<u8>,
    read_bytes: usize,
    /// What is being written, and how far that has got.
    front: Output,
    written: usize,
    /// A heartbeat does not count as activity, or the next period would leave one out.
    is_heartbeat: bool,
    is_active: bool,
    pub bytes_received: u64,
    pub bytes_sent: u64,
}

impl Duplex {
    pub fn new(reader: Box<dyn AsyncRead + Send + Unpin>, writer: Box<dyn AsyncWrite + Send + Unpin>) -> Self {
        let (input, front, written, is_heartbeat, is_active, bytes_received, bytes_sent) = Default::default();
        let read_bytes = READ_BYTES_MIN;
        Self { reader, writer, input, read_bytes, front, written, is_heartbeat, is_active, bytes_received, bytes_sent }
    }

    /// Waits until either direction moves, and returns whether anything was read. It is safe to cancel.
    pub async fn transfer(&mut self, may_read: bool, output: &mut Output) -> Result<bool> {
        if output.bytes.is_empty() {
            // No later write may come to release these guards.
            self.front.guards.append(&mut output.guards);
            self.front.guards.retain(|_| !self.front.bytes.is_empty());
        }
        // Both get a turn, so that neither starves the other.
        std::future::poll_fn(|context| {
            let has_written = !self.has_written_all(output) && pin!(self.write_some(output)).poll(context)?.is_ready();
            let has_read = may_read && pin!(self.read_some()).poll(context)?.is_ready();
            // A connection that brings little at a time needs no buffer while it waits.
            if !has_read && self.input.is_empty() && self.read_bytes == READ_BYTES_MIN {
                self.input = Vec::new();
            }
            if has_written || has_read { Poll::Ready(Ok(has_read)) } else { Poll::Pending }
        })
        .await
    }

    pub async fn read_some(&mut self) -> Result<()> {
        if self.input.capacity() - self.input.len() < self.read_bytes / 2 {
            self.input.reserve_exact(self.read_bytes);
        }
        match self.reader.read_buf(&mut self.input).await? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => self.bytes_received += count as u64,
        }
        if self.has_filled_input() {
            self.read_bytes = READ_BYTES_MAX.min(self.read_bytes * 4);
        }
        Ok(())
    }

    /// Whether the last read may have left something behind. Ask before any input is taken.
    pub fn has_filled_input(&self) -> bool {
        self.input.len() == self.input.capacity()
    }

    /// Lets `parse` take bytes off the front of the input.
    pub fn take<T>(&mut self, parse: impl FnOnce(&mut &[u8]) -> T) -> T {
        let mut rest = &self.input[..];
        let result = parse(&mut rest);
        self.input.drain(..self.input.len() - rest.len());
        result
    }

    pub async fn skip_to_end(&mut self) {
        while self.read_some().await.is_ok() {
            self.input.clear();
        }
    }

    pub fn shrink_input(&mut self) {
        self.read_bytes = READ_BYTES_MIN;
        self.input.shrink_to(READ_BYTES_MIN);
    }

    pub fn has_written_all(&self, output: &Output) -> bool {
        self.front.bytes.is_empty() && output.bytes.is_empty()
    }

    /// Returns whether anything has been written since the last call. If not, the buffers are freed.
    pub fn take_activity(&mut self, output: &mut Output) -> bool {
        if !self.is_active {
            output.bytes.shrink_to_fit();
            self.front.bytes.shrink_to_fit();
        }
        std::mem::take(&mut self.is_active)
    }

    /// Queues a heartbeat. Call it only when all else has been written.
    pub fn put_heartbeat(&mut self, frame: &[u8]) {
        self.front.bytes.extend_from_slice(frame);
        self.is_heartbeat = true;
    }

    pub async fn write_all(&mut self, output: &mut Output) -> Result<()> {
        while !self.has_written_all(output) {
            self.write_some(output).await?;
        }
        Ok(())
    }

    async fn write_some(&mut self, output: &mut Output) -> Result<()> {
        if self.front.bytes.is_empty() {
            std::mem::swap(&mut self.front, output);
            (output.unbudgeted, self.is_heartbeat) = (0, false);
        }
        if self.written < self.front.bytes.len() {
            match self.writer.write(&self.front.bytes[self.written..]).await? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => (self.written, self.bytes_sent) = (self.written + count, self.bytes_sent + count as u64),
            }
            self.is_active |= !self.is_heartbeat;
        }
        if self.written == self.front.bytes.len() {
            // TLS may have kept some of the bytes in its buffer.
            self.writer.flush().await?;
            self.written = 0;
            self.front.bytes.clear();
            self.front.guards.clear();
        }
        Ok(())
    }
}
