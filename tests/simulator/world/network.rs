//! Streams that behave like TCP's: bytes are delayed or held up but stay in order, and are lost only with the connection.

use fastrand::Rng;
use lockstep_actors::{Acceptor, BoxFuture, Socket};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{ErrorKind, Result};
use std::net::Ipv4Addr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{mpsc, oneshot};

/// What a stream holds before its writer has to wait.
const WINDOW: usize = 32 << 10;

/// From one host to another. A client is on the host of its node.
pub type Link = (usize, usize);

/// With the address, whether the caller is alive, and who waits for the answer.
type Dial = (Link, String, Arc<AtomicBool>, oneshot::Sender<Result<Socket>>);

type SharedPipe = Arc<Mutex<Pipe>>;

#[derive(Default)]
pub struct Network {
    pub blocked: BTreeSet<Link>,
    /// Hosts without power, which do not even refuse.
    pub dark: BTreeSet<usize>,
    pub delays: BTreeMap<Link, u64>,
    /// Replaces the first bytes with the second in the peer frames on a link, and mends their CRCs.
    pub forgeries: BTreeMap<Link, (&'static [u8], &'static [u8])>,
    /// By host and address.
    ports: BTreeMap<(usize, String), Port>,
    dials: Vec<Dial>,
    /// Each has an address of its own.
    last_caller: u32,
    pipes: Vec<(Link, SharedPipe)>,
}

/// The side of a listener that takes new connections in, with whether its process is alive.
pub type Port = (mpsc::UnboundedSender<Socket>, Arc<AtomicBool>);

pub struct Listener(tokio::sync::Mutex<mpsc::UnboundedReceiver<Socket>>);

#[derive(Default)]
struct Pipe {
    /// With the time at which the network first saw them.
    in_flight: VecDeque<(Option<u64>, Vec<u8>)>,
    arrived: VecDeque<u8>,
    held_bytes: usize,
    has_writer_left: bool,
    has_reader_left: bool,
    /// The news that the other end has left, or that the connection was reset, has got through.
    is_ended: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

struct Reader(SharedPipe);
struct Writer(SharedPipe, Arc<AtomicBool>);

pub fn listen(is_alive: &Arc<AtomicBool>) -> (Port, Arc<Listener>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    ((sender, is_alive.clone()), Arc::new(Listener(receiver.into())))
}

impl Network {
    pub fn bind(&mut self, host: usize, peers: Port, clients: Port) {
        self.dark.remove(&host);
        self.ports.extend([((host, host.to_string()), peers), ((host, format!("{host}:5672")), clients)]);
    }

    pub fn dial(
        &mut self,
        from: usize,
        address: &str,
        is_alive: Arc<AtomicBool>,
    ) -> BoxFuture<'static, Result<Socket>> {
        let ((sender, answer), to) = (oneshot::channel(), address.split(':').next().unwrap().parse().unwrap());
        self.dials.push(((from, to), address.into(), is_alive, sender));
        Box::pin(async { answer.await.unwrap_or(Err(ErrorKind::TimedOut.into())) })
    }

    pub fn connect(&mut self, (from, to): Link, is_alive: Arc<AtomicBool>, port: &Port) -> Result<Socket> {
        let (there, back) = (SharedPipe::default(), SharedPipe::default());
        self.pipes.extend([((from, to), there.clone()), ((to, from), back.clone())]);
        self.last_caller += 1;
        let (caller, listener) =
            ((Ipv4Addr::from(0x7f00_0000 + self.last_caller), 1).into(), ([127, 0, 0, 1], 2).into());
        let accepted = Socket::plain(Reader(there.clone()), Writer(back.clone(), port.1.clone()), caller, listener);
        port.0.send(accepted).map_err(|_| ErrorKind::ConnectionRefused)?;
        Ok(Socket::plain(Reader(back), Writer(there, is_alive), listener, caller))
    }

    /// Breaks the connections between two hosts, with all that is on its way.
    pub fn reset(&mut self, (one, other): Link) {
        for (_, pipe) in self.pipes.iter().filter(|(link, _)| [(one, other), (other, one)].contains(link)) {
            pipe.lock().end();
        }
    }

