//! Clients that keep the server waiting. When the port is full, the one that has stalled longest is evicted.

use axum::body::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use lockstep_actors::{Evictable, PendingSocket};
use parking_lot::Mutex;
use std::io::{ErrorKind, Result};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::AsyncWrite;
use tokio::time::{Sleep, sleep};

/// How long a client may send none of a body, or take none of a response.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The least progress that ends a stall. Otherwise a trickle of bytes would keep a connection for ever.
const PROGRESS_BYTES_MIN: usize = 4 << 10;

/// Counts a connection among the pending handshakes, which can be evicted, while the server is waiting for it.
#[derive(Clone)]
pub(super) struct Stall {
    socket: PendingSocket,
    /// The connection's entry while it is stalled, with the bytes that have moved since the stall began.
    evictable: Arc<Mutex<Option<(Evictable, usize)>>>,
}

impl Stall {
    pub fn new(evictable: Evictable) -> Self {
        Self { socket: evictable.socket(), evictable: Arc::new(Some((evictable, 0)).into()) }
    }

    pub fn end(&self) {
        self.evictable.lock().take();
    }

    fn begin(&self) {
        self.evictable.lock().get_or_insert_with(|| (self.socket.enter(), 0));
    }

    fn note_progress(&self, bytes: usize) {
        self.evictable.lock().take_if(|(_, moved)| {
            *moved += bytes;
            *moved >= PROGRESS_BYTES_MIN
        });
    }
}

pub(super) struct Upload {
    pub body: Incoming,
    pub stall: Stall,
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        match &polled {
            Poll::Pending => self.stall.begin(),
            Poll::Ready(Some(Ok(frame))) if !self.is_end_stream() => {
                self.stall.note_progress(frame.data_ref().map_or(0, Bytes::len));
            }
            Poll::Ready(_) => self.stall.end(),
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A writer that times out when the client reads nothing.
pub(super) struct TimeoutWriter {
    stall: Stall,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl TimeoutWriter {
    pub fn new(writer: Box<dyn AsyncWrite + Send + Unpin>, stall: Stall) -> Self {
        Self { stall, writer, timer: None }
    }

    fn watch<T>(&mut self, context: &mut Context, polled: Poll<Result<T>>) -> Poll<Result<T>> {
        if polled.is_ready() {
            self.timer = None;
            return polled;
        }
        self.stall.begin();
        ready!(self.timer.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT))).as_mut().poll(context));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }
}

impl AsyncWrite for TimeoutWriter {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        let polled = Pin::new(&mut self.writer).poll_write(context, bytes);
        if let Poll::Ready(Ok(count)) = polled {
            self.stall.note_progress(count);
        }
        self.watch(context, polled)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        let polled = Pin::new(&mut self.writer).poll_flush(context);
        // hyper flushes between writes that make no progress.
        if polled.is_ready() { polled } else { self.watch(context, polled) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        let polled = Pin::new(&mut self.writer).poll_shutdown(context);
        self.watch(context, polled)
    }
}
