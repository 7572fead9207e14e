//! The [`Platform`] of a real operating system.

use super::{Acceptor, BoxFuture, End, Platform, Socket, cgroup, encryption::Encryption, threads::Threads};
use parking_lot::Mutex;
use std::io;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::net::{TcpListener, TcpStream};

/// How long a stopping node waits for a plugin's code. Nothing can end a thread that is stuck in it.
const PLUGIN_JOIN_TIMEOUT: Duration = Duration::from_secs(1);

const DISK_THREADS_MAX: usize = 64;

pub struct OsPlatform {
    system: Mutex<System>,
    disk_threads: Threads,
    plugin_threads: Threads,
    /// The key is made on first use, since a node without peers needs none.
    encryption: LazyLock<Result<Encryption, tokio_rustls::rustls::Error>>,
}

impl Default for OsPlatform {
    fn default() -> Self {
        let disk_threads = Threads::new("lockstep-disk", DISK_THREADS_MAX);
        // Each plugin has a limit of its own, so that one that blocks takes nothing from the others.
        let plugin_threads = Threads::new("lockstep-plugin", usize::MAX);
        Self { system: Mutex::default(), disk_threads, plugin_threads, encryption: LazyLock::new(Encryption::new) }
    }
}

impl OsPlatform {
    /// Waits for the threads to end. Call it once the node has been shut down.
    pub async fn join_threads(&self) {
        self.disk_threads.join().await;
        if tokio::time::timeout(PLUGIN_JOIN_TIMEOUT, self.plugin_threads.join()).await.is_err() {
            tracing::warn!("a plugin's hook is still blocking a thread, which is left behind");
        }
    }
}

impl Platform for OsPlatform {
    fn wall_millis(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("the operating system gives random bytes");
    }

    fn run_blocking(&self, job: Box<dyn FnOnce() + Send>) -> BoxFuture<'static, ()> {
        let (guard, done) = tokio::sync::oneshot::channel::<()>();
        let job = Box::new(move || {
            job();
            drop(guard);
        });
        match self.disk_threads.run(job) {
            Ok(()) => Box::pin(async { drop(done.await) }),
            // Only an actor that is about to be killed can still ask.
            Err(_) => Box::pin(std::future::pending()),
        }
    }

    fn run_plugin(&self, job: Box<dyn FnOnce() + Send>) {
        let _ = self.plugin_threads.run(job);
    }

    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Socket>> {
        let address = address.to_owned();
        Box::pin(async move { socket(TcpStream::connect(address).await?) })
    }

    fn encrypt(&self, end: End, socket: Socket) -> BoxFuture<'static, io::Result<Socket>> {
        let encryption = (*self.encryption).clone().map_err(io::Error::other);
        Box::pin(async move { encryption?.begin(end, socket).await })
    }

    fn memory_used(&self) -> u64 {
        let (mut system, Ok(pid)) = (self.system.lock(), sysinfo::get_current_pid()) else { return 0 };
        let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
        system.process(pid).map_or(0, |process| process.memory())
    }

    /// Trims the heap. glibc keeps freed blocks below a used one, which could hold a node in its memory alarm for good.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[expect(unsafe_code, reason = "the standard library has no way to ask for this")]
    fn release_memory(&self) {
        // SAFETY: this is glibc's signature, and the function may be called at any time with any argument.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }

    fn memory_total(&self) -> u64 {
        let mut system = self.system.lock();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let total = Some(system.total_memory()).filter(|total| *total > 0);
        total.into_iter().chain(cgroup::memory_limit("/".as_ref())).min().unwrap_or(u64::MAX)
    }
}

impl Acceptor for TcpListener {
    fn accept(&self) -> BoxFuture<'_, io::Result<Socket>> {
        Box::pin(async { socket(TcpListener::accept(self).await?.0) })
    }
}

fn socket(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    let (remote, local) = (stream.peer_addr()?, stream.local_addr()?);
    let (reader, writer) = stream.into_split();
    Ok(Socket::plain(reader, writer, remote, local))
}
