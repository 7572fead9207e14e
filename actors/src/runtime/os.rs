//! The real world.

use super::{Acceptor, BoxFuture, Platform, Socket};
use parking_lot::Mutex;
use std::{io, time::SystemTime};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::net::{TcpListener, TcpStream};

#[derive(Default)]
pub struct OsPlatform {
    system: Mutex<System>,
    threads: super::threads::Threads,
}

impl OsPlatform {
    /// For when the node has been shut down.
    pub async fn join_threads(&self) {
        for thread in self.threads.stop() {
            // Joining at once could block the caller's runtime for as long as a job takes.
            while !thread.is_finished() {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
            let _ = thread.join();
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
        match self.threads.run(job) {
            Ok(()) => Box::pin(async { drop(done.await) }),
            // Only an actor that is about to be killed can still ask.
            Err(_) => Box::pin(std::future::pending()),
        }
    }

    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Socket>> {
        let address = address.to_owned();
        Box::pin(async move { socket(TcpStream::connect(address).await?) })
    }

    fn memory_used(&self) -> u64 {
        let (mut system, Ok(pid)) = (self.system.lock(), sysinfo::get_current_pid()) else { return 0 };
        let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
        system.process(pid).map_or(0, |process| process.memory())
    }

    fn memory_total(&self) -> u64 {
        let mut system = self.system.lock();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        match system.total_memory() {
            0 => u64::MAX,
            total => system.cgroup_limits().map_or(total, |limits| limits.total_memory),
        }
    }
}

impl Acceptor for TcpListener {
    fn accept(&self) -> BoxFuture<'_, io::Result<Socket>> {
        Box::pin(async { socket(TcpListener::accept(self).await?.0) })
    }
}

fn socket(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    let remote = stream.peer_addr()?;
    let (reader, writer) = stream.into_split();
    Ok(Socket { reader: Box::new(reader), writer: Box::new(writer), remote })
}
