//! All that a node needs from the world, apart from its disk.

use lockstep_protocol::Name;
use lockstep_protocol::peer::TlsFacts;
use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsStream;
use uuid::Uuid;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

pub struct Socket {
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
    pub remote: SocketAddr,
    pub local: SocketAddr,
    /// The facts of the TLS session, if the socket is encrypted with the operator's certificates.
    pub tls: Option<TlsFacts>,
    /// The channel binding: both ends of a TLS session have the same, and no other session has it.
    pub binding: Option<[u8; 32]>,
}

#[derive(Clone, Copy, Debug)]
pub enum End {
    Dialler = 1,
    Acceptor = 2,
}

impl Socket {
    pub fn plain(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
        remote: SocketAddr,
        local: SocketAddr,
    ) -> Self {
        Self { reader: Box::new(reader), writer: Box::new(writer), remote, local, tls: None, binding: None }
    }

    pub fn over_tls(
        stream: TlsStream<impl AsyncRead + AsyncWrite + Send + Unpin + 'static>,
        remote: SocketAddr,
        local: SocketAddr,
        tls: Option<TlsFacts>,
    ) -> io::Result<Self> {
        // The label of RFC 9266.
        const LABEL: &[u8] = b"EXPORTER-Channel-Binding";
        let binding = match &stream {
            TlsStream::Client(stream) => stream.get_ref().1.export_keying_material([0; 32], LABEL, None),
            TlsStream::Server(stream) => stream.get_ref().1.export_keying_material([0; 32], LABEL, None),
        };
        let (reader, writer) = tokio::io::split(stream);
        let binding = Some(binding.map_err(io::Error::other)?);
        Ok(Self { tls, binding, ..Self::plain(reader, writer, remote, local) })
    }
}

/// Who connects to a port, which decides what is asked of their certificates.
#[derive(Clone, Copy, Debug)]
pub enum PortKind {
    Clients,
    Http,
    Peers,
}

pub trait Tls: std::fmt::Debug + Send + Sync {
    fn accept(&self, port_kind: PortKind, socket: Socket) -> BoxFuture<'_, io::Result<Socket>>;
    /// When the node's own certificate expires.
    fn expiry(&self) -> Option<std::time::SystemTime>;
    /// Reads the files again, and takes what they hold if it is fit. It may wait for the disk.
    fn reload(&self);

    /// What is wrong with the certificate, or with the files that would replace it.
    fn alarm(&self) -> Option<String>;

    /// Begins TLS to a peer, whose certificate has to name the host of `address`.
    fn connect<'a>(&'a self, address: &'a str, socket: Socket) -> BoxFuture<'a, io::Result<Socket>>;
}

pub trait Acceptor: Send + Sync {
    fn accept(&self) -> BoxFuture<'_, io::Result<Socket>>;
}

pub trait Platform: Send + Sync {
    /// Milliseconds since 1970, by a clock that may be wrong or be stepped.
    fn wall_millis(&self) -> u64;
    fn fill_random(&self, bytes: &mut [u8]);
    /// Runs a job that may wait for the disk, and resolves when it is done.
    fn run_blocking(&self, job: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, ()>;
    /// Runs a plugin's code, which may never return.
    fn run_plugin(&self, job: Box<dyn FnOnce() + Send>);
    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Socket>>;
    /// Encrypts a connection between peers, without finding out who is at its other end.
    fn encrypt(&self, end: End, socket: Socket) -> BoxFuture<'static, io::Result<Socket>>;

    /// The bytes of memory that this process has resident.
    fn memory_used(&self) -> u64;
    /// Has the allocator give what is free back to the system.
    fn release_memory(&self) {}
    /// The bytes of memory that the machine or container has.
    fn memory_total(&self) -> u64;
}

impl dyn Platform + '_ {
    pub(crate) fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.fill_random(&mut bytes);
        bytes
    }

    /// A name that can be neither guessed nor repeated.
    pub(crate) fn generate_name(&self, prefix: &str) -> Name {
        const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
        let suffix = self.random::<22>().map(|byte| ALPHABET[usize::from(byte % 64)]);
        Name::from(&[prefix.as_bytes(), &suffix].concat()[..])
    }

    pub fn uuid(&self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random()).into_uuid()
    }

    pub(crate) async fn blocking<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.run_blocking(Box::new(move || drop(sender.send(catch_unwind(AssertUnwindSafe(job)))))).await;
        // The caller takes over a job's panic, so that its supervisor logs the cause.
        receiver.await.expect("the platform runs every job").unwrap_or_else(|panic| resume_unwind(panic))
    }
}