    /// The bytes that have been written and not yet read.
    pub fn bytes_on(&self, link: Link) -> usize {
        self.pipes.iter().filter(|(it, _)| *it == link).map(|(_, pipe)| pipe.lock().held_bytes).sum()
    }

    fn is_open(&self, (from, to): Link) -> bool {
        !self.blocked.contains(&(from, to)) && !self.dark.contains(&from) && !self.dark.contains(&to)
    }

    pub fn step(&mut self, now: u64, random: &mut Rng) {
        for (link @ (from, to), address, is_alive, answer) in std::mem::take(&mut self.dials) {
            if self.is_open(link) && self.is_open((to, from)) && !answer.is_closed() {
                let port = self.ports.get(&(to, address)).cloned().ok_or(ErrorKind::ConnectionRefused.into());
                let _ = answer.send(port.and_then(|port| self.connect(link, is_alive, &port)));
            } else if !answer.is_closed() {
                self.dials.push((link, address, is_alive, answer));
            }
        }
        self.pipes.retain(|(_, pipe)| Arc::strong_count(pipe) > 1);
        for (link, pipe) in &self.pipes {
            let pipe = &mut *pipe.lock();
            if pipe.is_ended || pipe.in_flight.is_empty() && !pipe.has_reader_left && !pipe.has_writer_left {
                continue;
            }
            pipe.in_flight.iter_mut().for_each(|(sent, _)| _ = sent.get_or_insert(now));
            // Holding some back at random makes connections overtake each other.
            if self.is_open(*link) && random.u8(..8) > 0 {
                pipe.deliver(now.saturating_sub(self.delays.get(link).copied().unwrap_or(0)), self.forgeries.get(link));
            }
        }
    }
}

impl Pipe {
    fn deliver(&mut self, sent_by: u64, forgery: Option<&(&[u8], &[u8])>) {
        while let Some((_, mut bytes)) = self.in_flight.pop_front_if(|(sent, _)| *sent <= Some(sent_by)) {
            if let Some((old, new)) = forgery {
                forge(&mut bytes, old, new);
            }
            self.arrived.extend(bytes);
            self.reader.take().into_iter().for_each(Waker::wake);
        }
        if self.has_reader_left || self.has_writer_left && self.in_flight.is_empty() {
            self.end();
        }
    }

    fn end(&mut self) {
        self.is_ended = true;
        self.in_flight.clear();
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }
}

/// A write of small frames holds them whole: a length, a CRC and the rest.
fn forge(mut bytes: &mut [u8], old: &[u8], new: &[u8]) {
    while let Some((length, rest)) = bytes.split_first_chunk_mut()
        && let Some((frame, others)) = rest.split_at_mut_checked(u32::from_be_bytes(*length) as usize)
        && let Some((crc, content)) = frame.split_first_chunk_mut()
    {
        if let Some(start) = content.windows(old.len()).position(|window| window == old) {
            content[start..start + old.len()].copy_from_slice(new);
            *crc = crc32fast::hash(content).to_be_bytes();
        }
        bytes = others;
    }
}

impl AsyncRead for Reader {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, out: &mut ReadBuf) -> Poll<Result<()>> {
        let pipe = &mut *self.0.lock();
        if pipe.arrived.is_empty() && !pipe.is_ended {
            pipe.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let count = pipe.arrived.len().min(out.remaining());
        out.put_slice(&pipe.arrived.make_contiguous()[..count]);
        pipe.arrived.drain(..count);
        pipe.held_bytes -= count;
        pipe.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Writer {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        let pipe = &mut *self.0.lock();
        if pipe.is_ended {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let count = bytes.len().min(WINDOW - pipe.held_bytes);
        // A process that died in the middle of a step says nothing more.
        if count == 0 || !self.1.load(Ordering::Relaxed) {
            pipe.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        pipe.held_bytes += count;
        pipe.in_flight.push_back((None, bytes[..count].to_vec()));
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        self.0.lock().has_writer_left = true;
        Poll::Ready(ready!(self.poll_flush(context)))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.lock().has_reader_left = true;
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.lock().has_writer_left = true;
    }
}

impl Acceptor for Listener {
    fn accept(&self) -> BoxFuture<'_, Result<Socket>> {
        Box::pin(async {
            match self.0.lock().await.recv().await {
                Some(socket) => Ok(socket),
                None => std::future::pending().await,
            }
        })
    }
}
